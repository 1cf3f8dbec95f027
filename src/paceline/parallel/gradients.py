"""Summing the processes' gradients into the gradient of the global batch.

A `.grad` is in one of two states. It is *local* while it holds this process's part of a sum still to be taken,
and otherwise it is the same on every process. Any set of parameters may be used, on any process.

A sharded parameter is never local: FSDP sums its gradient during backward, and each process keeps a part of the sum.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError, require_same
from paceline.parallel.buckets import copy_from_main, group_into_buckets, sum_as_one
from paceline.parallel.guards import THROUGH_THE_OUTPUT
from paceline.parallel.listening import Listener, report_to
from paceline.parallel.overlap import Overlap, can_overlap
from paceline.runtime.parcels import exchange_values
from paceline.runtime.team import Team
from paceline.tensors import nested
from paceline.tensors.mapped import is_left_alone
from paceline.tensors.sharded import is_sharded

_CHECKS = "_paceline_checks"

Compressor = Callable[[Team, Mapping[int, Tensor]], set[int]]
"""Sums some of the gradients in its own way, and returns their numbers."""


class Report(NamedTuple):
    """What one process has to add."""

    dense: list[int]
    sparse: list[int]
    buckets_sent: int
    changed_after_sending: set[int]


class Gradients:
    def __init__(self, team: Team, compressor: Compressor | None, averages: bool) -> None:
        """If it `averages`, a gradient that all have alike comes through unchanged, and so counts on each."""
        self.compressor, self.averages = compressor, averages
        self.must_sum = team.size > 1 or compressor is not None
        """One process compresses too, so that it gets the result of several."""
        self.parameters: list[Tensor] = []
        self.sharded: set[int] = set()
        self.checks: dict[nn.Module, list[Callable[[], None]]] = defaultdict(list)
        """What must hold of each sharded model after a backward."""
        self.listener = Listener()
        self.team = team
        self._numbers: dict[int, int] = {}
        self._local: set[int] = set()
        self._common: dict[int, Tensor] = {}
        self._overlap: Overlap | None = None
        self._interrupted: Overlap | None = None
        self._can_overlap: bool | None = None
        """Unknown until a plan has served twice in a row, which a GAN's never does."""
        self._planned: list[int] = []
        self._plan: list[list[int]] = []

    def numbers(self, parameters: Iterable[Tensor]) -> list[int]:
        return [self._numbers[id(parameter)] for parameter in parameters if id(parameter) in self._numbers]

    def unknown(self, parameters: Iterable[Tensor]) -> list[Tensor]:
        return list({id(each): each for each in parameters if id(each) not in self._numbers}.values())

    def align(self, parameters: list[Tensor]) -> None:
        """Start parameters from the main process's values."""
        whole = self.team.whole
        shapes = whole.exchange("prepare of parameters", list(map(_describe, parameters)))
        advice = "Build the same model and optimizer on every process."
        require_same("the number of parameters", [len(each) for each in shapes], advice)
        for number, column in enumerate(zip(*shapes, strict=True)):
            require_same(f"parameter {number}", column, advice)
        if whole.size > 1:
            copy_from_main(whole, [each for each in parameters if not (each.is_meta or is_left_alone(each))])

    def add(self, parameters: list[Tensor]) -> None:
        for parameter in parameters:
            if is_sharded(parameter):
                self.sharded.add(len(self.parameters))
            self._numbers[id(parameter)] = len(self.parameters)
            report_to(self.listener, parameter, len(self.parameters))
            self.parameters.append(parameter)

    def add_local(self, number: int, part: Tensor) -> None:
        """Add this process's `part`, which is given up, to a gradient."""
        parameter = self.parameters[number]
        kept = parameter.grad if self.counts_here(number) else None
        parameter.grad = part if kept is None else add_into(kept, part)
        if number not in self.sharded:
            self._local.add(number)

    @property
    def has_fsdp(self) -> bool:
        """Unlike `sharded`, it is the same on all stages of a pipeline, and false for tensor parallelism alone."""
        return bool(self.checks)

    @property
    def has_local(self) -> bool:
        return bool(self._local)

    def is_local(self, number: int) -> bool:
        return number in self._local

    def clear(self) -> None:
        self._local.clear()
        for parameter in self.parameters:
            parameter.grad = None

    def abandon(self) -> None:
        """Drop all gradients, and match the buckets that only some processes have sent."""
        overlap, self._overlap, self._interrupted = self._overlap or self._interrupted, None, None
        self._common.clear()
        self.clear()
        if sent := max(self.team.exchange("abandoning a step", overlap.sent if overlap else 0)):
            (overlap or Overlap(self.team, self.parameters, self._plan)).finish(sent, set())

    def counts_here(self, number: int) -> bool:
        """Whether this process's `.grad` belongs in the sum. One that all have is counted on the main process."""
        return self.averages or number in self._local or number in self.sharded or self.team.rank == 0

    def leave_checks_with(self, models: list[nn.Module]) -> None:
        """Until `restore`, so that they keep no model alive."""
        for model in filter(self.checks.__contains__, models):
            vars(model)[_CHECKS] = self.checks[model]
        self.checks.clear()

    def restore(self, parameters: list[Tensor | None], models: list[nn.Module]) -> None:
        """Fill the emptied list again. Those that are not gone keep their numbers."""
        self.parameters += (torch.empty(0) if each is None else each for each in parameters)
        self._numbers = {id(each): number for number, each in enumerate(self.parameters)}
        self.checks |= {model: vars(model).pop(_CHECKS) for model in models if _CHECKS in vars(model)}

    @contextmanager
    def apart(self) -> Iterator[dict[int, Tensor]]:
        """Run a backward whose gradients go into the yielded dict, and leave every `.grad` as it was."""
        before = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        fresh: dict[int, Tensor] = {}
        try:
            with self.listening(lambda _: None):
                yield fresh
        finally:
            for number, (parameter, gradient) in enumerate(zip(self.parameters, before, strict=True)):
                if parameter.grad is not None:
                    fresh[number] = parameter.grad
                parameter.grad = gradient

    @contextmanager
    def as_filler(self) -> Iterator[None]:
        """Run a backward that adds nothing, but joins the others' collectives and gets its shards of the sums."""
        self.listener.is_filler = True
        try:
            with self.apart() as fresh:
                yield
        finally:
            self.listener.is_filler = False
        for number in fresh.keys() & self.sharded:
            self.add_local(number, fresh[number])

    @contextmanager
    def collecting(self, send_early: bool) -> Iterator[None]:
        """Run a backward that adds to `.grad`. `sum` or `keep_local` must follow."""
        for number, parameter in enumerate(() if self.averages else self.parameters):
            is_common = number not in self._local and number not in self.sharded
            if parameter.grad is not None and is_common and self.must_sum:
                self._common[number] = parameter.grad
                if self.team.rank > 0:
                    parameter.grad = None
        self._interrupted = None
        if send_early and self._can_overlap:
            self._overlap = Overlap(self.team, self.parameters, self._plan)
        try:
            with self.listening(self.note_gradient):
                yield
        except BaseException:
            self._interrupted, self._overlap = self._overlap, None
            self.keep_local()
            raise

    def keep_local(self) -> None:
        """Put off the sum."""
        for number, gradient in self._common.items():
            if self.parameters[number].grad is None:
                self.parameters[number].grad = gradient.zero_()
        self._local.update(self._common)
        self._common.clear()

    def report(self) -> Report:
        if self._overlap:
            self._overlap.send_rest()
        present = [(number, self.parameters[number].grad) for number in self._local]
        return Report(
            [number for number, gradient in present if gradient is not None and not gradient.is_sparse],
            [number for number, gradient in present if gradient is not None and gradient.is_sparse],
            self._overlap.sent if self._overlap else 0,
            self._overlap.changed if self._overlap else set(),
        )

    def sum(self, reports: list[Report]) -> None:
        """Sum every gradient that any process reported."""
        sparse = {number for report in reports for number in report.sparse}
        dense = {number for report in reports for number in report.dense} - sparse
        if self.must_sum:
            for number in dense | sparse:
                parameter = self.parameters[number]
                if not self.counts_here(number) or parameter.grad is None:
                    parameter.grad = torch.zeros_like(parameter) if number in dense else None
            self._sum_dense(dense, done := self._finish_overlap(reports, sparse) | self._sum_compressed(dense))
            for number in sorted(sparse):
                self.parameters[number].grad = sum_sparse(self.team, self.parameters[number].grad)
            if self.averages:
                summed = (self.parameters[number].grad for number in done | sparse)
                internals.scale_each([each.detach() for each in summed if each is not None], 1 / self.team.size)
        for number in self._common.keys() - dense - sparse:
            self.parameters[number].grad = self._common[number]
        self._common.clear()
        self._local.clear()

    def _finish_overlap(self, reports: list[Report], sparse: set[int]) -> set[int]:
        overlap, self._overlap = self._overlap, None
        sent = max(report.buckets_sent for report in reports)
        if not sent:
            return set()
        stale = sparse.union(*(report.changed_after_sending for report in reports))
        return (overlap or Overlap(self.team, self.parameters, self._plan)).finish(sent, stale)

    def _sum_compressed(self, numbers: set[int]) -> set[int]:
        if self.compressor is None or not numbers:
            return set()
        gradients: Any = {number: self.parameters[number].grad for number in sorted(numbers)}
        with torch.no_grad():
            return self.compressor(self.team, gradients)

    def _sum_dense(self, numbers: set[int], done: set[int]) -> None:
        if not numbers or self.team.size == 1:
            return
        ordered = sorted(numbers, reverse=True)  # roughly the order in which backward reaches them
        if ordered != self._planned:
            positions = group_into_buckets(self.team, [self.parameters[number] for number in ordered])
            self._planned, self._plan = ordered, [[ordered[at] for at in bucket] for bucket in positions]
            self._can_overlap = None
        elif self._can_overlap is None:
            # A lone bucket is full only when backward is over.
            may_gain = self.compressor is None and len(self._plan) > 1
            self._can_overlap = may_gain and can_overlap(self.team, [self.parameters[number] for number in ordered])
        for planned in self._plan:
            gradients = [self.parameters[number].grad for number in planned if number not in done]
            if gradients:
                sum_as_one(self.team, gradients, self.averages)  # type: ignore[arg-type]

    def note_gradient(self, number: int) -> None:
        if number in self.sharded:
            return
        self._local.add(number)
        if self._overlap is not None:
            self._overlap.note(number)

    def reached_by(self, backward: Callable[[], None]) -> list[int]:
        reached: list[int] = []
        with self.listening(reached.append):
            backward()
        return reached

    @contextmanager
    def listening(self, on_gradient: Callable[[int], None]) -> Iterator[None]:
        before, self.listener.on_gradient = self.listener.on_gradient, on_gradient
        try:
            yield
        except RuntimeError as error:
            if self.has_fsdp and "storage of size 0" in str(error):
                raise PacelineError(f"Backward needs weights that are not gathered. {THROUGH_THE_OUTPUT}") from error
            raise
        finally:
            self.listener.on_gradient = before
        for check in chain.from_iterable(self.checks.values()):
            check()


def add_into(total: Tensor, part: Tensor, factor: float = 1.0) -> Tensor:
    """`total + factor * part`, in place where the layouts allow."""
    dense_total = total.to_dense() if total.is_sparse and not part.is_sparse else total
    return dense_total.add_(part, alpha=factor)


def sum_sparse(team: Team, own: Tensor | None) -> Tensor:
    own = own.coalesce() if own is not None and own.is_sparse else own
    parts = [part for part in exchange_values(team, "a sparse gradient", lambda: own) if part is not None]
    total: Tensor = parts[0].clone()
    for part in parts[1:]:
        total = add_into(total, part)
    return total


def _describe(parameter: Tensor) -> str:
    if is_left_alone(parameter) and not hasattr(parameter, "__tensor_flatten__"):
        return f"{nested.describe(parameter)}, offloaded, beginning {parameter.detach().flatten()[:4].tolist()}"
    return nested.describe(parameter) + " without values" * parameter.is_meta
