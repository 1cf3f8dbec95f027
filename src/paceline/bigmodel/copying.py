"""Copying a layer's bytes from the host to a device."""

from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple

import torch
from torch import Tensor

_STAGING_BYTES = 32 * 2**20


class Copy(NamedTuple):
    """A layer on the device."""

    data: Tensor
    wait: Callable[[], None]
    """Makes the caller's later work on the device wait for it."""


class Link:
    """Copies at once, on any device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def copy(self, parts: Sequence[tuple[int, Tensor]], size: int) -> Copy:
        """`parts` are bytes, each with its offset."""
        data = torch.empty(size, dtype=torch.uint8, device=self.device)
        for offset, part in parts:
            data[offset : offset + len(part)].copy_(part)
        return Copy(data, lambda: None)

    def note_drop(self) -> None:
        """The work that has been queued so far is the last to use some layer."""


class PinnedLink(Link):
    """Fills one pinned buffer while the other crosses the bus, on a stream beside the one that computes."""

    def __init__(self, device: torch.device, module: Any, pins: bool = True) -> None:
        """`module` is the device's, such as `torch.cuda`."""
        super().__init__(device)
        self._module, self._stream = module, module.Stream(device)
        buffers = (torch.empty(_STAGING_BYTES, dtype=torch.uint8, device="cpu", pin_memory=pins) for _ in range(2))
        self._length = _STAGING_BYTES
        self._buffers = cycle([(buffer, module.Event()) for buffer in buffers])
        self._last_uses: deque[Any] = deque()

    def note_drop(self) -> None:
        (last_use := self._module.Event()).record(self._module.current_stream(self.device))
        self._last_uses.append(last_use)

    def copy(self, parts: Sequence[tuple[int, Tensor]], size: int) -> Copy:
        while self._last_uses:  # or copies that outrun the computing would fill the device
            self._last_uses.popleft().synchronize()
        with self._module.device(self.device), self._module.stream(self._stream):  # a new thread begins on device 0
            data = torch.empty(size, dtype=torch.uint8, device=self.device)
            for start in range(0, size, self._length):
                (buffer, sent), end = next(self._buffers), min(start + self._length, size)
                sent.synchronize()
                for offset, part in parts:
                    if (low := max(start, offset)) < (high := min(end, offset + len(part))):
                        buffer[low - start : high - start].copy_(part[low - offset : high - offset])
                data[start:end].copy_(buffer[: end - start], non_blocking=True)
                sent.record(self._stream)
            (arrived := self._module.Event()).record(self._stream)

        def wait() -> None:
            (computing := self._module.current_stream(self.device)).wait_event(arrived)
            if not data.is_cpu:
                data.record_stream(computing)  # or its memory could be given to the next layer too early

        return Copy(data, wait)


def link_maker(device: torch.device) -> Callable[[], Link] | None:
    """None for the CPU, which uses weights where they lie."""
    if device.type in ("cuda", "xpu"):
        return partial(PinnedLink, device, torch.get_device_module(device))
    return None if device.type == "cpu" else partial(Link, device)
