"""The gradients of an accumulation window, kept so that the window equals one large batch.

A micro-batch's weight is its count over the window's, which is known only at the end. Until then its gradients
are *pending* in `.grad`, where `zero_grad` can drop them; a `step`, or the end of the micro-batch, moves them
out of reach, and they are *held*. The last micro-batch *merges* what is held back into `.grad`, rightly weighted.
Terms with unrelated counts have unrelated weights, and so are held apart, each under its own key.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel.gradients import Gradients, add_into
from paceline.tensors import sharded
from paceline.training.weighting import SUMS, Decision, Weight, loop_in_doubt

Key = tuple[int, int]
"""Which backward call of the micro-batch, and which group of its terms."""

_CARRIED_IN: Key = (-1, SUMS)  # a gradient that the script did not zero before the window


class _Part(NamedTuple):
    key: Key
    size: float
    gradient: Tensor
    """The mean over `size` items."""


class Ledger:
    def __init__(self, gradients: Gradients, stepped: Collection[int]) -> None:
        """`stepped` are the parameters that have a prepared optimizer."""
        self._gradients, self._parameters, self._stepped = gradients, gradients.parameters, stepped
        self.reset()

    def reset(self) -> None:
        self._pending: dict[int, list[_Part]] = {}
        self._held: dict[int, dict[Key, _Part]] = defaultdict(dict)
        self._merged: dict[int, set[Key]] = defaultdict(set)
        self._ever_merged: dict[int, set[Key]] = defaultdict(set)
        self._shown: dict[int, tuple[int, int]] = {}
        self._totals: dict[Key, float] = defaultdict(float)
        self._samples_by_call: dict[int, float] = defaultdict(float)
        self._is_loop_by_call: dict[int, bool] = {}

    def counts(self) -> dict[str, Any]:
        return {"totals": dict(self._totals), "samples": dict(self._samples_by_call), "is_loop": self._is_loop_by_call}

    def load_counts(self, counts: dict[str, Any]) -> None:
        self._totals.update(counts["totals"])
        self._samples_by_call.update(counts["samples"])
        self._is_loop_by_call.update(counts["is_loop"])

    def parts(self, number: int) -> tuple[list[Any], list[Any]]:
        """What is held and what is pending for a parameter, each part as (key, size, gradient)."""
        return list(map(tuple, self._held.get(number, {}).values())), list(map(tuple, self._pending.get(number, ())))

    def add_held(self, number: int, key: Key, size: float, gradient: Tensor) -> None:
        held = self._held[number].get(key)
        if held is not None and held.size:
            size, gradient = held.size, add_into(held.gradient, gradient, size / held.size)
        self._held[number][key] = _Part(key, size, gradient)

    def count(self, call: int, decision: Decision) -> None:
        if self._is_loop_by_call.setdefault(call, decision.is_loop_over_samples) != decision.is_loop_over_samples:
            raise loop_in_doubt()  # samples and elements cannot be added up
        self._samples_by_call[call] += decision.samples
        for group, total in decision.totals.items():
            self._totals[call, group] += total

    def final_weight(self, call: int, weight: Weight, decision: Decision, rank: int) -> float:
        """A term's weight in the window's last micro-batch."""
        return weight.on(rank) * self.part_of_window(call, weight.group, decision)

    def part_of_window(self, call: int, group: int, decision: Decision) -> float:
        return decision.totals[group] * self._rate((call, group))

    def add_pending(self, key: Key, count: float, fresh: dict[int, Tensor]) -> None:
        for number, gradient in fresh.items():
            parameter = self._parameters[number]
            if number not in self._pending:
                earlier = parameter.grad if self._gradients.counts_here(number) else None
                self._pending[number] = [] if earlier is None else [_Part(_CARRIED_IN, 1.0, earlier)]
            self._pending[number].append(_Part(key, count, gradient))
            parameter.grad = self._pending[number][0].gradient

    def hold(self, numbers: Iterable[int] | None = None, but: Collection[int] = ()) -> None:
        for number in list(self._pending) if numbers is None else numbers:
            if number in self._pending and number not in but:
                for part in self._pending.pop(number):
                    self.add_held(number, *part)
                self._parameters[number].grad = None
                self._shown.pop(number, None)

    def merge_call(self, call: int) -> None:
        """Before a backward of the last micro-batch, add the same call's earlier gradients."""
        for number, parts in self._held.items():
            self._merge(number, [key for key in parts if key[0] in (call, _CARRIED_IN[0])])

    def merge_for_good(self, numbers: Iterable[int]) -> None:
        """Before a step or clipping, add all that is held, also what a `zero_grad` has dropped from `.grad`."""
        for number in numbers:
            if number in self._held:
                self._merge(number, self._held[number])
                del self._held[number]
                self._shown.pop(number, None)

    def merge_forgotten(self) -> None:
        """As the window ends, add the gradients of calls that its last micro-batch did not make."""
        for number, parts in self._held.items():
            self._merge(number, parts.keys() - self._ever_merged[number])
        self.remember_shown()

    def remember_shown(self) -> None:
        for number in (*self._pending, *(number for number in self._held if self._merged.get(number))):
            parameter = self._parameters[number]
            if parameter.grad is not None:
                self._shown[number] = (internals.version(parameter.grad), internals.version(parameter))

    def notice_changes(self) -> None:
        """Follow what the script has done to `.grad` since, by whichever `zero_grad` or by hand."""
        for number, (gradient_version, parameter_version) in list(self._shown.items()):
            parameter, pending = self._parameters[number], self._pending.get(number)
            gradient = parameter.grad
            if pending and number not in self._stepped and internals.version(parameter) != parameter_version:
                raise PacelineError(
                    "A parameter changed in the middle of an accumulation window. Pass its optimizer to prepare, "
                    "which makes step() wait for the window's end."
                )
            if gradient is None or (internals.version(gradient) != gradient_version and not _has_any(gradient)):
                self._pending.pop(number, None)
                self._merged.pop(number, None)
                del self._shown[number]
            elif pending:
                pending[0] = pending[0]._replace(gradient=gradient)

    def _merge(self, number: int, keys: Iterable[Key]) -> None:
        for key in sorted(set(keys) - self._merged[number]):
            part = self._held[number][key]
            self._gradients.add_local(number, part.gradient * (part.size * self._rate(key)))
            self._merged[number].add(key)
            self._ever_merged[number].add(key)

    def _rate(self, key: Key) -> float:
        """What one counted item weighs in the window. A micro-batch without this call adds a loss of zero."""
        call, group = key
        if group == SUMS:
            return 1.0
        total = self._totals[key] * self._samples_by_call[0]
        return self._samples_by_call[call] / total if total else 0.0


def _has_any(gradient: Tensor) -> bool:
    found = gradient.any()
    return bool(sharded.whole(found) if sharded.is_sharded(found) else found)
