"""What is known of torch's optimizers."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, optim

ELEMENTWISE = {
    *(optim.Adadelta, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW, optim.ASGD),
    *(optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
}
"""Each element's update depends on no other element, so any part of a weight can be stepped as if it were one."""


def parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def keys_in(state: Mapping[str, Any]) -> list[Any]:
    """What an optimizer's `state_dict` calls each of its parameters, in their order."""
    return [key for group in state.get("param_groups", ()) for key in group["params"]]


def is_torchs_own(optimizer: optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")
