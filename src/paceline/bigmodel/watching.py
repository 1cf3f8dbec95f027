"""Noticing that a model's file has been overwritten. It would give other weights in silence, or crash the process."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from paceline.parallel.blocks import is_container
from paceline.tensors import mapped
from paceline.tensors.patch import ForwardPatch

_ATTRIBUTE = "_paceline_files"


def watch(model: nn.Module, tensors: Iterable[Tensor]) -> None:
    """At the model and at each module that has others, since scripts and `generate` call those directly."""
    mappings = list({pages.mapping for pages in map(mapped.pages_of, tensors) if pages})
    for module in (each for each in model.modules() if each is model or next(each.children(), None) is not None):
        if mappings and _ATTRIBUTE not in vars(module):
            vars(module)[_ATTRIBUTE] = _Files()
            module.register_state_dict_pre_hook(vars(module)[_ATTRIBUTE])
        if files := vars(module).get(_ATTRIBUTE):
            files.mappings = mappings
            if not is_container(module):
                _Watched(module, files, is_root=module is model)


class _Files:
    def __init__(self) -> None:
        self.mappings: list[mapped.Mapping] = []

    def __call__(self, *_: object) -> None:
        for mapping in self.mappings:
            mapping.require_unchanged()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Files, ()  # a copy of the model has its weights in memory


class _Watched(ForwardPatch):
    def __init__(self, module: nn.Module, files: _Files, is_root: bool) -> None:
        super().__init__(module)
        self._files, self._is_root = files, is_root

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self._files()
        elif self._is_root:  # which breaks the graph once, before its start
            torch.compiler.disable(self._files.__call__)()
        return self.inner(*args, **kwargs)
