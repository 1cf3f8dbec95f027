"""Stand-ins for tensors whose values are on other processes, such as another stage of a pipeline.

They have a shape, a dtype and a device, but no memory. What is computed from one is a stand-in too, and reading it is
an error. So a model's own code can run on every stage, and can never go on with values that are not there.
"""

from typing import Any, Self

import torch
from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.tensors import nested

_STAGED = "_paceline_is_staged"


class Elsewhere(Tensor):
    like: Tensor
    origin: str
    """What it is, or was computed from."""

    REFUSAL = (
        "is on another stage of the pipeline. A block's weights can be used only in its own forward. Read them with "
        "accelerator.get_state_dict or save_state; for a penalty on them, use the optimizer's weight_decay."
    )
    __torch_function__ = internals.NO_TORCH_FUNCTION

    def __new__(cls, like: Tensor, device: torch.device | str, origin: str) -> Self:
        self: Self = internals.tensor_without_memory(cls, like, device)
        self.like, self.origin = like, origin
        return self

    @classmethod
    def __torch_dispatch__(cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first = next(each for each in nested.tensors((args, kwargs)) if isinstance(each, Elsewhere))
        if first.lends_only_its_form(operator.overloadpacket.__name__):
            return operator(torch.empty_like(first.like, device=first.device), *args[1:], **kwargs)
        written = internals.written_arguments(operator, args, kwargs)
        if not all(isinstance(each, Elsewhere) for each in nested.tensors(written)):
            raise first.refusal()
        forms, options = nested.map_tensors(_form, (args, kwargs | ({"device": "meta"} if "device" in kwargs else {})))
        with torch.inference_mode(first.is_inference()):  # a view must be of its base's kind
            try:
                result = operator(*forms, **options)
            except RuntimeError as error:  # it needs the values
                raise first.refusal() from error
            if written and isinstance(result, Tensor):
                return written[0]
            return nested.map_tensors(
                lambda like: cls(like, kwargs.get("device") or first.device, first.origin), result
            )

    def lends_only_its_form(self, operator: str) -> bool:
        return operator.startswith("new_")

    def refusal(self) -> PacelineError:
        return PacelineError(f"{self.origin} {self.REFUSAL}")

    def _refuse(self, *_: object, **__: object) -> Any:
        raise self.refusal()

    __reduce_ex__ = numpy = tolist = untyped_storage = _refuse

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"Elsewhere({self.origin}, {self.dtype} {tuple(self.shape)})"

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """As `model.half()` does."""
        self.like = _form(value)
        vars(Tensor.__base__)["data"].__set__(self, type(self)(self.like, self.device, self.origin))


class Awaited(Elsewhere):
    """The output of an earlier stage. Those that this stage needs are given their `value` as it begins."""

    value: Tensor | None = None

    REFUSAL = (
        "is on another stage of the pipeline. Only the arguments of a stage's first block are passed on to it. Choose "
        "blocks and split_points so that nothing else crosses between stages, such as a skip connection."
    )

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = nested.map_tensors(_arrived, (args, kwargs or {}))
        if not any(isinstance(each, Awaited) for each in nested.tensors((args, kwargs))):
            return function(*args, **kwargs)
        with internals.without_subclass_functions():
            return function(*args, **kwargs)

    def lends_only_its_form(self, operator: str) -> bool:
        return operator.endswith("_like") or super().lends_only_its_form(operator)


def is_elsewhere(value: Any) -> bool:
    return isinstance(value, Elsewhere)


def here(value: Any) -> Any:
    """`value` with no stand-in in it, or else an error."""

    def real(tensor: Tensor) -> Tensor:
        if isinstance(tensor := _arrived(tensor), Elsewhere):
            raise tensor.refusal()
        return tensor

    return nested.map_tensors(real, value)


def outline(tensor: Tensor) -> Tensor:
    """The form of a tensor, or of the whole of a sharded one, on the meta device."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def mark_as_staged(parameter: Tensor) -> None:
    setattr(parameter, _STAGED, True)


def is_staged(parameter: Tensor) -> bool:
    """Whether only one stage has the parameter, be it this one or another."""
    return hasattr(parameter, _STAGED)


def _arrived(tensor: Tensor) -> Tensor:
    return tensor.value if isinstance(tensor, Awaited) and tensor.value is not None else tensor


def _form(tensor: Tensor) -> Tensor:
    return tensor.like if isinstance(tensor, Elsewhere) else outline(tensor)
