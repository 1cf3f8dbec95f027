"""Reading a loss from its autograd graph, as a sum of terms with constant factors."""

import math
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from paceline.config import internals
from paceline.config.internals import output_shape, saved

_UNCHANGING = {
    "ToCopyBackward0",
    "CloneBackward0",
    "AliasBackward0",
    "ViewBackward0",
    "UnsafeViewBackward0",
} | {
    internals.DEEPSPEED_HOOK_NODE,
    "UnsqueezeBackward0",
    "ExpandBackward0",
    *(f"SqueezeBackward{number}" for number in range(6)),
}
_REDUCTIONS = {"SumBackward0": "sum", "SumBackward1": "sum", "MeanBackward0": "mean", "MeanBackward1": "mean"}
_LOSS_REDUCTIONS = {1: "mean", 2: "sum"}  # the `reduction` that torch's loss functions save
_SELECTIONS = {"IndexBackward0", "MaskedSelectBackward0"}
_NEARBY = 8  # operations below a reduction that are searched for what it reduces


class Divisor(NamedTuple):
    """A Python number that terms are divided by. Those under one division have one `place`."""

    place: int
    number: float


class Scaling(NamedTuple):
    """What stands between a term and the loss."""

    by_numbers: float = 1.0
    by_tensors: float = 1.0
    divisors: tuple[Divisor, ...] = ()
    tensor_divisors: tuple[float, ...] = ()
    is_collected: bool = False
    """Stacked, or added to a running total, as a loop over samples would do."""

    @property
    def factor(self) -> float:
        """Zero where the loss divides by a count of zero, since nothing was summed there."""
        divisor = math.prod(each.number for each in self.divisors) * math.prod(self.tensor_divisors)
        return self.by_numbers * self.by_tensors / divisor if divisor else 0.0

    def times(self, factor: Tensor | float) -> "Scaling":
        if internals.was_python_number(factor):
            return self._replace(by_numbers=self.by_numbers * float(factor))
        return self._replace(by_tensors=self.by_tensors * float(factor))

    def over(self, divisor: Tensor | float, place: int) -> "Scaling":
        if internals.was_python_number(divisor):
            return self._replace(divisors=(*self.divisors, Divisor(place, float(divisor))))
        return self._replace(tensor_divisors=(*self.tensor_divisors, float(divisor)))


class Reduction(NamedTuple):
    """How a term was made from many values."""

    kind: str = "other"
    shape: tuple[int, ...] = ()
    tokens: float | None = None
    """A cross-entropy mean's unmasked targets."""
    is_selection: bool = False


class Term(NamedTuple):
    node: Node
    output: int
    scaling: Scaling
    reduction: Reduction


def read_terms(loss: Tensor, share: int | None) -> list[Term]:
    """`share` is the number of samples that this process ran, if that is known."""
    edge = get_gradient_edge(loss)
    terms, waiting = [], [(edge.node, edge.output_nr, Scaling())]
    place = 0
    while waiting:
        node, output, scaling = waiting.pop()
        place += 1
        operands = _operands(node, scaling, place)
        if operands is None:
            terms.append(Term(node, output, scaling, _reduction(node, share)))
        else:
            waiting += reversed(operands)
    return terms


def softmax_under(term: Term) -> Node | None:
    """Label smoothing makes two terms of one log-softmax."""
    return next((node for node in chain(term.node) if node.name() == "LogSoftmaxBackward0"), None)


def scalars_below(node: Node) -> Iterator[Node]:
    """From a loss down to its first term, and no further than single values reach."""
    return takewhile(lambda below: output_shape(below) == (), chain(node))


def kind_of_reduction(node: Node) -> str | None:
    return _REDUCTIONS.get(node.name()) or _LOSS_REDUCTIONS.get(saved(node, "reduction"))


def is_additive_norm(node: Node) -> bool:
    """A 1-norm, or the square of a 2-norm: a sum by another name."""
    power = saved(node, "exponent") if node.name() == "PowBackward0" else None
    norm, power = (node, 1) if power is None else (node.next_functions[0][0], power)
    return norm is not None and norm.name() == "LinalgVectorNormBackward0" and saved(norm, "ord") == power


def _operands(node: Node, scaling: Scaling, place: int) -> list[tuple[Node, int, Scaling]] | None:
    """The single values that this one is a linear combination of, or None if it is a term."""
    name, edges = node.name(), node.next_functions
    stack = edges[0][0] if name in _REDUCTIONS else None
    if stack and stack.name() in ("StackBackward0", "CatBackward0"):
        scaling = scaling._replace(is_collected=True)
        edges = stack.next_functions
        if output_shape(stack) != (len(edges),):
            return None
        scalings = [scaling.over(len(edges), place) if _REDUCTIONS[name] == "mean" else scaling] * len(edges)
    elif name in _REDUCTIONS and not _reduces_a_total(node):
        return None
    elif name in _UNCHANGING or name in _REDUCTIONS:
        scalings = [scaling]
    elif name.startswith(("AddBackward", "SubBackward")):
        if not all(child for child, _ in edges):
            scaling = scaling._replace(is_collected=True)
        scalings = [scaling, scaling.times((saved(node, "alpha") or 0) * (-1 if name[0] == "S" else 1))]
    elif name in ("NegBackward0", "RsubBackward1"):
        scalings = [scaling.times(-1 if name[0] == "N" else -saved(node, "alpha"))]
    elif name in ("MulBackward0", "MulBackward1") and sum(edge[0] is not None for edge in edges) == 1:
        scalings = [scaling.times(saved(node, "other" if edges[0][0] else "self"))] * 2
    elif name in ("DivBackward0", "DivBackward1") and not any(edge[0] for edge in edges[1:]):
        scalings = [scaling.over(saved(node, "other"), place)]
    else:
        return None
    return [(child, output, each) for (child, output), each in zip(edges, scalings, strict=False) if child]


def _reduces_a_total(node: Node) -> bool:
    """As `loss.mean()` does. A share of one sample can be a bare scalar too, but not one that was reduced."""
    child, output = node.next_functions[0]
    if child is None or output_shape(child, output) != ():
        return False
    for below in chain(child, _NEARBY * 4):
        if output_shape(below) != ():
            return False
        if kind_of_reduction(below):
            return True
    return False


def _reduction(node: Node, share: int | None) -> Reduction:
    if is_additive_norm(node) and (shape := _input_shape(node) or _input_shape(list(chain(node, 2))[-1])):
        return Reduction("sum", shape)
    kind = kind_of_reduction(node)
    if kind is None:
        return Reduction()
    shape = _input_shape(node)
    if kind == "mean" and node.name().startswith("NllLoss"):
        return Reduction(kind, shape, float(saved(node, "total_weight")))
    # In `x.mean(0).sum()` it is the inner operation that removes the batch.
    for below in chain(node, skip_first=True):
        if below.name() in _SELECTIONS:
            return Reduction(kind, shape, is_selection=True)
        if output_shape(below) != shape:
            break
        if below.name() in ("SumBackward1", "MeanBackward1"):
            inner = _input_shape(below)
            dims = [(dim - 2**64 * (dim >= 2**63)) % max(len(inner), 1) for dim in saved(below, "dim")]
            if inner and 0 in dims and share in (None, inner[0]):
                return Reduction(_REDUCTIONS[below.name()], inner)
    return Reduction(kind, shape)


def _input_shape(node: Node) -> tuple[int, ...]:
    return next(output_shape(child, output) for child, output in node.next_functions if child)


def chain(node: Node, length: int = _NEARBY, skip_first: bool = False) -> Iterator[Node]:
    """The node, its first differentiable input, that one's, and so on."""
    below: Node | None = node
    for depth in range(length):
        if below is None:
            return
        if depth or not skip_first:
            yield below
        below = next((child for child, _ in below.next_functions if child), None)
