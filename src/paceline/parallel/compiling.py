"""`compile=`: a repeated block is compiled once, and the loss stays outside, where `backward` can read it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from paceline.config.errors import PacelineError, suggest
from paceline.config.settings import Config
from paceline.tensors import nested
from paceline.tensors.patch import ForwardPatch


def check_backend(backend: str) -> None:
    if backend not in (known := torch.compiler.list_backends(())):
        raise PacelineError(f"compile is {backend!r}, which is no backend of torch.compile.{suggest(backend, known)}")


def compile_blocks(model: nn.Module, blocks: Mapping[str, nn.Module], config: Config, may_be_whole: bool) -> None:
    """A model without blocks, or whose blocks are single layers, is compiled as a whole."""
    layered = [each for each in blocks.values() if any(True for _ in each.children())]
    for module in layered or ([model] if may_be_whole else blocks.values()):
        Compiled(module, config)


class Compiled(ForwardPatch):
    def __init__(self, module: nn.Module, config: Config) -> None:
        super().__init__(module)
        self._compiled = torch.compile(self.inner, backend=str(config.compile), **config.compile_options)
        self._weighs_losses = not config.conventions.averages

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        output = self._compiled(*args, **kwargs)
        if self._weighs_losses and any(each.requires_grad and not each.dim() for each in nested.tensors(output)):
            raise PacelineError(
                f"{type(self.module).__name__} returns a loss, and once that is compiled its count cannot be read. "
                "Name the modules to compile in blocks."
            )
        return output
