"""Deciding how much each process's part of each term counts, so that the parts add up to the one-process loss.

Every process runs this on every process's facts, and so reaches the same decision or the same error.
"""

import math
import pickle
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from paceline.config.errors import PacelineError, require_same
from paceline.training.provenance import Provenance, is_replicated
from paceline.training.terms import Reduction, Scaling

SUMS = -1
"""The group of terms that are not divided by any count."""

_SAY_WHICH = (
    "Say what the loss is: backward(loss, count=n) for a mean over n items on this process, "
    "reduction='mean' for a mean over its samples, or reduction='sum'."
)


class CouplingError(PacelineError):
    pass


class TermFacts(NamedTuple):
    scaling: Scaling
    reduction: Reduction
    provenance: Provenance
    twin: int
    """The first term with the same log-softmax."""
    coupling: str | None
    """How it ties the samples together, if it does."""


class Facts(NamedTuple):
    """One process's loss."""

    samples: int | None
    """The real samples in its share, if a prepared loader is running."""
    terms: list[TermFacts]
    given: str | None = None
    given_count: float | None = None


class Weight(NamedTuple):
    """A term's count on each process. Terms in one `group` keep their proportions from batch to batch."""

    counts: tuple[float, ...]
    group: int

    @property
    def total(self) -> float:
        return 1.0 if self.group == SUMS else sum(self.counts)

    def on(self, rank: int) -> float:
        return self.counts[rank] / self.total if self.total else 0.0


class Decision(NamedTuple):
    weights: list[Weight]
    """One for each term, or a single one for the whole loss."""
    samples: float
    is_loop_over_samples: bool

    @property
    def totals(self) -> dict[int, float]:
        """For each group, the count of its first term."""
        return {weight.group: weight.total for weight in reversed(self.weights)}


class Decider:
    """Most steps are like the one before, so it keeps what it last packed and decided."""

    def __init__(self) -> None:
        self.usual_term_counts: set[int] = set()
        self.has_filler = False
        """On any process, at the last decision."""
        self._packed: tuple[Facts, bytes] | None = None
        self._decided: tuple[object, Decision] | None = None

    def pack(self, facts: Facts) -> bytes:
        if self._packed is None or self._packed[0] != facts:
            self._packed = facts, pickle.dumps(facts)
        return self._packed[1]

    def decide(self, packed: Sequence[bytes]) -> Decision:
        usual = frozenset(self.usual_term_counts)
        if self._decided is None or self._decided[0] != (packed, usual):
            facts = list(map(pickle.loads, packed))
            self._decided = (packed, usual), decide(facts, usual)
            self.has_filler = any(each.samples == 0 for each in facts)
        decision = self._decided[1]
        if not decision.is_loop_over_samples:
            self.usual_term_counts.add(len(decision.weights))
        return decision


class RunningMean:
    """Weights micro-batches by their counts. Until the total is known, the first one's stands in for the usual."""

    def __init__(self, group: int, parts: int) -> None:
        self.group, self._parts = group, parts
        self._expected = self._total = 0.0

    def add(self, decision: Decision) -> float:
        """The weight of one more micro-batch."""
        total = decision.totals.get(self.group, 0.0)
        self._total += total
        self._expected = self._expected or total * (1 if self.group == SUMS else self._parts)
        return total and total / self._expected

    @property
    def factor(self) -> float:
        """What the sum of the weighted gradients still needs."""
        return 1.0 if self.group == SUMS or not self._total else self._expected / self._total


def loop_in_doubt() -> PacelineError:
    return PacelineError(
        "The loss averages as many terms as the share has samples, which may or may not be chance. If there is a "
        "term for each sample, pass reduction='mean' to backward. If not, write it as (a + b + ...) / n."
    )


def decide(facts: list[Facts], usual_term_counts: Collection[int]) -> Decision:
    """`usual_term_counts` are those of earlier losses that were no loop over samples."""
    real = {rank: each for rank, each in enumerate(facts) if each.samples != 0} or dict(enumerate(facts))
    judge = _Judge(real, len(facts))
    looped = judge.loop_over_samples(usual_term_counts)
    return Decision([looped] if looped else judge.weights(), sum(judge.samples), looped is not None)


class _Judge:
    def __init__(self, real: Mapping[int, Facts], size: int) -> None:
        self._real, self._size = real, size
        self._shares = {rank: each.samples for rank, each in real.items()}
        has_loader = None not in self._shares.values()
        self.samples = self._spread({rank: (n or 0) if has_loader else 1 for rank, n in self._shares.items()})
        self._ones = self._spread(dict.fromkeys(real, 1.0))
        self._counting_divisors: set[int] = set()

    def weights(self) -> list[Weight]:
        real = self._real
        first = next(iter(real.values()))
        if any(each.given for each in real.values()):
            given = {rank: each.given or "neither count= nor reduction=" for rank, each in real.items()}
            require_same("the arguments of backward", given, "Pass the same ones on every process.")
            if first.given == "count=":
                return [Weight(self._spread({rank: each.given_count or 0 for rank, each in real.items()}), 0)]
            return [self._whole(first.given == "reduction='mean'")]
        require_same("the number of terms in the loss", {r: len(each.terms) for r, each in real.items()}, _SAY_WHICH)
        columns = [{rank: each.terms[at] for rank, each in real.items()} for at in range(len(first.terms))]
        weights: list[Weight | None] = []
        by_samples = None
        for position, column in enumerate(columns):
            weight = self._weigh(column, position)
            if weight is not None and weight.group != SUMS:
                twin = weights[at] if (at := column[min(column)].twin) < position else None
                if twin is not None and twin.group != SUMS and twin.counts == weight.counts:
                    weight = twin
                elif self._follows_samples(column):
                    by_samples = position if by_samples is None else by_samples
                    weight = weight._replace(group=by_samples)
            weights.append(weight)
        self._check_divisors(first.terms, weights)
        # A term of the parameters alone counts once under any weights that add up to one.
        means = (weight for weight in weights if weight is not None and weight.group != SUMS)
        once = next(means, None) or Weight(self.samples, len(weights))
        return [weight or once for weight in weights]

    def _weigh(self, column: Mapping[int, TermFacts], position: int) -> Weight | None:
        """None for a term that depends on the parameters alone."""
        terms = list(column.values())
        replicated = is_replicated([term.provenance for term in terms])
        if replicated and not terms[0].provenance.is_gathered:
            same = all(term.scaling.factor == terms[0].scaling.factor for term in terms)
            if same or any(term.scaling.by_tensors != 1 for term in terms):
                return None
        # Where each has one sample, a total may be within that sample.
        if self._size > 1 and all(term.coupling for term in terms) and set(self._shares.values()) != {1}:
            raise CouplingError(
                f"Term {position + 1} of the loss {terms[0].coupling}, so the losses of the shares do not add up to "
                "the batch's. Compute it from accelerator.gather(x, grad=True), or pass reduction='mean' or "
                "'sum' to take that of the shares' losses."
            )
        kinds = {rank: term.reduction.kind for rank, term in column.items()}
        if set(kinds.values()) == {"mean", "other"}:  # one sample needs no reducing
            return Weight(self.samples, position)
        require_same(f"how term {position + 1} of the loss is reduced", kinds, _SAY_WHICH)
        kind = terms[0].reduction.kind
        counts = self._counts_of_sum(column, replicated) if kind == "sum" else self._counts_of_mean(column)
        each = 1 / len(terms) if replicated and kind != "other" else 1.0
        if counts is None:
            return Weight(tuple(one * each for one in self._ones), SUMS)
        return Weight(self._spread({rank: count * each for rank, count in counts.items()}), position)

    def _counts_of_mean(self, column: Mapping[int, TermFacts]) -> dict[int, float]:
        counts = {}
        for rank, (scaling, reduction, *_) in column.items():
            if reduction.kind == "other":
                counts[rank] = self.samples[rank]
            else:
                count = math.prod(reduction.shape) if reduction.tokens is None else reduction.tokens
                counts[rank] = count * abs(math.prod(scaling.tensor_divisors))
        if next(iter(column.values())).reduction.kind == "mean":
            self._require_same_factor({r: (t.scaling.by_numbers, _numbers(t)) for r, t in column.items()})
        return counts

    def _counts_of_sum(self, column: Mapping[int, TermFacts], replicated: bool) -> dict[int, float] | None:
        """What a sum is divided by, if that makes it a mean."""
        scalings = {rank: term.scaling for rank, term in column.items()}
        if all(scaling.tensor_divisors for scaling in scalings.values()):
            return {rank: abs(math.prod(scaling.tensor_divisors)) for rank, scaling in scalings.items()}
        sizes = {rank: self._sizes(rank, term, replicated) for rank, term in column.items()}
        for divisors in zip(*(scaling.divisors for scaling in scalings.values()), strict=False):
            numbers = {rank: divisor.number for rank, divisor in zip(column, divisors, strict=True)}
            if all(number in sizes[rank] for rank, number in numbers.items()):
                self._counting_divisors.add(divisors[0].place)
                return numbers
        for term in column.values():
            if term.scaling.divisors or term.scaling.tensor_divisors:
                raise PacelineError(
                    f"The loss divides a sum of {math.prod(term.reduction.shape)} values by "
                    f"{math.prod(_numbers(term)):g}, which could be a count or a constant. {_SAY_WHICH}"
                )
        # `1 / n * sum` is a mean, but nobody who types 0.5 or 0.01 means the size of a share.
        factors = {rank: abs(scaling.by_numbers) for rank, scaling in scalings.items()}
        typed = len(set(factors.values())) == 1 and all(float(f"{f:.2g}") == f for f in factors.values())
        inverses = {rank: round(1 / factor, 6) if factor else 0 for rank, factor in factors.items()}
        if not typed and all(inverse in sizes[rank] for rank, inverse in inverses.items()):
            return inverses
        self._require_same_factor({rank: scaling.factor for rank, scaling in scalings.items()})
        return None

    def _sizes(self, rank: int, term: TermFacts, replicated: bool) -> set[float]:
        """The numbers that, dividing this sum, would make it a mean."""
        shape, share = term.reduction.shape, self._shares[rank]
        if share is not None and replicated:
            share = int(sum(self.samples))
        rows = [rows for rows in shape[:1] if not share or rows % share == 0]
        return {math.prod(shape), *rows, *([share] if share else [])}

    def loop_over_samples(self, usual_term_counts: Collection[int]) -> Weight | None:
        """Recognise `sum(loss_of(sample) for sample in batch) / len(batch)`, with or without the division."""
        real = self._real.values()
        if any(len(each.terms) != each.samples for each in real):
            return None
        terms = [(term, each.samples or 1) for each in real for term in each.terms]
        is_mean = all(share in _numbers(term) for term, share in terms)
        if not is_mean and any(term.scaling.divisors or not term.provenance.is_local for term, _ in terms):
            return None
        if len(set(self._shares.values())) > 1:
            return self._whole(is_mean)
        # With equal shares it may be chance that the terms are as many as the samples.
        share, reductions = terms[0][1], [term.reduction for term, _ in terms]
        if share in usual_term_counts or not all(each.terms[0].scaling.is_collected for each in real):
            return None
        if len({(each.kind, each.tokens is None, len(each.shape)) for each in reductions}) > 1:
            return None
        could_be_batches = [(each.shape[:1] or (1,))[0] % share == 0 or each.is_selection for each in reductions]
        if not is_mean:
            is_reduced = share > 2 and all(each.kind != "other" for each in reductions)
            return self._whole(False) if is_reduced and not any(could_be_batches) else None
        if any(each.kind == "sum" for each in reductions) and not all(term.provenance.is_local for term, _ in terms):
            return None
        is_in_doubt = share > 1 and all(could_be_batches) and reductions[0].kind == "mean"
        if is_in_doubt and len({tuple(term.reduction for term in each.terms) for each in real}) > 1:
            raise loop_in_doubt()
        return self._whole(True)

    def _follows_samples(self, column: Mapping[int, TermFacts]) -> bool:
        """Whether the term's count is sure to stay in proportion to the number of samples."""
        for rank, (scaling, reduction, *_) in column.items():
            if reduction.kind == "other":
                continue
            if reduction.tokens is not None or reduction.is_selection or scaling.tensor_divisors:
                return False
            if reduction.shape[:1] not in ((), (self._shares[rank],)):
                return False
        return True

    def _check_divisors(self, terms: list[TermFacts], weights: list[Weight | None]) -> None:
        for term, weight in zip(terms, weights, strict=True):
            is_batch_sum = weight is not None and term.reduction.kind == "sum"
            if not is_batch_sum and any(each.place in self._counting_divisors for each in term.scaling.divisors):
                raise PacelineError(
                    "The loss divides a penalty or a mean by this process's share of the batch, so it would grow "
                    "with the number of processes. Divide only the sum over samples by the share's size."
                )

    def _require_same_factor(self, factors: Mapping[int, object]) -> None:
        require_same("a constant factor in the loss", factors, f"Is it made from the share's size? {_SAY_WHICH}")

    def _whole(self, is_mean: bool) -> Weight:
        return Weight(self.samples, 0) if is_mean else Weight(self._ones, SUMS)

    def _spread(self, values: Mapping[int, float]) -> tuple[float, ...]:
        return tuple(values.get(rank, 0.0) for rank in range(self._size))


def _numbers(term: TermFacts) -> list[float]:
    return [divisor.number for divisor in term.scaling.divisors]
