"""Keeping a model that runs on the CPU within its memory.

Its weights are plain tensors on mapped files, and are right whenever they are used. This only tells the kernel what
comes next and what is done with. Left alone, it would evict each layer just before its turn comes round.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.bigmodel import memory
from paceline.bigmodel.feeding import Feeder
from paceline.bigmodel.planning import WINDOW, lineage
from paceline.parallel.blocks import is_container
from paceline.tensors import mapped, nested
from paceline.tensors.patch import ForwardPatch


class Unit(NamedTuple):
    """Tensors that are streamed together, and the paths of the modules that own them."""

    owners: tuple[str, ...]
    tensors: list[Tensor]

    @property
    def size(self) -> int:
        return sum(each.nbytes for each in self.tensors)


def page(model: nn.Module, units: Sequence[Unit], resident: int, budget: int | None) -> None:
    """`units` are on disk, and `resident` bytes in memory. Of the units, as many stay as `budget` has room for."""
    _Paged.remove_from(model)
    free = memory.for_weights({"cpu": memory.free_host_memory()}, None)["cpu"] - resident
    room = free if budget is None else min(budget - resident, free)
    ends = list(accumulate(each.size for each in units))
    if not units or ends[-1] <= room:
        return
    window = min(room, WINDOW * max(each.size for each in units))
    kept, cached = (sum(end <= limit - window for end in ends) for limit in (room, free))
    pager = _Pager(model, units[kept:], cached - kept, room - [0, *ends][kept])
    owned: dict[nn.Module, list[int]] = defaultdict(list)
    below: dict[nn.Module, list[int]] = defaultdict(list)
    for number, unit in enumerate(units[kept:]):
        for path in unit.owners:
            *above, owner = map(model.get_submodule, lineage(path))
            owned[owner].append(number)
            for module in above:
                below[module].append(number)
    for module in owned.keys() | below.keys():
        if not is_container(module):
            _Paged(module, pager, owned[module], below[module])


class _Pager:
    def __init__(self, model: nn.Module, units: Sequence[Unit], cached: int, window: int) -> None:
        """The kernel's cache has room for the first `cached` units."""
        self._pages = [list(filter(None, map(mapped.pages_of, unit.tensors))) for unit in units]
        self._cached = cached
        # An embedding reads a few of its rows, which is quicker on demand.
        self._is_sparse = [all(type(model.get_submodule(each)) is nn.Embedding for each in u.owners) for u in units]
        self._feeder = Feeder(self, [unit.size for unit in units], window)
        self._seen_at = [0] * len(units)
        self.clock = 0

    def need(self, numbers: Iterable[int], *_: object) -> None:
        self.clock += 1
        for number in numbers:
            self._seen_at[number] = self.clock
            self._feeder.get(number)

    def sweep(self, numbers: Iterable[int], since: int) -> None:
        """A module that was not called may have had its weights used by one above it."""
        unseen = [each for each in numbers if self._seen_at[each] < since]
        for number in unseen:
            self._seen_at[number] = self.clock
            self._feeder.forget(number)

    def fetch(self, layer: int) -> None:
        for pages in () if self._is_sparse[layer] else self._pages[layer]:
            pages.read()

    def drop(self, layer: int) -> None:
        torch.clear_autocast_cache()  # or it would come to hold a copy of every weight
        for pages in self._pages[layer]:
            pages.release(from_cache=layer >= self._cached)


class _Paged(ForwardPatch):
    def __init__(self, module: nn.Module, pager: _Pager, owned: list[int], below: list[int]) -> None:
        super().__init__(module)
        self._pager, self._owned, self._below = pager, owned, below

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.inner(*args, **kwargs)
        self._pager.need(self._owned)
        began = self._pager.clock
        output = self.inner(*args, **kwargs)
        self._pager.sweep(self._below, began)
        if self._owned and torch.is_grad_enabled():
            for tensor in [each for each in nested.tensors(output) if each.requires_grad and not each.is_leaf][:1]:
                tensor.register_hook(partial(self._pager.need, self._owned))
        return output
