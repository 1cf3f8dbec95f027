"""The `torch.distributed` face of the shared-memory transport, for a group on one host."""

# torch declares these methods with overloads and argument names that differ from release to release.
# mypy: disable-error-code="override, assignment"

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from paceline.config.errors import PacelineError
from paceline.shm import algorithms
from paceline.shm.base import ChannelGroup, describe, flattened, listed, reduction, write_back
from paceline.shm.queue import Work


class SharedMemoryGroup(ChannelGroup):
    """All-reduce, all-gather, reduce-scatter, broadcast and barrier in shared memory; gloo for the rest."""

    transport = "shm"

    def all_gather_bytes(self, name: str, data: bytes) -> list[bytes]:
        return self._queue.run(algorithms.all_gather_bytes, self.channel, describe(name), data)

    def barrier(self, opts: Any = None, **_: Any) -> Work:
        return self._start(opts, [], self.channel.meet, describe("barrier"))

    def allreduce(self, tensors: Any, opts: Any = None) -> Any:
        tensors, op = listed(tensors), reduction(opts)
        if len(tensors) != 1 or tensors[0].is_sparse or op not in algorithms.REDUCTIONS:
            self._announce(f"all_reduce({op}) on gloo", tensors, opts)
            return self._gloo.allreduce(tensors, opts or dist.AllreduceOptions())
        return self._start(opts, tensors, self._all_reduce, tensors[0], op)

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._start_each(partial(self._all_reduce, op=reduction(opts)), [tensors], opts)

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:
        root = opts if isinstance(opts, int) else opts.rootRank
        return self._start_each(partial(self._broadcast, root=root), [listed(tensors)], opts)

    def allgather(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        lists = [outputs] if isinstance(inputs, Tensor) else outputs
        return self._start_each(self._all_gather, [lists, listed(inputs)], opts)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._start_each(self._all_gather, [[output], [input]], opts)

    def all_gather_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._start_each(self._all_gather, [outputs, inputs], opts)

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        lists = [inputs] if isinstance(outputs, Tensor) else inputs
        scatter = partial(self._reduce_scatter, op=reduction(opts))
        return self._start_each(scatter, [listed(outputs), lists], opts)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter([output], [input], opts)

    def reduce_scatter_single_coalesced(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self.reduce_scatter(outputs, inputs, opts)

    # The same calls, under the names that torch used before 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    # gloo compares nothing, so its collectives are announced in shared memory first. It is called directly:
    # `super()` would enter it holding the GIL, which its threads need to free tensors, and could deadlock.

    def reduce(self, tensors: Any, opts: Any) -> Any:
        self._announce(f"reduce({reduction(opts)}) to {opts.rootRank}", tensors, opts)
        return self._gloo.reduce(tensors, opts)

    def gather(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        self._announce(f"gather to {opts.rootRank}", inputs, opts)
        return self._gloo.gather(outputs, inputs, opts)

    def scatter(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        self._announce(f"scatter from {opts.rootRank}", outputs, opts)
        return self._gloo.scatter(outputs, inputs, opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any) -> Any:
        self._announce(f"all_to_all of {inputs[0].dtype}", [], opts)
        return self._gloo.alltoall(outputs, inputs, opts)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_sizes: list[int], input_sizes: list[int], opts: Any
    ) -> Any:
        self._announce(f"all_to_all of {input.dtype} rows of {tuple(input.shape[1:])}", [], opts)
        return self._gloo.alltoall_base(output, input, output_sizes, input_sizes, opts)

    alltoall_base = all_to_all_single  # before torch 2.13

    def _announce(self, name: str, tensors: Sequence[Tensor], opts: Any) -> None:
        like = (tensors[0].dtype, *(tensor.shape for tensor in tensors)) if tensors else ()
        self._start(opts, [], self.channel.meet, describe(name, *like))

    def _start_each(self, collective: Callable[..., None], columns: list[list[Any]], opts: Any) -> Work:
        def run_all() -> None:
            for arguments in zip(*columns, strict=True):
                collective(*arguments)

        return self._start(opts, [tensor for item in columns[0] for tensor in listed(item)], run_all)

    def _all_reduce(self, tensor: Tensor, op: str) -> None:
        flat = flattened(tensor)
        algorithms.all_reduce(self.channel, describe(f"all_reduce({op})", tensor.dtype, tensor.shape), flat, op)
        write_back(tensor, flat)

    def _broadcast(self, tensor: Tensor, root: int) -> None:
        if not 0 <= root < self.channel.size:
            raise PacelineError(f"broadcast got source {root} in a group of {self.channel.size} processes.")
        flat = flattened(tensor)
        call = describe(f"broadcast from {root}", tensor.dtype, tensor.shape)
        algorithms.broadcast(self.channel, call, flat, root)
        write_back(tensor, flat)

    def _all_gather(self, outputs: Tensor | list[Tensor], own: Tensor) -> None:
        flats, parts = self._parts("all_gather", outputs, own)
        if any(part.numel() != own.numel() for part in parts):
            raise PacelineError(
                f"all_gather on process {self.channel.rank} got an input of {own.numel()} elements and outputs "
                f"of {[part.numel() for part in parts]}. They must be equal; `accelerator.gather` needs no such rule."
            )
        algorithms.all_gather(self.channel, describe("all_gather", own.dtype, own.shape), parts, flattened(own))
        for output, flat in zip(listed(outputs), flats, strict=True):
            write_back(output, flat)

    def _reduce_scatter(self, output: Tensor, inputs: Tensor | list[Tensor], op: str) -> None:
        _, parts = self._parts("reduce_scatter", inputs, output)
        call = describe(f"reduce_scatter({op})", output.dtype, *(tensor.shape for tensor in listed(inputs)))
        flat = flattened(output)
        algorithms.reduce_scatter(self.channel, call, flat, parts, op)
        write_back(output, flat)

    def _parts(self, name: str, whole: Tensor | list[Tensor], own: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Flatten the side of a call that has a part for each process, as one tensor or as a list."""
        rank, size = self.channel.rank, self.channel.size
        flats = [flattened(tensor) for tensor in listed(whole)]
        single = isinstance(whole, Tensor)
        parts = list(flats[0].tensor_split(size)) if single else flats
        if (
            len(parts) != size
            or parts[rank].numel() != own.numel()
            or (single and flats[0].numel() != own.numel() * size)
            or any(flat.dtype != own.dtype for flat in flats)
        ):
            given = [(flat.dtype, flat.numel()) for flat in flats]
            raise PacelineError(
                f"{name} on process {rank} needs {size} parts of {own.numel()} elements of {own.dtype}, "
                f"but got {given}."
            )
        return flats, parts
