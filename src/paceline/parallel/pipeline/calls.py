"""What a call of a split model, or of one of its blocks, turns into."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel.pipeline.visits import Visit
from paceline.tensors import elsewhere
from paceline.tensors.patch import ForwardPatch, intercept_calls


class Calls:
    def __init__(self, in_one_piece: Callable[[nn.Module, Any, Any], Any]) -> None:
        """`in_one_piece` serves a call of a model that no visit is running for."""
        self.visit: Visit | None = None
        self._in_one_piece = in_one_piece

    def catch_inside(self, model: nn.Module) -> None:
        """Before anything else wraps the model's forward."""
        _StageForward(model, self)

    def attach(self, model: nn.Module, stages: Mapping[str, int]) -> None:
        """After all else, so that a block which does not run here sets off no hook."""
        for name, stage in stages.items():
            intercept_calls(model.get_submodule(name), partial(self._call_block, name, stage))
        intercept_calls(model, self._call_model)

    @contextmanager
    def serving(self, visit: Visit) -> Iterator[None]:
        self.visit = visit
        try:
            yield
        finally:
            self.visit = None

    def visit_inside(self, what: str) -> Visit:
        if self.visit is None or not self.visit.is_inside_model:
            raise PacelineError(
                f"{what} is a part of a pipeline, and can run only in a call of the prepared model, as model(...). An "
                "encoder-decoder's generate, for one, goes round that."
            )
        return self.visit

    def _call_block(self, name: str, stage: int, block: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if internals.inside_backward():  # a recomputation
            return call(*elsewhere.here(args), **elsewhere.here(kwargs))
        return self.visit_inside(name).through_block(name, stage, block, call, args, kwargs)

    def _call_model(self, model: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if self.visit is None:
            return self._in_one_piece(model, args, kwargs)
        return self.visit.through_call(partial(call, *args, **kwargs))


class _StageForward(ForwardPatch):
    def __init__(self, model: nn.Module, calls: Calls) -> None:
        super().__init__(model)
        self._calls = calls

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._calls.visit_inside("model.forward").through_forward(partial(self.inner, *args, **kwargs))
