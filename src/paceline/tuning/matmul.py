"""Running fp32 linear layers on oneDNN, on the CPUs where torch's default library leaves speed unused."""

from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from paceline.config import internals
from paceline.config.system import IS_LINUX
from paceline.tensors.patch import ForwardPatch
from paceline.tensors.sharded import is_sharded

_SMALLEST_PRODUCT = 2**21  # multiply-adds; below this, oneDNN's cost for each call outweighs its speed


@cache
def onednn_is_faster() -> bool:
    """MKL keeps its AVX-512 kernels for Intel's CPUs. Decided by CPU, not by timing, so that reruns agree."""
    return (
        torch.backends.mkl.is_available()
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and IS_LINUX
        and "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
    )


def use_onednn(model: nn.Module) -> None:
    for module in model.modules():
        is_linear = type(module).forward is nn.Linear.forward or _is_transposed_linear(module)
        if is_linear and getattr(module.forward, "__func__", None) is type(module).forward:  # not yet replaced
            _OneDnnLinear(module)


def _is_transposed_linear(module: nn.Module) -> bool:
    """GPT-2 and its kin keep their linear layers' weights the other way round."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


class _OneDnnLinear(ForwardPatch):
    can_be_left_out = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._transposed = _is_transposed_linear(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Reading a parametrized weight computes it, which may move its state.
        if len(args) == 1 and not torch.compiler.is_compiling() and not is_parametrized(self.module):
            layer: Any = self.module
            input, weight, bias = args[0], layer.weight, layer.bias
            if is_sharded(weight) and is_sharded(input) and not self._transposed:
                result = _split_linear(input, weight, bias)
            else:
                result = _linear(input, weight.t() if self._transposed else weight, bias)
            if result is not None:
                return result
        return self.inner(*args, **kwargs)


def _linear(input: Any, weight: Any, bias: Any) -> Tensor | None:
    """None where torch's own is as good, or is needed."""
    if not (_is_plain(input) and _is_plain(weight) and (bias is None or _is_plain(bias)) and _is_eager_fp32()):
        return None
    outputs, inputs = weight.shape
    if input.shape[-1:] != (inputs,) or input.numel() * outputs < _SMALLEST_PRODUCT:
        return None
    rows: Tensor = _Linear.apply(input.reshape(-1, inputs), weight, bias)
    return rows if input.ndim == 2 else internals.unviewed(rows, (*input.shape[:-1], outputs))


def _split_linear(input: Any, weight: Any, bias: Any) -> Any:
    """This process's part of a tensor-parallel layer, cut by columns or by rows."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    shape, last = torch.Size((*input.shape[:-1], len(weight))), Shard(input.ndim - 1)
    whole: Any = {"shape": shape, "stride": torch.empty(shape, device="meta").stride()}
    if (input.placements, weight.placements) == ((Replicate(),), (Shard(0),)):
        part = _linear(
            input.to_local(grad_placements=[Partial()]), weight.to_local(), bias if bias is None else bias.to_local()
        )
        return None if part is None else DTensor.from_local(part, weight.device_mesh, [last], **whole)
    is_by_rows = (input.placements, weight.placements) == ((last,), (Shard(1),))
    if not is_by_rows or (part := _linear(input.to_local(), weight.to_local(), None)) is None:
        return None
    total = DTensor.from_local(part, weight.device_mesh, [Partial()], **whole).redistribute(placements=[Replicate()])
    return total if bias is None else total + bias


def _is_plain(value: Any) -> bool:
    return (
        type(value) in (Tensor, nn.Parameter)
        and value.dtype == torch.float32
        and value.is_cpu
        and value.layout == torch.strided
        and not value.is_nested
    )


def _is_eager_fp32() -> bool:
    return (
        bool(torch.backends.mkldnn.enabled)
        and not torch.is_autocast_enabled("cpu")
        and not internals.inside_transform()
    )


class _Linear(torch.autograd.Function):
    """`rows @ weight.T + bias`. Its backward is made of itself, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weight)
        if not (weight.is_contiguous() or weight.t().is_contiguous()):
            weight = weight.contiguous()  # oneDNN has fast kernels for these two layouts only
        return internals.onednn_linear(rows, weight, None if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = ctx.saved_tensors
        product = _plain_product if internals.inside_transform() or internals.is_batched(gradient) else _product
        of_rows = product(gradient, weight.t()) if ctx.needs_input_grad[0] else None
        of_weight = None
        if ctx.needs_input_grad[1]:  # in the weight's own layout, or autograd would copy it
            pair = (gradient.t(), rows.t())
            of_weight = product(*pair) if weight.is_contiguous() else product(*reversed(pair)).t()
        return of_rows, of_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None


def _product(rows: Tensor, weight: Tensor) -> Tensor:
    result: Tensor = _Linear.apply(rows, weight, None)
    return result


def _plain_product(rows: Tensor, weight: Tensor) -> Tensor:
    return rows @ weight.t()
