"""One process of the benchmark of memory over a long run.

Usage: growth_worker.py WORKLOAD RESULT_FILE
"""

import json
import sys
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from steps import Case
from torch.utils.data import DataLoader, TensorDataset
from trainers import paceline
from workloads import WORKLOADS

STEPS_AN_EPOCH, EPOCHS = 1000, 11


def main(name, result_file):
    plan = WORKLOADS[name]
    torch.manual_seed(0)
    model, inputs, targets, loss_of = plan.build(2 * plan.share * STEPS_AN_EPOCH)
    loader = DataLoader(TensorDataset(inputs, targets), 2 * plan.share, shuffle=True)
    model, loader, train = paceline(model, partial(plan.optimizer, model.parameters()), lambda _: loader, Case())
    mib = {}
    for epoch in range(1, EPOCHS + 1):
        for x, y in loader:
            train(partial(loss_of, model, x, y), True)
        dist.all_reduce(total := inputs.new_tensor(psutil.Process().memory_info().rss / 2**20))
        mib[epoch * STEPS_AN_EPOCH] = total.item()
    if dist.get_rank() == 0:
        Path(result_file).write_text(json.dumps(mib))


if __name__ == "__main__":
    main(*sys.argv[1:])
