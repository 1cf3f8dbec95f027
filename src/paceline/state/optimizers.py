"""The state of optimizers and schedulers."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from paceline.checkpoint.saved import Saved
from paceline.checkpoint.shards import Parts, read_like
from paceline.config.errors import PacelineError
from paceline.tensors.elsewhere import is_elsewhere
from paceline.tensors.optimizers import is_torchs_own, keys_in, parameters_of
from paceline.tensors.sharded import is_split


def read_state(optimizer: Optimizer, saved: Saved, number: int) -> dict[str, Any]:
    is_whole = not any(map(is_split, parameters_of(optimizer)))
    if is_whole and not saved.is_foreign:
        return saved.state("shared", "optimizers", number, on_cpu=True)  # type: ignore[no-any-return]
    state: dict[str, Any] = saved.unread("shared", "optimizers", number)
    if "param_groups" in state:  # torch's sharded files leave out an empty state, such as plain SGD's
        state = {"state": {}, **state}
    entries = (each for each in state.get("state", {}).values() if isinstance(each, dict))
    is_read = is_whole and not any(isinstance(value, Parts) for each in entries for value in each.values())
    return state if is_read else read_own_part(optimizer, state)


def read_own_part(optimizer: Optimizer, unread: dict[str, Any]) -> dict[str, Any]:
    parameters, state = parameters_of(optimizer), {"state": {}, **unread}
    owners = dict(zip(keys_in(state), parameters, strict=False))  # a difference is refused by `require_fit`
    by_parameter = {
        key: read_like(value, owners.get(key))
        for key, value in state.pop("state").items()
        if not is_elsewhere(owners.get(key))
    }
    return {**read_like(state, None), "state": by_parameter}


def require_fit(
    optimizer: Optimizer, state: dict[str, Any], names: list[str], saved_names: list[str] | None, what: str
) -> None:
    """Check that `state` is that of the same parameters."""
    groups = state.get("param_groups")
    if groups is None:  # a wrapper with a layout of its own
        return
    sizes, saved_sizes = ([len(group["params"]) for group in each] for each in (optimizer.param_groups, groups))
    if sizes != saved_sizes:
        raise PacelineError(
            f"{what} has groups of {sizes} parameters here, but of {saved_sizes} in the checkpoint. If the run added "
            "a group, add it before load_state."
        )
    for name, saved_name in zip(names, saved_names or names, strict=True):
        if name != saved_name:
            raise PacelineError(
                f"{what} has {name} where the checkpoint has {saved_name}. They must be in the same order."
            )
    if saved_names is None and (lacking := optimizer.defaults.keys() - groups[0].keys()) & {"betas", "momentum", "eps"}:
        raise PacelineError(f"{what} is of another kind than the checkpoint's, which has no {min(lacking)}.")


def load(optimizer: Optimizer, state: dict[str, Any]) -> None:
    if is_torchs_own(optimizer):
        optimizer.state.clear()  # or the device would have to hold both
    optimizer.load_state_dict(state)
    # torch casts all state to its parameter's dtype, which would round fp32 moments of bf16 weights.
    for key, parameter in zip(keys_in(state), parameters_of(optimizer), strict=False):
        for name, value in state["state"].get(key, {}).items():
            loaded = optimizer.state[parameter].get(name)
            if isinstance(value, Tensor) and isinstance(loaded, Tensor) and loaded.dtype != value.dtype:
                optimizer.state[parameter][name] = value.to(loaded.device)


def scheduler_state(scheduler: Any) -> dict[str, Any]:
    """A scheduler's functions are code, which the resumed script has too."""
    return {key: value for key, value in scheduler.state_dict().items() if not callable(value)}
