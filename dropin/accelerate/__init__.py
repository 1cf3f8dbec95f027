"""This is Paceline: `accelerate.X` is `paceline.compat.X`."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any


def _real(name: str) -> str:
    return "paceline.compat" + name.removeprefix("accelerate")


class _Alias:
    """Finds and loads each module of this package, as the very module of `paceline.compat`."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        real = name.startswith("accelerate.") and find_spec(_real(name))
        loader: Any = self
        return ModuleSpec(name, loader, origin=real.origin) if real else None

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(_real(module.__name__))

    def get_code(self, name: str) -> CodeType:
        """For `python -m accelerate.commands.launch`."""
        spec: Any = find_spec(_real(name))
        code: CodeType = spec.loader.get_code(spec.name)
        return code


sys.meta_path.insert(0, _Alias())
sys.modules[__name__] = import_module("paceline.compat")
# Importing this one later would put the module in the place of its function, `utils.tqdm`.
sys.modules["accelerate.utils"] = import_module("paceline.compat.utils")
sys.modules["accelerate.utils.tqdm"] = import_module("paceline.compat.utils.tqdm")
