"""Passing micro-batches through the stages of a pipeline."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from paceline.config.errors import PacelineError, require_same
from paceline.config.parallelism import count_stages
from paceline.config.settings import Config
from paceline.parallel import caches
from paceline.parallel.audit import is_due
from paceline.parallel.pipeline import plans
from paceline.parallel.pipeline.calls import Calls
from paceline.parallel.pipeline.visits import Baton, Draws, Visit
from paceline.parallel.pipeline.watching import Watch
from paceline.runtime import generators
from paceline.runtime.layout import Layout
from paceline.runtime.parcels import exchange_values
from paceline.runtime.post import Post
from paceline.tensors import nested
from paceline.tensors.fingerprint import fingerprint_or_none

_MICRO_BATCHES_A_PROCESS = 4


class Training(Protocol):
    def around_backward(self, piece: int) -> AbstractContextManager[None]: ...

    def backward(self, piece: int, result: Any) -> None:
        """On the last stage."""


class Job(NamedTuple):
    call: str
    inputs: Any
    pieces: Sequence[Callable[[], Any]]
    """What runs the model on each micro-batch."""
    is_checked: bool
    """Whether to make the checks that are too slow for every time."""
    is_cut: bool = False


class Outcome(NamedTuple):
    results: list[Any]
    """On the last stage, one for each piece."""
    drew: bool
    """Whether any stage drew random numbers."""
    cache: Any

    def move_on(self) -> None:
        """A run that drew nothing leaves the stream alone, as a model in one piece does."""
        if self.drew:
            generators.advance()


class Pipeline:
    def __init__(self, layout: Layout, config: Config) -> None:
        self.team, self.stages = layout.pipeline, count_stages(config)
        self.micro_batches = config.micro_batches or _MICRO_BATCHES_A_PROCESS * self.team.size
        self.is_last, self.interleaves = self.team.rank == self.team.size - 1, self.stages > self.team.size
        self.calls, self.watch = Calls(self._call_in_one_piece), Watch(self.team)
        self._schedule, self._streams = config.schedule, layout.world.streams
        self._post, self._draws = Post(self.team, layout.device), Draws(self._streams.device)
        self._uses: Counter[Any] = Counter()

    def is_due(self, function: Any) -> bool:
        """Counted for each function of the script, so that one which comes late is checked too."""
        function = getattr(function, "func", function)
        self._uses[key := (getattr(function, "__code__", type(function)), torch.is_grad_enabled())] += 1
        return is_due(self._uses[key])

    def run(self, job: Job, training: Training | None = None) -> Outcome:
        self._begin(job, training is not None)
        draws, seed, cache = self._draws, generators.torch_mark(), None
        visits: dict[tuple[int, int], tuple[Visit, Any]] = {}
        results: dict[int, Any] = {}

        def forward(stage: int, piece: int, baton: Baton) -> Baton | None:
            nonlocal cache
            visit = Visit(stage, baton, generators.derive_seed(seed, piece), draws, job.is_checked)
            with self.calls.serving(visit):
                result, cache = visit.run(job.pieces[piece], is_last=stage == self.stages - 1)
            visits.update({(stage, piece): (visit, result)} if training else {})
            if stage < self.stages - 1:
                return visit.baton()
            results[piece] = caches.replaced(nested.map_tensors(Tensor.detach, result), caches.Mark())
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

        plan = plans.actions(self._schedule, self.team.rank, self.team.size, self.stages, len(job.pieces))
        draws.were_made, self.watch.is_cut = False, job.is_cut
        try:
            moved = self.watch.follow_buffers(job.is_checked)
            failure = self._follow([each for each in plan if training or not each.is_backward], forward, backward)
            drew = self._settle(job.call, failure, moved())
        finally:
            self.watch.is_cut = False
        return Outcome([results[piece] for piece in sorted(results)], drew, cache)

    def _begin(self, job: Job, trains: bool) -> None:
        if self.calls.visit is not None:
            raise PacelineError("pipeline_step cannot be called inside itself.")

        def describe() -> tuple[int, bool, int | None]:
            self.watch.check_hooks()
            return len(job.pieces), trains, job.is_checked and fingerprint_or_none(list(nested.tensors(job.inputs)))

        sides = dict(zip(self.team.members, self.team.exchange_result(job.call, describe), strict=True))
        advice = "Pass the loader to prepare, and split data by nothing else: the stages of a pipeline share one batch."
        require_same("the batch", sides, advice)

    def _follow(self, plan: list[plans.Action], *steps: Callable[[int, int, Any], Any]) -> Exception | None:
        """After a failure it goes on, and sends None for each message, so that no stage waits for ever."""
        size, failure, has_failed = self.team.size, None, False
        self._post.expect(each.previous % size for each in plan if 0 <= each.previous < self.stages)
        for action in plan:
            is_backward, stage, piece = action
            message: Any = [] if is_backward else Baton([], [], [])
            if 0 <= action.previous < self.stages:
                message = self._post.receive(action.previous % size, action)
            has_failed = has_failed or message is None
            try:
                message = None if has_failed else steps[is_backward](stage, piece, message)
            except Exception as error:
                message, failure, has_failed = None, error, True
            if 0 <= action.next < self.stages:
                self._post.send(action.next % size, action._replace(stage=action.next), message)
        self._post.finish()
        return failure

    def _settle(self, call: str, failure: Exception | None, own_moved: list[int]) -> bool:
        if failure and "backward through the graph a second time" in str(failure):
            failure = PacelineError("The function uses a tensor that has a graph from outside. Compute it inside.")
        text = failure and (str(failure) if isinstance(failure, PacelineError) else repr(failure))
        texts, drawn, moved = zip(*self.team.exchange(call, (text, self._draws.were_made, own_moved)), strict=True)
        if failure:
            raise failure
        for rank, text in zip(self.team.members, texts, strict=True):
            if text:
                raise PacelineError(f"On process {rank}: {text}")
        self.watch.share_buffers(list(moved))
        return any(drawn)

    def _call_in_one_piece(self, model: nn.Module, args: Any, kwargs: Any) -> Any:
        """A plain call, as in an evaluation or `generate`. The stages take turns, and all get the output."""
        if torch.is_grad_enabled() and any(
            each.requires_grad for each in (*nested.tensors((args, kwargs)), *model.parameters())
        ):
            raise PacelineError(
                "A pipeline is trained with accelerator.pipeline_step(function, *batch), in place of the forward and "
                "backward. To evaluate the model, call it under torch.no_grad()."
            )
        if any(self.interleaves or not caches.is_simple(each) for each in caches.among(args, kwargs)):
            raise PacelineError(caches.Mark.REFUSAL)
        job = Job("the forward of a pipeline", (args, kwargs), [partial(model, *args, **kwargs)], self.is_due(model))
        with self._streams.forward() if model.training else nullcontext():
            outcome = self.run(job._replace(is_cut=self.interleaves))
            outcome.move_on()
        cache = outcome.cache if caches.is_simple(outcome.cache) and not self.interleaves else caches.Mark()
        sides = exchange_values(self.team, job.call, lambda: (caches.lengths(cache), outcome.results))
        for lengths, _ in sides:
            caches.lengthen(cache, lengths)
        return caches.replaced(sides[-1][1][0], cache)
