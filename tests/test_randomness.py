"""Noise differs between processes and repeats from run to run. Everything else agrees."""

import random

import numpy as np
import pytest
import torch
from support import Stream, assert_refused, ids, on
from torch import nn
from torch.utils.data import DataLoader, Dataset

from paceline import set_seed


def draw():
    return torch.rand(()).item(), random.random(), np.random.rand()


class Noise(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, _):
        return torch.tensor(draw(), dtype=torch.float64)


def assert_all_differ_and_repeat(script, count):
    def seeded(accelerator, seed):
        set_seed(seed)
        return np.ravel(script(accelerator)).tolist()

    first, again, other = (on(2, seeded, seed) for seed in (1, 1, 2))
    assert first == again
    assert len(set(np.ravel([first, other]))) == 2 * count


@pytest.mark.parametrize("options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str)
def test_augmentation_differs_by_process_worker_and_epoch(options):
    def script(accelerator):
        loader = accelerator.prepare(DataLoader(Noise(), 2, **options))
        return [batch.tolist() for _ in range(2) for batch in loader]

    assert_all_differ_and_repeat(script, 2 * 8 * 3)


@pytest.mark.parametrize("workers", [0, 1])
def test_collator_of_a_stream_draws_apart(workers):
    def script(accelerator):
        loader = DataLoader(Stream(lambda: torch.randperm(4)), 2, collate_fn=lambda _: draw(), num_workers=workers)
        return list(accelerator.prepare(loader))

    assert_all_differ_and_repeat(script, 2 * 2 * 3)


def test_draws_in_a_loop_differ():
    def script(accelerator):
        loader = accelerator.prepare(ids(4, 2, generator=torch.Generator()))
        return [draw() for _ in range(2) for _ in loader]

    assert_all_differ_and_repeat(script, 2 * 4 * 3)


def test_training_forward_outside_a_loop_draws_apart():
    class Noisy(nn.Module):
        def forward(self):
            return draw()

    def script(accelerator):
        model = accelerator.prepare(Noisy())
        return [model(), model()]

    assert_all_differ_and_repeat(script, 2 * 2 * 3)


def test_other_draws_agree_whatever_the_number_of_processes():
    def script(accelerator):
        set_seed(0)
        loader, draws = accelerator.prepare(ids(9, 3, shuffle=True)), [draw()]
        for _ in loader:
            torch.rand(accelerator.process_index + 1)
            with accelerator.same_randomness():
                draws.append(draw())
        draws.append(draw())
        for _ in loader:
            break
        return [*draws, draw()]

    assert on(3, script) == on(1, script) * 3


def test_a_draw_on_one_process_does_not_part_the_shuffles():
    def script(accelerator):
        loader = accelerator.prepare(ids(9, 3, shuffle=True))
        if accelerator.is_main_process:
            draw()
        return sorted(id for batch in loader for id in accelerator.gather(batch).tolist())

    assert on(2, script) == [list(range(9))] * 2


def test_seed_must_be_a_whole_number():
    assert_refused(1, lambda _: set_seed("7"), "whole number")
