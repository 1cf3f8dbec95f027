"""Gradient compression."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import Plain, assert_all_close, fit, on, regression_data, squared_error
from torch import nn
from torch.utils.data import DataLoader

from paceline import PacelineError, Parallelism

POWERSGD = {"gradient_compression": "powersgd", "powersgd_rank": 2}


def wide():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 40), nn.Tanh(), nn.Linear(40, 3)).double()


def script(accelerator, batch=12):
    return fit(accelerator, wide(), DataLoader(regression_data(49), batch))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_bf16_is_close_to_plain_pytorch(transport):
    results, plain = on(3, script, gradient_compression="bf16", transport=transport), script(Plain())
    assert_all_close(results, plain, 2e-3)
    assert not torch.allclose(results[0]["2.weight"], plain["2.weight"], rtol=0, atol=1e-7)


def test_powersgd_is_the_same_on_any_number_of_processes():
    (alone,) = on(1, script, **POWERSGD)
    assert_all_close(on(3, script, transport="gloo", **POWERSGD), alone, 1e-10)
    assert_all_close(on(2, script, 6, gradient_accumulation_steps=2, **POWERSGD), alone, 1e-10)


def test_powersgd_sends_a_low_rank_and_catches_up_on_the_rest():
    def repeat(accelerator):
        model, total = accelerator.prepare(wide()), 0
        for _ in range(200):
            model.zero_grad()
            accelerator.backward(squared_error(model, *regression_data(16).tensors))
            total += model[2].weight.grad / 200
        return total, torch.linalg.matrix_rank(model[2].weight.grad).item()

    (mean, rank), (true, true_rank) = on(2, repeat, **POWERSGD)[0], repeat(Plain())
    assert (rank, true_rank) == (2, 16) and (mean - true).norm() < 0.01 * true.norm()


@pytest.mark.parametrize(("options", "most"), [({"gradient_compression": "bf16"}, 0.25), (POWERSGD, 0.3)])
def test_fewer_bytes_are_sent(options, most):
    def sent(accelerator):
        model = accelerator.prepare(wide())
        with mock.patch.object(dist, "all_reduce", side_effect=dist.all_reduce) as calls:
            accelerator.backward(squared_error(model, *regression_data(8).tensors))
        return sum(call.args[0].nbytes for call in calls.call_args_list)

    assert 0 < on(2, sent, **options)[0] <= most * on(2, sent)[0]


def test_powersgd_resumes(tmp_path):
    def train(accelerator, resumes):
        model = wide()
        optimizer, loader = torch.optim.SGD(model.parameters(), 0.1), DataLoader(regression_data(50), 10)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        if resumes:
            accelerator.load_state(tmp_path)
        for step, batch in enumerate(loader):
            optimizer.zero_grad()
            accelerator.backward(squared_error(model, *batch))
            optimizer.step()
            if step == 1 and not resumes:
                accelerator.save_state(tmp_path)
        return model.state_dict()

    unbroken = on(2, train, False, **POWERSGD)[0]
    for processes, tolerance in ((2, 0), (1, 1e-11), (3, 1e-11)):
        assert_all_close(on(processes, train, True, **POWERSGD), unbroken, tolerance)


@pytest.mark.parametrize("options", [{"mixed_precision": "fp16"}, {"parallelism": Parallelism(shard=2)}])
def test_what_it_cannot_be_combined_with(options):
    with pytest.raises(PacelineError, match="gradient_compression cannot be combined with"):
        on(2, script, **POWERSGD, **options)
