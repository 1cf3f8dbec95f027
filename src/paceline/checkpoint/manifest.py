"""The file that makes a folder a checkpoint. docs/checkpoint-format.md describes it."""

import json
import re
from typing import Any

import xxhash

from paceline.checkpoint.storage import Folder
from paceline.config.errors import PacelineError

NAME = "paceline-manifest.json"
FORMAT = 2
"""The newest that this release reads."""
DATA_FOLDER = re.compile(r"paceline-[0-9a-f]{16}")
DATA_FILE = re.compile(r"[0-9]+-[0-9]+\.safetensors")
PENDING = ".pending"
"""Ends the name of a file that marks its data folder as no checkpoint: not yet, or no longer."""

_MOST_BYTES = 2**30


class DamageError(PacelineError):
    """A checkpoint's files are not as they were written. An older checkpoint may still be whole."""


def damage(folder: Folder, name: str, fault: str) -> DamageError:
    return DamageError(f"The checkpoint in {folder} is damaged: {name} {fault}.")


def dump(content: dict[str, Any]) -> bytes:
    text = _canonical({"format": 1, **content})
    if len(text) > _MOST_BYTES:
        raise PacelineError("The state has more than 1 GiB outside of tensors and arrays, which cannot be saved.")
    return b'%s,"checksum":"%s"}' % (text[:-1], xxhash.xxh3_64_hexdigest(text).encode())


def read(folder: Folder) -> dict[str, Any]:
    if not 0 < (size := folder.size(NAME)) <= _MOST_BYTES:
        raise damage(folder, NAME, "is larger than the limit of 1 GiB" if size else "is empty")
    try:
        content: dict[str, Any] = json.loads(folder.read(NAME))
        version = content["format"]
        checksum = content.pop("checksum", None)
        is_intact = checksum == xxhash.xxh3_64_hexdigest(_canonical(content))
        is_newer = version > FORMAT
        names = [] if is_newer else list(content["files"].keys())
        is_inside: Any = _is_data_file
        if version == 2:
            names, is_inside = [*names, *content["others"], content["data"]], _is_relative
        outside = [name for name in names if not is_inside(name)]
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise damage(folder, NAME, f"is not a valid manifest ({error!r})") from error
    if is_newer:
        newer = f"has format {version}, which is newer than the {FORMAT} that this release reads"
        if is_intact:
            raise PacelineError(f"{folder / NAME} {newer}. Upgrade Paceline.")
        raise damage(folder, NAME, f"{newer}, and does not match its checksum")
    for name in outside:
        raise damage(folder, NAME, f"names {name!r}, which is outside the checkpoint's data folder")
    if not is_intact:
        raise damage(folder, NAME, "does not match its checksum")
    return content


def _is_data_file(name: str) -> bool:
    data, _, file = name.partition("/")
    return bool(DATA_FOLDER.fullmatch(data) and DATA_FILE.fullmatch(file))


def _is_relative(name: str) -> bool:
    return not {"", ".", ".."} & set(name.split("/"))


def _canonical(content: dict[str, Any]) -> bytes:
    """The checksum covers the content, not its spelling, so a manifest that an editor has reindented still loads."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()
