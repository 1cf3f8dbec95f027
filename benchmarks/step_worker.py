"""One process of the training benchmark.

Usage: step_worker.py {LIBRARY,paceline-LEVER} WORKLOAD CASE RESULT_FILE
"""

import itertools
import json
import resource
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import torch
import torch.distributed as dist
from levers import turn_off
from steps import CASES
from torch.utils.data import DataLoader, TensorDataset
from trainers import TRAINERS
from workloads import WORKLOADS

CHECKED_STEPS, WARM_UP_STEPS, EPOCHS = 3, 2, 2


def main(library, name, case_name, result_file):
    library, _, lever = library.partition("-")
    if lever:
        turn_off(lever)
    plan, case = WORKLOADS[name], CASES[case_name]
    batch, timed_steps = 2 * plan.share * case.scale, max(plan.steps // case.scale // case.accumulation, 3)
    torch.manual_seed(0)
    steps = CHECKED_STEPS + WARM_UP_STEPS + timed_steps
    model, inputs, targets, loss_of = plan.build(batch * case.accumulation * steps)
    data, trained = TensorDataset(inputs, targets), [each for each in model.parameters() if each.requires_grad]
    options = {"shuffle": True, "num_workers": 1} if case.times_epochs else {}
    model, loader, train = TRAINERS[library](
        model, partial(plan.optimizer, trained), lambda parts: DataLoader(data, batch // parts, **options), case
    )

    def run(batches):
        """Each step's last loss, and the time at its end."""
        for number, (x, y) in enumerate(batches, 1):
            loss = train(partial(loss_of, model, x, y), is_last := number % case.accumulation == 0)
            if is_last:
                yield loss.detach(), time.perf_counter()

    if case.times_epochs:  # each library shuffles in its own way, so there are no losses to compare
        began, losses = time.perf_counter(), []
        ends = [end for _ in range(EPOCHS) for _, end in run(loader)]
        result = {"ms": (ends[-1] - began) / len(ends) * 1e3}
    else:
        loop = run(loader)
        model.eval()  # without dropout at first, so that the libraries' losses can be compared
        losses = [loss.item() for loss, _ in itertools.islice(loop, CHECKED_STEPS)]
        model.train()
        ends = [end for _, end in loop][-timed_steps - 1 :]
        result = {"ms": median(end - start for start, end in itertools.pairwise(ends)) * 1e3}
    totals = torch.tensor([resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, *losses])
    if library == "paceline" and case_name == "usual" and not lever:
        ratios, loop = [], run(loader)
        x, y = (each[: plan.share] for each in (inputs, targets))
        for _ in range(timed_steps):  # in turns, since a machine's speed drifts by more than the difference
            began = time.perf_counter()
            _, stepped = next(loop)
            torch.autograd.grad(loss_of(model, x, y), trained)
            dist.barrier()
            ratios.append((stepped - began) / (time.perf_counter() - stepped))
        result["over_compute"] = median(ratios)
    if case.processes > 1:
        dist.all_reduce(totals)
    if case.processes == 1 or dist.get_rank() == 0:
        result |= {"peak_mib": totals[0].item(), "losses": (totals[1:] / case.processes).tolist()}
        Path(result_file).write_text(json.dumps(result | {"threads": torch.get_num_threads()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
