"""A run that saves as it goes, and the check that each of its checkpoints continues to the same end."""

import random
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from support import assert_all_close, network, on, regression_data, squared_error
from torch import nn
from torch.utils.data import DataLoader, Dataset

from paceline import set_seed


def noise():
    """Draws from all three generators. NumPy keeps every second normal number in store."""
    return torch.rand(()).item() + np.random.randn() + random.random()


class Augmented(Dataset):
    def __init__(self, samples):
        self.data = regression_data(samples)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + noise(), y


def shuffled(samples=22, batch=6, **options):
    return DataLoader(regression_data(samples), batch, shuffle=True, **options)


@dataclass
class Steps:
    count: int = 0

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


@dataclass
class Script:
    """Two epochs with a per-epoch scheduler and validation. It saves before, or after, each step."""

    loader: Any = shuffled
    is_noisy: bool = True
    epochs: int = 2
    optimizer: Any = field(default_factory=lambda: partial(torch.optim.Adam, lr=0.05))
    loss: Any = squared_error
    loader_options: dict = field(default_factory=dict)
    validates_within: bool = False
    saves_first: bool = False
    blocking: bool = True
    dtype: Any = torch.float64

    def __call__(self, accelerator, folder=None, resume=None):
        set_seed(0)
        model = network(*([nn.Dropout(0.3), nn.BatchNorm1d(5)] if self.is_noisy else []), dtype=self.dtype)
        optimizer = self.optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        model, optimizer, scheduler, validation = accelerator.prepare(model, optimizer, scheduler, shuffled(7, 4))
        loader = accelerator.prepare_data_loader(self.loader(), **self.loader_options)
        accelerator.register_for_checkpointing(steps := Steps())
        if resume:
            set_seed(99)
            accelerator.load_state(resume)
        seen, saves = [], []

        def save():
            if folder:
                accelerator.save_state(folder / str(len(saves)), blocking=self.blocking)
                saves.append(len(seen))

        def validate():
            seen.append(torch.cat([accelerator.gather_for_metrics(x) for x, _ in validation]))

        for epoch in range(loader.epoch, self.epochs):
            loader.set_epoch(epoch)
            for x, y in loader:
                if self.saves_first:
                    save()
                seen.append(accelerator.gather_for_metrics(x))
                with accelerator.accumulate(model):
                    x, y = (each.to(self.dtype) for each in (x + noise() if self.is_noisy else x, y))
                    accelerator.backward(self.loss(model, x, y))
                    optimizer.step()
                    optimizer.zero_grad()
                steps.count += 1
                if self.validates_within:
                    validate()
                if not self.saves_first:
                    save()
            scheduler.step()
            validate()
            save()
        end = [model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr(), steps.count, loader.epoch]
        return saves, seen, end


def assert_resumes(script, folder, saved_on=2, loaded_on=None, every=1, **options):
    """Bit for bit on the same number of processes, and to rounding on another. Saving itself changes nothing."""
    saves, seen, end = on(saved_on, script, folder, **options)[0]
    assert_all_close([each[1:] for each in on(saved_on, script, **options)], (seen, end), 0)
    assert len(saves) > 4
    for number, before in list(enumerate(saves))[::every]:
        for processes in loaded_on or [saved_on]:
            results = [each[1:] for each in on(processes, script, None, folder / str(number), **options)]
            try:
                assert_all_close(results, (seen[before:], end), 0 if processes == saved_on else 1e-9)
            except AssertionError as error:
                error.add_note(f"resumed from checkpoint {number} on {processes} processes")
                raise
