"""Time whole commands: a job that starts, takes one step and exits, and a launcher's help."""

import math
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from jobs import spread, torchrun

# Accelerate's batch is for each process. Either way the step sees the same samples.
SCRIPT = """
import torch
from {library} import Accelerator

accelerator = Accelerator(cpu=True)
torch.manual_seed(0)
model, samples = torch.nn.Linear(8, 1), torch.randn(4 * {processes}, 8)
loader = torch.utils.data.DataLoader(samples, 4 if "{library}" == "accelerate" else len(samples))
model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
for batch in loader:
    accelerator.backward(model(batch).square().mean())
    optimizer.step()
accelerator.print(accelerator.num_processes, sum(each.grad.norm().item() for each in model.parameters()))
accelerator.end_training()
"""
ROUNDS_EACH = 3  # for each round of the slower benchmarks


def timed(command):
    began = time.perf_counter()
    output = subprocess.run(command, capture_output=True, text=True).stdout
    return time.perf_counter() - began, output


def bench_start(options):
    paceline, accelerate = Path(sys.executable).with_name("paceline"), Path(options.peer).with_name("accelerate")
    count = str(options.processes)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "ours.py"), Path(folder, "theirs.py")
        for script, library in ((ours, "paceline"), (theirs, "accelerate")):
            script.write_text(SCRIPT.format(library=library, processes=count))
        rows = {
            "Start, one step, exit": ([*torchrun(options), count, theirs], [paceline, "launch", "-n", count, ours]),
            "The same with `--no-fork`": (
                [*torchrun(options), count, theirs],
                [paceline, "launch", "-n", count, "--no-fork", ours],
            ),
            "`launch --help`": ([accelerate, "launch", "--help"], [paceline, "launch", "--help"]),
        }
        print("| Command | Accelerate | Paceline | Speed-up |\n|---|---|---|---|")
        for title, commands in rows.items():
            runs = [[timed(command) for command in commands] for _ in range(1 + ROUNDS_EACH * options.rounds)][1:]
            for (_, their_output), (_, our_output) in runs:
                check(title, their_output, our_output)
            peer, own = ([run[side][0] for run in runs] for side in (0, 1))
            ratios = [one / other for one, other in zip(peer, own, strict=True)]
            print(f"| {title} | {median(peer):.2f} s | {median(own):.2f} s | {spread(ratios)} |", flush=True)
        alone = median(timed([sys.executable, ours])[0] for _ in range(ROUNDS_EACH))
        print(f"| One process under plain `python` | | {alone:.2f} s | |\n")


def check(title, theirs, ours):
    if "help" in title:
        is_alike = "--num_processes" in theirs and "--num_processes" in ours
    else:
        pairs = zip(theirs.split()[-2:], ours.split(), strict=False)
        is_alike = sum(math.isclose(float(one), float(other), rel_tol=1e-5) for one, other in pairs) == 2
    if not is_alike:
        sys.exit(f"{title}: the libraries did not do the same:\n{theirs}\n{ours}")
