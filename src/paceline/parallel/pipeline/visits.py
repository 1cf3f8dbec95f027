"""One stage's work on one micro-batch.

Every stage runs the script's own code from its start. Blocks of earlier stages return stand-ins. The first block of
this stage gets the arguments that the last stage sent, and the first of the next ends the run and sends on its own.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from paceline.config.errors import PacelineError
from paceline.parallel import caches
from paceline.runtime import generators
from paceline.tensors import elsewhere, nested

_IN_ORDER = "A pipeline's blocks must run in the order in which the model lists them, and alike on every stage."
_OF_TORCH = vars(nn.Module()).keys()
_CALL_ONCE = (
    "pipeline_step's function must call one split model, once. Run any other before it, under torch.no_grad(), and "
    "pass in its output."
)


class _HandedOver(BaseException):
    """Ends the script's code where the stage ends. No `except Exception` of its own can catch it."""


class _Form:
    def __init__(self, tensor: Tensor) -> None:
        self.shape, self.dtype, self.device_type = tensor.shape, tensor.dtype, tensor.device.type
        self.requires_grad = tensor.requires_grad


class Baton(NamedTuple):
    """What one stage sends to the next."""

    records: list[tuple[str, Any]]
    """Each block that has run, and the form of its output."""
    tensors: list[Tensor]
    require_grad: list[bool]


class Draws:
    """Each block draws from a stream of its own, so that all other code draws alike on every stage."""

    def __init__(self, device: torch.device | None) -> None:
        self._device = device
        self._spare: list[generators.SideStream] = []  # one for each depth, since they are slow to make
        self.were_made = False

    def under(self, seed: int, function: Callable[[], Any]) -> Any:
        stream = self._spare.pop() if self._spare else generators.SideStream(self._device)
        with stream.seeded(seed):
            before = generators.probe(self._device)
            try:
                return function()
            finally:
                self.were_made = self.were_made or generators.probe(self._device) != before
                self._spare.append(stream)


class Visit:
    def __init__(self, stage: int, baton: Baton, seed: int, draws: Draws, is_checked: bool) -> None:
        self.stage, self._earlier, self._seed, self._draws = stage, baton.records, seed, draws
        self._is_checked = is_checked
        pairs = zip(baton.tensors, baton.require_grad, strict=True)
        self.received = [tensor.requires_grad_(required) for tensor, required in pairs]
        self.sent: list[Tensor] | None = None
        self._records: list[tuple[str, Any]] = []
        self._cache: Any = None
        self._has_called_model = False
        self._depth = 0
        """How many calls of the model are running. Context parallelism nests its trials in the script's."""

    @property
    def is_inside_model(self) -> bool:
        return self._depth > 0

    def run(self, function: Callable[[], Any], is_last: bool) -> tuple[Any, Any]:
        """The function's result, if it gets to its end here; and the cache that the blocks were given."""
        result = None
        with suppress(_HandedOver):
            result = elsewhere.here(self._draws.under(self._seed, function))
            if not self._has_called_model:
                raise PacelineError(_CALL_ONCE)
            if not is_last:
                raise PacelineError(f"The model's forward ended on stage {self.stage}, before any later one's blocks.")
        cache, self._cache = self._cache, None
        return result, cache

    def through_call(self, call: Callable[[], Any]) -> Any:
        """Around the model's hooks."""
        if self._has_called_model and not self._depth:
            raise PacelineError(_CALL_ONCE)
        self._has_called_model, self._depth = True, self._depth + 1
        try:
            output = call()
        finally:
            self._depth -= 1
        if self.sent is None or self._depth:
            return output
        # Mixed precision has widened them, as it does any output.
        self.sent = [hooked.to(each.dtype) for hooked, each in zip(output, self.sent, strict=True)]
        raise _HandedOver

    def baton(self) -> Baton:
        assert self.sent is not None
        return Baton(self._records, self.sent, [each.requires_grad for each in self.sent])

    def through_forward(self, forward: Callable[[], Any]) -> Any:
        """What is to be sent leaves the model as its output, where FSDP and others hook the backward pass."""
        self._records, self.sent = [], None
        try:
            return elsewhere.here(forward() if self._depth == 1 else self._draws.under(self._seed, forward))
        except _HandedOver:
            return self.sent

    def through_block(self, name: str, stage: int, block: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        position = len(self._records)
        if not position and any(each.is_nested for each in nested.tensors((args, kwargs))):
            raise PacelineError(
                f"{name} gets a nested tensor. Build a TransformerEncoder with enable_nested_tensor=False."
            )
        self._cache = next(iter(caches.among(args, kwargs)), self._cache)
        if position < len(self._earlier):
            self._records.append(record := self._earlier[position])
            if record[0] != name:
                raise PacelineError(f"{name} runs where an earlier stage ran {record[0]}. {_IN_ORDER}")
            return nested.map_leaves(partial(_stand_in, f"The output of {name}"), record[1])
        if position == len(self._earlier) and self.stage:
            self._take_arguments(name, list(nested.tensors((args, kwargs))))
        args, kwargs = elsewhere.here((args, kwargs))
        if stage > self.stage:
            self.sent = list(nested.tensors((args, kwargs)))
            raise _HandedOver
        if stage < self.stage:
            raise PacelineError(
                f"{name} is on stage {stage}, but runs after a block of stage {self.stage}. {_IN_ORDER}"
            )
        before = _side_effects(block, args, kwargs) if self._is_checked else None
        output = self._draws.under(generators.derive_seed(self._seed, position), partial(call, *args, **kwargs))
        if self._is_checked and _side_effects(block, args, kwargs) != before:
            raise PacelineError(
                f"{name} leaves a result in an attribute or an argument, where later stages cannot see it. Pass it "
                "from block to block as an argument."
            )
        self._records.append((name, nested.map_leaves(partial(_form, name), output)))
        return output

    def _take_arguments(self, name: str, own: list[Tensor]) -> None:
        compares = self._is_checked and self._depth == 1
        if len(own) != len(self.received) or not all(map(partial(_agree, compares), own, self.received)):
            raise PacelineError(
                f"Stages {self.stage - 1} and {self.stage} make different arguments for {name}. Each runs the code "
                "before it, which must give the same result every time: no counters, and no generator of its own."
            )
        for tensor, received in zip(own, self.received, strict=True):
            if isinstance(tensor, elsewhere.Awaited) and tensor.value is None:
                tensor.value = received.clone()  # a leaf may not be changed in place


def _agree(compares: bool, own: Tensor, received: Tensor) -> bool:
    if own.shape != received.shape or not compares or elsewhere.is_elsewhere(own):
        return own.shape == received.shape
    if not own.is_floating_point():
        return torch.equal(own, received)
    return torch.allclose(own, received, 1e-2, 1e-3, equal_nan=True)  # machines may round differently


def _side_effects(block: nn.Module, args: Any, kwargs: Any) -> tuple[int, list[Any]]:
    """Where a block might leave an auxiliary loss."""
    # A weight that is computed at each call is the block's own affair.
    attributes = (item for module in block.modules() for item in vars(module).items())
    kept = [value for name, value in attributes if not name.startswith("weight") and name not in _OF_TORCH]
    return len(list(nested.leaves((args, kwargs)))), [each.grad_fn for each in nested.tensors(kept) if each.grad_fn]


def _form(name: str, leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return _Form(leaf)
    if leaf is None or isinstance(leaf, int | float | str):
        return leaf
    if caches.is_cache(leaf):
        return None
    raise PacelineError(f"{name} returns a {type(leaf).__name__}, but a pipeline passes on only tensors and numbers.")


def _stand_in(origin: str, form: Any) -> Any:
    if not isinstance(form, _Form):
        return form
    device = torch.empty(0, device=form.device_type).device
    stand_in = elsewhere.Awaited(torch.empty(form.shape, dtype=form.dtype, device="meta"), device, origin)
    if not form.requires_grad:
        return stand_in

    def refuse(_: Tensor) -> None:
        raise PacelineError(
            f"{origin} enters its stage through a custom autograd function, which cannot send its gradient back. In "
            "place of a checkpoint of the model's own, use activation_checkpointing=True."
        )

    stand_in.requires_grad_().register_hook(refuse)
    return stand_in.clone()
