"""Streaming tensors into the safetensors format, and telling which of them are tied.

The safetensors library writes only whole files to local paths. Here the bytes come in pieces, straight from the
tensors' memory, so that they can be hashed and sent anywhere with no copy of the whole.
"""

from collections.abc import Hashable, Iterator, Mapping

import msgspec
import torch
from torch import Tensor

from paceline.tensors import mapped, sharded

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}

_IN_NUMPY = {torch.float64, torch.float32, torch.int64}
_ALIGNMENT = 64
_DEVICE_BYTES = 64 * 2**20  # fetched from a GPU at a time


def memory_key(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the very same elements."""
    address = tensor.data_ptr() or id(tensor)  # an empty tensor has no memory to share
    return address, tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()


def tie_key(tensor: Tensor) -> Hashable:
    """Like `memory_key`, also for a tensor that has no memory here, or only a part of it."""
    if tensor.is_meta or sharded.is_split(tensor):
        return sharded.identity(tensor)
    is_plain = tensor.layout == torch.strided and type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
    return memory_key(tensor) if is_plain else id(tensor)


def tied(tensors: Mapping[str, Tensor]) -> list[list[str]]:
    names: dict[Hashable, list[str]] = {}
    for name, tensor in tensors.items():
        names.setdefault(tie_key(tensor), []).append(name)
    return [each for each in names.values() if len(each) > 1]


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order. A view, unless they lie in another order."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def pieces(tensor: Tensor) -> Iterator[memoryview]:
    if tensor.is_cpu and tensor.dtype in _IN_NUMPY and tensor.numel() and tensor.is_contiguous():
        yield tensor.numpy(force=True).data.cast("B")  # a third of the calls, which matters for small tensors
    else:
        flat = as_bytes(tensor)
        yield from (piece.cpu().numpy().data for piece in ((flat,) if flat.is_cpu else flat.split(_DEVICE_BYTES)))
    mapped.release(tensor)  # or saving an offloaded model would bring all of it into memory


def file_pieces(tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None) -> Iterator[memoryview]:
    """A safetensors file. A dtype that the format lacks is stored as bytes, in one more dimension."""
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)  # keeps every tensor aligned
    header: dict[str, object] = {"__metadata__": {**(metadata or {}), "format": "pt"}}
    end = 0
    for name, tensor in ordered:
        shape = tuple(tensor.shape) if tensor.dtype in DTYPES else (*tensor.shape, tensor.itemsize)
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": DTYPES.get(tensor.dtype, "U8"), "shape": shape, "data_offsets": (start, end)}
    text = msgspec.json.encode(header)
    text += b" " * (-(len(text) + 8) % _ALIGNMENT)
    yield memoryview(len(text).to_bytes(8, "little") + text)
    for _, tensor in ordered:
        yield from pieces(tensor)


def into_files(tensors: Mapping[str, Tensor], most_bytes: int, most_tensors: int = 2**17) -> list[dict[str, Tensor]]:
    """Consecutive groups within the limits. A larger tensor is alone in its group."""
    files: list[dict[str, Tensor]] = []
    size = 0
    for name, tensor in tensors.items():
        size += tensor.nbytes
        if not files or size > most_bytes or len(files[-1]) == most_tensors:  # the format limits its header
            files.append({})
            size = tensor.nbytes
        files[-1][name] = tensor
    return files
