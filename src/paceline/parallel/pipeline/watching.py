"""What a model may do in one piece, and would get wrong in silence in a pipeline."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel.buffers import Buffers
from paceline.runtime.team import Team

_COLLECTED = ("output_hidden_states", "output_attentions", "output_router_logits")
_TRUSTED_HOOKS = ("paceline.", "torch.", "transformers.")
_ONE_PIECE = "use micro_batches=1 and no interleaving"


class Watch:
    def __init__(self, team: Team) -> None:
        self.buffers = Buffers(team)
        self.is_cut = False
        """Whether the running pass calls modules several times for one batch."""
        self._models: list[nn.Module] = []
        self._in_blocks: dict[str, nn.Module] = {}

    def add_model(self, model: nn.Module) -> None:
        """Any prepared model, split or not."""
        self._models.append(model)
        self.buffers.add(model)
        for name, module in model.named_modules():
            if isinstance(module, internals.BatchNorm):
                module.register_forward_pre_hook(partial(self._check_statistics, name))

    def add_blocks(self, model: nn.Module, paths: Iterable[str]) -> None:
        around: set[str] = set()
        for path in paths:
            self._in_blocks.update(model.get_submodule(path).named_modules(prefix=path))
            names = path.split(".")
            around.update(".".join(names[:length]) for length in range(len(names)))
        for module in (each for each in map(model.get_submodule, around) if hasattr(each, "config")):
            module.register_forward_pre_hook(_refuse_collecting, with_kwargs=True)

    def check_hooks(self) -> None:
        for name, module in self._in_blocks.items():
            for hook in internals.forward_hooks(module):
                if not str(getattr(hook, "func", hook).__module__).startswith(_TRUSTED_HOOKS):
                    raise PacelineError(
                        f"{name} has a forward hook, which would run on its own stage only, and so collect only a "
                        "part. Move what it does into the block's forward."
                    )

    def follow_buffers(self, is_checked: bool) -> Callable[[], list[int]]:
        """Returns what lists those that have changed since. BatchNorm leaves no trace but in their values."""
        reads_values = is_checked or (not self.is_cut and any(each.training for each in self._models))
        before = self.buffers.marks(reads_values)
        return lambda: [at for at, mark in enumerate(self.buffers.marks(reads_values)) if mark != before[at]]

    def share_buffers(self, moved: list[list[int]]) -> None:
        for number in (number for numbers in moved for number in numbers if self.is_cut):
            raise PacelineError(
                f"The forward changes the buffer {self.buffers.name(number)}, and would do so for each micro-batch. "
                f"Call eval() on its module, or {_ONE_PIECE}."
            )
        self.buffers.equalise(moved)

    def _check_statistics(self, name: str, layer: nn.Module, _: Any) -> None:
        if self.is_cut and (layer.training or layer.running_mean is None):
            raise PacelineError(
                f"{name} takes statistics of the batch, which a pipeline cuts into micro-batches. Freeze it with "
                f"eval(), choose another norm, or {_ONE_PIECE}."
            )


def _refuse_collecting(module: nn.Module, _: Any, kwargs: dict[str, Any]) -> None:
    for name in _COLLECTED:
        if getattr(module.config, name, False) if kwargs.get(name) is None else kwargs[name]:
            raise PacelineError(
                f"{type(module).__name__} runs with {name}, which collects from every block, and no stage of a "
                "pipeline has them all. Turn it off, or leave its layers out of blocks."
            )
