"""Telling whether a term of the loss comes from this process's samples, or is the same on every process.

The graph does not record data, only that some operand was constant. So this looks for what data does and a
penalty on the weights does not: pass through many operations, or change a tensor's shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from paceline.config import internals
from paceline.config.internals import output_shape
from paceline.runtime import differentiable
from paceline.tensors.fingerprint import fingerprint
from paceline.tensors.sharded import is_sharded

_DEEPEST_PENALTY = 24
_PRODUCTS = ("Mm", "Bmm", "Addmm", "Convolution")
_LOOKUPS = ("Embedding", "Index", "Gather", "Take", "MaskedSelect", "NllLoss")


class Provenance(NamedTuple):
    is_local: bool = True
    """Taken to be from this process's samples. If not, the other fields are evidence to compare."""
    is_gathered: bool = False
    is_reshaped_by_constant: bool = False
    constants: int = 0
    """A fingerprint of the values that the constants gave rise to."""


def trace(root: Node, share: int | None, is_from_batch: Callable[[Tensor], bool]) -> Provenance:
    nodes, is_gathered = _graph(root)
    if nodes is None:
        return Provenance()
    if any(_is_released(getattr(node, "variable", None)) for node in nodes):  # what they saved may be gone too
        return Provenance(any(map(_takes_in_data, nodes)), is_gathered)
    is_reshaped = has_constants = False
    values: list[Tensor] = []
    for node in nodes:
        kept = [tensor for tensor in internals.saved_tensors(node) if not internals.was_python_number(tensor)]
        if any(map(is_from_batch, kept)) or any(map(_is_released, kept)):
            return Provenance()
        values += [tensor for tensor in kept if not (tensor.is_leaf and tensor.requires_grad)]
        edges = node.next_functions
        if any(child is None for child, _ in edges) or not all(tensor.requires_grad for tensor in kept):
            has_constants = True
            shape = output_shape(node)
            if shape and any(child and output_shape(child, output) != shape for child, output in edges):
                is_reshaped = True
                if not is_gathered and (share is None or share in shape):
                    return Provenance()
    return Provenance(False, is_gathered, is_reshaped, fingerprint(values) if has_constants else 0)


def has_samples(root: Node, share: int | None) -> bool:
    """Whether the graph's form alone shows that this process's samples went in, and not by a gather."""
    nodes, is_gathered = _graph(root)
    if nodes is None or is_gathered:
        return not is_gathered
    shapes = (output_shape(node) for node in nodes if _takes_in_data(node))
    return any(size % (share or 1) == 0 for shape in shapes for size in shape)


def _graph(root: Node) -> tuple[list[Node] | None, bool]:
    """Its nodes above any gather, or None if it is deeper than a penalty's, and whether there is a gather."""
    nodes, frontier = {root: None}, [root]
    is_gathered = False
    for _ in range(_DEEPEST_PENALTY):
        children = {child: None for node in frontier for child, _ in node.next_functions if child}
        frontier = [node for node in children if node not in nodes and node.name() != differentiable.NODE_NAME]
        is_gathered = is_gathered or any(node.name() == differentiable.NODE_NAME for node in children)
        nodes.update(dict.fromkeys(frontier))
        if not frontier:
            return list(nodes), is_gathered
    return None, is_gathered


def _takes_in_data(node: Node) -> bool:
    """Whether it is an input, looks something up, or has a constant in a product or in a change of shape."""
    if hasattr(node, "variable"):
        return not isinstance(node.variable, nn.Parameter)
    name, edges = node.name(), node.next_functions
    if all(child for child, _ in edges) or name.startswith(_LOOKUPS):
        return name.startswith(_LOOKUPS)
    return name.startswith(_PRODUCTS) or any(
        child and output_shape(child, at) != output_shape(node) for child, at in edges
    )


def _is_released(tensor: Tensor | None) -> bool:
    """A split model's weights are used only in its forward, and FSDP takes their memory away after it."""
    if tensor is None or tensor.layout != torch.strided:
        return False
    return is_sharded(tensor) or (tensor.numel() > 0 and tensor.untyped_storage().size() == 0)


def is_replicated(sides: list[Provenance]) -> bool:
    """From the evidence of every process that has real samples."""
    first = sides[0]
    if first.is_local or any(side != first for side in sides):
        return False
    return first.is_gathered or len(sides) > 1 or not first.is_reshaped_by_constant
