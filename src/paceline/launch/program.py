"""What each process runs."""

import shutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Literal, NamedTuple

from paceline.config.errors import PacelineError


class Program(NamedTuple):
    kind: Literal["script", "module", "executable"]
    command: list[str]

    @property
    def name(self) -> str:
        return self.command[0]

    @property
    def folder(self) -> str:
        """What Python puts first on the import path."""
        if self.kind == "module":
            return str(Path.cwd())
        return str(Path(self.name).absolute() if self.is_archive else Path(self.name).resolve().parent)

    @property
    def is_archive(self) -> bool:
        """Whether the script is a folder or zip file with a `__main__.py`."""
        return self.kind == "script" and (Path(self.name).is_dir() or self.name.endswith((".zip", ".pyz")))

    def check(self) -> None:
        if not self.command or not self.name:
            raise PacelineError("Name a script to run, as in: paceline launch -n 2 train.py")
        if self.kind == "script" and not Path(self.name).exists():
            raise PacelineError(f"There is no script {self.name!r} in {Path.cwd()}.")
        if self.kind == "executable" and not shutil.which(self.name):
            hint = f" Is it executable? For a file here, write ./{self.name}." if Path(self.name).exists() else ""
            raise PacelineError(f"There is no program {self.name!r} to run.{hint}")
        if self.kind == "module" and ((self.name.endswith(".py") and Path(self.name).exists()) or not self._specs()):
            raise PacelineError(f"There is no module {self.name!r}. -m takes a name such as package.train.")

    def sources(self) -> list[Path]:
        """The files that Python runs first, in order, found without running any."""
        if self.kind == "module":
            return [Path(spec.origin) for spec in self._specs() if spec.origin]
        return [Path(self.name, "__main__.py") if self.is_archive else Path(self.name)]

    def _specs(self) -> list[ModuleSpec]:
        top, *rest = self.name.split(".")
        spec = top and (PathFinder.find_spec(top, [self.folder, *sys.path]) or find_spec(top))
        specs = []
        for part in [*rest, "__main__", ""]:
            if not spec:
                break
            specs.append(spec)
            spec = PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
        return specs
