"""Kill a training job at random moments, restart it on 1, 2 or 3 processes, and compare its end with plain PyTorch's.

The job saves after every batch, also inside accumulation windows, in the foreground or the background, and keeps
one checkpoint. So most kills land in a save, and there is no older checkpoint to hide a lost one.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

BATCH, WINDOW = 32, 2


class Count:
    value = 0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def build(folder, batch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 10)).double()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.98)
    return model, optimizer, scheduler, DataLoader(TensorDataset(*torch.load(folder / "digits")), batch, shuffle=True)


def train(folder, epochs):
    from paceline import Accelerator

    options = {"project_dir": folder, "keep_checkpoints": 1, "gradient_accumulation_steps": WINDOW}
    accelerator = Accelerator(cpu=True, quiet=True, **options)
    model, optimizer, scheduler, loader = accelerator.prepare(*build(folder, BATCH))
    accelerator.register_for_checkpointing(batches := Count())
    accelerator.load_state()
    accelerator.print("loaded", batches.value)
    for _ in range(loader.epoch, epochs):
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                optimizer.step()
                optimizer.zero_grad()
            batches.value += 1
            blocking = batches.value % 3 > 0
            accelerator.save_state(blocking=blocking)
            if blocking:
                accelerator.print("saved", batches.value)
        scheduler.step()
    if accelerator.is_main_process:
        torch.save(model.state_dict(), folder / "weights")


def train_plainly(folder, epochs):
    model, optimizer, scheduler, loader = build(folder, BATCH * WINDOW)
    for _ in range(epochs):
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
        scheduler.step()
    return model.state_dict()


def run_job(folder, epochs, processes, promised, killer=None):
    """Returns how many batches the job has said are safe, and whether it was killed."""
    launch = [sys.executable, "-m", "paceline", "launch", "-n", str(processes)]
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [*launch, __file__, "--train", folder, "--epochs", str(epochs)],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
        ) as job,
    ):
        first = job.stdout.readline().split()
        errors.seek(0)
        complaint = errors.read()
        if complaint or not first or int(first[1]) < promised:
            job.terminate()
            sys.exit(f"After {promised} batches were saved, the job said {first}:\n{complaint}")
        if killer:
            killer(psutil.Process(job.pid))
        lines = [first, *(line.split() for line in job.stdout if line.endswith("\n"))]
    return int(lines[-1][1]), job.returncode != 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--epochs", type=int, help="default: enough to outlast the kills")
    parser.add_argument("--train", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.train:
        return train(options.train, options.epochs)
    from sklearn.datasets import load_digits

    epochs, chance, tally = options.epochs or 2 + options.kills // 2, random.Random(options.seed), Counter()

    def kill(launcher):
        workers = launcher.children()[0].children()  # below the keeper
        time.sleep(chance.uniform(0, 0.3))
        whole_job = chance.random() < 0.5
        tally["of all processes" if whole_job else "of one process"] += 1
        for victim in workers if whole_job else [chance.choice(workers)]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()

    with tempfile.TemporaryDirectory(dir=os.curdir) as name:
        folder, digits, promised = Path(name), load_digits(), 0
        torch.save((torch.tensor(digits.data) / 16, torch.tensor(digits.target)), folder / "digits")
        for number in range(options.kills):
            promised, was_killed = run_job(folder, epochs, chance.randint(1, 3), promised, kill)
            if not was_killed:
                sys.exit(f"The job finished after only {number} kills. Raise --epochs.")
            tally["that left an unfinished save"] += any(folder.rglob("*.pending"))
            print(f"Kill {number + 1}: {promised} batches are safe", flush=True)
        if run_job(folder, epochs, 2, promised)[1]:
            sys.exit("The last job failed.")
        weights, expected = torch.load(folder / "weights"), train_plainly(folder, epochs)
    difference = max((weights[name] - value).abs().max().item() for name, value in expected.items())
    print(f"Kills: {dict(tally)}. Largest difference from plain PyTorch's weights: {difference:.1e}")
    return sys.exit(not difference < 1e-9)


if __name__ == "__main__":
    main()
