"""Finding and reading a config file. It is parsed but never evaluated: every value stays text."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from paceline.config import spellings
from paceline.config.environment import read_variable
from paceline.config.errors import PacelineError, suggest
from paceline.config.settings import Given

_MOST_BYTES = 256 * 1024
_NULL = "tag:yaml.org,2002:null"
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "timestamp", "seq")}


def own_path() -> Path:
    """The file that `paceline config` writes."""
    return Path(read_variable("XDG_CONFIG_HOME") or "~/.config", "paceline", "config.yaml").expanduser()


def accelerates_path() -> Path:
    cache = Path(read_variable("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    return Path(read_variable("HF_HOME") or cache, "accelerate", "default_config.yaml").expanduser()


def named_path(flag: str | None) -> Path | None:
    name = flag or read_variable("PACELINE_CONFIG_FILE")
    return Path(name).expanduser() if name else None


def read(path: Path) -> dict[str, Given]:
    """The file's entries, with those of its sections under their flags' names."""
    root = _parse(path)
    entries: dict[str, Given] = {}
    for key, node, line in _entries(path, root, spellings.FILE_KEYS):
        if key not in spellings.SECTIONS:
            _add(entries, path, key, node, line)
            continue
        names = spellings.SECTIONS[key]
        for inner, value, inner_line in _entries(path, node, names, f" under {key}"):
            _add(entries, path, names[inner], value, inner_line)
    return entries


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise PacelineError(f"{path} is larger than the {_MOST_BYTES // 1024} KiB that a config file may have.")
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise PacelineError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise PacelineError(f"{path} is not Unicode text ({error}). Save it as UTF-8.") from None


def _parse(path: Path) -> yaml.Node | None:
    text = read_text(path).replace("\t", " ")  # JSON is YAML, but for tabs
    try:
        root: yaml.Node | None = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise PacelineError(f"Line {line} of {path} is not valid YAML or JSON: {error.problem}.") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        raise PacelineError(f"{path} is not valid YAML or JSON: {str(error).splitlines()[0]}.") from None
    return root


def _entries(path: Path, node: Any, known: Collection[str], where: str = "") -> list[tuple[str, Any, int]]:
    if node is None or node.tag == _NULL:
        return []
    if not isinstance(node, yaml.MappingNode):
        raise PacelineError(f"Line {node.start_mark.line + 1} of {path} needs entries such as `name: value`{where}.")
    found: dict[str, tuple[str, Any, int]] = {}
    for key, value in node.value:
        line = key.start_mark.line + 1
        written = key.value if isinstance(key, yaml.ScalarNode) else "..."
        name = written.strip().lower().replace("-", "_")
        if name not in known:
            raise PacelineError(f"Line {line} of {path} has the unknown key {written!r}{where}.{suggest(name, known)}")
        if name in found:
            raise PacelineError(f"{path} sets {name} twice, on lines {found[name][2]} and {line}. Remove one.")
        found[name] = (name, value, line)
    return list(found.values())


def _add(entries: dict[str, Given], path: Path, name: str, node: Any, line: int) -> None:
    if node.tag == _NULL:
        return
    source = f"The key {name} on line {line} of {path}"
    if name in entries:
        raise PacelineError(f"{source} is given twice. {entries[name].source} is the other; remove one.")
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    if node.tag not in _PLAIN_TAGS or not all(isinstance(item, yaml.ScalarNode) for item in items):
        raise PacelineError(f"{source} needs a plain value.")
    entries[name] = Given([item.value for item in items] if items is node.value else node.value, source)
