"""Tensor parallelism: each process computes a part of the layers that a plan names."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from paceline.config import internals
from paceline.config.errors import PacelineError, require_same, suggest
from paceline.parallel.audit import is_due
from paceline.parallel.blocks import matches, uses
from paceline.parallel.sharding import keep_whole
from paceline.runtime.layout import Layout
from paceline.runtime.team import Team
from paceline.tensors import nested, sharded
from paceline.tensors.fingerprint import fingerprint
from paceline.tensors.hooks import trainable
from paceline.tensors.replacing import replacing_parameters

# transformers' names. For each, the dimension of the weight that must divide evenly, if one must.
_LINEAR_STYLES = {"colwise": 0, "rowwise": 1, "colwise_gather_output": None, "rowwise_split_input": 1}
_EMBEDDING_STYLES = ("embedding_colwise", "embedding_rowwise")
_SUMMED = "replicated_with_grad_allreduce"
_STYLES = [*_LINEAR_STYLES, *_EMBEDDING_STYLES, _SUMMED, "replicate"]


def plan_for(model: nn.Module, given: Mapping[str, Any] | None, degree: int) -> dict[str, Any]:
    """A checked style for each module's path. Empty if the plan has nothing for this model."""
    modules = dict(model.named_modules())
    patterns = _own_plan(modules, degree) if given is None else given
    plan = {path: style for pattern, style in patterns.items() for path in modules if matches(path, pattern)}
    counts = uses(model)
    for path, style in list(plan.items()):
        module = modules[path]
        is_tied = any(counts[id(each)] > 1 for each in module.parameters())
        # These take and give whole values, so the layers around them cannot tell if they stay whole.
        if style == "replicate" or (is_tied and style in ("colwise_gather_output", *_EMBEDDING_STYLES)):
            del plan[path]
        elif is_tied and style != _SUMMED:
            raise PacelineError(f"The tensor plan splits {path}, whose weight is tied to another layer's.")
        else:
            _check_style(path, module, style, degree)
    return plan


def require_used(given: Mapping[str, Any] | None, models: list[nn.Module]) -> None:
    paths = [path for model in models for path, _ in model.named_modules()]
    for pattern in given or ():
        if not any(matches(path, pattern) for path in paths):
            raise PacelineError(f"tensor_plan names {pattern!r}, which is no module's path.{suggest(pattern, paths)}")
    if not given and not any(_own_plan(dict(model.named_modules()), 1) for model in models):
        raise PacelineError(
            "Tensor parallelism needs a plan, and the model has none of its own. Give one, as in "
            "Parallelism(tensor=2, tensor_plan={'layers.*.up': 'colwise', 'layers.*.down': 'rowwise'})."
        )


def split(model: nn.Module, plan: Mapping[str, Any], layout: Layout) -> None:
    from torch.distributed.tensor.parallel import parallelize_module

    for path, style in plan.items():
        module = model.get_submodule(path)
        if style == _SUMMED:
            for parameter in module.parameters():
                keep_whole(parameter)  # FSDP would give its gradient to another object, which has no hook
            continue
        with replacing_parameters(module):
            parallelize_module(module, layout.mesh["tensor"], _torch_style(style), src_data_rank=None)
            for parameter in filter(sharded.is_sharded, module.parameters()):
                internals.let_go_of_whole(parameter)
        if isinstance(style, str):  # torch returns a view that may not be changed in place, as by ReLU(inplace=True)
            module.register_forward_hook(_as_own_tensor)


def complete_gradients(model: nn.Module, plan: Mapping[str, Any], team: Team, is_sharded: bool) -> None:
    """Hook the parameters, once they have their final insides."""
    for path, style in plan.items():
        for parameter in model.get_submodule(path).parameters():
            if style == _SUMMED:
                sum_gradient(parameter, team)
            elif sharded.is_sharded(parameter) and not is_sharded:  # FSDP does this itself
                _settle_gradient(parameter)


class SameInputs:
    """Processes that share a layer or a sequence must be given the same batch, and nothing else would notice."""

    def __init__(self, team: Team) -> None:
        self._team, self._calls = team, 0

    def __call__(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._calls += 1
        mark = fingerprint(list(nested.tensors((args, kwargs)))) if is_due(self._calls) else None
        marks = self._team.exchange("the forward of a split model", mark)
        advice = "Pass the loader to prepare, and split data by nothing else: these processes share one batch."
        require_same("the model's input", dict(zip(self._team.members, marks, strict=True)), advice)


def _own_plan(modules: Mapping[str, nn.Module], degree: int) -> dict[str, Any]:
    """Those of the outermost transformers models, which include the plans of the models inside them."""
    plan: dict[str, Any] = {}
    prefixes: list[str] = []
    for path, module in modules.items():
        if (own := getattr(module, "tp_plan", None)) and not path.startswith(tuple(prefixes)):
            prefixes.append(path and f"{path}.")
            plan |= {prefixes[-1] + pattern: style for pattern, style in own.items()}
            config = module.config.get_text_config()  # type: ignore[union-attr, operator]
            for name in ("num_attention_heads", "num_key_value_heads"):
                if (heads := getattr(config, name, None) or degree) % degree:
                    raise PacelineError(f"tensor is {degree}, but the model's {name} is {heads}, which it must divide.")
    parameters = [
        f"{path}.{name}" for path, each in modules.items() for name, _ in each.named_parameters(recurse=False)
    ]
    for pattern, style in plan.items():
        if any(matches(name, pattern) for name in parameters):
            raise PacelineError(f"The model's own plan splits the parameter {pattern} as {style}. Give a tensor_plan.")
    return plan


def _check_style(path: str, module: nn.Module, style: Any, degree: int) -> None:
    from torch.distributed.tensor.parallel import ParallelStyle

    if isinstance(style, ParallelStyle) or style == _SUMMED:
        return
    if style not in _STYLES:
        raise PacelineError(f"The tensor plan has {style!r} for {path}. Use one of {', '.join(_STYLES)}, or torch's.")
    kind = nn.Embedding if style in _EMBEDDING_STYLES else nn.Linear
    is_plain = isinstance(module, kind) and "weight" in dict(module.named_parameters(recurse=False))
    if not is_plain or getattr(module, "max_norm", None) or getattr(module, "sparse", False):
        raise PacelineError(f"The tensor plan has {style} for {path}, which is not a plain {kind.__name__}.")
    if (dim := _LINEAR_STYLES.get(style)) is not None and (size := module.get_parameter("weight").shape[dim]) % degree:
        features = f"{size} {'inputs' if dim else 'outputs'}"
        raise PacelineError(f"tensor is {degree}, but {path} has {features}, which it must divide.")


def _torch_style(style: Any) -> Any:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if style in ("rowwise", "rowwise_split_input"):
        return RowwiseParallel(input_layouts=None if style == "rowwise" else Replicate())
    # An embedding is always cut across its width: cut by rows, it would lose track of its padding row.
    if isinstance(style, str):
        return ColwiseParallel(output_layouts=None if style == "colwise" else Replicate())
    return style


def _as_own_tensor(_: nn.Module, __: Any, output: Tensor) -> Tensor:
    return internals.unviewed(output, output.shape)


def sum_gradient(parameter: Tensor, team: Team) -> None:
    """For a whole parameter that each process uses on a part, such as a norm for each head."""

    def add_up(gradient: Tensor) -> Tensor:
        dist.all_reduce(total := gradient.clone(), group=team.group(gradient.device))
        return total

    with trainable(parameter):
        parameter.register_hook(add_up)


def _settle_gradient(parameter: Any) -> None:
    """DTensor may leave a gradient as a sum yet to be taken. The optimizer needs it spread as the parameter is."""
    wanted = parameter.placements
    with trainable(parameter):
        parameter.register_hook(lambda got: got if got.placements == wanted else got.redistribute(placements=wanted))
