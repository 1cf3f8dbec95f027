"""The private names of torch and other projects that Paceline uses, so that a new release is checked in one place."""

import multiprocessing
import sys
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.autograd.graph import Node
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.data import get_worker_info

T = TypeVar("T")

BatchNorm = _BatchNorm


def attach_gloo(group: dist.ProcessGroup, gloo: Any) -> None:
    """Let `gloo` serve every call that a Python process group does not override."""
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    group._set_default_backend(dist.ProcessGroup.BackendType.GLOO)


def copy_each(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch._foreach_copy_(list(targets), list(sources))


def flatten(tensors: Sequence[Tensor]) -> Tensor:
    """The tensors end to end. For one contiguous tensor, a view of it."""
    flat: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return flat


def unflatten(flat: Tensor, like: Sequence[Tensor]) -> Sequence[Tensor]:
    views: Sequence[Tensor] = torch._utils._unflatten_dense_tensors(flat, like)
    return views


def scale_each(tensors: Sequence[Tensor], factor: Tensor | float) -> None:
    if tensors:
        torch._foreach_mul_(list(tensors), factor)


def version(tensor: Tensor) -> int:
    """A counter that in-place changes raise."""
    return 0 if tensor.is_inference() else tensor._version


def view_base(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def gradient_hooks(parameter: Tensor) -> dict[Any, Any]:
    return parameter._post_accumulate_grad_hooks or {}


def tensor_hook_count(tensor: Tensor) -> int:
    return len(tensor._backward_hooks or ())


def saved_buffer_names(module: nn.Module) -> list[str]:
    """The module's own buffers that are part of its `state_dict`."""
    return [name for name in module._buffers if name not in module._non_persistent_buffers_set]


def output_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    """The shape of the tensor that the node's forward operation returned."""
    return tuple(node._input_metadata[output].shape)


def output_filled(node: Node, output: int, value: float) -> Tensor:
    """A gradient for the node, filled with `value`."""
    like = node._input_metadata[output]
    return torch.full(like.shape, value, dtype=like.dtype, device=like.device)


def notes(node: Any) -> dict[str, Any]:
    """A dict that lives as long as the node."""
    metadata: dict[str, Any] = node.metadata
    return metadata


def saved(node: Node, name: str) -> Any:
    """What the node kept for its backward under `name`, or None."""
    return getattr(node, f"_saved_{name}", None)


def saved_tensors(node: Node) -> Iterator[Tensor]:
    for name in _saved_tensor_names(type(node)):
        value = saved(node, name)
        yield from (item for item in (value if isinstance(value, tuple) else (value,)) if item is not None)


@cache
def _saved_tensor_names(node_type: type) -> list[str]:
    return [name.removeprefix("_raw_saved_") for name in dir(node_type) if name.startswith("_raw_saved_")]


def was_python_number(operand: Tensor | float) -> bool:
    """Autograd saves a Python number as a tensor, which differs only in yielding to any other dtype."""
    if not isinstance(operand, Tensor):
        return True
    narrow = {torch.float64: torch.float16, torch.int64: torch.int8}.get(operand.dtype)
    return narrow is not None and torch.result_type(operand, torch.empty((), dtype=narrow)) == narrow


def inside_custom_function() -> bool:
    """True in the forward of an `autograd.Function`, such as a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backward_number() -> int:
    """Of the backward pass that is running."""
    return torch._C._current_graph_task_id()


def after_backward(function: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(function)


def has_hooks(module: nn.Module) -> bool:
    return any((module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks))


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def inside_transform() -> bool:
    """True under `torch.func`, forward-mode differentiation or tracing, which need torch's own operators."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch.jit.is_tracing()


def is_batched(tensor: Tensor) -> bool:
    """True for a gradient of `torch.autograd.grad(..., is_grads_batched=True)`."""
    return torch._C._functorch.is_legacy_batchedtensor(tensor)


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return result


def before_threads_are_joined(callback: Callable[[], object]) -> None:
    threading._register_atexit(callback)  # type: ignore[attr-defined]


def handed_to_children() -> dict[str, Any]:
    """`multiprocessing` pickles this for each process that it starts."""
    config: dict[str, Any] = vars(multiprocessing.current_process())["_config"]
    return config


def is_importing_parents_script() -> bool:
    return bool(getattr(multiprocessing.current_process(), "_inheriting", False))


def default_store() -> dist.Store:
    return dist.distributed_c10d._get_default_store()


def has_shuffle_buffer(stream: Any) -> bool:
    """Whether a stream of Hugging Face's `datasets` holds samples back, which its `state_dict` leaves out."""
    stages = [getattr(stream, "_ex_iterable", None)]
    for stage in filter(None, stages):
        stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return any(type(stage).__name__ == "BufferShuffledExamplesIterable" for stage in stages)


def module_versions(state: Any) -> Any:
    """What `Module.state_dict` attaches to its result. Without it, modules take their state for an old version's."""
    return getattr(state, "_metadata", None)


def with_module_versions(state: T, versions: Any) -> T:
    if versions is not None:
        state._metadata = versions  # type: ignore[attr-defined]
    return state


def sparse_parts(tensor: Tensor) -> tuple[Tensor, Tensor]:
    """Indices and values, also where they are not coalesced."""
    return tensor._indices(), tensor._values()


def local_part(tensor: Any) -> Tensor:
    """`DTensor.to_local`, without its autograd function."""
    part: Tensor = tensor._local_tensor
    return part


def load_without_values(path: Path) -> Any:
    """What `torch.save` wrote, with tensors that know their `offset_in_file`."""
    if torch.__version__ >= "2.13":
        return torch.load(path, map_location="meta", weights_only=True)
    with torch._subclasses.FakeTensorMode():  # torch 2.9 notes it only for these, which are slower
        return torch.load(path, map_location="cpu", weights_only=True)


def offset_in_file(tensor: Tensor) -> int:
    """Of its storage."""
    offset: Any = tensor.untyped_storage()._checkpoint_offset
    return int(offset)


def let_go_of_whole(tensor: Any) -> None:
    """In torch 2.9 a new `DTensor`'s part is a view, which keeps all of the tensor that it was cut from."""
    if (part := tensor._local_tensor).untyped_storage().nbytes() > part.nbytes:
        tensor._local_tensor = part.detach().clone()


def storage_identity(tensor: Tensor) -> int:
    """Unlike its address, this differs between storages of no bytes."""
    identity: int = tensor.untyped_storage()._cdata
    return identity


def forget_mesh(mesh: Any) -> None:
    """DTensor's caches would give a later job in this process the groups of a closed one, or keep their threads."""
    from torch.distributed.tensor import DTensor, debug

    if clear := getattr(debug, "_clear_sharding_prop_cache", None):
        clear()
    else:  # in torch 2.9
        DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding.cache.cache_clear()
    vars(mesh).get("_pg_registry", {}).clear()


def name_flat_mesh(mesh: Any, name: str) -> None:
    mesh._flatten(name)


def fsdp_groups(module: Any) -> list[Any]:
    """What gathers and sums the parameters that `fully_shard` took from this module. There was one before 2.12."""
    state = module._get_fsdp_state()
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def fsdp_gathered(group: Any) -> list[Tensor]:
    """The parameters that the module computes with. Between its passes they have no memory."""
    return [each._unsharded_param for each in group.fsdp_params if hasattr(each, "_unsharded_param")]


def fsdp_is_idle(module: Any) -> bool:
    """Neither in a pass, nor gathered by its `unshard`."""
    is_in_pass = module._get_fsdp_state()._training_state.name != "IDLE"
    return not (is_in_pass or any(group.is_unsharded for group in fsdp_groups(module)))


def fsdp_before_forward(module: Any, args: Any, kwargs: Any) -> Any:
    return module._get_fsdp_state()._pre_forward(module, args, kwargs)


def fsdp_after_forward(module: Any, args: Any, output: Any) -> Any:
    return module._get_fsdp_state()._post_forward(module, args, output)


def gather_before_backward(module: Any, output: Tensor) -> None:
    output.register_hook(module._get_fsdp_state()._pre_backward)


def watch_fsdp_group(
    group: Any, before_gathering: Callable[[], None], before_summing: Callable[[list[Tensor]], None]
) -> None:
    """`before_summing` gets the gathered parameters, whose gradients are about to be reduced."""
    unshard, wait, post_backward = group.unshard, group.wait_for_unshard, group.post_backward

    def gather(*args: Any, **kwargs: Any) -> Any:
        if group._all_gather_result is None and not group.is_unsharded:
            before_gathering()
        return unshard(*args, **kwargs)

    def reduce(*args: Any) -> Any:
        before_summing(fsdp_gathered(group))
        return post_backward(*args)

    def finish_gathering() -> None:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
        ):  # it keeps the tensors that it makes at first, for training too
            wait()

    group.unshard, group.wait_for_unshard, group.post_backward = gather, finish_gathering, reduce


@contextmanager
def without_weak_references(layer: nn.RNNBase) -> Iterator[None]:
    layer._flat_weight_refs = []
    try:
        yield
    finally:
        layer._flat_weight_refs = [None if each is None else weakref.ref(each) for each in layer._flat_weights]


never_compiled: Any = torch._disable_dynamo
"""`torch.compiler.disable`, without its import of the compiler."""


def unviewed(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """A fresh result in another shape, which autograd does not treat as a view."""
    result: Tensor = torch.ops.aten._unsafe_view(tensor, shape)
    return result


def amend_worker_info(**values: Any) -> None:
    """Change what `get_worker_info()` tells this loader worker."""
    for name, value in values.items():
        object.__setattr__(get_worker_info(), name, value)


def unlabelled(batches: Any) -> Iterator[Any]:
    """A `DataLoader`'s iterator. Its label costs more than a small batch, so only a running profiler gets it."""
    with suppress(StopIteration):
        while True:
            yield next(batches) if torch.autograd.profiler._is_profiler_enabled else batches._next_data()


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
without_subclass_functions = torch._C.DisableTorchFunctionSubclass


def tensor_without_memory(kind: type[Tensor], like: Tensor, device: torch.device | str) -> Any:
    return Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype, device=torch.device(device))


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Those that a dispatched operator changes in place."""
    return [
        args[at] if at < len(args) else kwargs.get(each.name)
        for at, each in enumerate(operator._schema.arguments)
        if each.alias_info and each.alias_info.is_write
    ]


def before_torch_clips(check: Callable[[list[Tensor]], None]) -> None:
    """Show `check` the parameters of each `clip_grad_norm_`, under whichever name a script has imported that."""
    scale = nn.utils.clip_grad._clip_grads_with_norm_

    def checked(parameters: Any, *args: Any) -> None:
        check(parameters)
        scale(parameters, *args)

    vars(nn.utils.clip_grad)["_clip_grads_with_norm_"] = checked


def after_cross_entropies(note: Callable[..., None]) -> None:
    """Show `note` each result of `F.cross_entropy` and `F.nll_loss`, with the arguments after the first."""
    for name in ("cross_entropy_loss", "nll_loss_nd"):

        def noted(scores: Tensor, *args: Any, _loss: Any = getattr(torch._C._nn, name), **kwargs: Any) -> Any:  # noqa: B008
            result = _loss(scores, *args, **kwargs)
            if not kwargs:
                note(result, *args)
            return result

        setattr(torch._C._nn, name, noted)
        if hasattr(torch.jit, "script"):
            torch.jit._builtins._register_builtin(noted, f"aten::{name}")


def before_scripting(choose: Callable[[Any], Any]) -> None:
    """Let `choose` replace each method that `torch.jit.script` is about to compile."""
    if hasattr(torch.jit, "script"):  # the newest builds are without
        recursive = vars(sys.modules["torch.jit._recursive"])
        make_stub = recursive["make_stub"]
        recursive["make_stub"] = lambda method, name: make_stub(choose(method), name)


def mark_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Or its scheduler would warn that it had not."""
    vars(optimizer)["_opt_called"] = True


def forget_state_dict_hooks(optimizer: torch.optim.Optimizer) -> None:
    optimizer._optimizer_state_dict_pre_hooks = OrderedDict()
    optimizer._optimizer_load_state_dict_pre_hooks = OrderedDict()


def whole_shape(parameter: Tensor) -> torch.Size:
    """At ZeRO stage 3 a parameter is empty outside its forward."""
    return getattr(parameter, "ds_shape", parameter.shape)


DEEPSPEED_HOOK_NODE = "PreBackwardFunctionForModuleBackward"
"""What ZeRO-3 puts on each output of a module, such as a transformers model's loss."""
