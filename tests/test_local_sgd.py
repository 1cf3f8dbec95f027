"""`LocalSGD`, against copies of a model that one process steps in turn."""

from contextlib import suppress

import pytest
import torch
from support import Plain, assert_all_close, assert_refused, fit, network, on, regression_data, squared_error
from torch.utils.data import DataLoader

from paceline import LocalSGD


def train(accelerator, period, batch, kind=torch.optim.SGD, samples=49, folder=None):
    model = network()
    loader = DataLoader(regression_data(samples), batch)
    model, optimizer, loader = accelerator.prepare(model, kind(model.parameters(), 0.05), loader)
    with LocalSGD(accelerator, model, period) as local_sgd:
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(squared_error(model, *inputs))
                optimizer.step()
                optimizer.zero_grad()
            local_sgd.step()
        if folder:
            accelerator.save_state(folder)
    return model, optimizer, loader


@pytest.mark.parametrize("window", [1, 2])
def test_averaging_after_every_step_of_sgd_is_plain_training(window):
    def script(accelerator):
        return train(accelerator, 1, 12 // window)[0].state_dict()

    model = network()
    plain = fit(
        Plain(),
        model,
        DataLoader(regression_data(49), 12),
        optimizer=torch.optim.SGD(model.parameters(), 0.05),
        epochs=1,
    )
    assert_all_close(on(3, script, gradient_accumulation_steps=window), plain)


def test_processes_step_on_their_own_between_averages():
    copies = [network(), network()]
    for step, (x, y) in enumerate(DataLoader(regression_data(40), 8), 1):
        for copy, *share in zip(copies, x.chunk(2), y.chunk(2), strict=True):
            squared_error(copy, *share).backward()
            torch.optim.SGD(copy.parameters(), 0.05).step()
            copy.zero_grad()
        if step in (3, 5):
            mean = {name: (value + copies[1].state_dict()[name]) / 2 for name, value in copies[0].state_dict().items()}
            for copy in copies:
                copy.load_state_dict(mean)
    assert_all_close(on(2, lambda accelerator: train(accelerator, 3, 8, samples=40)[0].state_dict()), mean)


def test_a_checkpoint_holds_the_average_and_usual_training_can_follow(tmp_path):
    def script(accelerator):
        model, optimizer, loader = train(accelerator, 3, 12, torch.optim.Adam, folder=tmp_path)
        averaged = {name: value.clone() for name, value in model.state_dict().items()}
        fit(accelerator, model, loader, optimizer=optimizer)
        accelerator.end_training()  # which compares the copies
        accelerator.load_state(tmp_path)
        torch.testing.assert_close(model.state_dict(), averaged, rtol=0, atol=1e-15)
        return averaged

    first, second = on(2, script)
    assert_all_close([second], first, 0)


def test_fp16_is_refused():
    assert_refused(2, lambda accelerator: train(accelerator, 2, 4), "cannot be combined", mixed_precision="fp16")


def test_training_on_after_an_error_is_told_that_the_copies_differ():
    def script(accelerator):
        model, loader = accelerator.prepare(network()), DataLoader(regression_data(8), 4)
        with suppress(KeyError), LocalSGD(accelerator, model, 100):
            fit(accelerator, model, loader)
            raise KeyError
        fit(accelerator, model, loader, epochs=1)

    assert_refused(2, script, "the values of parameter")
