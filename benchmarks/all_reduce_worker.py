"""One process of the all-reduce benchmark: `torch.distributed` on Paceline's group and on gloo, or Open MPI.

Usage: all_reduce_worker.py {shm,gloo,mpi} RESULT_FILE
"""

import json
import statistics
import sys
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

SIZES = [4, 2**12, 2**16, 2**20, 2**22, 2**24, 2**26]


def in_torch(transport):
    from paceline import Accelerator

    # gloo is left untuned, so that its threads are not pinned to the core of the process that waits for them.
    accelerator = Accelerator(cpu=True, transport=transport, tune=transport == "shm")
    return accelerator.process_index, accelerator.num_processes, partial(partial, dist.all_reduce)


def in_mpi():
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    return world.rank, world.size, lambda tensor: partial(world.Allreduce, MPI.IN_PLACE, tensor.numpy())


def median_microseconds(call, size):
    times = []
    for _ in range(min(max(2**29 // size, 10), 1000)):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def main(name, result_file):
    rank, processes, bind = in_mpi() if name == "mpi" else in_torch(name)
    results = {name: {}, "copy": {}}
    for size in SIZES:
        (call := bind(tensor := torch.full((size // 4,), rank + 1.0)))()
        assert (tensor == sum(range(processes + 1))).all()
        tensor.zero_()
        results[name][size] = median_microseconds(call, size)
        results["copy"][size] = median_microseconds(partial(tensor.clone().copy_, tensor), size)
    if rank == 0:
        Path(result_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
