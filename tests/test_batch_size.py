"""`find_executable_batch_size`, when only one process runs out of memory."""

import weakref

import pytest
import torch
from support import Plain, assert_all_close, assert_refused, fit, network, on, regression_data, squared_error
from torch import nn
from torch.utils.data import DataLoader

from paceline import Accelerator, PacelineError, Parallelism, find_executable_batch_size
from paceline.testing import run


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


def train(accelerator, batch, where=None, middle=nn.Identity):
    """Memory runs out in the fourth batch."""
    model, calls = network(middle()), iter(range(100))

    def loss_of(model, x, y):
        if next(calls) == 3 and where == "forward":
            exhaust()
        elif where == "backward" and next(calls) == 7:
            x.requires_grad_().register_hook(exhaust)
        return squared_error(model, x, y)

    state = fit(accelerator, model, DataLoader(regression_data(60), batch), loss_of)
    if where == "the end":
        exhaust()
    return state


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("where", ["forward", "backward", "the end"])
@pytest.mark.parametrize("window", [1, 3])
def test_all_start_again_and_get_the_plain_result(transport, where, window):
    def script(accelerator):
        @find_executable_batch_size(starting_batch_size=10)
        def attempt(batch):
            return batch, train(accelerator, batch, where if batch > 8 and accelerator.process_index == 1 else None)

        return attempt()

    results = on(2, script, transport=transport, gradient_accumulation_steps=window)
    assert_all_close(results, (8, train(Plain(), 8 * window)))


def test_with_batchnorm_and_an_accelerator_for_each_attempt():
    def middle():
        return nn.BatchNorm1d(5)

    @find_executable_batch_size(starting_batch_size=10)
    def attempt(batch):
        accelerator = Accelerator()
        return train(accelerator, batch, "forward" if batch > 9 and accelerator.is_main_process else None, middle)

    assert_all_close(run(attempt, 3), train(Plain(), 9, None, middle), 1e-10)


def test_the_failed_attempts_model_is_freed_and_the_checkpoint_has_only_the_last(tmp_path):
    def build(accelerator):
        return accelerator.prepare(model := network(), torch.optim.AdamW(model.parameters()))

    def script(accelerator):
        earlier = []

        @find_executable_batch_size(starting_batch_size=3)
        def attempt(batch):
            alive = [each() is not None for each in earlier]
            model, _optimizer = build(accelerator)
            earlier.append(weakref.ref(model[0].weight))
            return exhaust() if batch > 1 else accelerator.save_state(tmp_path) and alive

        return attempt()

    assert on(2, script) == [[False, False]] * 2
    assert on(1, lambda accelerator: build(accelerator) and accelerator.load_state(tmp_path)) == [str(tmp_path)]


def test_no_size_fits_and_other_errors_pass_through():
    assert_refused(2, lambda _: find_executable_batch_size(exhaust, 3)(), "even at 1")
    with pytest.raises(ZeroDivisionError):
        run(find_executable_batch_size(lambda size: size / 0), 1)
    with pytest.raises(PacelineError, match="before there was an Accelerator"):
        run(find_executable_batch_size(exhaust), 2)


def test_a_parameter_that_only_the_new_optimizer_has_is_summed():
    def train_with_a_scale(accelerator, batch):
        model, scale = network(), nn.Parameter(torch.ones((), dtype=torch.float64))
        optimizer = torch.optim.SGD([*model.parameters(), scale], 0.05)
        loader = DataLoader(regression_data(16), batch)
        fit(accelerator, model, loader, lambda model, x, y: squared_error(model, scale * x, y), optimizer)
        return exhaust() if batch > 8 else scale.detach()

    def script(accelerator):
        return find_executable_batch_size(lambda batch: train_with_a_scale(accelerator, batch), 9)()

    assert_all_close(on(2, script), train_with_a_scale(Plain(), 8))


def test_a_sharded_model_that_outlives_an_attempt_keeps_its_guards():
    def script(accelerator):
        model = accelerator.prepare(network())
        find_executable_batch_size(lambda batch: batch > 8 and exhaust(), 9)()
        model[0].weight.register_hook(torch.neg)
        accelerator.backward(squared_error(model, *regression_data(2).tensors))

    assert_refused(2, script, "has a hook", parallelism=Parallelism(shard=2))
