"""Backward, and making gradients final before they are clipped or stepped."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline.config.errors import PacelineError, require_same
from paceline.config.settings import Config
from paceline.data.loops import Loops
from paceline.data.roster import Roster
from paceline.parallel.audit import Audit
from paceline.parallel.buffers import Buffers
from paceline.parallel.gradients import Gradients
from paceline.precision.scaler import LossScaler
from paceline.runtime.world import World
from paceline.training.ledger import Ledger
from paceline.training.leftovers import Leftovers
from paceline.training.loss import Loss
from paceline.training.metrics import Means
from paceline.training.weighting import Decision, Facts, decide
from paceline.training.window import Window

_MOST_PASSES = 8


class Engine:
    def __init__(self, world: World, loops: Loops, config: Config) -> None:
        self.world, self.loops = world, loops
        self.gradients = Gradients(world)
        self.buffers = Buffers(world)
        self.audit = Audit(world, self.gradients.parameters)
        self.means = Means(world, loops)
        self.scaler = LossScaler() if config.mixed_precision == "fp16" else None
        self.optimizers: list[Optimizer] = []
        self.optimized: set[int] = set()
        self.ledger = Ledger(self.gradients, self.optimized)
        self.window = Window(config.gradient_accumulation_steps, self.ledger, loops)
        self.roster = Roster(world)
        self.leftovers = Leftovers()
        self.has_gathered_gradients = False
        self._known_sizes: list[int] = []
        self.usual_term_counts: set[int] = set()
        self._is_syncing = True
        self.has_put_off_sum = False
        self.set_accumulation_steps(config.gradient_accumulation_steps)

    def set_accumulation_steps(self, steps: int) -> None:
        self.window.steps = steps
        self.gradients.listener.allows_plain_backward = self.world.size == steps == 1 and self.scaler is None

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        before, self._is_syncing = self._is_syncing, False
        try:
            yield
        finally:
            self._is_syncing = before

    def backward(self, value: Any, count: Any, reduction: str | None, gradient: Any, **options: Any) -> None:
        self.adopt_optimizer_parameters()
        self.note_training()
        self.leftovers.note_backward()
        window = self.window
        call = window.next_call()
        if self.world.size == 1 and not window.has_several:
            loss = Loss(value, count, reduction, gradient)
            with self.gradients.collecting(send_early=False), self._scaling() as scale:
                loss.backward([scale], **options)
            return

        def report() -> tuple[Facts, tuple[int, bool, bool]]:
            nonlocal loss
            loss = Loss(value, count, reduction, gradient)
            if not self.gradients.parameters:
                raise PacelineError("backward has no prepared parameter. Pass the model and optimizer to prepare.")
            facts = loss.facts(self.loops, self.world.rank, self.has_gathered_gradients)
            return facts, (window.position, window.is_closing, self._is_syncing)

        facts, places = zip(*self.world.exchange_result("backward", report), strict=True)
        require_same("(micro-batch, is the last, syncs)", places, "Use accumulate and no_sync alike on all.")
        decision = decide(list(facts), self.usual_term_counts)
        if not decision.is_loop_over_samples:
            self.usual_term_counts.add(len(decision.weights))
        self.means.remember(loss, decision)
        if window.has_several:
            self.ledger.notice_changes()
            self.ledger.count(call, decision)
        if window.is_closing:
            self._backward_into_grad(loss, decision, call, options)
        else:
            self._backward_into_ledger(loss, decision, call, options)
        self.ledger.remember_shown()
        if not self.optimizers:
            self.audit.tick()

    def note_training(self) -> None:
        self.loops.note_training()
        self.roster.drop_unclaimed()
        self.world.streams.loaded = None

    def put_off_step(self, parameters: Iterable[Tensor]) -> None:
        numbers = self.gradients.numbers(parameters)
        self.ledger.notice_changes()
        self.ledger.hold(numbers)
        self.window.stepped.update(numbers)

    def finalise(self, call: str, parameters: Iterable[Tensor], always: bool = False) -> None:
        """Make `.grad` the whole window's gradient, on every process. Usually backward has done so already."""
        if self.window.has_several:
            self.ledger.notice_changes()
            self.ledger.hold()
            self.ledger.merge_for_good(self.gradients.numbers(parameters))
        if always or self.window.has_several or self.has_put_off_sum:
            self._sum(call)

    def adopt_optimizer_parameters(self) -> None:
        """Include what only an optimizer knows of: a bare parameter, or a group that was added later."""
        groups = [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups]
        if (sizes := list(map(len, groups))) != self._known_sizes:
            parameters = [parameter for group in groups for parameter in group]
            self.gradients.add(self.gradients.unknown(parameters))
            self.optimized.update(self.gradients.numbers(parameters))
            self._known_sizes = sizes

    def _backward_into_grad(self, loss: Loss, decision: Decision, call: int, options: dict[str, Any]) -> None:
        rank = self.world.rank
        weights = [weight.on(rank) for weight in decision.weights]
        if self.window.has_several:
            weights = [self.ledger.final_weight(call, weight, decision, rank) for weight in decision.weights]
            self.ledger.hold()
            self.ledger.merge_call(call)
        with self._scaling() as scale:
            with (
                self.gradients.collecting(self._is_syncing),
                nullcontext() if loss.is_real else self.gradients.apart(),
            ):
                loss.backward([weight * scale for weight in weights], **options)
            if self._is_syncing:
                self._sum("the end of backward")
            else:
                self.gradients.keep_local()
                self.has_put_off_sum = True

    def _backward_into_ledger(self, loss: Loss, decision: Decision, call: int, options: dict[str, Any]) -> None:
        totals = {weight.group: weight.total for weight in reversed(decision.weights)}
        if len(totals) > _MOST_PASSES:
            raise PacelineError(
                f"The loss has {len(totals)} terms with counts of their own, and accumulating it exactly takes a "
                f"backward pass for each; the limit is {_MOST_PASSES}. Stack them into one mean, or weight the "
                "loss as a whole with count= or reduction='mean'."
            )
        for remaining, (group, total) in reversed(list(enumerate(totals.items()))):
            with self.gradients.apart() as fresh, self._scaling() as scale:
                weights = [w.on(self.world.rank) * scale if w.group == group else None for w in decision.weights]
                loss.backward(weights, **(options | {"retain_graph": True} if remaining else options))
            if loss.is_real:
                self.ledger.add_pending((call, group), total, fresh)

    def _sum(self, call: str) -> None:
        gradients, buffers = self.gradients, self.buffers
        if self.world.size > 1:
            own = (gradients.report(), buffers.moved(), self._learning_rates())
            reports, moved, rates = zip(*self.world.exchange(call, own), strict=True)
            gradients.sum(list(reports))
            buffers.equalise(list(moved))
            advice = "Pass the scheduler to prepare, and base any change of rate on accelerator.mean(value)."
            require_same("the learning rates", rates, advice)
        self.has_put_off_sum = False

    def _learning_rates(self) -> list[float]:
        rates = (group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups)
        # A rate that lives on a GPU is left out, since reading it would stall the step.
        return [float(rate) for rate in rates if rate is not None and getattr(rate, "is_cpu", True)]

    def _scaling(self) -> AbstractContextManager[float]:
        return nullcontext(1.0) if self.scaler is None else self.scaler.scaling(self.gradients.parameters)
