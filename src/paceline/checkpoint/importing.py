"""Reading the weights that `save_model` or `save_pretrained` wrote, without holding them in memory."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from paceline.checkpoint.export import INDEX, SINGLE
from paceline.config.errors import PacelineError

_MAPPED_BYTES = 16 * 2**20  # pages that have been read count as this process's memory until the file is closed


def weight_files(path: Path) -> list[Path]:
    """`path` is a folder, an index, or one safetensors file."""
    found = next(filter(Path.is_file, (path / SINGLE, path / INDEX, path)), None)
    if found is None:
        raise PacelineError(f"{path} is neither a safetensors file nor a folder with {SINGLE} or its index.")
    if found.suffix != ".json":
        return [found]
    try:
        names = sorted(set(json.loads(found.read_bytes())["weight_map"].values()))
        if outside := [name for name in names if Path(name).name != name]:
            raise PacelineError(f"{found} names {outside[0]}, which is not a file beside it.")
    except (ValueError, KeyError, TypeError, AttributeError):
        raise PacelineError(f"{found} is not an index of weights: it needs a weight_map of names to files.") from None
    return [found.with_name(name) for name in names]


def read_tensors(files: Sequence[Path]) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, mapped from its file. Only what the caller copies is read."""
    for path in files:
        try:
            file, mapped = safe_open(path, "pt"), 0
            for name in file.offset_keys():
                if mapped > _MAPPED_BYTES:
                    file, mapped = safe_open(path, "pt"), 0
                tensor = file.get_tensor(name)
                mapped += tensor.nbytes
                yield name, tensor
        except (OSError, SafetensorError) as error:
            raise PacelineError(f"{path} cannot be read as safetensors: {error}") from error
