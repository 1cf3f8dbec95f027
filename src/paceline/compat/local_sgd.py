"""Training with few synchronisations."""

from typing import Any

from torch import nn

from paceline import local_sgd


class LocalSGD(local_sgd.LocalSGD):
    def __init__(self, accelerator: Any, model: nn.Module, local_sgd_steps: int, enabled: bool = True) -> None:
        super().__init__(accelerator, model, local_sgd_steps, enabled and accelerator.num_processes > 1)
