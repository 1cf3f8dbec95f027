"""Finding terms that tie a batch's samples together, so that no weights make their shares add up."""

import math
from collections.abc import Iterator
from functools import cache

from torch.autograd.graph import Node

from paceline.config.internals import output_shape, saved
from paceline.training.provenance import has_samples
from paceline.training.terms import Term, chain, is_additive_norm, kind_of_reduction

BENDS = "is a nonlinear function of a total over samples, as mse.sqrt(), a norm or a Dice ratio is"
COMPARES = "compares the samples of this process with each other, as a contrastive loss does"

# Clamps are left out: most only guard against a value that never comes.
_BENDING = {"Sqrt", "Rsqrt", "Pow", "Reciprocal", "Exp", "Expm1", "Log", "Log1P", "Log2", "Log10", "Tanh", "Sigmoid"}
_BENT_TOTALS = {"LinalgVectorNorm", "Norm", "Dist", "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp"}
_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution", "Embedding", "CompiledFunction"}
_DEEPEST = 32
_MOST_VIEWS = 8  # of one sample, or hard negatives for it
_BEYOND_CHANCE = 8  # so many samples of a classifier hardly ever have a class each


def is_nonlinear(term: Term, share: int | None) -> bool:
    @cache
    def degree(node: Node | None, depth: int) -> int:
        """In the totals over samples: 0 if it has none, 1 if it is linear in them, and otherwise more."""
        if node is None or depth > _DEEPEST or output_shape(node) != ():
            return 0
        name, edges = _operation(node), node.next_functions
        is_additive = kind_of_reduction(node) or is_additive_norm(node)
        if is_additive_norm(node) or any(child and output_shape(child, output) != () for child, output in edges):
            if not (is_additive or name in _BENT_TOTALS) or _is_of_one_sample(node) or not has_samples(node, share):
                return 0
            return 1 if is_additive else 2
        degrees = [degree(child, depth + 1) for child, _ in edges]
        if name in ("Mul", "Div"):
            return degrees[0] + sum(degrees[1:]) * (2 if name == "Div" else 1)
        return max(degrees, default=0) * (2 if name in _BENDING else 1)

    try:
        return degree(term.node, 0) > 1
    finally:
        degree.cache_clear()  # it refers to itself, and would keep the graph until the next collection


def compares_samples(term: Term, share: int) -> bool:
    """Whether each sample is to pick one of its own from the products of this process's embeddings."""
    if term.node.name() != "NllLossBackward0" or share < 2:
        return False
    product = next((node for node in _scores(term.node) if _operation(node) in _LAYERS), None)
    if product is None or _operation(product) not in ("Mm", "Bmm"):
        return False
    *batches, rows, columns = output_shape(product)
    if batches not in ([], [1]) or any(size % share or size > _MOST_VIEWS * share for size in (rows, columns)):
        return False
    sides = [child for child, _ in product.next_functions if child]
    if len(sides) < 2 and not rows == columns >= _BEYOND_CHANCE:  # detached keys look like fixed classes
        return False
    targets = saved(term.node, "target")
    return all(has_samples(side, share) for side in sides) and len(targets.unique()) == len(targets)


def _scores(node: Node) -> Iterator[Node]:
    """The operations that made a loss's input, past any temperature."""
    below: Node | None = node
    for _ in range(_DEEPEST):
        inputs = below.next_functions if below else ()
        below = next((child for child, output in inputs if child and math.prod(output_shape(child, output)) > 1), None)
        if below:
            yield below


def _is_of_one_sample(total: Node) -> bool:
    return any(_operation(node) in ("Select", "Unbind") and saved(node, "dim") == 0 for node in chain(total))


def _operation(node: Node) -> str:
    return node.name().partition("Backward")[0].rpartition("::")[2]
