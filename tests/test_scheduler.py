"""A scheduler ticks as it would on one process."""

import pytest
import torch
from support import assert_refused, network, on, regression_data, squared_error
from torch.optim.lr_scheduler import ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader


def rate_after(accelerator, batches, make, after_batch=None, after_loop=None, prepared=True):
    model = network()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = make(optimizer)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(regression_data(4 * batches), 4))
    scheduler = accelerator.prepare(scheduler) if prepared else scheduler
    for step, (x, y) in enumerate(loader):
        with accelerator.accumulate(model):
            accelerator.backward(squared_error(model, x, y))
            optimizer.step()
            if after_batch:
                after_batch(scheduler, step)
            optimizer.zero_grad()
    if after_loop:
        after_loop(scheduler)
    return optimizer.param_groups[0]["lr"]


def plateau(optimizer):
    return ReduceLROnPlateau(optimizer, patience=1)


@pytest.mark.parametrize("window", [1, 3])
def test_one_tick_for_each_step(window):
    def script(accelerator):
        return rate_after(accelerator, 2 * window, lambda o: StepLR(o, 2, 0.1), lambda s, _: s.step())

    assert on(2, script, gradient_accumulation_steps=window) == [0.1, 0.1]


def test_per_epoch_tick_after_accumulation():
    def script(accelerator):
        return rate_after(accelerator, 4, lambda o: StepLR(o, 1, 0.5), after_loop=lambda s: s.step())

    assert on(2, script, gradient_accumulation_steps=3) == [0.5, 0.5]


def test_plateau_counts_each_metric_once():
    assert on(2, lambda a: rate_after(a, 2, plateau, lambda s, _: s.step(1.0))) == [1.0, 1.0]


def diverging_metric(scheduler, step):
    """Falls on process 0, rises on process 1, and rises on average."""
    scheduler.step(10.0 + step * (-1, 3)[torch.distributed.get_rank()])


def test_plateau_sees_the_mean_metric():
    assert on(2, lambda a: rate_after(a, 3, plateau, diverging_metric)) == [0.1, 0.1]


def test_rates_that_drift_apart_raise():
    assert_refused(2, lambda a: rate_after(a, 4, plateau, diverging_metric, prepared=False), "learning rates")


def test_state_and_attributes_are_the_schedulers_own():
    def script(accelerator):
        plain = StepLR(torch.optim.SGD(network().parameters(), lr=1.0), 2)
        scheduler = accelerator.prepare(plain)
        scheduler.load_state_dict(plain.state_dict() | {"last_epoch": 7})
        return plain.last_epoch, scheduler.get_last_lr()

    assert on(1, script) == [(7, [1.0])]
