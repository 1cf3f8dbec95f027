"""A hash of nested data that is equal on every process that holds equal data."""

from numbers import Number
from typing import Any

import numpy as np
import xxhash
from torch import Tensor

from paceline.tensors import nested, weights


def fingerprint(value: Any) -> int:
    if type(value) is list and set(map(type, value)) == {int}:  # a batch of indices, hashed as below but at once
        return xxhash.xxh3_64_intdigest(("%d\0" * len(value) % tuple(value)).encode())
    digest = xxhash.xxh3_64()
    for leaf in nested.leaves(value):
        digest.update(_content(leaf))
        digest.update(b"\0")
    return digest.intdigest()


def fingerprint_or_none(value: Any) -> int | None:
    """For a check that is not worth an error: samples may be anything, such as jagged or cyclic."""
    try:
        return fingerprint(value)
    except Exception:
        return None


def _content(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return weights.as_bytes(leaf.detach().to_dense().cpu()).numpy()
    if isinstance(leaf, str | Number):
        return repr(leaf).encode()
    if isinstance(leaf, bytes):
        return leaf
    if isinstance(leaf, np.ndarray) or hasattr(leaf, "__array_interface__"):
        array = np.asarray(leaf)
        return fingerprint(array.tolist()).to_bytes(8) if array.dtype.hasobject else array.tobytes()
    # Of any other object, only plain attributes are sure to be free of addresses and handles.
    plain = [item for item in getattr(leaf, "__dict__", {}).values() if isinstance(item, (*nested.ARRAYS, str, int))]
    return type(leaf).__name__.encode() + (fingerprint(plain).to_bytes(8) if plain else b"")
