"""Finding terms that tie a batch's samples together, so that no weights make their shares add up."""

from collections.abc import Callable
from functools import cache

from torch.autograd.graph import Node

from paceline.config.internals import output_shape
from paceline.runtime.differentiable import NODE_NAME
from paceline.training.terms import Term, chain, kind_of_reduction, softmax_under

BENDS = "is a nonlinear function of a total over samples, as mse.sqrt(), a norm or a Dice ratio is"
COMPARES = "compares the samples of this process with each other, as a contrastive loss does"

_BENDING = {
    *("Sqrt", "Rsqrt", "Pow", "Reciprocal", "Exp", "Expm1", "Log", "Log1P", "Log2", "Log10", "Tanh", "Sigmoid"),
    *("Softplus", "Abs", "Relu", "Clamp", "ClampMin", "ClampMax", "Maximum", "Minimum"),
}
_BENT_TOTALS = {"LinalgVectorNorm", "Norm", "Dist", "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp"}
_LAYERS = {"Addmm", "Mm", "Convolution", "Embedding", "NativeLayerNorm", "NativeBatchNorm", "CompiledFunction"}
_DEEPEST = 32
_MOST_VIEWS = 8  # of one sample, or hard negatives for it


def is_nonlinear(root: Node, is_local: Callable[[Node], bool]) -> bool:
    """`is_local` tells whether a total is one of this process's samples."""

    @cache
    def degree(node: Node | None, depth: int) -> int:
        """In the totals: 0 if it has none, 1 if it is linear in them, and otherwise more."""
        if node is None or depth > _DEEPEST or output_shape(node) != ():
            return 0
        name, edges = _operation(node), node.next_functions
        if any(child and output_shape(child, output) != () for child, output in edges):
            of_total = 2 if name in _BENT_TOTALS else int(kind_of_reduction(node) is not None)
            return of_total and of_total * is_local(node)
        degrees = [degree(child, depth + 1) for child, _ in edges]
        if name in ("Mul", "Div"):
            return degrees[0] + sum(degrees[1:]) * (2 if name == "Div" else 1)
        return max(degrees, default=0) * (2 if name in _BENDING else 1)

    try:
        return degree(root, 0) > 1
    finally:
        degree.cache_clear()  # it refers to itself, and would keep the graph until the next collection


def compares_samples(term: Term, share: int) -> bool:
    """Whether it is a softmax over the products of this process's embeddings with each other."""
    softmax = softmax_under(term)
    product = softmax and next((node for node in chain(softmax) if _operation(node) in _LAYERS), None)
    if not product or _operation(product) != "Mm" or share < 2:
        return False
    is_by_samples = all(size % share == 0 and size <= _MOST_VIEWS * share for size in output_shape(product))
    return is_by_samples and all(child and _is_own_embedding(child) for child, _ in product.next_functions)


def _is_own_embedding(node: Node) -> bool:
    """Neither a weight nor gathered."""
    for below in chain(node, _DEEPEST):
        if below.name() == NODE_NAME or _operation(below) in _LAYERS:
            return below.name() != NODE_NAME
    return False


def _operation(node: Node) -> str:
    return node.name().partition("Backward")[0].rpartition("::")[2]
