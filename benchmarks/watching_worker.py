"""One process of the benchmark of step accounting and `log`.

Both cost less than steps vary. So each step is taken with or without one at random, and the medians are compared.

Usage: watching_worker.py RESULT_FILE
"""

import json
import random
import sys
import threading
import time
from pathlib import Path
from statistics import median

import torch
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORKLOADS

from paceline import Accelerator
from paceline.config.clock import clock

STEPS = {"tiny": 30_000, "mlp": 9000}


def times_of(name, folder):
    accelerator, plan = Accelerator(cpu=True, project_dir=folder, log_with="jsonl"), WORKLOADS[name]
    accelerator.init_trackers(name)
    model, inputs, targets, loss_of = plan.build(2 * plan.share * 300)
    loader = DataLoader(TensorDataset(inputs, targets), 2 * plan.share)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-5), loader)
    times, choices, mode, began = {"nothing": [], "accounting": [], "log": []}, random.Random(0), "nothing", 0.0
    for step, (x, y) in enumerate(batch for _ in range(STEPS[name] // len(loader)) for batch in loader):
        accelerator.backward(loss := loss_of(model, x, y))
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if mode == "log":
            accelerator.log({"loss": loss, "rate": 1e-5, "epoch": 0}, step)
        times[mode].append(time.perf_counter() - began)
        mode = choices.choice(list(times))
        clock.thread = threading.get_ident() if mode == "accounting" else None
        began = time.perf_counter()
    accelerator.end_training()
    return accelerator.is_main_process, {mode: median(each) for mode, each in times.items()}


def main(result_file):
    results = {}
    for name in STEPS:
        is_main, times = times_of(name, Path(result_file).with_name(name))
        results |= {f"{mode}, {name}": (times[mode] - times["nothing"], times["nothing"]) for mode in list(times)[1:]}
    if is_main:
        Path(result_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
