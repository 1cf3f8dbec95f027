"""Matrix products in fp8, through torchao."""

from typing import Any

import torch
from torch import nn

from paceline.config import internals
from paceline.config.errors import PacelineError

_MULTIPLE = 16  # of both sizes of a weight, for the kernels


def require_torchao() -> None:
    try:
        import torchao.float8  # noqa: F401
    except ImportError as error:
        raise PacelineError(
            f"mixed_precision='fp8' needs torchao ({error}). Run: pip install 'paceline[fp8]'"
        ) from None


def convert(model: nn.Module, device: torch.device) -> None:
    """The first and last linear layers stay in bf16, since a model is most sensitive there."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    inner = [name for name, each in model.named_modules() if isinstance(each, nn.Linear)][1:-1]
    layers = {name: model.get_submodule(name) for name in inner}
    chosen = {name for name, layer in layers.items() if _fits(layer)}
    has_kernels = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)
    config = Float8LinearConfig(emulate=not has_kernels, pad_inner_dim=True)
    convert_to_float8_training(model, module_filter_fn=lambda _, name: name in chosen, config=config)
    for name in chosen:
        model.get_submodule(name).train(layers[name].training)


def _fits(layer: Any) -> bool:
    """torchao builds a new layer, which would lack anything that has been added to this one."""
    is_plain = (
        type(layer) is nn.Linear and not internals.has_hooks(layer) and set(layer.state_dict()) <= {"weight", "bias"}
    )
    return (
        is_plain and not list(layer.buffers()) and layer.in_features % _MULTIPLE == layer.out_features % _MULTIPLE == 0
    )
