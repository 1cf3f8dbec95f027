"""Writing a checkpoint from a copy, in a thread, while training goes on."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import lru_cache
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from paceline.checkpoint.memory import Pages, pinned
from paceline.config.errors import PacelineError
from paceline.runtime.devices import synchronize
from paceline.runtime.exiting import before_exit
from paceline.runtime.world import World

_ALIGNMENT = 64
_SPARE_BYTES = 2**20  # the state of loaders differs a little from save to save


class PendingSave:
    """What `save_state(blocking=False)` returns."""

    def __init__(self, write: Callable[[], str]) -> None:
        self._location = ""
        self._failure: BaseException | None = None
        self._is_reported = False
        self._finished = threading.Event()
        threading.Thread(target=self._run, args=(write,), name="paceline-save").start()

    def done(self) -> bool:
        """Whether the save has ended, well or not."""
        return self._finished.is_set()

    def wait(self) -> str:
        """Wait until the checkpoint is durable and return its folder, or raise the save's error."""
        self._finished.wait()
        if self._failure is not None:
            self._is_reported = True
            raise PacelineError(f"A background save failed. {self._failure}") from self._failure
        return self._location

    def _run(self, write: Callable[[], str]) -> None:
        try:
            self._location = write()
        except BaseException as error:
            self._failure = error
        self._finished.set()


class Background:
    """A process has one save in flight at most, whichever `Accelerator` began it."""

    def __init__(self, world: World) -> None:
        self._pending: PendingSave | None = None
        self._group: dist.ProcessGroup | None = None
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._pin = ExitStack()
        before_exit(self._wait)
        world.cleanup.callback(self._close)

    def settle(self, world: World, call: str) -> PacelineError | None:
        """Wait for the save in flight. Return its failure, unless `wait` has raised it on some process."""
        self._wait()
        failure = self._take_failure()
        return failure if not world.is_alive or all(world.exchange(call, failure is not None)) else None

    def stage(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Copy the tensors into memory that is kept for the next save, which then takes no page faults."""
        sizes = [-(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT for tensor in tensors.values()]
        pins = any(tensor.is_cuda for tensor in tensors.values())
        copies, start = {}, 0
        with torch.inference_mode(False), torch.no_grad():
            if len(self._buffer) < sum(sizes):
                self._free()  # first, so that there are never two
                self._buffer = Pages().under(self._buffer.new_empty(sum(sizes) + _SPARE_BYTES))
                if pins:
                    self._pin.enter_context(pinned(self._buffer))
            typed = {dtype: self._buffer.view(dtype) for dtype in {tensor.dtype for tensor in tensors.values()}}
            for (name, tensor), size in zip(tensors.items(), sizes, strict=True):
                shape = tensor.shape
                copy = typed[tensor.dtype].as_strided(shape, _row_major(shape), start // tensor.itemsize)
                copies[name], start = copy.copy_(tensor, non_blocking=pins), start + size
        synchronize(tensors.values())
        return copies

    def start(self, world: World, write: Callable[[dist.ProcessGroup | None], str]) -> PendingSave:
        if self._group is None and world.size > 1:
            self._group = world.private_group()
        self._pending = PendingSave(lambda: write(self._group))
        return self._pending

    def _wait(self) -> None:
        if self._pending is not None:
            self._pending._finished.wait()

    def _take_failure(self) -> PacelineError | None:
        pending, self._pending = self._pending, None
        try:
            if pending is not None and not pending._is_reported:
                pending.wait()
        except PacelineError as error:
            return error
        return None

    def _free(self) -> None:
        self._pin.close()
        self._buffer = self._buffer.new_empty(0)

    def _close(self) -> None:
        failure = self._take_failure()
        self._free()
        self._group = None
        if failure is not None:
            raise failure


@lru_cache(maxsize=1024)
def _row_major(shape: torch.Size) -> tuple[int, ...]:
    return torch.empty(shape, device="meta").stride()


_backgrounds: WeakKeyDictionary[World, Background] = WeakKeyDictionary()


def background_of(world: World) -> Background:
    if world not in _backgrounds:
        _backgrounds[world] = Background(world)
    return _backgrounds[world]
