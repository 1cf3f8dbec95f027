"""A window of micro-batches equals one large batch."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_refused, assert_windows_match_plain, network, on, regression_data, squared_error
from torch import nn
from torch.utils.data import DataLoader


def stepped_gradients(accelerator, values, zero_first):
    """The gradients of the loss `w * x` that the optimizer steps with."""
    weight, seen = nn.Parameter(torch.ones(())), []
    optimizer = torch.optim.SGD([weight], lr=0.1)
    optimizer.register_step_pre_hook(lambda *_: seen.append(weight.grad.item()))
    samples = torch.tensor(values).repeat_interleave(2)
    optimizer, loader = accelerator.prepare(optimizer, DataLoader(samples, 2))
    for x in loader:
        with accelerator.accumulate():
            if zero_first:
                optimizer.zero_grad()
            accelerator.backward((weight * x).mean())
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad()
    return seen


@pytest.mark.parametrize("processes", [1, 2])
def test_short_last_window_is_not_scaled_down(processes):
    results = on(processes, stepped_gradients, [1.0, 1.0, 1.0], False, gradient_accumulation_steps=2)
    assert results == [[1.0, 1.0]] * processes


@pytest.mark.parametrize("processes", [1, 2])
def test_zero_grad_at_the_top_keeps_the_window(processes):
    assert on(processes, stepped_gradients, [1.0, 3.0], True, gradient_accumulation_steps=2) == [[2.0]] * processes


@pytest.mark.parametrize("zeroing", ["model", "in place", "outside", "only when syncing"])
def test_every_way_to_zero_and_clip(zeroing):
    def script(accelerator, batch):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression_data(29), batch))
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(squared_error(model, x, y))
                if zeroing == "only when syncing" and not getattr(accelerator, "sync_gradients", True):
                    continue
                accelerator.clip_grad_norm_(model.parameters(), 0.2)
                optimizer.step()
                if zeroing != "outside":
                    model.zero_grad(set_to_none=zeroing != "in place")
            if zeroing == "outside":
                optimizer.zero_grad()
        return model.state_dict()

    assert_windows_match_plain(script, batch=4)


def gan(accelerator, batch, critic_steps_first):
    generator, critic = network(), nn.Linear(3, 1).double()
    optimizers = [torch.optim.Adam(model.parameters(), lr=0.05) for model in (generator, critic)]
    loader = DataLoader(regression_data(29), batch)
    generator, critic, of_generator, of_critic, loader = accelerator.prepare(generator, critic, *optimizers, loader)

    def train_critic(noise, real):
        of_critic.zero_grad()
        accelerator.backward(F.softplus(-critic(real)).mean())
        accelerator.backward(F.softplus(critic(generator(noise).detach())).mean())

    def train_generator(noise):
        of_generator.zero_grad()
        accelerator.backward(F.softplus(-critic(generator(noise))).mean())

    for noise, real in loader:
        with accelerator.accumulate(generator, critic):
            if critic_steps_first:
                train_critic(noise, real)
                of_critic.step()
                train_generator(noise)
            else:
                train_generator(noise)
                train_critic(noise, real)
                of_critic.step()
            of_generator.step()
    return generator.state_dict(), critic.state_dict()


def test_gan_whose_critic_steps_first():
    assert_windows_match_plain(lambda a, batch: gan(a, batch, True), 4, layouts=[(1, 1), (2, 1), (3, 1)])


def test_gan_whose_models_step_together():
    assert_windows_match_plain(lambda a, batch: gan(a, batch, False), 4)


@pytest.mark.parametrize("critic_steps_first", [True, False])
def test_accumulated_gan_is_the_same_on_any_number_of_processes(critic_steps_first):
    one, three = (on(n, gan, 4, critic_steps_first, gradient_accumulation_steps=3)[0] for n in (1, 3))
    torch.testing.assert_close(three, one, rtol=1e-12, atol=1e-12)


def test_sync_gradients_marks_each_window_and_each_epochs_end():
    def script(accelerator):
        loader, marks = accelerator.prepare(DataLoader(range(10), 2)), []
        for _ in range(2):
            for _ in loader:
                with accelerator.accumulate():
                    marks.append(accelerator.sync_gradients)
        return marks

    assert on(2, script, gradient_accumulation_steps=3) == [[False, False, True, False, True] * 2] * 2


def test_backward_outside_accumulate_is_refused():
    def script(accelerator):
        accelerator.backward(squared_error(accelerator.prepare(network()), *regression_data(4).tensors))

    assert_refused(2, script, "with accelerator.accumulate", gradient_accumulation_steps=2)


def test_unprepared_optimizer_in_a_window_is_refused():
    def script(accelerator):
        model, loader = accelerator.prepare(network(), DataLoader(regression_data(8), 2))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(squared_error(model, x, y))
                optimizer.step()
                optimizer.zero_grad()

    assert_refused(2, script, "Pass its optimizer to prepare", gradient_accumulation_steps=2)
