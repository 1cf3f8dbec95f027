"""bf16, and fp16 with loss scaling."""

import pytest
import torch
from support import Plain, assert_all_close, assert_refused, fit, network, on, regression_data, squared_error
from torch.utils.data import DataLoader


def train(accelerator, batch):
    return fit(accelerator, network(dtype=torch.float32), DataLoader(regression_data(25, torch.float32), batch))


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_forward_runs_low_and_returns_fp32(name, dtype):
    def script(accelerator):
        model, inner = accelerator.prepare(network(dtype=torch.float32)), []
        model[0].register_forward_hook(lambda _, __, output: inner.append(output.dtype))
        with accelerator.autocast():
            outside = torch.ones(2, 2) @ torch.ones(2, 2)
        return model(torch.ones(1, 4)).dtype, inner[0], outside.dtype, model[0].weight.dtype

    assert on(1, script, mixed_precision=name) == [(torch.float32, dtype, dtype, torch.float32)]


@pytest.mark.parametrize(("processes", "window"), [(1, 1), (2, 1), (2, 2)])
def test_bf16_training_stays_near_fp32(processes, window):
    results = on(processes, train, 6, mixed_precision="bf16", gradient_accumulation_steps=window)
    assert_all_close(results, train(Plain(), 6 * window), 3e-3)


@pytest.mark.parametrize(("processes", "window"), [(1, 1), (2, 1), (2, 2)])
def test_fp16_scaling_keeps_tiny_gradients(processes, window):
    def gradient(accelerator, batch):
        model, loader = accelerator.prepare(
            network(dtype=torch.float32), DataLoader(regression_data(12, torch.float32), batch)
        )
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(1e-7 * squared_error(model, x, y))
        return model[0].weight.grad * 1e7

    results = on(processes, gradient, 12 // window, mixed_precision="fp16", gradient_accumulation_steps=window)
    assert_all_close(results, gradient(Plain(), 12), 1e-3)


@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_overflow_on_one_process_skips_the_step_and_tick_on_all(clip):
    def script(accelerator):
        model = network(dtype=torch.float32)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        data = regression_data(12, torch.float32)
        data.tensors[1][7] = 1e6
        model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, DataLoader(data, 4))
        log = []
        for x, y in loader:
            before = model[0].weight.clone()
            accelerator.backward(0.01 * squared_error(model, x, y))
            getattr(accelerator, clip)(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            log.append((accelerator.optimizer_step_was_skipped, torch.equal(before, model[0].weight)))
        return log, scheduler.last_epoch, accelerator.scaler.get_scale()

    expected = ([(False, False), (True, True), (False, False)], 2, 2.0**15)
    assert on(2, script, mixed_precision="fp16") == [expected] * 2


def test_scale_follows_torchs_schedule():
    from paceline.precision.scaler import LossScaler

    ours, theirs = LossScaler(), torch.amp.GradScaler("cpu")
    weight = torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0)
    for step in range(2010):
        overflowed = step in (2, 3, 2008)
        theirs.scale(weight * (torch.inf if overflowed else 1)).backward()
        theirs.step(optimizer), theirs.update(), optimizer.zero_grad()
        with ours.scaling([]):
            pass
        ours.update(overflowed)
        assert ours.get_scale() == theirs.get_scale()


def test_fp16_weights_are_refused():
    assert_refused(1, lambda a: a.prepare(network(dtype=torch.float16)), "model.float()", mixed_precision="fp16")
