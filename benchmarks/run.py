"""Time Paceline beside its peers, and print the tables of docs/performance.md."""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean, median

from layout_worker import LAYOUTS, LLAMAS
from offload import bench_decoding, bench_large
from start import bench_start
from workloads import STATES, WORKLOADS

from paceline.runtime.cores import usable_core_count

HERE = Path(__file__).parent
# title, Accelerate's figure, Paceline's figure, the limit
CHECKPOINT_ROWS = [
    ("Pause for a background save", "save", "pause", "plain_copy"),
    ("The first such pause", "save", "first_pause", "plain_copy"),
    ("Blocking save, synced", "synced_save", "synced_save", "plain_write"),
    ("Load from the page cache", "load", "load", "plain_copy"),
    ("Load from the disk", "cold_load", "cold_load", "plain_read"),
]
DROPIN_ROWS = [
    ("train", "minilm"),
    ("train", "distilgpt2"),
    ("train_lora", "distilgpt2"),
    ("decode", "openai-community/gpt2"),
    ("decode", "HuggingFaceTB/SmolLM2-135M"),
]


def run_job(launcher, script, *arguments, processes):
    threads = str(max(usable_core_count() // processes, 1))
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder, "result.json")
        job = subprocess.run(
            [*launcher, str(processes), HERE / script, *arguments, result],
            env=os.environ | {"OMP_NUM_THREADS": threads, "GLOO_SOCKET_IFNAME": "lo"},
            capture_output=True,
            text=True,
        )
        if not result.exists():  # a job that wrote its result and then aborted at exit still counts
            sys.exit(f"{script} {' '.join(arguments)} failed:\n{job.stderr}")
        return json.loads(result.read_text())


def spread(ratios):
    return f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"


def torchrun(options):
    return [options.peer, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1", "--nproc-per-node"]


def bench_steps(options, paceline):
    launchers = {"accelerate": torchrun(options), "paceline": paceline, "compute": paceline}
    print("| Model | Accelerate | Paceline | Speed-up | Compute alone | Accelerate's memory | Paceline's memory |")
    print("|---|---|---|---|---|---|---|")
    speed_ups = []
    for name in options.models:
        runs = {library: [] for library in launchers}
        for _ in range(options.rounds):
            for library, launcher in launchers.items():
                runs[library].append(run_job(launcher, "step_worker.py", library, name, processes=options.processes))
        pairs = list(zip(runs["accelerate"], runs["paceline"], strict=True))
        for theirs, ours in pairs:
            losses = zip(theirs["losses"], ours["losses"], strict=True)
            same_setup = all(theirs[key] == ours[key] for key in ("processes", "threads"))
            if not same_setup or not all(math.isclose(*pair, rel_tol=1e-3) for pair in losses):
                sys.exit(f"The libraries did not train {name} alike:\n{theirs}\n{ours}")
        speed_ups.append([theirs["ms"] / ours["ms"] for theirs, ours in pairs])
        ms, peak = ({key: median(run[of] for run in runs[key]) for key in runs} for of in ("ms", "peak_mib"))
        print(
            f"| {name} | {ms['accelerate']:.4g} ms | {ms['paceline']:.4g} ms | {spread(speed_ups[-1])} "
            f"| {ms['compute']:.4g} ms | {peak['accelerate']:.0f} MiB "
            f"| {peak['paceline']:.0f} MiB ({peak['paceline'] / peak['accelerate'] - 1:+.0%}) |",
            flush=True,
        )
    print(f"| Geometric mean | | | {spread(list(map(geometric_mean, zip(*speed_ups, strict=True))))} | | | |\n")


def bench_all_reduce(options, paceline):
    results = run_job(paceline, "all_reduce_worker.py", str(options.rounds), processes=options.processes)
    print("| Bytes | gloo | Paceline | Speed-up | One memory copy |\n|---|---|---|---|---|")
    for size, rounds in results.items():
        gloo, shm, copy = (median(each[name] for each in rounds) for name in ("gloo", "shm", "copy"))
        ratios = [each["gloo"] / each["shm"] for each in rounds]
        print(f"| {int(size):,} | {gloo:,.0f} µs | {shm:,.0f} µs | {spread(ratios)} | {copy:,.1f} µs |")


def bench_layouts(options, paceline):
    print("| Model | Layout | By hand on gloo | Paceline | Speed-up | Memory by hand | Paceline's memory |")
    print("|---|---|---|---|---|---|---|")
    for name, layout in itertools.product(LLAMAS, options.layouts):
        flag = "--zero_stage=3" if layout == "zero3" else f"--{layout}={options.processes}"
        launchers = {"torch": torchrun(options), "paceline": [*paceline[:-1], flag, "-n"]}
        pairs = [
            [
                run_job(launcher, "layout_worker.py", library, layout, name, processes=options.processes)
                for library, launcher in launchers.items()
            ]
            for _ in range(options.rounds)
        ]
        for theirs, ours in pairs:
            if not all(
                math.isclose(*pair, rel_tol=1e-4) for pair in zip(theirs["losses"], ours["losses"], strict=True)
            ):
                sys.exit(f"The two did not train {name} alike:\n{theirs}\n{ours}")
        ms, peak = ([median(pair[side][key] for pair in pairs) for side in (0, 1)] for key in ("ms", "peak_mib"))
        speed_up = spread([theirs["ms"] / ours["ms"] for theirs, ours in pairs])
        print(
            f"| {name} | {layout} | {ms[0]:.0f} ms | {ms[1]:.0f} ms | {speed_up} "
            f"| {peak[0]:.0f} MiB | {peak[1]:.0f} MiB |",
            flush=True,
        )


def bench_dropin(options, _):
    launchers = torchrun(options), [Path(options.dropin).with_name("accelerate"), "launch", "--cpu", "--num_processes"]
    print(
        "| Script | Accelerate | Drop-in | Speed-up | Speed-up of the whole | Accelerate's memory | Drop-in's memory |"
    )
    print("|---|---|---|---|---|---|---|")
    for task, name in DROPIN_ROWS:
        processes = 1 if task == "decode" else options.processes
        pairs = [
            [run_job(launcher, "dropin_worker.py", task, name, processes=processes) for launcher in launchers]
            for _ in range(options.rounds)
        ]
        for theirs, ours in pairs:
            outputs = zip(theirs["output"], ours["output"], strict=True)
            if not all(
                one == other if task == "decode" else math.isclose(one, other, rel_tol=1e-3) for one, other in outputs
            ):
                sys.exit(f"The two did not {task} {name} alike:\n{theirs}\n{ours}")
        ms, peak = ([median(pair[side][key] for pair in pairs) for side in (0, 1)] for key in ("ms", "peak_mib"))
        each, whole = (spread([theirs[key] / ours[key] for theirs, ours in pairs]) for key in ("ms", "all_ms"))
        print(
            f"| {task} {name} | {ms[0]:.0f} ms | {ms[1]:.0f} ms | {each} | {whole} "
            f"| {peak[0]:.0f} MiB | {peak[1]:.0f} MiB |",
            flush=True,
        )


def bench_checkpoints(options, paceline):
    launchers = {"accelerate": torchrun(options), "paceline": paceline}
    for name in options.states:
        runs = {library: [] for library in launchers}
        for _ in range(options.rounds):
            for library, launcher in launchers.items():
                with tempfile.TemporaryDirectory(dir=options.folder) as folder:
                    jobs = [
                        run_job(
                            launcher, "checkpoint_worker.py", library, name, task, folder, processes=options.processes
                        )
                        for task in ("save", "load", "cold_load")
                    ]
                if len({job["total"] for job in jobs}) > 1:
                    sys.exit(f"{library} did not load what it saved:\n{jobs}")
                runs[library].append(jobs[0] | jobs[1] | jobs[2])
        theirs, ours = runs.values()

        def middle(runs, key):
            return median(run[key] for run in runs)

        print(
            f"\n| {name}, {ours[0]['mib']:.0f} MiB | Accelerate | Paceline | Speed-up | Limit |\n|---|---|---|---|---|"
        )
        for title, their_key, our_key, limit in CHECKPOINT_ROWS:
            ratios = [one[their_key] / other[our_key] for one, other in zip(theirs, ours, strict=True)]
            print(
                f"| {title} | {middle(theirs, their_key):.0f} ms | {middle(ours, our_key):.0f} ms | {spread(ratios)} "
                f"| {middle(ours, limit):.0f} ms |"
            )
        extra = [f"{middle(each, 'extra_mib'):.0f} MiB" for each in (theirs, ours)]
        print(f"| Extra memory of a blocking save | {extra[0]} | {extra[1]} | | |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the Python of an environment that has Accelerate")
    parser.add_argument("--dropin", default=".venv-dropin/bin/python", help="and of one that has the drop-in")
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--folder", default=".", help="a folder on the disk that checkpoints are timed on")
    benches = {"step": bench_steps, "all_reduce": bench_all_reduce, "checkpoint": bench_checkpoints}
    benches |= {"layouts": bench_layouts, "dropin": bench_dropin}
    benches["start"] = lambda options, _: bench_start(options, torchrun(options), spread)
    benches["decoding"] = lambda options, _: bench_decoding(options, spread)
    benches["large"] = lambda options, _: bench_large(options, spread)
    parser.add_argument("--only", choices=benches)
    options = parser.parse_args()
    paceline = [sys.executable, "-m", "paceline", "launch", "-n"]
    for name in [options.only] if options.only else benches:
        benches[name](options, paceline)


if __name__ == "__main__":
    main()
