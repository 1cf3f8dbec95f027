"""Prints the names and signatures of `accelerate`, as JSON."""

import enum
import importlib
import inspect
import json
import sys
from pathlib import Path

MODULES = """accelerator big_modeling checkpointing data_loader hooks launchers local_sgd logging optimizer
parallelism_config scheduler state tracking utils.constants utils.dataclasses utils.deepspeed utils.environment
utils.fsdp_utils utils.imports utils.memory utils.modeling utils.offload utils.operations utils.other utils.random
utils.tqdm utils.versions""".split()  # noqa: SIM905


def signature(function):
    def default(value):
        is_plain = isinstance(value, str | int | float | tuple | None)
        return repr(getattr(value, "value", value)) if is_plain or isinstance(value, enum.Enum) else "..."

    parameters = inspect.signature(function).parameters.values()
    marks = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    return ", ".join(
        marks.get(each.kind, "") + each.name + ("" if each.default is each.empty else f"={default(each.default)}")
        for each in parameters
        if each.name != "self"
    )


def describe(value):
    if hasattr(value, "lacks"):
        return "lacking"
    if inspect.isclass(value) and issubclass(value, enum.Enum):
        return str(sorted((each.name, each.value) for each in value))
    if inspect.isclass(value) and issubclass(value, BaseException):
        return "exception"
    return signature(value) if callable(value) else "value"


def own_names():
    """What the real package exports, and the members that its own classes have."""
    for path in ("", "utils", *MODULES):
        module = importlib.import_module(f"accelerate.{path}".strip("."))
        for name, value in list(vars(module).items()):
            is_own = path in ("", "utils") or getattr(value, "__module__", None) == module.__name__
            if name.startswith("_") or inspect.ismodule(value) or not is_own:
                continue
            yield path, name, ""
            bases = value.__mro__ if inspect.isclass(value) and not issubclass(value, enum.Enum) else ()
            members = (each for base in bases if base.__module__.startswith("accelerate") for each in vars(base))
            yield from (
                (path, name, each) for each in members if not each.startswith("_") and path not in ("", "utils")
            )


def look_up(path, name, member):
    value = getattr(importlib.import_module(f"accelerate.{path}".strip(".")), name, None)
    if member and name in ("Accelerator", "AcceleratorState") and not hasattr(value, member):
        accelerator = importlib.import_module("accelerate").Accelerator(cpu=True)
        value = accelerator if name == "Accelerator" else accelerator.state
    if value is None or (member and not hasattr(value, member) and not hasattr(value, "lacks")):
        return "absent"
    if not member or hasattr(value, "lacks"):
        return describe(value)
    return signature(found) if inspect.isroutine(found := getattr(value, member)) else "value"


if __name__ == "__main__":
    names = [key.split(":") for key in json.loads(Path(sys.argv[1]).read_text())] if sys.argv[1:] else own_names()
    print(json.dumps({":".join(each): look_up(*each) for each in names}))
