"""Time Paceline beside its peers, and print the tables of docs/performance.md."""

import argparse
import itertools
import math
import sys
import tempfile
from statistics import median

from interface_worker import CALLS
from interfaces import bench_interfaces, bench_watching
from jobs import dropin_launcher, run_job, spread, torchrun
from layout_worker import LAYOUTS, LLAMAS
from levers import LEVERS
from offload import bench_decoding, bench_large
from start import bench_start
from steps import CASES, PEERS, bench_cases, bench_growth, bench_levers, bench_steps
from workloads import STATES, WORKLOADS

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


def bench_all_reduce(options, paceline):
    mpirun = ["mpirun.openmpi", "--allow-run-as-root", "--mca", "btl", "self,vader", "-n"]
    rounds = [
        run_job(paceline, "all_reduce_worker.py", "shm", processes=options.processes)
        | run_job(paceline, "all_reduce_worker.py", "gloo", processes=options.processes)
        | run_job(mpirun, "all_reduce_worker.py", "mpi", processes=options.processes, python=options.peer)
        for _ in range(options.rounds)
    ]
    print("| Bytes | Paceline | gloo | Speed-up | Open MPI | Speed-up | One memory copy |\n" + "|---" * 7 + "|")
    for size in rounds[0]["shm"]:
        cells = {name: f"{median(each[name][size] for each in rounds):,.1f} µs" for name in rounds[0]}
        gloo, mpi = (spread([each[peer][size] / each["shm"][size] for each in rounds]) for peer in ("gloo", "mpi"))
        print(
            f"| {int(size):,} | {cells['shm']} | {cells['gloo']} | {gloo} | {cells['mpi']} | {mpi} | {cells['copy']} |"
        )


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
    launchers = torchrun(options), dropin_launcher(options)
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
    parser.add_argument("--models", nargs="+", choices=WORKLOADS)
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES)[1:])
    parser.add_argument("--levers", nargs="+", choices=LEVERS, default=LEVERS)
    parser.add_argument("--calls", nargs="+", choices=CALLS, default=list(CALLS))
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--states", nargs="+", choices=STATES, default=list(STATES))
    parser.add_argument("--folder", default=".", help="a folder on the disk that checkpoints are timed on")
    benches = {
        "step": bench_steps,
        "cases": bench_cases,
        "levers": bench_levers,
        "growth": bench_growth,
        "all_reduce": bench_all_reduce,
        "checkpoint": bench_checkpoints,
    }
    benches |= {"layouts": bench_layouts, "dropin": bench_dropin, "interfaces": bench_interfaces}
    benches["watching"] = bench_watching
    benches["start"] = lambda options, _: bench_start(options)
    benches["decoding"] = lambda options, _: bench_decoding(options)
    benches["large"] = lambda options, _: bench_large(options)
    parser.add_argument("--only", choices=benches)
    options = parser.parse_args()
    paceline = [sys.executable, "-m", "paceline", "launch", "-n"]
    for name in [options.only] if options.only else benches:
        benches[name](options, paceline)


if __name__ == "__main__":
    main()
