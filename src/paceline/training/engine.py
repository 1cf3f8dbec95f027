"""Backward, and making gradients final before they are clipped or stepped."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline.config.clock import clock
from paceline.config.errors import PacelineError, require_same
from paceline.config.settings import Config
from paceline.data.loops import Loops
from paceline.data.roster import Roster
from paceline.parallel import averaging
from paceline.parallel.audit import Audit
from paceline.parallel.buffers import Buffers
from paceline.parallel.compression import compressor_for
from paceline.parallel.gradients import Gradients, Report
from paceline.parallel.pipeline.running import Pipeline
from paceline.precision.scaler import LossScaler
from paceline.runtime.layout import Layout
from paceline.training.ledger import Ledger
from paceline.training.leftovers import Leftovers
from paceline.training.loss import Loss
from paceline.training.metrics import Means
from paceline.training.shards import rebind
from paceline.training.weighting import Decider, Decision
from paceline.training.window import Window
from paceline.training.zero import ZeroWindow
from paceline.zero.running import Zero

_MOST_PASSES = 8


class Engine:
    def __init__(self, layout: Layout, loops: Loops, config: Config, zero: Zero | None) -> None:
        self.layout, self.world, self.team, self.loops = layout, layout.world, layout.data, loops
        summing = self.team if config.conventions.cuts_sequences else layout.summing
        self.gradients = Gradients(summing, compressor_for(config, layout), config.conventions.averages)
        self.buffers = Buffers(summing)
        self.audit = Audit(layout, self.gradients.parameters)
        self.pipeline = Pipeline(layout, config) if layout.pipeline.size > 1 else None
        self.means = Means(self.team, loops, watches_entropies=not config.conventions.averages)
        self.scaler = LossScaler() if config.mixed_precision == "fp16" and not zero else None
        self.optimizers: list[Optimizer] = []
        self.optimized: set[int] = set()
        self.ledger = Ledger(self.gradients, self.optimized)
        self.window = Window(config, self.ledger, loops)
        self.roster = Roster(self.team)
        self.zero = zero
        self.zero_window = ZeroWindow(zero, self.window, self.gradients, self.roster) if zero else None
        self.leftovers = Leftovers()
        self.has_gathered_gradients = False
        self._known_sizes: list[int] = []
        self.decider = Decider()
        self._is_syncing = True
        self.has_put_off_sum = False
        self.is_local = False
        """Whether each process steps on its own gradient, as under LocalSGD."""
        self.set_accumulation_steps(config.gradient_accumulation_steps)

    def set_accumulation_steps(self, steps: int) -> None:
        self.window.steps = steps
        self.gradients.listener.allows_plain_backward = steps == 1 and not (
            self.scaler or self.gradients.must_sum or self.zero
        )

    @contextmanager
    def no_sync(self, is_syncing: bool = False) -> Iterator[None]:
        before, self._is_syncing = self._is_syncing, is_syncing
        try:
            yield
        finally:
            self._is_syncing = before

    def set_local(self, is_local: bool) -> None:
        if self.scaler or self.gradients.compressor or self.zero or self.layout.degrees.splits_model:
            raise PacelineError(
                "LocalSGD cannot be combined with fp16, gradient compression, DeepSpeed or a split model."
            )
        if not self.window.is_closing and self.window.position:
            raise PacelineError("LocalSGD cannot begin or end in the middle of an accumulation window.")
        self.switch_to_local(is_local)

    def switch_to_local(self, is_local: bool) -> None:
        self.is_local, self.audit.is_on = is_local, not is_local
        self.gradients.clear()  # those left over were weighted for the other way of stepping

    def forget_optimizers(self) -> None:
        """A new one may have groups of the same sizes."""
        self._known_sizes, self.leftovers = [], Leftovers()

    def abandon_step(self) -> None:
        """Leave the window that a failure has interrupted, wherever in it each process was."""
        self.gradients.abandon()
        self.ledger.reset()
        self.window.position, self.window.is_closing, self.has_put_off_sum = 0, True, False

    def reunite(self, with_optimizers: bool = True) -> None:
        """Make the copies of the model equal, if they have been stepping on their own."""
        if self.is_local:
            averaging.average_weights(self.team, self.gradients.parameters)
            for optimizer in self.optimizers if with_optimizers else ():
                averaging.share_state(self.team, optimizer)

    def backward(self, value: Any, count: Any, reduction: str | None, gradient: Any, **options: Any) -> None:
        if self.gradients.has_fsdp and options["inputs"] is not None:
            raise PacelineError("backward(inputs=...) cannot reach a sharded model. Freeze what is not to be trained.")
        window, call = self.window, self.begin_backward()
        if not (self.gradients.must_sum or window.has_several or self.zero):
            loss = Loss(value, count, reduction, gradient)
            with self.gradients.collecting(send_early=False), self.scaling() as scale:
                loss.backward([scale], **options)
            return

        def report() -> tuple[bytes, tuple[int, bool, bool]]:
            nonlocal loss
            loss = Loss(value, count, reduction, gradient)
            if not self.gradients.parameters:
                raise PacelineError("backward has no prepared parameter. Pass the model and optimizer to prepare.")
            facts = loss.facts(self.loops, self.team.rank, self.has_gathered_gradients)
            return self.decider.pack(facts), self.place

        facts, places = zip(*self.team.exchange_result("backward", report), strict=True)
        self.require_same_place(places)
        decision = self.decider.decide(facts)
        self.means.remember(loss, decision)
        if self.zero_window:
            self.zero_window.backward(loss, decision, call, self.team.rank, options)
            return
        self.begin_adding(call, decision)
        if window.is_closing:
            self._backward_into_grad(loss, decision, call, options)
        else:
            self._backward_into_ledger(loss, decision, call, options)
        self._end_backward()

    def begin_backward(self) -> int:
        """Returns its number within the micro-batch."""
        self.adopt_optimizer_parameters()
        self.note_training()
        self.leftovers.note_backward()
        return self.window.next_call()

    @property
    def place(self) -> tuple[int, bool, bool]:
        return self.window.position, self.window.is_closing, self._is_syncing

    def require_same_place(self, places: Sequence[tuple[int, bool, bool]]) -> None:
        require_same("(micro-batch, is the last, syncs)", places, "Use accumulate and no_sync alike on all.")

    def begin_adding(self, call: int, decision: Decision) -> None:
        if self.window.has_several:
            self.ledger.notice_changes()
            self.ledger.count(call, decision)
            if self.window.is_closing:
                self.ledger.hold()
                self.ledger.merge_call(call)

    def end_adding(self) -> None:
        if self.window.is_closing:
            self._sum_or_put_off()
        self._end_backward()

    def _end_backward(self) -> None:
        self.ledger.remember_shown()
        if not self.optimizers:
            self.audit.tick()

    def note_training(self) -> None:
        self.loops.note_training()
        self.roster.drop_unclaimed()
        self.world.streams.loaded = None

    def put_off_step(self, parameters: Iterable[Tensor]) -> None:
        if self.zero:
            self.zero.put_off_step()
            return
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
        if self.has_new_groups():
            for optimizer in self.optimizers:
                rebind(optimizer)
            parameters = self.optimizer_parameters()
            self.gradients.align(unknown := self.gradients.unknown(parameters))
            self.gradients.add(unknown)
            self.optimized.update(self.gradients.numbers(parameters))

    def optimizer_parameters(self) -> list[Tensor]:
        return [each for group in self._groups() for each in group]

    def has_new_groups(self) -> bool:
        """Since it was last asked."""
        before, self._known_sizes = self._known_sizes, list(map(len, self._groups()))
        return before != self._known_sizes

    def note_step(self) -> None:
        self.audit.tick()

    def _groups(self) -> list[list[Tensor]]:
        return [group["params"] for optimizer in self.optimizers for group in optimizer.param_groups]

    def _backward_into_grad(self, loss: Loss, decision: Decision, call: int, options: dict[str, Any]) -> None:
        rank = self.team.rank
        weights = [weight.on(rank) for weight in decision.weights]
        if self.window.has_several:
            weights = [self.ledger.final_weight(call, weight, decision, rank) for weight in decision.weights]
        with self.scaling() as scale:
            with (
                # Filler sends nothing early, but may wait for the others within its backward.
                self.gradients.collecting(self._is_syncing and not self.is_local and not self.decider.has_filler),
                nullcontext() if loss.is_real else self.gradients.as_filler(),
            ):
                loss.backward([weight * scale for weight in weights], bool(self.gradients.sharded), **options)
            self._sum_or_put_off()

    def _sum_or_put_off(self) -> None:
        if self._is_syncing:
            self._sum("the end of backward")
        else:
            self.gradients.keep_local()
            self.has_put_off_sum = True

    def _backward_into_ledger(self, loss: Loss, decision: Decision, call: int, options: dict[str, Any]) -> None:
        totals = decision.totals
        if len(totals) > _MOST_PASSES:
            raise PacelineError(
                f"The loss has {len(totals)} terms with counts of their own, and accumulating it exactly takes a "
                f"backward pass for each; the limit is {_MOST_PASSES}. Stack them into one mean, or weight the "
                "loss as a whole with count= or reduction='mean'."
            )
        for remaining, (group, total) in reversed(list(enumerate(totals.items()))):
            with (
                self.gradients.apart() as fresh,
                self.scaling() as scale,
                nullcontext() if loss.is_real else self.gradients.as_filler(),
            ):
                weights = [w.on(self.team.rank) * scale if w.group == group else None for w in decision.weights]
                kept = {"retain_graph": True} if remaining else {}
                loss.backward(weights, bool(self.gradients.sharded), **(options | kept))
            self.ledger.add_pending((call, group), total, fresh)

    def _sum(self, call: str) -> None:
        gradients, buffers = self.gradients, self.buffers
        if gradients.must_sum:
            own = (tuple(gradients.report()), buffers.moved(), self._learning_rates())  # a named one pickles slowly
            reports, moved, rates = zip(*gradients.team.exchange(call, own), strict=True)
            if self.is_local:
                gradients.keep_local()
            else:
                with clock.communication:
                    gradients.sum(list(map(Report._make, reports)))
            buffers.equalise(list(moved))
            advice = "Pass the scheduler to prepare, and base any change of rate on accelerator.mean(value)."
            require_same("the learning rates", rates, advice)
        self.has_put_off_sum = False

    def _learning_rates(self) -> list[float]:
        rates = (group.get("lr") for optimizer in self.optimizers for group in optimizer.param_groups)
        # A rate that lives on a GPU is left out, since reading it would stall the step.
        return [float(rate) for rate in rates if rate is not None and getattr(rate, "is_cpu", True)]

    def scaling(self) -> AbstractContextManager[float]:
        if self.scaler is not None:
            return self.scaler.scaling(self.gradients.parameters)
        # Weights are averaged and not summed, so each process takes a step as long as all would together.
        return nullcontext(float(self.team.size) if self.is_local else 1.0)
