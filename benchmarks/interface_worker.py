"""One process of the benchmark of everything but the step. Each call is timed at a usual size and at ten times that.

Usage: interface_worker.py {paceline,accelerate} CALL,CALL,... RESULT_FILE
"""

import gc
import importlib
import json
import sys
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

BATCH = 32


class Numbers(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return index


class Counting(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        return iter(range(self.length))


class Bench:
    """Each method takes a size, and returns seconds and a value that all libraries must agree on."""

    def __init__(self, name, folder):
        self.library, self.is_core = importlib.import_module(name), name == "paceline"
        self.accelerator, self.folder = None, folder

    def begin(self):
        self.accelerator = None
        gc.collect()
        self.accelerator = self.library.Accelerator(cpu=True)

    def timed(self, function, *arguments):
        self.accelerator.wait_for_everyone()
        began = time.perf_counter()
        result = function(*arguments)
        self.accelerator.wait_for_everyone()
        return time.perf_counter() - began, result

    def loader(self, data, **options):
        batch = BATCH if self.is_core else BATCH // self.accelerator.num_processes
        return self.accelerator.prepare(DataLoader(data, batch, **options))

    def prepare(self, tensors):
        model = small_layers(tensors)
        seconds, (model, _) = self.timed(self.accelerator.prepare, model, torch.optim.AdamW(model.parameters()))
        return seconds, len(list(model.parameters()))

    def shuffled_batches(self, batches):
        return self._loop(self.loader(Numbers(batches * BATCH), shuffle=True))

    def sampled_batches(self, batches):
        return self._loop(self.loader(Numbers(batches * BATCH), sampler=range(batches * BATCH - 1, -1, -1)))

    def streamed_batches(self, batches):
        return self._loop(self.loader(Counting(batches * BATCH)))

    def _loop(self, loader):
        seconds, batches = self.timed(list, (batch for batch in loader))
        return seconds, self.accelerator.reduce(torch.cat(batches).sum(), "sum").item()

    def start_of_an_epoch(self, samples):
        loader = self.loader(Numbers(samples), shuffle=True)
        seconds, batch = self.timed(lambda: next(iter(loader)))
        return seconds, len(batch)

    def resuming_an_epoch(self, samples):
        """A thousandth of the way in. Getting further would take the benchmark too long."""
        loader, done = self.loader(Numbers(samples), shuffle=True), samples // BATCH // 1000
        for number, _ in enumerate(loader, 1):
            if number == done:
                self.accelerator.save_state(f"{self.folder}/epoch-{samples}")
                break

        def resume():
            self.accelerator.load_state(f"{self.folder}/epoch-{samples}")
            return next(iter(loader if self.is_core else self.accelerator.skip_first_batches(loader, done)))

        seconds, batch = self.timed(resume)
        return seconds, len(batch)

    def gathering_tensors(self, rows):
        return self._gathering(rows, lambda batch: {"logits": torch.zeros(len(batch), 100), "labels": batch}, "labels")

    def gathering_objects(self, rows):
        return self._gathering(rows, lambda batch: [f"sample {each}" for each in batch.tolist()], slice(None))

    def _gathering(self, rows, results_of, key):
        """A hundred batches of as many rows."""
        batch_size = rows if self.is_core else rows // self.accelerator.num_processes
        seconds = count = 0
        for batch in self.accelerator.prepare(DataLoader(Numbers(100 * rows), batch_size)):
            taken, gathered = self.timed(self.accelerator.gather_for_metrics, results_of(batch))
            seconds, count = seconds + taken, count + len(gathered[key])
        return seconds, count

    def saving(self, tensors):
        model = small_layers(tensors // 4)
        model, optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        self.accelerator.backward(model(torch.ones(1, 8)).mean())
        optimizer.step()
        optimizer.zero_grad()
        return self.timed(self.accelerator.save_state, f"{self.folder}/state-{tensors}")[0], len(optimizer.state)

    def loading(self, tensors):
        _, count = self.saving(tensors)
        return self.timed(self.accelerator.load_state, f"{self.folder}/state-{tensors}")[0], count

    def planning(self, billions):
        """A mixture of experts, which has the most modules for its size."""
        with self.library.init_empty_weights():
            layers = [
                nn.ModuleList(nn.Sequential(*(nn.Linear(4096, 4096, False) for _ in range(3))) for _ in range(200))
                for _ in range(billions // 10)
            ]
        model = nn.ModuleDict({"layers": nn.ModuleList(layers)})
        seconds, device_map = self.timed(self.library.infer_auto_device_map, model, {"cpu": f"{billions}GB"})
        return seconds, sorted(set(device_map.values()))


def small_layers(tensors):
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(tensors // 2)))


# The usual size, and its unit
CALLS = {
    "prepare": (1000, "parameter tensors"),
    "shuffled_batches": (1000, "batches"),
    "sampled_batches": (1000, "batches"),
    "streamed_batches": (300, "batches"),
    "start_of_an_epoch": (10**7, "samples"),
    "resuming_an_epoch": (10**7, "samples"),
    "gathering_tensors": (256, "rows"),
    "gathering_objects": (256, "rows"),
    "saving": (2000, "tensors"),
    "loading": (2000, "tensors"),
    "planning": (40, "billion parameters"),
}


def main(name, calls, result_file):
    bench, results = Bench(name, Path(result_file).parent), {}
    for call in calls.split(","):
        size = CALLS[call][0]
        for each in (max(size // 100, 20), size, 10 * size):  # the first only warms up
            bench.begin()
            results[f"{call} {each}"] = getattr(bench, call)(each)
    if bench.accelerator.is_main_process:
        Path(result_file).write_text(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
