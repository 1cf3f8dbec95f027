"""Passing micro-batches through the stages of a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError, require_same
from paceline.config.parallelism import count_stages
from paceline.config.settings import Config
from paceline.parallel import caches
from paceline.parallel.audit import is_due
from paceline.parallel.buffers import Buffers
from paceline.parallel.pipeline import plans
from paceline.parallel.pipeline.visits import Baton, Draws, HandedOver, Visit
from paceline.runtime import generators
from paceline.runtime.layout import Layout
from paceline.runtime.parcels import exchange_values
from paceline.runtime.post import Post
from paceline.tensors import elsewhere, nested
from paceline.tensors.fingerprint import fingerprint_or_none
from paceline.tensors.patch import ForwardPatch, intercept_calls

_MICRO_BATCHES_A_PROCESS = 4
_CALL_ONCE = (
    "pipeline_step's function must call one split model, once. Run any other before it, under torch.no_grad(), and "
    "pass in its output."
)
_COLLECTED = ("output_hidden_states", "output_attentions", "output_router_logits")


class Training(Protocol):
    def around_backward(self, piece: int) -> AbstractContextManager[None]: ...

    def backward(self, piece: int, result: Any) -> None:
        """On the last stage."""


class Pipeline:
    def __init__(self, layout: Layout, config: Config) -> None:
        self.team, self.stages = layout.pipeline, count_stages(config)
        self.micro_batches = config.micro_batches or _MICRO_BATCHES_A_PROCESS * self.team.size
        self.is_last = self.team.rank == self.team.size - 1
        self.buffers = Buffers(self.team)
        self._schedule, self._streams = config.schedule, layout.world.streams
        self._post = Post(self.team, layout.device)
        self._visit: Visit | None = None
        self._cache: Any = None
        self._is_cut = False
        self._runs = 0
        self._draws = Draws(self._streams.device)

    def catch_inside(self, model: nn.Module) -> None:
        """Before anything else wraps the model's forward."""
        _StageForward(model, self)

    def attach(self, model: nn.Module, stages: Mapping[str, int]) -> None:
        """After all else, so that a block which does not run here sets off no hook."""
        for name, stage in stages.items():
            intercept_calls(model.get_submodule(name), partial(self._call_block, name, stage))
        intercept_calls(model, self._call_model)

    def watch(self, model: nn.Module) -> None:
        """Any prepared model, split or not."""
        self.buffers.add(model)
        for name, module in model.named_modules():
            if isinstance(module, internals.BatchNorm):
                module.register_forward_pre_hook(partial(self._check_statistics, name))

    def run(
        self, call: str, inputs: Any, pieces: Sequence[Callable[[], Any]], training: Training | None = None
    ) -> tuple[list[Any], bool]:
        """On the last stage, each piece's result; and whether anything drew random numbers."""
        if self._visit is not None:
            raise PacelineError("pipeline_step cannot be called inside itself.")
        self._runs += 1
        is_checked = is_due(self._runs)
        own = len(pieces), training is not None, fingerprint_or_none(list(nested.tensors(inputs))) if is_checked else 0
        advice = "Pass the loader to prepare, and split data by nothing else: the stages of a pipeline share one batch."
        require_same("the batch", dict(zip(self.team.members, self.team.exchange(call, own), strict=True)), advice)
        self._is_cut = call == "pipeline_step" and (self.micro_batches > 1 or self.stages > self.team.size)
        draws, seed = self._draws, generators.torch_mark()
        draws.were_made = False
        visits: dict[tuple[int, int], tuple[Visit, Any]] = {}
        results: dict[int, Any] = {}

        def forward(stage: int, piece: int, baton: Baton) -> Baton | None:
            visit = Visit(stage, baton, own_seed := generators.derive_seed(seed, piece), draws, is_checked)
            result = self._forward(visit, partial(draws.under, own_seed, pieces[piece]))
            visits.update({(stage, piece): (visit, result)} if training else {})
            if stage < self.stages - 1:
                return visit.baton()
            results[piece] = nested.map_tensors(Tensor.detach, result)
            return None

        def backward(stage: int, piece: int, gradients: list[Tensor | None]) -> list[Tensor | None]:
            assert training is not None
            visit, result = visits.pop((stage, piece))
            with training.around_backward(piece):
                if visit.sent is None:
                    training.backward(piece, result)
                elif pairs := [pair for pair in zip(visit.sent, gradients, strict=True) if pair[1] is not None]:
                    torch.autograd.backward([sent for sent, _ in pairs], [gradient for _, gradient in pairs])
            return [each.grad for each in visit.received]

        plan = plans.actions(self._schedule, self.team.rank, self.team.size, self.stages, len(pieces))
        failure = self._follow([each for each in plan if training or not each.is_backward], forward, backward)
        drew = self._settle(call, failure, draws.were_made)
        return [results[piece] for piece in sorted(results)], drew

    def move_on(self, drew: bool) -> None:
        """A run that drew nothing leaves the stream alone, as a model in one piece does."""
        if drew:
            generators.advance()

    def _follow(self, plan: list[plans.Action], *steps: Callable[[int, int, Any], Any]) -> Exception | None:
        """After a failure it goes on, and sends None for each message, so that no stage waits for ever."""
        size, failure, has_failed = self.team.size, None, False
        for action in plan:
            is_backward, stage, piece = action
            step = -1 if is_backward else 1
            message: Any = [] if is_backward else Baton([], [], [])
            if 0 <= stage - step < self.stages:
                message = self._post.receive((stage - step) % size, action)
            has_failed = has_failed or message is None
            try:
                message = None if has_failed else steps[is_backward](stage, piece, message)
            except Exception as error:
                message, failure, has_failed = None, error, True
            if 0 <= stage + step < self.stages:
                self._post.send((stage + step) % size, action._replace(stage=stage + step), message)
        self._post.finish()
        return failure

    def _settle(self, call: str, failure: Exception | None, drew: bool) -> bool:
        text = failure and (str(failure) if isinstance(failure, PacelineError) else repr(failure))
        texts, drawn, moved = zip(*self.team.exchange(call, (text, drew, self.buffers.moved())), strict=True)
        if failure:
            raise failure
        for rank, text in zip(self.team.members, texts, strict=True):
            if text:
                raise PacelineError(f"On process {rank}: {text}")
        self.buffers.equalise(list(moved))
        return any(drawn)

    def _forward(self, visit: Visit, function: Callable[[], Any]) -> Any:
        self._visit = visit
        try:
            result = elsewhere.here(function())
        except HandedOver:
            return None
        finally:
            self._visit, self._cache, visit.cache = None, visit.cache, None
        if not visit.forwards:
            raise PacelineError(_CALL_ONCE)
        if visit.stage < self.stages - 1:
            raise PacelineError(f"The model's forward ended on stage {visit.stage}, before any block of a later one.")
        return result

    def _call_block(self, name: str, stage: int, block: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if internals.inside_backward():  # a recomputation
            return call(*elsewhere.here(args), **elsewhere.here(kwargs))
        if self._visit is None or not self._visit.depth:
            raise PacelineError(f"{name} is a part of a pipeline, and can run only in a call of the prepared model.")
        return self._visit.through_block(name, stage, block, call, args, kwargs)

    def _call_model(self, model: nn.Module, call: Any, args: Any, kwargs: Any) -> Any:
        if (visit := self._visit) is None:
            return self._call_in_one_piece(model, args, kwargs)
        if visit.forwards and not visit.depth:
            raise PacelineError(_CALL_ONCE)
        for name in _COLLECTED:
            if kwargs.get(name) or (kwargs.get(name) is None and getattr(getattr(model, "config", None), name, False)):
                raise PacelineError(f"{name} collects from every block, and no stage of a pipeline has them all.")
        visit.forwards, visit.depth = visit.forwards + 1, visit.depth + 1
        try:
            output = call(*args, **kwargs)
        finally:
            visit.depth -= 1
        if visit.sent is None or visit.depth:
            return output
        # Mixed precision has widened them, as it does any output.
        visit.sent = [hooked.to(each.dtype) for hooked, each in zip(output, visit.sent, strict=True)]
        raise HandedOver

    def _call_in_one_piece(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        """A plain call, as in an evaluation or `generate`. The stages take turns, and all get the output."""
        trainable = (each.requires_grad for each in (*nested.tensors((args, kwargs)), *model.parameters()))
        if torch.is_grad_enabled() and any(trainable):
            raise PacelineError(
                "A pipeline is trained with accelerator.pipeline_step(function, *batch), in place of the forward and "
                "backward. To evaluate the model, call it under torch.no_grad()."
            )
        can_fill = self.stages == self.team.size
        if any(not (can_fill and caches.is_simple(each)) for each in caches.among(args, kwargs)):
            raise PacelineError("A pipeline takes only a plain cache, and none if interleaved. Pass use_cache=False.")
        call = "the forward of a pipeline"
        with self._streams.forward() if model.training else nullcontext():
            results, drew = self.run(call, (args, kwargs), [partial(model, *args, **kwargs)])
            self.move_on(drew)
        cache, self._cache = self._cache if can_fill and caches.is_simple(self._cache) else None, None
        sides = exchange_values(
            self.team, call, lambda: (caches.lengths(cache), caches.replaced(results, caches.Mark()))
        )
        for lengths, _ in sides:
            caches.lengthen(cache, lengths)
        return caches.replaced(sides[-1][1][0], cache)

    def _check_statistics(self, name: str, layer: nn.Module, _: Any) -> None:
        if self._visit is not None and self._is_cut and (layer.training or layer.running_mean is None):
            raise PacelineError(
                f"{name} takes statistics of the batch, which a pipeline cuts into micro-batches. Freeze it with "
                "eval(), use another norm, or set micro_batches=1 and no interleaving."
            )


class _StageForward(ForwardPatch):
    def __init__(self, model: nn.Module, pipeline: Pipeline) -> None:
        super().__init__(model)
        self._pipeline = pipeline

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        visit = self._pipeline._visit
        if visit is None or not visit.depth:
            raise PacelineError(
                "A pipeline's model must be called itself, as model(...), and not as model.forward(...)."
            )
        return visit.through_model(partial(self.inner, *args, **kwargs))
