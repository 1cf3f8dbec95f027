"""Finding the statements at the top of a script that can run once, before a fork, in place of once in each process.

torch and the libraries under it read environment variables while they are imported. So the search ends at the first
statement that might set one, unless it does so in plain sight and alike on every process.
"""

import ast
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from typing import NamedTuple

from paceline.config.system import IS_LINUX
from paceline.launch.program import Program

_SHARED = {"torch", "numpy", "paceline"}
# These change nothing that torch reads. They are left to each process, since they may start threads or read its rank.
_HARMLESS = sys.stdlib_module_names | {
    *("accelerate", "diffusers", "peft", "trl"),
    *("datasets", "einops", "evaluate", "huggingface_hub", "matplotlib", "pandas", "PIL", "psutil", "rich"),
    *("safetensors", "scipy", "sklearn", "timm", "torchaudio", "torchvision", "tqdm", "transformers", "yaml"),
}


class Prologue(NamedTuple):
    statements: list[str]
    obstacle: str | None = None
    """Why there are none."""


def find_prologue(program: Program) -> Prologue:
    if program.kind == "executable" or not IS_LINUX:
        return Prologue([], "forking is for Python scripts on Linux")
    statements: list[str] = []
    has_torch, obstacle = False, "the script does not import torch at its top"
    try:
        for place, node in _statements(program):
            packages = _imported(node)
            is_known = packages and all(_is_known(name, program.folder) for name in packages)
            if not (is_known or _is_inert(node) or _sets_variable(node)):
                obstacle = f"{place} comes before the import of torch, and might set a variable for it"
                break
            statements += _shared_part(node)
            has_torch |= "torch" in packages or ("paceline" in packages and isinstance(node, ast.ImportFrom))
    except (OSError, SyntaxError, ValueError, RecursionError):  # which Python itself will report
        return Prologue([], "the script cannot be read as Python source")
    return Prologue(statements) if has_torch else Prologue([], obstacle)


def _statements(program: Program) -> Iterator[tuple[str, ast.stmt]]:
    for path in program.sources():
        if not path.is_file():  # a pipe can be read only once
            raise OSError
        yield from ((f"line {node.lineno} of {path.name}", node) for node in ast.parse(path.read_bytes()).body)


def _imported(node: ast.stmt) -> set[str]:
    if isinstance(node, ast.Import):
        return {alias.name.partition(".")[0] for alias in node.names}
    if isinstance(node, ast.ImportFrom):
        return {"." if node.level else str(node.module).partition(".")[0]}
    return set()


def _is_known(package: str, folder: str) -> bool:
    """A script may have a `datasets.py` of its own. One that hides a shared package is found after the import."""
    own = PathFinder.find_spec(package, [folder]) if package in _HARMLESS else None
    return package in _SHARED or (package in _HARMLESS and not (own and own.origin))


def _is_inert(node: ast.stmt) -> bool:
    """A docstring, or a name for a constant."""
    match node:
        case ast.Expr(ast.Constant()) | ast.Assign([ast.Name()], ast.Constant()):
            return True
    return False


def _sets_variable(node: ast.stmt) -> bool:
    match node:
        case ast.Assign([ast.Subscript(mapping, ast.Constant(str()))], ast.Constant(str())) | ast.Expr(
            ast.Call(ast.Attribute(mapping, "setdefault"), [ast.Constant(str()), ast.Constant(str())], [])
        ):
            return ast.unparse(mapping) == "os.environ"
    return False


def _shared_part(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.Import):
        return [f"import {alias.name}" for alias in node.names if alias.name.partition(".")[0] in _SHARED]
    return [ast.unparse(node)] if _imported(node) & _SHARED or _sets_variable(node) else []
