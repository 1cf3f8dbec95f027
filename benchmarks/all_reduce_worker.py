"""One process of the all-reduce benchmark: `torch.distributed.all_reduce` on Paceline's group and on gloo.

Usage: all_reduce_worker.py ROUNDS RESULT_FILE
"""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from paceline import Accelerator

SIZES = [4, 2**12, 2**16, 2**20, 2**22, 2**24, 2**26]


def median_microseconds(call, repeats):
    call()
    dist.barrier()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main(rounds, result_file):
    # Untuned, so that gloo's threads are not pinned to the core of the process that waits for them.
    accelerator = Accelerator(cpu=True, transport="shm", tune=False)
    groups = {"shm": dist.group.WORLD, "gloo": dist.new_group(backend="gloo")}
    results = {}
    for size in SIZES:
        for group in groups.values():
            tensor = torch.full((size // 4,), accelerator.process_index + 1.0)
            dist.all_reduce(tensor, group=group)
            assert (tensor == sum(range(accelerator.num_processes + 1))).all()
        tensor.zero_()
        calls = {name: partial(dist.all_reduce, tensor, group=group) for name, group in groups.items()}
        calls["copy"] = partial(tensor.clone().copy_, tensor)
        repeats = min(max(2**28 // size, 10), 300)
        results[size] = [
            {name: median_microseconds(call, repeats) for name, call in calls.items()} for _ in range(int(rounds))
        ]
    if accelerator.is_main_process:
        Path(result_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
