"""Building a model without memory for its weights, which are loaded once it has been sharded."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from paceline.config import internals
from paceline.config.errors import PacelineError

_UNFILLED = "_paceline_unfilled"


def init_empty_weights(include_buffers: bool = False) -> AbstractContextManager[None]:
    """Parameters that are made in this context have a shape but no values: they are on the meta device."""
    return init_on("meta", include_buffers)


@contextmanager
def init_on(where: Any, include_buffers: bool) -> Iterator[None]:
    device = torch.empty(0, device=where).device
    made = WeakIdKeyDictionary()  # one parameter may be given to several layers

    def emptied(_: nn.Module, __: str, parameter: Any) -> Any:
        if parameter is None or parameter.device == device:  # one that is being tied must stay the same object
            return None
        if parameter not in made:
            made[parameter] = nn.Parameter(parameter.detach().to(device), parameter.requires_grad)
            vars(made[parameter]).update(vars(parameter))
        return made[parameter]

    with device if include_buffers else nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield


def require_loadable(model: nn.Module) -> None:
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta and name not in internals.saved_buffer_names(module):
                raise PacelineError(
                    f"{f'{path}.{name}'.lstrip('.')} is on the meta device, and is a buffer that no checkpoint holds. "
                    "Build the model under init_empty_weights(), which leaves buffers alone."
                )


def allocate(model: nn.Module, device_of: Callable[[Tensor], torch.device]) -> bool:
    """Give memory to what has none, and say if anything had. The model then refuses to run until it is loaded."""
    empty = {name: each for name, each in (*model.named_parameters(), *model.named_buffers()) if each.is_meta}
    if empty:
        with refilling(model):
            for tensor in empty.values():
                take_values(tensor, torch.empty_like(tensor, device=device_of(tensor), requires_grad=False))
        _Unfilled(model, next(iter(empty)))
    return bool(empty)


def take_values(tensor: Tensor, values: Tensor) -> None:
    """It stays the same object, so that ties and optimizers keep it."""
    if type(tensor) in (Tensor, nn.Parameter) and type(values) is Tensor and not (tensor.is_meta or values.is_meta):
        tensor.data = values
        return
    new = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values.detach()
    if type(tensor) in (Tensor, nn.Parameter) or type(new) is type(tensor):
        vars(new).update(vars(tensor) | vars(new))  # marks that libraries leave on their parameters
    tensor.grad = None
    try:
        torch.utils.swap_tensors(tensor, new)
    except RuntimeError as error:
        raise PacelineError(
            "A weight cannot be replaced while an earlier output's graph holds it. Drop that."
        ) from error


@contextmanager
def refilling(model: nn.Module) -> Iterator[None]:
    """Around `take_values`, which nothing else may refer to the tensor during."""
    for attributes in map(vars, model.modules()):  # the older `weight_norm` keeps a graph
        attributes.update({k: each.detach() for k, each in attributes.items() if getattr(each, "grad_fn", None)})
    with ExitStack() as stack:
        for module in (each for each in model.modules() if isinstance(each, nn.RNNBase)):
            stack.enter_context(internals.without_weak_references(module))
        yield


def note_filled(model: nn.Module) -> None:
    if unfilled := vars(model).pop(_UNFILLED, None):
        for hook in unfilled.hooks:
            hook.remove()


def require_filled(model: nn.Module) -> None:
    if unfilled := vars(model).get(_UNFILLED):
        unfilled.refuse()


class _Unfilled:
    def __init__(self, model: nn.Module, example: str) -> None:
        self._example = example
        vars(model)[_UNFILLED] = self
        self.hooks = [each.register_forward_pre_hook(self.refuse, prepend=True) for each in (model, *model.children())]
        model.register_load_state_dict_post_hook(self._note_load)

    def refuse(self, *_: object) -> None:
        raise PacelineError(
            f"{self._example} was on the meta device at prepare, and has no values yet. Call "
            "accelerator.load_model(model, folder), or load_state."
        )

    def _note_load(self, model: nn.Module, result: Any) -> None:
        if not result.missing_keys:
            note_filled(model)
