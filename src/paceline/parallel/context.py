"""Context parallelism: between a model's first block and its last, each process has a part of the sequence.

The script and the rest of the model see whole sequences, so the loss needs no care. Attention, the one place where
positions meet, gathers the keys and values.
"""

from collections import Counter
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError
from paceline.parallel import caches, positions
from paceline.runtime.layout import Layout
from paceline.tensors import nested
from paceline.tensors.patch import ForwardPatch

# transformers' arguments that have an entry for each position, and the dimension of those.
_BY_POSITION = {"position_embeddings": -2, "position_ids": -1, "cache_position": -1}
_MIXING_LAYERS = (internals.BatchNorm, nn.Conv1d, nn.Conv2d, nn.GroupNorm, nn.InstanceNorm1d, nn.RNNBase)
_SHORTEST_PART = 2  # transformers takes a single query for the last, and does not mask it
_REMEMBERED_CALLS = 64
_UNFIT = (
    "For context parallelism, all of a model's blocks must run, one after another, on (batch, sequence, width). They "
    "must get their positions as arguments, mix them only in F.scaled_dot_product_attention, and give nothing to the "
    "output but through the last. For transformers, use attn_implementation='sdpa' and no output_* argument."
)


def stack_of(blocks: Mapping[str, nn.Module]) -> dict[str, nn.Module]:
    """Without a one-off, such as the embeddings that transformers lists among BERT's blocks."""
    kinds = Counter(map(type, blocks.values()))
    stack = {name: block for name, block in blocks.items() if kinds[type(block)] == max(kinds.values())}
    for name, block in stack.items():
        if mixing := next((each for each in block.modules() if isinstance(each, _MIXING_LAYERS)), None):
            raise PacelineError(f"{name} has a {type(mixing).__name__}. {_UNFIT}")
    return stack


class Sequences:
    """Splits one model, once a trial has shown that this changes nothing."""

    def __init__(self, blocks: Mapping[str, nn.Module], layout: Layout, is_mixed: bool) -> None:
        self.team, self._stage, self.length = layout.context, layout.stage, len(blocks)
        self._is_narrow = is_mixed or any(each.itemsize < 4 for block in blocks.values() for each in block.parameters())
        self.may_split = False
        self.is_split = False
        """Whether the running forward is. If not, each process computes all positions."""
        self.turn = 0
        """The block that must run next."""
        self.trial: list[Tensor] | None = None
        """What a trial forward has computed."""
        self._passed: set[Hashable] = set()
        for position, block in enumerate(blocks.values()):
            _OnPart(block, self, position)

    def attach(self, model: nn.Module) -> None:
        model.register_forward_pre_hook(self._before, prepend=True, with_kwargs=True)
        model.register_forward_hook(lambda *_: self.take_turn(0, advances=False))

    def take_turn(self, position: int, advances: bool = True) -> None:
        if position != self.turn:
            raise PacelineError(f"Block {self.turn} was skipped. {_UNFIT}")
        self.turn = (position + advances) % self.length

    def _before(self, model: nn.Module, args: Any, kwargs: Any) -> None:
        self.turn = 0
        if self.trial is None:
            # Other switches may ask for other outputs, such as the hidden states.
            switches = tuple(name for name, value in (*enumerate(args), *kwargs.items()) if value is True)
            if switches not in self._passed and not caches.among(args, kwargs) and self._try(model, args, kwargs):
                self._passed.add(switches)
            self.may_split = switches in self._passed

    def _try(self, model: nn.Module, args: Any, kwargs: Any) -> bool:
        """A block that mixed positions in another way, or counted them itself, would be wrong in silence."""
        modes = {module: module.training for module in model.modules()}
        options = kwargs | {"use_cache": False} if hasattr(model, "generation_config") else kwargs
        results = []
        try:
            for self.may_split in (False, True):
                self.trial = []
                with torch.no_grad():
                    output = model.eval()(*args, **options)
                results.append([*self.trial, *nested.tensors(output)])
        except (RuntimeError, ValueError) as error:
            if not self.may_split or isinstance(error, PacelineError):
                raise
            raise PacelineError(f"The model fails when its sequences are split. {_UNFIT}") from error
        finally:
            self.trial = None
            for module, mode in modes.items():
                module.training = mode
        # Any copy of the model may have met the sequences that tell.
        is_close = all(map(partial(_is_close, 3e-2 if self._is_narrow else 1e-3), *results))
        sides = self._stage.exchange("trying context parallelism", (self.is_split, is_close))
        if not all(agrees for _, agrees in sides):
            raise PacelineError(f"The model gives another result when its sequences are split. {_UNFIT}")
        return any(was_split for was_split, _ in sides)


class _OnPart(ForwardPatch):
    def __init__(self, block: nn.Module, sequences: Sequences, position: int) -> None:
        super().__init__(block)
        self._sequences, self._position = sequences, position
        self._was_split: dict[int, bool] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        sequences, team = self._sequences, self._sequences.team
        hidden, args = (args[0], args[1:]) if args else (kwargs.pop("hidden_states", None), args)
        if getattr(hidden, "ndim", 0) != 3 or any(each.requires_grad for each in nested.tensors((args, kwargs))):
            raise PacelineError(f"{_UNFIT} Only a block's first argument may require gradients.")
        is_split = self._decide(hidden, args, kwargs)
        if self._position == 0:
            hidden = positions.Part.apply(hidden, team) if is_split else positions.Scaled.apply(hidden, team.size)
        output, lengths = self._on_part(hidden, args, kwargs) if is_split else (self.inner(hidden, *args, **kwargs), [])
        if self._position < sequences.length - 1:
            return output
        hidden = output[0] if isinstance(output, tuple) else output
        if is_split:
            hidden = positions.Whole.apply(hidden, 1, lengths, team, False)
        else:
            hidden = positions.Scaled.apply(hidden, 1 / team.size)
        if sequences.trial is not None:
            sequences.trial.append(hidden.clone())
        return (hidden, *output[1:]) if isinstance(output, tuple) else hidden

    def _decide(self, hidden: Tensor, args: Any, kwargs: Any) -> bool:
        sequences, address = self._sequences, hidden.data_ptr()
        if internals.inside_backward():  # a recomputation, which has the input of its first run
            return self._was_split.get(address, sequences.is_split)
        sequences.take_turn(self._position)
        if self._position == 0:
            is_long = hidden.shape[1] >= _SHORTEST_PART * sequences.team.size
            sequences.is_split = sequences.may_split and is_long and not caches.is_needed(self.module, args, kwargs)
        earlier = [each for each in self._was_split.items() if each[0] != address][-_REMEMBERED_CALLS:]
        self._was_split = dict([*earlier, (address, sequences.is_split)])
        return sequences.is_split

    def _on_part(self, hidden: Tensor, args: Any, kwargs: dict[str, Any]) -> tuple[Any, list[int]]:
        team = self._sequences.team
        args, kwargs = caches.removed(args, kwargs)
        lengths = team.exchange("a block on a part of the sequence", hidden.shape[1])
        for name in kwargs.keys() & _BY_POSITION:
            cut = partial(torch.narrow, dim=_BY_POSITION[name], start=sum(lengths[: team.rank]), length=hidden.shape[1])
            kwargs[name] = nested.map_tensors(cut, kwargs[name])
        attention = positions.Attention(team, lengths)
        with attention:
            output = self.inner(hidden, *args, **kwargs)
        if not attention.has_run:
            raise PacelineError(f"{type(self.module).__name__} has no attention that can be split. {_UNFIT}")
        return output, lengths


def _is_close(tolerance: float, whole: Tensor, split: Tensor) -> bool:
    if whole.shape != split.shape or not whole.is_floating_point():
        return whole.shape == split.shape
    whole, split = (each.float().nan_to_num(0, 0, 0) for each in (whole, split))
    return bool((whole - split).norm() <= tolerance * whole.norm())
