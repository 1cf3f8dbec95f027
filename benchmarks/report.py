"""Time `paceline report` on a long run, whose log the JSON Lines tracker writes."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from paceline.tracking.trackers import Trackers

SPIKE = 54321.0


def write_log(folder, steps, names):
    """Noisy falling curves. The first has one spike, which the page must keep."""
    trackers, noise = Trackers("jsonl", folder, is_main=True), np.random.default_rng(0)
    trackers.start("benchmark", {"steps": steps})
    keys = ["loss", *(f"metric/{number}" for number in range(1, names))]
    for step in range(steps):
        values = dict(zip(keys, (noise.normal(1, 0.05, names) / (1 + 9 * step / steps)).tolist(), strict=True))
        trackers.log(values | {"loss": SPIKE} if step == steps // 3 else values, step)
    trackers.finish()


def measure(steps=1_000_000, names=5):
    """The whole command's seconds, and the page's bytes."""
    with tempfile.TemporaryDirectory() as folder:
        write_log(folder, steps, names)
        began = time.perf_counter()
        said = subprocess.check_output([sys.executable, "-m", "paceline", "report", folder], text=True)
        seconds, page = time.perf_counter() - began, Path(folder, "report.html").read_bytes()
    if said.count(f" {steps:,}\n") != min(names, 20) or f" {SPIKE},".encode() not in page:
        sys.exit(f"The report has lost steps, or the spike:\n{said}")
    return seconds, len(page)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1_000_000)
    parser.add_argument("--names", type=int, default=5, help="values in each step")
    options = parser.parse_args()
    seconds, size = measure(options.steps, options.names)
    print(f"{options.steps:,} steps of {options.names} values: {seconds:.2f} s, {size:,} bytes")
