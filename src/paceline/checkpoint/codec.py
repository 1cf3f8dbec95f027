"""Python state as JSON that names its tensors. Only the types listed here are ever built, so no code is run."""

import base64
import math
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Hashable
from datetime import date, datetime, timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.tensors import sharded
from paceline.tensors.weights import tie_key

TAG = "$"

Reader = Callable[[dict[str, Any]], Any]

_EXACT_IN_JSON = {type(None), bool, int, str}
_FACTORIES = {None: None} | {kind.__name__: kind for kind in (int, float, str, list, dict, set)}


class _Form(NamedTuple):
    """How a type is taken apart into values that are simpler, and built from them."""

    parts: Callable[[Any], Any]
    build: Callable[[Any], Any]


def _pairs(mapping: Any) -> list[Any]:
    return [[key, value] for key, value in mapping.items()]


def _ordered(parts: list[Any]) -> OrderedDict[Any, Any]:
    items, versions = parts
    return internals.with_module_versions(OrderedDict(items), versions)


def named_dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch)[name], torch.dtype):
        raise TypeError(f"{name} is no dtype")
    return dtype


@cache
def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


_FORMS: dict[type, _Form] = {
    float: _Form(repr, float),
    complex: _Form(repr, complex),
    bytes: _Form(lambda value: base64.b64encode(value).decode(), base64.b64decode),
    tuple: _Form(list, tuple),
    set: _Form(list, set),
    frozenset: _Form(list, frozenset),
    range: _Form(lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
    deque: _Form(lambda value: [list(value), value.maxlen], lambda parts: deque(*parts)),
    dict: _Form(_pairs, dict),
    OrderedDict: _Form(lambda value: [dict(value), internals.module_versions(value)], _ordered),
    Counter: _Form(dict, Counter),
    defaultdict: _Form(
        lambda value: [{kind: name for name, kind in _FACTORIES.items()}[value.default_factory], dict(value)],
        lambda parts: defaultdict(_FACTORIES[parts[0]], parts[1]),
    ),
    Namespace: _Form(vars, lambda parts: Namespace(**parts)),
    SimpleNamespace: _Form(vars, lambda parts: SimpleNamespace(**parts)),
    Path: _Form(str, Path),
    date: _Form(date.isoformat, date.fromisoformat),
    datetime: _Form(datetime.isoformat, datetime.fromisoformat),
    timedelta: _Form(lambda value: [value.days, value.seconds, value.microseconds], lambda parts: timedelta(*parts)),
    torch.Size: _Form(list, torch.Size),
    torch.dtype: _Form(dtype_name, named_dtype),
    torch.device: _Form(str, torch.device),
    np.ndarray: _Form(
        lambda value: [value.dtype.str, list(value.shape), torch.from_numpy(value.flatten().view(np.uint8))],
        lambda parts: np.frombuffer(parts[2].numpy(), parts[0]).reshape(parts[1]).copy(),
    ),
    np.generic: _Form(
        lambda value: [np.asarray(value).dtype.str, np.asarray(value).tobytes()],
        lambda parts: np.frombuffer(parts[1], parts[0])[0],
    ),
}
_FORMS_BY_TAG = {kind.__name__: form for kind, form in _FORMS.items()}


class Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        """By the path where each was first met. They are not copied."""
        self._names: dict[Hashable, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        try:
            return self._encode(value, path)
        except RecursionError:
            raise PacelineError(f"The state at {path} cannot be saved, since it contains itself.") from None

    def _encode(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind in _EXACT_IN_JSON or (kind is float and math.isfinite(value)):
            return value
        if isinstance(value, Tensor):
            return self._tensor(value, path)
        if kind is list:
            if set(map(type, value)) <= _EXACT_IN_JSON:
                return value.copy()
            return [self._encode(item, f"{path}/{at}") for at, item in enumerate(value)]
        if kind is dict:
            if TAG not in value and set(map(type, value)) <= {str}:
                return {key: self._encode(item, f"{path}/{key}") for key, item in value.items()}
            pairs = [[self._encode(key, path), self._encode(item, f"{path}/{key}")] for key, item in value.items()]
            return {TAG: "dict", "of": pairs}
        kind = Path if isinstance(value, Path) else np.generic if isinstance(value, np.generic) else kind
        has_objects = kind in (np.ndarray, np.generic) and value.dtype.kind in "OVT"
        if kind not in _FORMS or has_objects or getattr(value, "default_factory", None) not in _FACTORIES.values():
            raise _unstorable(path, type(value).__qualname__ + (f" of dtype {value.dtype}" if has_objects else ""))
        return {TAG: kind.__name__, "of": self._encode(_FORMS[kind].parts(value), path)}

    def _tensor(self, tensor: Tensor, path: str) -> Any:
        is_split = sharded.is_split(tensor)
        is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not is_split
        if is_wrapper or tensor.is_meta or tensor.is_quantized or tensor.is_nested or tensor.is_mkldnn:
            kind = type(tensor).__name__ if is_wrapper else "meta" if tensor.is_meta else "quantized or nested"
            raise _unstorable(path, f"{kind} tensor")
        if tensor.layout != torch.strided:
            sparse = tensor.detach().to_sparse_coo()
            parts = [*internals.sparse_parts(sparse), list(sparse.shape), sparse.is_coalesced(), str(tensor.layout)]
            return {TAG: "sparse", "of": self._encode(parts, path)}
        key = tie_key(tensor)
        if key not in self._names:
            name = path if path.isascii() else ascii(path)[1:-1]
            while name in self.tensors:
                name += "'"
            self._names[key], self.tensors[name] = name, tensor
        node: dict[str, Any] = {TAG: "tensor", "name": self._names[key]}
        # Which kernel runs, and so how it rounds, can depend on these.
        if not is_split and tensor.dim() > 1 and (1 in tensor.shape or not tensor.is_contiguous()):
            node["strides"] = torch.empty_like(tensor, device="meta").stride()
        if tensor.requires_grad and tensor.is_leaf:
            node["requires_grad"] = True
        if isinstance(tensor, torch.nn.Parameter):
            node["is_parameter"] = True
        return node if tensor.is_cpu else node | {"on_device": True}


def is_tensor(node: Any) -> bool:
    return type(node) is dict and node.get(TAG) == "tensor"


def decode(node: Any, tensor: Reader, lazily: Reader | None = None) -> Any:
    """The value of `node`. `tensor` gives that of each tensor's node; `lazily`, of those that are values themselves."""
    if type(node) is list:
        return (
            node.copy() if set(map(type, node)) <= _EXACT_IN_JSON else [decode(item, tensor, lazily) for item in node]
        )
    if type(node) is not dict:
        return node
    if TAG not in node:
        return {key: decode(item, tensor, lazily) for key, item in node.items()}
    if is_tensor(node):
        return (lazily or tensor)(node)
    parts = decode(node["of"], tensor, lazily if node[TAG] in ("dict", "tuple") else None)
    return _sparse(*parts) if node[TAG] == "sparse" else _FORMS_BY_TAG[node[TAG]].build(parts)


def _sparse(indices: Tensor, values: Tensor, shape: list[int], is_coalesced: bool, layout: str) -> Tensor:
    sparse = torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=is_coalesced)
    layouts = {str(each): each for each in (torch.sparse_csr, torch.sparse_csc)}
    return sparse.to_sparse(layout=layouts[layout]) if layout in layouts else sparse


def _unstorable(path: str, kind: str) -> PacelineError:
    return PacelineError(
        f"The state at {path} cannot be saved, since it is a {kind}. A checkpoint holds no pickles: have "
        "state_dict return tensors, arrays, numbers, strings and Python's own containers of them."
    )
