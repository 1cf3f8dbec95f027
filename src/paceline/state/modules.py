"""The weights of models, and of other modules that are saved with a run."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn

from paceline.checkpoint.shards import Parts
from paceline.config.errors import PacelineError, some_of
from paceline.tensors import mapped, sharded
from paceline.tensors.weights import tied
from paceline.zero.holding import Held, holder_of

_EXTRA = "_extra_state"


def plain_name(key: str) -> str:
    """Without the prefixes that `torch.compile` adds, so that compiling is no part of a checkpoint."""
    return key.replace("_orig_mod.", "")


def live_state(module: nn.Module) -> dict[str, Any]:
    state = module.state_dict()
    if holder := holder_of(module):
        holder.stand_in(state)
    return state


def load_filled(module: nn.Module, live: dict[str, Any]) -> None:
    """For the module's hooks, and for state that it hands out as a copy. No tensor is copied onto itself."""
    held = [key for key, value in live.items() if isinstance(value, Held)]
    for key in held:
        del live[key]
    module.load_state_dict(live, strict=not held)


def fill(live: Tensor, stored: Parts) -> None:
    if isinstance(live, Held):
        live.fill(stored.whole())
    elif not (mapped.pages_of(live) and mapped.are_equal(live, stored.whole())):  # a write would take memory
        stored.copy_into(live)


def weights_of(module: nn.Module) -> dict[str, Any]:
    return {plain_name(key): value for key, value in live_state(module).items()}


def plan_load(module: nn.Module, saved: dict[str, Any], what: str, lists_tied_once: bool) -> Callable[[], None]:
    """Check that `saved` fits the module, and return what loads it."""
    live = live_state(module)
    tensors = {plain_name(key): value for key, value in live.items() if isinstance(value, Tensor)}
    saved = {plain_name(key): value for key, value in saved.items()}
    for names in tied(tensors):
        if stored := [name for name in names if name in saved]:
            _require_equal(saved, stored, what)
            if lists_tied_once:
                for name in names:
                    saved.setdefault(name, saved[stored[0]])
    require_keys(list(map(plain_name, live)), saved, what)
    # Such as a quantization observer's, which take their shape from the data.
    unsized = {plain_name(name): name for name, each in module.named_buffers() if each.numel() <= 1}
    for name, tensor in tensors.items():
        if not name.endswith(_EXTRA):
            require_fit(tensor, saved[name], f"{name} of {what}", any_shape=name in unsized)

    def load() -> None:
        for name, buffer in list(module.named_buffers(remove_duplicate=False)):
            if buffer.is_inference():  # made in an evaluation, and so no longer writable
                owner, _, attribute = name.rpartition(".")
                setattr(module.get_submodule(owner), attribute, buffer.clone())
        for key, value in live.items():  # filled in place, to keep the versions that torch attaches to it
            name = plain_name(key)
            stored = saved[name]
            if sharded.is_split(value) or (isinstance(stored, Parts) and mapped.pages_of(value)):
                fill(value, stored)
                continue
            live[key] = stored.whole() if isinstance(stored, Parts) else stored
            if name in unsized and name in tensors and value.shape != stored.shape:
                module.get_buffer(unsized[name]).resize_(stored.shape)
        load_filled(module, live)

    return load


def extra_states(module: nn.Module, saved: dict[str, Any]) -> Iterator[tuple[Any, Any]]:
    """Each part with extra state, as an object with a `state_dict`, and what is saved for it."""
    for name, part in module.named_modules():
        if (key := plain_name(f"{name}.{_EXTRA}").lstrip(".")) in saved:
            stored = saved[key].whole() if isinstance(saved[key], Parts) else saved[key]
            yield SimpleNamespace(state_dict=part.get_extra_state, load_state_dict=part.set_extra_state), stored


def require_fit(live: Tensor, stored: Any, what: str, any_shape: bool = False) -> None:
    is_tensor = isinstance(stored, Tensor | Parts)
    if not is_tensor or stored.dtype != live.dtype or (stored.shape != live.shape and not any_shape):
        theirs = f"{stored.dtype} {tuple(stored.shape)}" if is_tensor else type(stored).__name__
        raise PacelineError(f"{what} is {live.dtype} {tuple(live.shape)} here, but {theirs} in the checkpoint.")


def require_keys(live: list[str], saved: dict[str, Any], what: str) -> None:
    known = set(live)
    faults = [
        f"{lack} {some_of(names)}"
        for lack, names in (
            ("the checkpoint lacks", [name for name in live if name not in saved]),
            ("this run lacks", [name for name in saved if name not in known]),
        )
        if names
    ]
    if faults:
        raise PacelineError(f"Of {what}, {'; '.join(faults)}.")


def _require_equal(saved: dict[str, Any], names: list[str], what: str) -> None:
    first = saved[names[0]]
    for name in names[1:]:
        other = saved[name]
        if isinstance(first, Parts) and isinstance(other, Parts) and not first.equals(other):
            raise PacelineError(f"{names[0]} and {name} of {what} are tied here, but differ in the checkpoint.")
