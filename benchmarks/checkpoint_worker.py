"""One process of the checkpoint benchmark. Loads are timed in jobs of their own, as a resumed run makes them.

Usage: checkpoint_worker.py {paceline,accelerate} STATE {save,load,cold_load} FOLDER RESULT_FILE
"""

import ctypes
import json
import mmap
import os
import shutil
import sys
import time
from pathlib import Path
from statistics import median

import torch
from workloads import STATES

REPEATS = 3
BLOCK = 2**20


class Job:
    def __init__(self, library, name, folder):
        if library == "accelerate":
            from accelerate import Accelerator
        else:
            from paceline import Accelerator
        self.library, self.folder, self.accelerator = library, Path(folder), Accelerator(cpu=True)
        model, *self.batch, self.loss_of = STATES[name](2)
        self.model, self.optimizer = self.accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=1e-4))

    def step(self):
        self.optimizer.zero_grad()
        self.accelerator.backward(self.loss_of(self.model, *self.batch))
        self.optimizer.step()

    def tensors(self):
        moments = (state[key] for state in self.optimizer.state.values() for key in ("exp_avg", "exp_avg_sq"))
        return [each.detach() for each in (*self.model.parameters(), *moments)]

    def timed(self, call):
        """The milliseconds until every process is done."""
        self.accelerator.wait_for_everyone()
        start = time.perf_counter()
        call()
        self.accelerator.wait_for_everyone()
        return (time.perf_counter() - start) * 1e3

    def on_main(self, call):
        return self.timed(call if self.accelerator.is_main_process else lambda: None)

    def each_file(self, call):
        for path in filter(Path.is_file, self.folder.rglob("*")):
            with path.open("rb", buffering=0) as file:
                call(file)

    def empty_folder(self):
        self.on_main(lambda: (shutil.rmtree(self.folder), self.folder.mkdir(), os.sync()))

    def drop_from_cache(self):
        self.on_main(lambda: self.each_file(lambda file: os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)))

    def save(self):
        self.step()
        self.step()
        result = self.limits()
        saves, syncs, growths, pauses = [], [], [], []
        for _ in range(REPEATS):
            self.empty_folder()
            touch_free_memory()
            before = reset_peak_memory()
            saves.append(self.timed(lambda: self.accelerator.save_state(self.folder)))
            growths.append(self.accelerator.reduce(torch.tensor(peak_memory() - before), "sum").item())
            syncs.append(self.on_main(lambda: self.each_file(os.fsync)))
        for _ in range(1 + REPEATS if self.library == "paceline" else 0):
            self.step()
            touch_free_memory()
            pauses.append(self.timed(lambda: self.accelerator.save_state(self.folder, blocking=False)))
            self.accelerator.end_training()  # waits for it
        result |= {"save": median(saves), "synced_save": median(map(sum, zip(saves, syncs, strict=True)))}
        return (
            result
            | {"extra_mib": max(growths)}
            | ({"first_pause": pauses[0], "pause": median(pauses[1:])} if pauses else {})
        )

    def limits(self):
        """As many bytes, in one piece, by one process."""
        size = sum(each.nbytes for each in self.tensors())
        source, target = torch.ones(size, dtype=torch.uint8), torch.zeros(size, dtype=torch.uint8)

        touch_free_memory()

        def write():
            with (self.folder / "plain").open("wb") as file:
                file.write(source.numpy())
                file.flush()
                os.fsync(file)

        return {
            "mib": size / 2**20,
            "plain_copy": self.on_main(lambda: target.copy_(source)),
            "plain_write": self.on_main(write),
        }

    def load(self):
        self.read_all()
        touch_free_memory()
        return {"load": self.timed(lambda: self.accelerator.load_state(self.folder))}

    def cold_load(self):
        self.drop_from_cache()
        plain = self.read_all()
        self.drop_from_cache()
        touch_free_memory()
        return {"plain_read": plain, "cold_load": self.timed(lambda: self.accelerator.load_state(self.folder))}

    def read_all(self):
        buffer = bytearray(BLOCK)
        return self.on_main(lambda: self.each_file(lambda file: sum(iter(lambda: file.readinto(buffer), 0))))


def touch_free_memory():
    """A virtual machine hands free memory back to its host, and getting it again costs more than what is timed."""
    small, huge = (mmap.mmap(-1, 2**31, mmap.MAP_PRIVATE) for _ in range(2))
    huge.madvise(mmap.MADV_HUGEPAGE)  # these come from other free lists
    for memory in (small, huge):
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def peak_memory():
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def reset_peak_memory():
    ctypes.CDLL(None).malloc_trim(0)  # or a copy could hide in memory that the allocator has kept
    Path("/proc/self/clear_refs").write_text("5")
    return peak_memory()


def main(library, name, task, folder, result_file):
    job = Job(library, name, folder)
    result = getattr(job, task)()
    result["total"] = sum(each.sum(dtype=torch.float64).item() for each in job.tensors())
    if job.accelerator.is_main_process:
        Path(result_file).write_text(json.dumps(result))
    job.accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
