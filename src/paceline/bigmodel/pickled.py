"""Where the tensors are in a file that `torch.save` wrote. None of the file's code is run."""

import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from paceline.bigmodel.headers import Entry
from paceline.checkpoint.codec import dtype_name
from paceline.config import internals
from paceline.config.errors import PacelineError


def entries_of(path: Path) -> dict[str, Entry]:
    try:
        can_map = zipfile.is_zipfile(path) and _is_stored_plainly(path)
        state = internals.load_without_values(path) if can_map else torch.load(path, "cpu", weights_only=True)
    except Exception as error:
        if isinstance(error, pickle.UnpicklingError) and (needed := re.search(r"GLOBAL (\S+)", str(error))):
            raise PacelineError(f"{path} is a pickle that would call {needed[1]}, so it is not loaded.") from None
        if "not in the zipfile format" in str(error):
            raise PacelineError(
                f"{path} is no file of weights, or has the format from before PyTorch 1.6, which this torch cannot "
                "read without running its code. If you trust it, load it with weights_only=False and save it again."
            ) from None
        raise PacelineError(f"{path} is truncated, or no file of weights ({type(error).__name__}).") from error
    if not isinstance(state, Mapping) or not any(isinstance(each, Tensor) for each in state.values()):
        raise PacelineError(f"{path} holds no state_dict: it needs names with a tensor for each.")
    return {name: _entry(path, each, can_map) for name, each in state.items() if isinstance(each, Tensor)}


def _is_stored_plainly(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(each.compress_type == zipfile.ZIP_STORED for each in archive.infolist())


def _entry(path: Path, tensor: Tensor, can_map: bool) -> Entry:
    form = path, dtype_name(tensor.dtype), tensor.itemsize, tuple(tensor.shape)
    if not can_map:
        return Entry(*form, loaded=tensor.detach())
    return Entry(
        *form, internals.offset_in_file(tensor) + int(tensor.storage_offset()) * tensor.itemsize, tensor.stride()
    )
