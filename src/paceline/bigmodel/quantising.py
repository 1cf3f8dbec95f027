"""int8 and int4 weights for linear layers, through torchao."""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from paceline.bigmodel.estimating import INT4_GROUP
from paceline.config import kinds
from paceline.config.errors import PacelineError
from paceline.parallel.blocks import uses

KINDS = kinds.one_of("int8", "int4")
_ROWS = 16


def choose(model: Any, kind: str | None) -> set[str]:
    """The names of the weights to quantise. A language model's output layer is left, since it is the most sensitive."""
    if kind is None:
        return set()
    if not find_spec("torchao"):
        raise PacelineError("quantization needs torchao. Run: pip install 'paceline[quantization]'")
    is_int4, counts = KINDS.read(kind, "quantization") == "int4", uses(model)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    chosen = {
        f"{path}.weight".lstrip(".")
        for path, each in model.named_modules()
        if type(each) is nn.Linear and each is not head and counts[id(each.weight)] == 1
        if not (is_int4 and (each.in_features % INT4_GROUP or each.out_features % _ROWS))
    }
    if not chosen:
        sizes = f", with a multiple of {INT4_GROUP} inputs and of {_ROWS} outputs" * is_int4
        raise PacelineError(f"quantization finds no nn.Linear in the model{sizes}.")
    return chosen


def size_of(weight: Tensor, kind: str) -> int:
    """With scales of at most four bytes."""
    return (
        weight.numel() + 5 * len(weight)
        if kinds.word(kind) == "int8"
        else weight.numel() * (INT4_GROUP + 16) // (2 * INT4_GROUP)
    )


def quantise(weight: Tensor, kind: str) -> Tensor:
    """The packing is that of the weight's device."""
    torchao = import_module("torchao.quantization")
    if kinds.word(kind) == "int8":
        config = torchao.Int8WeightOnlyConfig(set_inductor_config=False)
    elif weight.is_cpu:
        kind_on_cpu = import_module("torchao.prototype.quantization.int4").PrototypeInt4WeightOnlyConfig
        config = kind_on_cpu(INT4_GROUP, set_inductor_config=False)
    elif weight.dtype == torch.bfloat16:
        config = torchao.Int4WeightOnlyConfig(
            INT4_GROUP, set_inductor_config=False, int4_packing_format="tile_packed_to_4d"
        )
    else:
        raise PacelineError("On a GPU, quantization='int4' needs dtype='bfloat16'.")
    layer = nn.Linear(*reversed(weight.shape), bias=False, device="meta")  # type: ignore[arg-type, misc]
    layer.weight = nn.Parameter(weight, requires_grad=False)
    torchao.quantize_(layer, config)
    return layer.weight


def map_plain(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """Apply `function` to a tensor, or to each of those that a quantised one is made of."""
    if not is_quantised(tensor):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    parts = {name: map_plain(function, getattr(tensor, name)) for name in names}
    return type(tensor).__tensor_unflatten__(parts, context, tensor.shape, tensor.stride())  # type: ignore[no-any-return]


def plain_parts(tensor: Any) -> list[Tensor]:
    """In the order of `map_plain`."""
    if not is_quantised(tensor):
        return [tensor]
    return [each for name in tensor.__tensor_flatten__()[0] for each in plain_parts(getattr(tensor, name))]


def is_quantised(tensor: Any) -> bool:
    return type(tensor).__module__.startswith("torchao.")
