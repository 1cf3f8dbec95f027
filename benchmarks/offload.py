"""Inference from disk, beside Accelerate, the model in memory, and the disk's own speed."""

import json
import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

from jobs import spread
from offload_worker import write_large

WORKER = Path(__file__).with_name("offload_worker.py")
WAYS = {
    "torch": "In memory, plain PyTorch",
    "accelerate": "Accelerate's `disk_offload`",
    "transformers": "Accelerate, through `from_pretrained(device_map=...)`",
    "paceline": "Paceline from disk",
}


def run(options, name, library, folder, *rest, before=None):
    """None if the kernel killed it."""
    python = sys.executable if library == "paceline" else options.peer
    result = folder / "result.json"
    command = [python, WORKER, name, library, folder, result, *rest]
    job = subprocess.run(command, capture_output=True, text=True, preexec_fn=before)
    shutil.rmtree(folder / "offload", ignore_errors=True)
    if job.returncode not in (0, -signal.SIGKILL):
        sys.exit(f"{name} on {library} failed:\n{job.stderr}")
    return None if job.returncode else json.loads(result.read_text())


def bench_decoding(options):
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        rounds = [{each: run(options, "decode", each, Path(folder)) for each in WAYS} for _ in range(options.rounds)]
    if len({str(each["output"]) for sides in rounds for each in sides.values()}) > 1:
        sys.exit("They did not decode the same tokens.")
    print("| GPT-2 | A token | Paceline's speed-up | To the first token | Paceline's speed-up |")
    print("|---|---|---|---|---|")
    for way, title in WAYS.items():
        cells = []
        for key in ("token_ms", "first_ms"):
            ratio = spread([each[way][key] / each["paceline"][key] for each in rounds])
            cells += [f"{median(each[way][key] for each in rounds):.0f} ms", ratio * (way != "paceline")]
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def bench_large(options):
    print("| Limit | Library | Load | Streamed | A cold pass | Reading that | Ratio | Peak gained | Whole process |")
    print("|---|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=options.folder) as name, container() as enter:
        write_large(folder := Path(name))
        limits = {"`max_memory`": (["1GB"], None)} | ({"A container": ([], enter)} if enter else {})
        outputs = []
        for title, (budget, before) in limits.items():
            runs = {"accelerate": [], "paceline": []}
            for library in [*runs] * options.rounds:
                if result := run(options, "large", library, folder, *budget, before=before):
                    outputs.append(result.pop("output"))
                    runs[library].append(result)
            for library, results in runs.items():
                print(f"| {title} | {library} | {_cells(results, options.rounds, spread)} |", flush=True)
    if not all(math.isclose(min(each), max(each), abs_tol=1e-3) for each in zip(*outputs, strict=True)):
        sys.exit(f"They gave different outputs: {outputs}")


def _cells(results, rounds, spread):
    if len(results) < rounds:
        return f"Killed in {rounds - len(results)} of {rounds} runs"
    middle = {key: median(each[key] for each in results) for key in results[0]}
    ratio = spread([each["pass_s"] / each["read_s"] for each in results]) if middle["streamed"] else ""
    return (
        f"{middle['load_s']:.2f} s | {middle['streamed'] / 1e9:.2f} GB | {middle['pass_s']:.2f} s | "
        f"{middle['read_s']:.2f} s | {ratio} | "
        f"{middle['growth'] / 1e6:.0f} MB | {middle['peak'] / 1e6:.0f} MB"
    )


@contextmanager
def container():
    """Yields what puts a process into a control group of 1 GB, or None without the right to make one."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    place, limit = ("memory" + groups["memory"], "limit_in_bytes") if "memory" in groups else (groups[""], "max")
    group = Path(f"/sys/fs/cgroup/{place}/paceline-{os.getpid()}")
    try:
        group.mkdir()
        (group / f"memory.{limit}").write_text(str(10**9))
    except OSError:
        yield None
    else:
        yield lambda: (group / "cgroup.procs").write_text("0")
    finally:
        with suppress(OSError):
            group.rmdir()
