"""One process's loss: what it tells the others about itself, and its backward under the weights decided."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.config.kinds import one_of
from paceline.data.loops import Loops
from paceline.tensors.sharded import is_sharded
from paceline.training.coupling import BENDS, COMPARES, compares_samples, is_nonlinear
from paceline.training.provenance import Provenance, trace
from paceline.training.terms import Term, read_terms, softmax_under
from paceline.training.weighting import Facts, TermFacts

_REDUCTIONS = one_of("mean", "sum")


class Loss:
    def __init__(self, value: Any, count: Any, reduction: str | None, gradient: Tensor | None) -> None:
        if not isinstance(value, Tensor):
            raise PacelineError(f"backward needs the loss as a tensor, but got {type(value).__name__}.")
        if is_sharded(value):
            raise PacelineError(
                "The loss is made from a split model's weights themselves, of which each process has only a part. "
                "For a penalty on them, use the optimizer's weight_decay."
            )
        if gradient is not None:
            value = value * gradient if value.numel() == 1 else (value * gradient).sum()
        if value.numel() != 1 or not value.is_floating_point():
            raise PacelineError(
                f"backward needs one real number, but the loss is {value.dtype} of shape {tuple(value.shape)}. "
                "Take its mean() or sum()."
            )
        if not value.requires_grad:
            raise PacelineError(
                "The loss does not require gradients. Was it detached, made under no_grad, or is the model frozen?"
            )
        self.value: Tensor = value
        self.terms: list[Term] = []
        self.is_real = True
        self._count = None if count is None else read_count(count)
        self._given = read_given(count, reduction)

    def facts(self, loops: Loops, rank: int, may_be_gathered: bool) -> Facts:
        share = loops.take_share_of_loss()
        self.is_real = loops.is_real(share)
        samples, held = (None, None) if share is None else (share.sizes[rank], share.held[rank])
        return self.facts_of(samples, held, loops, may_be_gathered)

    def facts_of(self, samples: int | None, held: int | None, loops: Loops, may_be_gathered: bool) -> Facts:
        if self._given is not None:
            return Facts(samples, [], self._given, self._count)
        self.terms = read_terms(self.value, held)
        softmaxes: dict[Any, int] = {}
        facts = []
        for position, term in enumerate(self.terms):
            # A mean is weighted alike wherever it comes from, so a lone one need not be traced.
            matters = may_be_gathered or term.reduction.kind == "sum" or len(self.terms) > 1
            provenance = trace(term.node, held, lambda t: loops.origin(t) is not None) if matters else Provenance()
            may_bend = term.reduction.kind == "other" and provenance.is_local
            coupling = BENDS if may_bend and is_nonlinear(term, held) else None
            # Later, a short last batch could by chance have as many samples as there are classes.
            if loops.trainings <= 1 and held and compares_samples(term, held):
                coupling = COMPARES
            softmax = softmax_under(term) if len(self.terms) > 1 else None
            twin = position if softmax is None else softmaxes.setdefault(softmax, position)
            facts.append(TermFacts(term.scaling, term.reduction, provenance, twin, coupling))
        return Facts(samples, facts)

    def backward(self, weights: Sequence[float | None], runs_hooks: bool = False, **options: Any) -> None:
        """Differentiate each term times its weight. A term whose weight is None is left for another pass.

        `runs_hooks` is for FSDP, which gathers a model's weights in a hook on its output, and that may be the loss.
        """
        first = weights[0]
        if first and all(weight == first for weight in weights):
            self.value.backward(torch.full_like(self.value, first), **options)
            return
        # Starting below the loss's own arithmetic keeps a share with a count of zero from giving 0 / 0.
        terms = self.terms or read_terms(self.value, None)
        if len(weights) != len(terms):  # a weight for the whole loss, or filler whose loss has another form
            weights = [0.0] * len(terms)
        chosen = [(term, weight) for term, weight in zip(terms, weights, strict=True) if weight is not None]
        roots: list[Any] = [GradientEdge(term.node, term.output) for term, _ in chosen]
        gradients = [
            internals.output_filled(t.node, t.output, weight and weight * t.scaling.factor) for t, weight in chosen
        ]
        top = self.value.grad_fn
        with ExitStack() as stack:
            if runs_hooks and top is not None and all(term.node is not top for term in terms):
                stack.enter_context(top.register_hook(lambda onward, _: (None,) * len(onward)))  # passes nothing on
                roots.append(self.value)
                gradients.append(torch.zeros_like(self.value))
            torch.autograd.backward(roots, gradients, **options)


def read_given(count: Any, reduction: str | None) -> str | None:
    """Which argument says how the loss was reduced, if one does."""
    given = None if reduction is None else f"reduction={_REDUCTIONS.read(reduction, 'reduction')!r}"
    if count is not None and given == "reduction='sum'":
        raise PacelineError("count= says that the loss is a mean, and reduction='sum' that it is not.")
    return given if count is None else "count="


def read_count(count: Any) -> float:
    try:
        number = float(count.detach() if isinstance(count, Tensor) else count)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise PacelineError(f"count is {count!r}, but must be one number, 0 or more: the items in this process's mean.")
    return number
