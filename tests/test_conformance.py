"""One table of `torch.distributed` calls, on shared memory and on gloo, against results computed locally."""

import functools
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import on

from paceline.shm.channel import Channel

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
WHOLE = [torch.uint8, torch.int8, torch.int32, torch.int64]
OPS = {
    dist.ReduceOp.SUM: torch.add,
    dist.ReduceOp.PRODUCT: torch.mul,
    dist.ReduceOp.MIN: torch.minimum,
    dist.ReduceOp.MAX: torch.maximum,
}
# Nothing, a scalar, a few, and more than one slot holds.
SHAPES = [(0,), (), (3, 5), (600_001,)]


def values(rank, shape, dtype):
    """Small whole numbers, on which every dtype and every order of adding is exact."""
    drawn = torch.randint(4, shape, generator=torch.Generator().manual_seed(rank))
    return (drawn % 2 if dtype == torch.bool else drawn).to(dtype)


def finish(work):
    if work is not None:
        work.wait()


def reductions(dtype):
    if dtype.is_complex:
        return {dist.ReduceOp.SUM: torch.add}
    if dtype in WHOLE:
        return OPS | {dist.ReduceOp.BOR: torch.bitwise_or, dist.ReduceOp.BXOR: torch.bitwise_xor}
    return OPS


def all_reduce(own, inputs, rank, **options):
    for op, combine in reductions(own.dtype).items():
        tensor = own.clone()
        finish(dist.all_reduce(tensor, op, **options))
        yield tensor, functools.reduce(combine, inputs)


def average(own, inputs, rank, **options):
    finish(dist.all_reduce(own, dist.ReduceOp.AVG, **options))
    yield own, sum(inputs) / len(inputs)


def broadcast(own, inputs, rank, **options):
    finish(dist.broadcast(own, len(inputs) - 1, **options))
    yield own, inputs[-1]


def all_gather(own, inputs, rank, **options):
    outputs = [torch.empty_like(own) for _ in inputs]
    finish(dist.all_gather(outputs, own, **options))
    yield outputs, inputs


def all_gather_in_place(own, inputs, rank, **options):
    whole = own.new_zeros(len(inputs), own.numel())
    whole[rank] = own.flatten()
    finish(dist.all_gather_into_tensor(whole.view(-1), whole[rank], **options))
    yield whole, torch.stack([each.flatten() for each in inputs])


def reduce_scatter(own, inputs, rank, **options):
    output = torch.empty_like(own)
    finish(dist.reduce_scatter(output, [own * (part % 2 == 0) for part in range(len(inputs))], **options))
    yield output, functools.reduce(torch.add, inputs) * (rank % 2 == 0)


def reduce_scatter_tensor(own, inputs, rank, **options):
    output = own.new_empty(own.numel())
    whole = torch.cat([own.flatten().roll(part) for part in range(len(inputs))])
    finish(dist.reduce_scatter_tensor(output, whole, **options))
    yield output, functools.reduce(torch.add, inputs).flatten().roll(rank)


def reduce(own, inputs, rank, **options):
    finish(dist.reduce(own, 0, **options))
    if rank == 0:
        yield own, functools.reduce(torch.add, inputs)


def gather_and_scatter(own, inputs, rank, **options):
    outputs = [torch.empty_like(own) for _ in inputs] if rank == 0 else None
    finish(dist.gather(own, outputs, 0, **options))
    finish(dist.scatter(own, outputs and outputs[::-1], 0, **options))
    yield own, inputs[-1 - rank]


def all_to_all(own, inputs, rank, **options):
    output = own.new_empty(len(inputs), *own.shape)
    finish(dist.all_to_all_single(output, torch.stack([own] * len(inputs)), **options))
    yield output, torch.stack(inputs)


def send_and_receive(own, inputs, rank, **_):
    if len(inputs) > 1 and own.numel():
        received = torch.empty_like(own)
        sending = dist.isend(own, (rank + 1) % len(inputs))
        dist.recv(received, (rank - 1) % len(inputs))
        sending.wait()
        yield received, inputs[rank - 1]


EVERY = [*FLOATS, *WHOLE, torch.bool, torch.complex64]
IN_SHARED_MEMORY = {
    all_reduce: EVERY,
    average: FLOATS,
    broadcast: EVERY,
    all_gather: EVERY,
    all_gather_in_place: EVERY,
    reduce_scatter: [*FLOATS, *WHOLE],
    reduce_scatter_tensor: [*FLOATS, *WHOLE],
}
TABLE = IN_SHARED_MEMORY | dict.fromkeys([reduce, gather_and_scatter, all_to_all, send_and_receive], FLOATS + WHOLE)


@pytest.mark.parametrize("processes", [1, 2, 3, 4])
@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("call", TABLE, ids=lambda call: call.__name__)
def test_collective(call, transport, processes):
    def script(accelerator):
        rank = accelerator.process_index
        with mock.patch.object(Channel, "slots", autospec=True, side_effect=Channel.slots) as slots:
            for dtype, shape, async_op in itertools.product(TABLE[call], SHAPES, (False, True)):
                if shape == SHAPES[-1] and dtype not in (torch.float32, torch.int64):
                    continue
                inputs = [values(each, shape, dtype) for each in range(processes)]
                for actual, expected in call(inputs[rank].clone(), inputs, rank, async_op=async_op):
                    torch.testing.assert_close(actual, expected, msg=lambda text: f"{dtype} {shape}: {text}")  # noqa: B023
        dist.barrier()
        return accelerator.transport, slots.called

    used_slots = transport == "shm" and call in IN_SHARED_MEMORY
    assert on(processes, script, transport=transport) == [(transport, used_slots)] * processes
