"""Tuning changes the speed and nothing else."""

import copy
import os
import resource
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from support import Plain, assert_all_close, fit, launch, network, on, reads_stdout, regression_data, write_script
from torch import nn
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from paceline.runtime.cores import usable_core_count
from paceline.tuning import matmul, pinning

OPTIMIZERS = {
    "sgd": lambda parameters: SGD(parameters, lr=0.1),
    "momentum": lambda parameters: SGD(parameters, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": lambda parameters: SGD(parameters, lr=0.1, momentum=0.9, dampening=0.5, maximize=True),
    "adam": lambda parameters: Adam(parameters, lr=0.01, weight_decay=0.1, amsgrad=True),
    "adamw": lambda parameters: AdamW(parameters, lr=0.01, weight_decay=0.1),
}


def train_convolutions(accelerator, make_optimizer, case):
    torch.manual_seed(0)
    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}.get(case, torch.float64)
    layers = nn.ModuleList(nn.Conv2d(4, 4, 3, padding=1) for _ in range(3)).to(dtype)  # the last is never used
    if case == "channels last":
        layers.to(memory_format=torch.channels_last)
    layers, optimizer = accelerator.prepare(layers, make_optimizer(layers.parameters()))
    for step, x in enumerate(torch.randn(5, 2, 4, 5, 5, dtype=dtype)):
        hidden = layers[0](x)
        accelerator.backward((layers[1](hidden) if step >= 3 else hidden).square().mean())
        if case == "strided gradient":
            layers[0].weight.grad = layers[0].weight.grad.contiguous(memory_format=torch.channels_last)
        optimizer.step()
        optimizer.zero_grad()
    return layers.state_dict(), optimizer.state_dict()["state"], optimizer.param_groups[0]["fused"]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("case", ["fp64", "fp32", "bf16", "channels last", "strided gradient"])
def test_weights_are_those_of_the_unfused_optimizer(name, case):
    expected = train_convolutions(Plain(), OPTIMIZERS[name], case)
    tolerance = {"fp32": 1e-5, "bf16": 0}.get(case, 1e-12)
    for processes in (1,) if case == "bf16" else (1, 2):
        assert_all_close(on(processes, train_convolutions, OPTIMIZERS[name], case), expected, tolerance)


@pytest.mark.parametrize("tune", [True, False])
def test_one_switch_decides_whether_the_fused_kernel_runs(tune):
    def script(accelerator):
        model = network()
        with torch.profiler.profile() as profile:
            fit(accelerator, model, DataLoader(regression_data(4), 4), optimizer=AdamW(model.parameters()))
        return any("_fused_adamw" in event.name for event in profile.events())

    assert on(1, script, tune=tune) == [tune]


def test_stale_graph_is_still_noticed_after_a_fused_step():
    def script(accelerator):
        model = network()
        model, optimizer = accelerator.prepare(model, AdamW(model.parameters()))
        loss = model(regression_data(4).tensors[0]).mean()
        accelerator.backward(loss, retain_graph=True)
        optimizer.step()
        accelerator.backward(loss)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        on(1, script)


def wide_layers():
    from transformers.pytorch_utils import Conv1D

    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(256, 192), nn.ReLU(inplace=True), Conv1D(320, 192), nn.Linear(320, 200, bias=False))


def first_gradients(model, x):
    return torch.autograd.grad(model(x).square().mean(), [x, *model.parameters()], create_graph=True)


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x)


USES = {
    "forward": lambda model, x: model(x),
    "two dimensions": lambda model, x: model(x.flatten(0, 1)),
    "strided input": lambda model, x: model(x.transpose(0, 1)[::2]),
    "backward": first_gradients,
    "backward of a sum": lambda model, x: torch.autograd.grad(model(x).sum() / 1e3, list(model.parameters())),
    "double backward": lambda m, x: torch.autograd.grad(first_gradients(m, x)[0].norm(), list(m.parameters())),
    "autocast": under_autocast,
    "vmap": lambda model, x: torch.vmap(model)(x),
    "compile": lambda model, x: torch.compile(model, backend="aot_eager", fullgraph=True)(x),
    "copy": lambda model, x: copy.deepcopy(model)(x),
    "trace": lambda model, x: torch.jit.trace(model, x)(x),
    "script": lambda model, x: torch.jit.script(model[:2])(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module()(x),
    "no rows": lambda model, x: model[0](x[:0]),
}


WITH_JIT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs a torch that has TorchScript")


@pytest.mark.parametrize("use", [pytest.param(use, marks=[WITH_JIT] * (use in ("trace", "script"))) for use in USES])
def test_onednn_layers_behave_as_torchs_own(use):
    def script(accelerator):
        with mock.patch.object(matmul, "onednn_is_faster", return_value=True):
            model = accelerator.prepare(wide_layers())
        x = torch.randn(4, 64, 256, requires_grad=True)
        with mock.patch.object(matmul.internals, "onednn_linear", wraps=matmul.internals.onednn_linear) as kernel:
            model(x)
        assert kernel.call_count == (0 if isinstance(accelerator, Plain) else 3)
        result = USES[use](model, x)
        return [each.detach() for each in (result if isinstance(result, tuple) else [result])]

    torch.testing.assert_close(on(1, script)[0], script(Plain()), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("p", "inplace"), [(0.1, False), (0.75, True)])
def test_quick_dropout_has_torchs_distribution_and_repeats_when_recomputed(p, inplace, dtype):
    def script(accelerator):
        layer, x = accelerator.prepare(nn.Dropout(p, inplace)), torch.ones(501, 1001, dtype=dtype, requires_grad=True)
        with torch.profiler.profile() as profile:
            first, second = (checkpoint(lambda x: layer(x.clone()), x, use_reentrant=False) for _ in range(2))
        assert not any("bernoulli" in event.name for event in profile.events())
        assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)
        assert torch.equal(layer.eval()(x), x)
        return first.detach(), second.detach()

    (first, second), (other, _) = on(2, script)
    assert first.dtype == dtype
    torch.testing.assert_close(first.unique(), torch.tensor([0, 1 / (1 - p)], dtype=dtype))
    assert (first == 0).float().mean() == pytest.approx(p, abs=0.003)
    for independent in (second, other, first.roll(1)):
        assert ((first == 0) & (independent == 0)).float().mean() == pytest.approx(p * p, abs=0.003)


@WITH_JIT
def test_a_prepared_model_can_be_scripted():
    def script(accelerator):
        model, x = accelerator.prepare(network(nn.BatchNorm1d(5), nn.Dropout())).eval(), regression_data(4).tensors[0]
        return torch.equal(torch.jit.script(model)(x), model(x))

    assert on(2, script) == [True, True]


def test_freed_memory_is_reused_without_page_faults():
    def script(_):
        faults = []
        for _ in range(12):
            torch.ones(2**24)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        return faults[-1] - faults[-2]

    assert on(1, script)[0] < 16


class Cores(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, _):
        return len(os.sched_getaffinity(0))


@pytest.mark.skipif(usable_core_count() < 2, reason="needs two cores")
@pytest.mark.alone
def test_processes_get_cores_of_their_own_unless_another_job_has_them():
    given = os.sched_getaffinity(0)

    def script(_, method="fork"):
        loader = DataLoader(Cores(), None, num_workers=1, multiprocessing_context=method)
        return os.sched_getaffinity(0), next(iter(loader))

    (first, of_worker), (second, _) = on(2, script, "forkserver")
    assert on(2, script)[0] == (first, of_worker)
    assert not first & second
    assert first | second <= given
    assert of_worker == len(given)
    assert on(2, script, tune=False) == [(given, len(given))] * 2
    with ExitStack() as other_job:
        assert pinning._claim(min(first), other_job)
        assert on(2, script) == [(given, len(given))] * 2


@reads_stdout
def test_launcher_flag_turns_tuning_off(tmp_path):
    script = write_script(tmp_path, "from paceline import Accelerator; print(Accelerator().config.tune)")
    assert launch("--no-tune", script).stdout == "False\n"
