"""The weights are those of plain PyTorch on one process."""

import copy
import inspect
import io

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    Plain,
    Stream,
    assert_all_close,
    assert_matches_plain,
    assert_refused,
    fit,
    network,
    on,
    regression_data,
    squared_error,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from paceline import Accelerator

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "gloo"])


@TRANSPORTS
@pytest.mark.parametrize("samples", [50, 49])
def test_uneven_last_batch(samples, transport):
    assert_matches_plain(lambda a: fit(a, network(), DataLoader(regression_data(samples), 12)), transport=transport)


@settings(max_examples=60)
@given(
    samples=st.integers(1, 40),
    batch=st.integers(1, 12),
    window=st.integers(1, 4),
    processes=st.integers(1, 4),
    source=st.sampled_from(["ordered", "shuffled", "streamed"]),
    transport=st.sampled_from(["shm", "gloo"]),
)
def test_any_data_size_batch_window_and_processes(samples, batch, window, processes, source, transport):
    def script(accelerator, batch):
        data = regression_data(samples)
        dataset = Stream(lambda: data) if source == "streamed" else data
        return fit(accelerator, network(), DataLoader(dataset, batch, shuffle=source == "shuffled"))

    results = on(processes, script, batch, gradient_accumulation_steps=window, transport=transport)
    assert_all_close(results, script(Plain(), batch * window))


def test_per_process_batches_equal_one_large_batch():
    def script(accelerator, batch):
        return fit(accelerator, network(), DataLoader(regression_data(41), batch))

    assert_all_close(on(3, script, 4, split_batches=False), script(Plain(), 12))


@pytest.mark.parametrize("clip", ["norm", "infinity norm", "value"])
def test_clipping(clip):
    def script(accelerator):
        model = network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression_data(25), 8))
        norms = []
        for x, y in loader:
            accelerator.backward(squared_error(model, x, y))
            if clip == "value":
                accelerator.clip_grad_value_(model.parameters(), 0.05)
            else:
                norms.append(accelerator.clip_grad_norm_(model.parameters(), 0.1, 2 if clip == "norm" else torch.inf))
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict(), norms

    assert_matches_plain(script)


def test_fp32_norm_of_a_long_gradient_is_accurate():
    def script(accelerator):
        weight = nn.Parameter(torch.zeros(9_000_000))
        weight.grad = torch.full_like(weight, 0.1)
        return accelerator.clip_grad_norm_(weight, 1.0).item(), weight.grad[-1].item()

    assert on(1, script)[0] == pytest.approx((300, 0.1 / 300), rel=1e-3)


def test_clipping_refuses_a_used_up_generator():
    assert_refused(1, lambda a: a.clip_grad_norm_(iter([]), 1.0), "no parameters")
    assert_refused(1, lambda a: a.clip_grad_norm_(network(), 1.0), "model.parameters()")


@pytest.mark.parametrize("samples", [48, 50])
@pytest.mark.parametrize(
    "layer",
    [nn.BatchNorm1d(5), nn.BatchNorm1d(5, momentum=None, affine=False), nn.BatchNorm1d(5, track_running_stats=False)],
    ids=["default", "cumulative", "untracked"],
)
def test_batchnorm_weights_and_statistics(layer, samples):
    assert_matches_plain(lambda a: fit(a, network(copy.deepcopy(layer)), DataLoader(regression_data(samples), 12)))


@TRANSPORTS
def test_batchnorm_on_images_and_sync_batchnorm(transport):
    def script(accelerator):
        model = network(nn.Unflatten(1, (1, 5, 1)), nn.BatchNorm2d(1), nn.Flatten())
        if getattr(accelerator, "num_processes", 1) > 1:
            model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
        return fit(accelerator, model, DataLoader(regression_data(25), 8))

    assert_matches_plain(script, transport=transport)


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputed_batchnorm(reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = network(nn.BatchNorm1d(5))

        def forward(self, x):
            return checkpoint(self.layers[1:], self.layers[0](x), use_reentrant=reentrant)

    assert_matches_plain(lambda a: fit(a, Model(), DataLoader(regression_data(26), 8)))


def test_forward_without_gradients_on_one_process_alone():
    def script(accelerator):
        model = network(nn.BatchNorm1d(5))

        def loss_of(model, x, y):
            if getattr(accelerator, "is_last_process", True):
                with torch.no_grad():
                    model(regression_data(6).tensors[0])
            return squared_error(model, x, y)

        return fit(accelerator, model, DataLoader(regression_data(24), 8), loss_of)

    assert_matches_plain(script)


class Branches(nn.Module):
    """Which expert runs depends on the sample, so processes use different parameters."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleList(nn.Linear(4, 3) for _ in range(3))
        self.never, self.frozen, self.tied = nn.Linear(4, 3), nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 3)
        self.tied.weight = self.experts[0].weight
        self.double()

    def forward(self, x):
        return torch.stack([self.experts[int(row[0] * 10) % 3](self.frozen(row)) for row in x]) + self.tied(x)


@TRANSPORTS
def test_unused_frozen_and_tied_parameters(transport):
    def script(accelerator):
        model = Branches()
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1)
        state = fit(accelerator, model, DataLoader(regression_data(21), 4), optimizer=optimizer)
        assert model.never.weight not in optimizer.state
        assert model.tied.weight is model.experts[0].weight
        return state

    assert_matches_plain(script, transport=transport)


def test_gradients_sent_during_backward_are_right_when_usage_changes(monkeypatch):
    def script(accelerator):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("paceline.parallel.buckets._NETWORK_BYTES", 64)
            return fit(accelerator, Branches(), DataLoader(regression_data(31), 3))

    assert_matches_plain(script, processes=(2, 3), transport="gloo")


def test_parameters_that_join_later():
    def script(accelerator):
        model, scale = network(), nn.Parameter(torch.ones((), dtype=torch.float64))
        model[0].requires_grad_(False)
        optimizer = torch.optim.SGD(model[2].parameters(), lr=0.1)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression_data(25), 5))
        for step, (x, y) in enumerate(loader):
            if step == 2:
                optimizer.add_param_group({"params": [*model[0].requires_grad_().parameters(), scale]})
            factor = scale if step >= 2 else 1
            accelerator.backward(F.mse_loss(model(x) * factor, y))
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return model.state_dict(), scale.detach()

    assert_matches_plain(script)


def test_sparse_gradients():
    def script(accelerator):
        torch.manual_seed(0)
        model = nn.Embedding(20, 3, sparse=True).double()
        optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.1)
        loader = DataLoader([(index * 7 % 11,) for index in range(17)], 4)
        return fit(accelerator, model, loader, lambda model, x: model(x).square().mean(), optimizer)

    assert_matches_plain(script)


def test_gradients_add_up_without_zero_grad_and_under_no_sync():
    def script(accelerator):
        model, loader = accelerator.prepare(network(), DataLoader(regression_data(21), 5))
        for step, (x, y) in enumerate(loader):
            with accelerator.no_sync(model) if step % 2 else accelerator.accumulate():
                accelerator.backward(squared_error(model, x, y))
        return [parameter.grad for parameter in model.parameters()]

    assert_matches_plain(script)


def test_lbfgs_decides_by_the_global_loss():
    def script(accelerator):
        model = network()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, line_search_fn="strong_wolfe")
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression_data(20), 10))
        for x, y in loader:

            def closure(x=x, y=y):
                optimizer.zero_grad()
                loss = squared_error(model, x, y)
                accelerator.backward(loss)
                return loss

            optimizer.step(closure)
        return model.state_dict()

    assert_matches_plain(script, tolerance=1e-9)


def test_unseeded_models_start_from_the_main_process():
    def script(accelerator):
        torch.manual_seed(accelerator.process_index)
        model = nn.BatchNorm1d(3)
        model.weight.data.normal_(), model.running_mean.normal_()
        before = copy.deepcopy(model.state_dict())
        return before, accelerator.prepare(model).state_dict()

    results = on(2, script)
    assert_all_close([after for _, after in results], results[0][0], 0)


def test_model_keeps_its_surface_and_copies_are_plain():
    def script(accelerator):
        model = network(nn.BatchNorm1d(5), dtype=torch.float32)
        keys, signature = list(model.state_dict()), inspect.signature(model.forward)
        assert accelerator.prepare(model) is model is accelerator.unwrap_model(model)
        assert list(accelerator.get_state_dict(model)) == keys
        assert inspect.signature(model.forward) == signature
        file = io.BytesIO()
        torch.save(model, file)
        assert b"paceline" not in file.getvalue()
        file.seek(0)
        if accelerator.is_main_process:  # a copy enters no collective, and has weights of its own
            for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
                twin(torch.randn(3, 4)).sum().backward()
                assert twin[0].weight.grad is not None
        return model[0].weight.grad

    assert on(2, script, mixed_precision="bf16") == [None, None]


def test_compiled_model():
    def script(accelerator):
        model = network(nn.BatchNorm1d(5))
        fit(accelerator, torch.compile(model, backend="aot_eager"), DataLoader(regression_data(18), 8))
        return model.state_dict()

    assert_matches_plain(script, processes=(2,))


def test_accelerators_side_by_side_and_one_after_another():
    def script(first):
        second = Plain() if isinstance(first, Plain) else Accelerator()
        model, other = network(), network()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        loader = first.prepare(DataLoader(regression_data(13), 4))
        fit(first, model, loader, optimizer=optimizer)
        fit(second, other, DataLoader(regression_data(9), 4))
        fit(first, model, loader, optimizer=optimizer)
        return fit(second, model, loader, optimizer=optimizer), other.state_dict()

    assert_matches_plain(script)


def test_plain_backward_is_refused_unless_it_is_right():
    def script(accelerator):
        model = accelerator.prepare(network())
        squared_error(model, *regression_data(4).tensors).backward()
        return model[0].weight.grad

    assert_matches_plain(script, processes=(1,))
    assert_refused(2, script, "accelerator.backward(loss)")
    assert_refused(1, script, "accelerator.backward(loss)", gradient_accumulation_steps=2)


def test_replicas_that_come_apart_are_caught():
    def script(accelerator):
        def loss_of(model, x, y):
            model[0].bias.data += accelerator.process_index
            return squared_error(model, x, y)

        fit(accelerator, network(), DataLoader(regression_data(8), 4), loss_of)

    assert_refused(2, script, "the values of parameter 1")


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda rank: nn.Linear(2, 2 + rank), "(3, 2)"),
        (lambda rank: nn.Linear(2, 2, bias=bool(rank)), "number of parameters"),
        (lambda rank: nn.LazyLinear(2), "no shape yet"),
        (lambda rank: nn.Linear(2, 2, device="meta" if rank else "cpu"), "without values"),
        (lambda rank: regression_data(4), "DataLoader"),
        (lambda rank: [nn.Linear(2, 2)], "argument of its own"),
        (lambda rank: nn.Linear(2, 2) if rank else DataLoader([1]), "what to prepare"),
    ],
)
def test_prepare_refuses_on_every_process(make, phrase):
    assert_refused(2, lambda accelerator: accelerator.prepare(make(accelerator.process_index)), phrase)


@TRANSPORTS
def test_backward_on_one_process_and_gather_on_the_other(transport):
    def script(accelerator):
        model = accelerator.prepare(network())
        if accelerator.is_main_process:
            accelerator.gather(torch.ones(1))
        accelerator.backward(squared_error(model, *regression_data(4).tensors))

    assert_refused(2, script, "process 0: gather", "process 1: backward", transport=transport)
