"""One process of the step benchmark. Both libraries run this loop, each with its defaults.

Usage: step_worker.py {paceline,accelerate,compute} WORKLOAD RESULT_FILE
"""

import json
import resource
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset
from workloads import WORKLOADS

CHECKED_STEPS, WARM_UP_STEPS = 4, 2


def main(library, name, result_file):
    build, share, timed_steps = WORKLOADS[name]
    if library == "accelerate":
        from accelerate import Accelerator
    else:
        from paceline import Accelerator
    accelerator = Accelerator(cpu=True)
    global_batch = share * accelerator.num_processes

    torch.manual_seed(0)
    model, inputs, targets, loss_of = build(global_batch * (CHECKED_STEPS + WARM_UP_STEPS + timed_steps))
    # Accelerate's batch size is for each process. Either way a step sees the same samples.
    loader = DataLoader(TensorDataset(inputs, targets), share if library == "accelerate" else global_batch)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)

    model.eval()  # without dropout at first, so that the libraries' losses can be compared
    losses, times = [], []
    for step, (x, y) in enumerate(loader):
        if step == CHECKED_STEPS:
            model.train()
        loss = loss_of(model, x, y)
        if library == "compute":
            torch.autograd.grad(loss, list(model.parameters()))
        else:
            accelerator.backward(loss)
            accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        if step < CHECKED_STEPS:
            losses.append(accelerator.reduce(loss.detach(), "mean").item())
        times.append(time.perf_counter())

    steps = [end - start for start, end in zip(times[-timed_steps - 1 : -1], times[-timed_steps:], strict=True)]
    peak = accelerator.reduce(torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024), "sum")
    if accelerator.is_main_process:
        result = {
            "ms": statistics.median(steps) * 1e3,
            "peak_mib": peak.item(),
            "losses": losses,
            "processes": accelerator.num_processes,
            "threads": torch.get_num_threads(),
        }
        Path(result_file).write_text(json.dumps(result))
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
