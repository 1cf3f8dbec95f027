"""The weights and optimizer state that DeepSpeed holds in flat slices, as whole tensors under their own names."""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel.audit import is_due
from paceline.runtime.team import CPU, Team
from paceline.tensors import elsewhere, nested
from paceline.tensors.fingerprint import fingerprint
from paceline.tensors.optimizers import keys_in, parameters_of
from paceline.zero import private

_ATTRIBUTE = "_paceline_holder"

_SCALARS = ("step", "mu_product", "eta", "mu")  # in the state of torch's element-wise optimizers


class Held(elsewhere.Elsewhere):
    """A parameter or a state of it, of which each process has a slice."""

    REFUSAL = "is spread over the processes by DeepSpeed. Use accelerator.get_state_dict, save_model or save_state."

    read: Callable[[], Tensor]
    """All processes must call this together, and `fill` too."""
    fill: Callable[[Tensor], None]


class Holder:
    def __init__(self, model: nn.Module, optimizer: Optimizer, team: Team) -> None:
        """Before DeepSpeed changes the parameters' dtypes and shapes."""
        self.model, self.optimizer, self._team = model, optimizer, team
        self._names: dict[Tensor, str] = {each: name for name, each in model.named_parameters()}
        self._forms = {
            each: torch.empty(internals.whole_shape(each), dtype=each.dtype, device="meta") for each in self._names
        }
        self._dtypes = {name: each.dtype for name, each in model.named_buffers(remove_duplicate=False)}
        self._optimized = parameters_of(optimizer)
        self._trained = {each for each in self._optimized if each.requires_grad}
        self._marks: dict[Tensor, tuple[int, int]] = {}
        self._steps = 0

    def attach(self, engine: Any) -> None:
        self._engine, self._utils = engine, import_module("deepspeed.utils")
        self._is_sliced = engine.zero_optimization_stage() == 3
        if any(state.get("step", 1) for state in self.optimizer.state.values()):  # it has been trained, or loaded
            self.plan_load(self.optimizer.state_dict())()
        private.link_deepspeed_state(engine)
        self.optimizer.state.clear()
        self.optimizer.state[self._optimized[0]] = {}  # by which a reset is noticed
        self.note_step()
        self.optimizer.register_state_dict_pre_hook(_refuse)
        self.optimizer.register_load_state_dict_pre_hook(_refuse)
        vars(self.model).update({_ATTRIBUTE: self, "__deepcopy__": _refuse_copy})
        # DeepSpeed steps a copy of its own, and would overwrite what had been loaded.
        for module in self.model.modules():
            module.register_load_state_dict_pre_hook(_refuse_weights)
            if self._is_sliced:  # or a state_dict would have empty tensors
                module.register_state_dict_post_hook(partial(self._hold_own))

    def note_step(self) -> None:
        self._steps += 1
        self._marks = {each: self._mark(each) for each in self._trained}

    def require_untouched(self) -> None:
        """DeepSpeed steps its own copies, and would undo a change in silence."""
        for parameter in (each for each, mark in self._marks.items() if self._mark(each) != mark):
            raise PacelineError(
                f"{self._names[parameter]} has been changed since the last step, but DeepSpeed's own copy has not. "
                "Change weights before prepare, or use Parallelism(shard='all')."
            )
        if not self.optimizer.state:
            _refuse()

    def stand_in(self, state: dict[str, Any]) -> None:
        """Put a `Held` in the place of each parameter in the model's `state_dict`."""
        self.require_untouched()
        for path, module in self.model.named_modules(remove_duplicate=False):
            self._hold_own(module, state, path and f"{path}.")
        for name in self._dtypes.keys() & state.keys():
            state[name] = state[name].to(self._dtypes[name])

    def gathered(self, state: Any, keeps: bool | None = None) -> Any:
        """Each `Held` as a whole tensor on the CPU, if it `keeps` them. By default, the processes take turns to."""
        done: dict[int, Tensor] = {}

        def gather(held: Tensor) -> Tensor:
            if not isinstance(held, Held):
                return held
            if id(held.like) not in done:
                whole = held.read()
                is_kept = len(done) % self._team.size == self._team.rank if keeps is None else keeps
                done[id(held.like)] = whole.to(CPU, held.dtype, copy=True) if is_kept else held
            return done[id(held.like)]

        return nested.map_tensors(gather, state)

    def optimizer_state(self) -> dict[str, Any]:
        """As torch's `state_dict` would be."""
        private.link_deepspeed_state(self._engine)  # it does so itself when only its first group has any
        numbers, state = {each: at for at, each in enumerate(self._optimized)}, {}
        for members, flats, states in self._groups():
            first = states.get(flats[0], {})
            for parameter in members if first else ():
                state[numbers[parameter]] = {
                    key: self._held(parameter, self._forms[parameter].to(value.dtype, copy=True), key)
                    if getattr(value, "ndim", 0)
                    else nested.map_tensors(Tensor.clone, value)
                    for key, value in first.items()
                }
        groups = [each | {"params": [numbers[p] for p in each["params"]]} for each in self.optimizer.param_groups]
        return {"state": state, "param_groups": groups}

    def plan_load(self, saved: dict[str, Any], read: Callable[[Any], Any] = lambda value: value) -> Callable[[], None]:
        """`read` makes a value of one that may still be on disk."""
        keys = keys_in(saved)
        entries = {each: saved["state"].get(key, {}) for each, key in zip(self._optimized, keys, strict=True)}

        def counters(parameter: Tensor) -> dict[str, Any]:
            return {
                key: Held if key not in _SCALARS and hasattr(value, "shape") else read(value)
                for key, value in entries[parameter].items()
            }

        for members, *_ in self._groups():
            if any(counters(each) != counters(members[0]) for each in members):
                raise PacelineError("Its parameters have been stepped unequally often, and DeepSpeed has one count.")

        def load() -> None:
            for group, stored in zip(self.optimizer.param_groups, saved["param_groups"], strict=True):
                group.update({key: read(value) for key, value in stored.items() if key != "params"})
            on_device = any(each.get("fused") or each.get("capturable") for each in self.optimizer.param_groups)
            for members, flats, states in self._groups():
                for flat in flats:
                    copy = partial(Tensor.to, device=flat.device if on_device else CPU, copy=True)
                    states[flat] = {
                        key: torch.zeros_like(flat) if value is Held else nested.map_tensors(copy, value)
                        for key, value in counters(members[0]).items()
                    }
            private.link_deepspeed_state(self._engine)
            for parameter in filter(self._trained.__contains__, self._optimized):
                for key in (key for key, value in counters(parameter).items() if value is Held):
                    self._fill(parameter, key, read(entries[parameter][key]))

        return load

    def scale_state(self) -> dict[str, Any] | None:
        scaler = self._engine.optimizer.loss_scaler
        if not scaler.dynamic:
            return None
        return {"scale": float(scaler.cur_scale), "good_steps": scaler.cur_iter - scaler.last_overflow_iter - 1}

    def load_scale(self, state: dict[str, Any]) -> None:
        if (scaler := self._engine.optimizer.loss_scaler).dynamic:
            scaler.cur_scale, scaler.last_overflow_iter = state["scale"], scaler.cur_iter - state["good_steps"] - 1

    def _groups(self) -> list[tuple[list[Tensor], list[Tensor], dict[Tensor, Any]]]:
        """For each group: its trained parameters, the flat tensors that stand for them, and the states of all those."""
        members = ([each for each in group["params"] if each in self._trained] for group in self.optimizer.param_groups)
        flats, states = private.deepspeed_slices(self._engine)
        return [(each, own, states) for each, own in zip(filter(None, members), flats, strict=True)]

    def _mark(self, parameter: Tensor) -> tuple[int, int]:
        """A change through `.data` leaves no trace but in the values, which are read only now and then."""
        return internals.version(parameter), fingerprint(parameter) if is_due(
            self._steps
        ) and not self._is_sliced else 0

    def _hold_own(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            if prefix + name in state:
                state[prefix + name] = self._held(parameter, self._forms[parameter], None)

    def _held(self, parameter: Tensor, form: Tensor, key: str | None) -> Held:
        held = Held(form, CPU, self._names[parameter])
        held.read, held.fill = partial(self._read, parameter, key), partial(self._fill, parameter, key)
        return held

    def _read(self, parameter: Tensor, key: str | None) -> Tensor:
        if parameter in self._trained:
            getter = self._utils.safe_get_full_optimizer_state if key else self._utils.safe_get_full_fp32_param
            whole: Tensor = getter(parameter, *filter(None, [key]))
            return whole
        with import_module("deepspeed").zero.GatheredParameters([parameter], enabled=self._is_sliced):
            return parameter.detach().clone()

    @torch.no_grad()
    def _fill(self, parameter: Any, key: str | None, whole: Tensor) -> None:
        utils, whole = self._utils, whole.to(self._engine.device)
        if key is None:
            with import_module("deepspeed").zero.GatheredParameters([parameter], 0, enabled=self._is_sliced):
                parameter.copy_(whole)
        if parameter not in self._trained:
            return
        self._marks.pop(parameter, None)
        setter = utils.safe_set_full_optimizer_state if key else utils.safe_set_full_fp32_param
        if self._is_sliced:  # here its setters of whole tensors need the processes to divide the size
            length, flat = parameter.partition_numel(), whole.flatten()
            whole = nn.functional.pad(flat, (0, length * self._team.size - len(flat))).view(-1, length)[self._team.rank]
            setter = utils.safe_set_local_optimizer_state if key else utils.safe_set_local_fp32_param
        setter(parameter, whole, *filter(None, [key]))


def holder_of(model: nn.Module) -> Holder | None:
    return vars(model).get(_ATTRIBUTE)


def _refuse(*_: object) -> None:
    raise PacelineError("DeepSpeed holds this optimizer's state. Use accelerator.save_state and load_state.")


def _refuse_copy(_: object) -> None:
    raise PacelineError("A model that DeepSpeed holds cannot be copied. Copy it before prepare.")


def _refuse_weights(module: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
    if any(prefix + name in state for name, _ in module.named_parameters(recurse=False)):
        raise PacelineError("DeepSpeed has its own copy of the weights. Load them before prepare, or by load_model.")
