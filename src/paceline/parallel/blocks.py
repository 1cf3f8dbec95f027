"""Finding the repeated blocks of a model: the units that are sharded, recomputed and compiled one at a time."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase

from torch import nn

from paceline.config.errors import PacelineError, suggest

_LISTS = (nn.ModuleList, nn.Sequential)


def find_blocks(model: nn.Module, names: Sequence[str]) -> dict[str, nn.Module]:
    """By path, and none inside another. `names` are classes or paths, and may be meant for another model."""
    modules = dict(model.named_modules())
    known = names or [name for each in modules.values() for name in getattr(each, "_no_split_modules", None) or ()]
    named = dict(_outermost(model, "", lambda path, module: _is_named(path, module, known)))
    if named or names:
        return named
    repeated = {id(each) for module in modules.values() if isinstance(module, _LISTS) for each in _repeated(module)}
    return dict(_outermost(model, "", lambda _, module: id(module) in repeated))


def require_found(names: Sequence[str], models: Sequence[nn.Module]) -> None:
    modules = [each for model in models for each in model.named_modules()]
    for name in names:
        if not any(path and _is_named(path, module, [name]) for path, module in modules):
            known = {word for path, module in modules for word in (path, type(module).__name__)}
            raise PacelineError(f"blocks names {name!r}, which is no class or path in the model.{suggest(name, known)}")


def matches(path: str, pattern: str) -> bool:
    """A `*` stands for one name in the path, or a part of one."""
    names, wanted = path.split("."), pattern.split(".")
    return len(names) == len(wanted) and all(map(fnmatchcase, names, wanted))


def uses(module: nn.Module) -> Counter[int]:
    """Under how many names the module has each parameter, by its id."""
    return Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))


def callable_parts(model: nn.Module) -> Iterator[nn.Module]:
    """The model, or the members of a container that has no forward of its own."""
    if is_container(model):
        for child in model.children():
            yield from callable_parts(child)
    else:
        yield model


def _is_named(path: str, module: nn.Module, names: Sequence[str]) -> bool:
    return any(name == type(module).__name__ or matches(path, name) for name in names)


def is_container(module: nn.Module) -> bool:
    return type(module).forward is nn.Module.forward or isinstance(module, nn.ParameterList | nn.ParameterDict)


def _repeated(members: nn.Module) -> list[nn.Module]:
    """A parametrization is in a list too, but is called only to make its owner's weight."""
    if isinstance(members, nn.utils.parametrize.ParametrizationList):
        return []
    with_matrices = [each for each in members.children() if any(p.dim() > 1 for p in each.parameters())]
    kinds = Counter(map(type, with_matrices))
    return [each for each in with_matrices if kinds[type(each)] > 1]


def _outermost(
    module: nn.Module, prefix: str, is_block: Callable[[str, nn.Module], bool]
) -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        if is_block(prefix + name, child) and not is_container(child):
            yield prefix + name, child
        else:
            yield from _outermost(child, f"{prefix}{name}.", is_block)
