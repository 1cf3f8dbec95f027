"""Finding a term that bends a total over samples, as `mse.sqrt()` does. No weights make such shares add up."""

from collections.abc import Callable
from functools import cache

from torch.autograd.graph import Node

from paceline.config.internals import output_shape
from paceline.training.terms import kind_of_reduction

_BENDING = {
    *("Sqrt", "Rsqrt", "Pow", "Reciprocal", "Exp", "Expm1", "Log", "Log1P", "Log2", "Log10", "Tanh", "Sigmoid"),
    *("Softplus", "Abs", "Relu", "Clamp", "ClampMin", "ClampMax", "Maximum", "Minimum"),
}
_BENT_TOTALS = {"LinalgVectorNorm", "Norm", "Dist", "Std", "Var", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp"}
_DEEPEST = 32


def is_nonlinear(root: Node, is_local: Callable[[Node], bool]) -> bool:
    """`is_local` tells whether a total is one of this process's samples."""

    @cache
    def degree(node: Node | None, depth: int) -> int:
        """In the totals: 0 if it has none, 1 if it is linear in them, and otherwise more."""
        if node is None or depth > _DEEPEST or output_shape(node) != ():
            return 0
        name, edges = node.name().partition("Backward")[0], node.next_functions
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
