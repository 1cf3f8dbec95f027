"""A run on the drop-in that saves and resumes as Accelerate's examples do."""

from pathlib import Path

import torch
from support import Stream, network, regression_data, squared_error
from torch import nn
from torch.utils.data import DataLoader, Dataset

from paceline.compat import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin, utils


class Augmented(Dataset):
    def __init__(self, dtype):
        self.data = regression_data(20, dtype)

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        x, y = self.data[index]
        return x + torch.randn_like(x) / 10, y


def train(folder, save_at=None, resume_at=None, kind="plain", window=1, seed=0, on_main_alone=False):
    """Batches are counted over all epochs. Returns the weights and the last learning rate."""
    options = {
        "seedable": lambda: {"dataloader_config": DataLoaderConfiguration(use_seedable_sampler=True)},
        "stateful": lambda: {"dataloader_config": DataLoaderConfiguration(use_stateful_dataloader=True)},
        "full": lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=1)},
        "sharded": lambda: {"fsdp_plugin": FullyShardedDataParallelPlugin(fsdp_version=2)},
        "deepspeed": lambda: {"deepspeed_plugin": utils.DeepSpeedPlugin(zero_stage=2)},
    }.get(kind, dict)()
    accelerator = Accelerator(gradient_accumulation_steps=window, **options)
    dtype = torch.float32 if kind == "deepspeed" else torch.float64
    model = network(nn.Dropout(0.2), dtype=dtype)
    utils.set_seed(seed, device_specific=not on_main_alone)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    loader = DataLoader(Augmented(dtype), 2, shuffle=True)
    if kind == "persistent":
        loader = DataLoader(regression_data(20), 2, shuffle=True, num_workers=1, persistent_workers=True)
    if kind == "stream":
        loader = DataLoader(Stream(lambda: [regression_data(20)[at] for at in torch.randperm(20)]), 2)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.99)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    length, done = 10 // accelerator.num_processes, resume_at or 0
    if resume_at:
        accelerator.load_state(folder)
    for _ in range(done // length, 3):
        skips = done % length and kind != "stateful"
        for batch in accelerator.skip_first_batches(loader, done % length) if skips else loader:
            with accelerator.accumulate(model):
                accelerator.backward(squared_error(model, *batch))
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
            if (done := done + 1) == save_at and (accelerator.is_main_process or not on_main_alone):
                accelerator.save_state(folder)
    return accelerator.get_state_dict(model), scheduler.get_last_lr()


class Marked:
    """A run whose every part, also one that a hook saves, holds one number."""

    def __init__(self, **options):
        self.accelerator = accelerator = Accelerator(**options)
        self.model, self.number = nn.Linear(3, 3), None
        self.optimizer = accelerator.prepare(self.model, torch.optim.SGD(self.model.parameters(), 0.1))[1]
        accelerator.register_for_checkpointing(self)
        accelerator.register_save_state_pre_hook(self._write)
        accelerator.register_load_state_pre_hook(self._read)

    def state_dict(self):
        return {"number": self.number}

    def load_state_dict(self, state):
        self.number = state["number"]

    def save(self, number, folder=None):
        self.number = self.optimizer.param_groups[0]["lr"] = number
        nn.init.constant_(self.model.weight, number)
        torch.manual_seed(number)
        return self.accelerator.save_state(folder)

    def load(self, folder=None):
        self.accelerator.load_state(folder)
        (number,) = {self.number, self.of_hook, self.model.weight[0, 0].item(), self.optimizer.param_groups[0]["lr"]}
        return int(number)

    def _write(self, models, weights, folder):
        if self.accelerator.is_main_process:
            Path(folder, "part").mkdir(exist_ok=True)
            with Path(folder, "part", "number").open("w") as file:
                file.write(str(self.number))

    def _read(self, models, folder):
        self.of_hook = int(Path(folder, "part", "number").read_text())
