"""Putting back the state of an object that has already taken a checkpoint's."""

from collections.abc import Callable
from typing import Any

import torch

from paceline.checkpoint import codec
from paceline.runtime import stateful
from paceline.tensors.sharded import local


def plan_undo(member: Any) -> Callable[[], None]:
    """The member gets its very own tensors back, since others may hold them too."""
    encoder = codec.Encoder()
    try:
        tree = encoder.encode(stateful.state_of(member), "state")
        values = {name: local(tensor).detach().to("cpu", copy=True) for name, tensor in encoder.tensors.items()}
    except Exception:  # such as an average that has no state before its first update
        return lambda: None

    def undo() -> None:
        for name, tensor in encoder.tensors.items():
            if not torch.equal(local(tensor).cpu(), values[name]):
                local(tensor).data.copy_(values[name])
        stateful.load_into(member, codec.decode(tree, lambda node: encoder.tensors[node["name"]]))

    return undo
