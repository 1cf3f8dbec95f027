"""What a model needs of memory, from the shapes of its tensors. Arithmetic only."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from paceline.bigmodel.headers import Entry

INT4_GROUP = 64
BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1, "int4": 0.5 + 2 * 2 / INT4_GROUP}
"""Of one weight. Each group in int4 has a scale and a zero, here of 16 bits."""

_BLOCK = re.compile(r".*?\.[0-9]+(?=\.)|[0-9]+(?=\.)")
_UNQUANTISED = re.compile(r"emb|\bw[tp]e\b|\bshared\b|lm_head")
_COPIES_IN_TRAINING = 4  # the weights, their gradients, and Adam's two moments


class Estimate(NamedTuple):
    weights: int
    largest_layer: int
    trainable: int

    def training(self, shards: int) -> int:
        """On each process. A sharded one also has a whole layer, and that layer's gradient."""
        frozen = self.weights - self.trainable
        return frozen + _COPIES_IN_TRAINING * self.trainable // shards + 2 * self.largest_layer * (shards > 1)


def estimate(entries: Mapping[str, Entry], dtype: str) -> Estimate:
    """Only the matrices of linear layers are quantised. The rest then have 16 bits."""
    layers, trainable = Counter[str](), 0
    for name, entry in distinct(entries).items():
        is_float, is_linear = "float" in entry.dtype, len(entry.shape) == 2 and not _UNQUANTISED.search(name)
        each = BYTES[dtype] if is_linear or "float" in dtype else 2
        size = round(entry.numel * (each if is_float else entry.itemsize))
        layers[block[0] if (block := _BLOCK.match(name)) else name.rpartition(".")[0]] += size
        trainable += size * is_float
    return Estimate(layers.total(), max(layers.values(), default=0), trainable)


def distinct(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Without the second names of tied weights, and the masks that older files of GPT-2 hold."""
    seen = {(each.path, each.offset or name, each.shape): name for name, each in reversed(list(entries.items()))}
    return {name: entries[name] for name in seen.values() if not re.search(r"\.attn\.(masked_)?bias$", name)}
