"""The gradients of the drop-in's unfinished window, for other processes than those that saved them."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from paceline.tensors import sharded


def cuts_of(parameters: list[Tensor], numbers: Iterable[int]) -> dict[int, tuple[tuple[int, ...], int]]:
    """For each sharded one, where this process's part begins, and how many different parts there are."""
    split = (number for number in numbers if sharded.is_sharded(parameters[number]))
    return {number: (sharded.offset(parameters[number]), sharded.part_count(parameters[number])) for number in split}


def mean_of(entries: Iterable[Mapping[str, Any]], parameters: list[Tensor]) -> dict[int, Tensor] | None:
    """This process's part of the mean over those that saved, which stays the mean if every process here has it.

    None if the entries do not say where their shards belong.
    """
    sums: dict[int, Tensor] = {}
    count = 0
    for entry in entries:
        count += 1
        for number, part in entry["gradients"].items():
            parameter = parameters[number]
            if cut := entry.get("cuts", {}).get(number):
                (starts, parts), whole = cut, torch.zeros(parameter.shape, dtype=part.dtype)
                whole[tuple(slice(at, at + length) for at, length in zip(starts, part.shape, strict=True))] = (
                    part * parts
                )
                part = whole
            if part.shape != parameter.shape:
                return None
            part = sharded.part_of(part, parameter).clone() if sharded.is_sharded(parameter) else part
            sums[number] = sums[number] + part if number in sums else part
    return {number: total / count for number, total in sums.items()}
