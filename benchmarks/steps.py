"""Time a training step beside each peer: on every model, and on a few under other conditions."""

import math
import sys
from statistics import geometric_mean, median
from typing import NamedTuple

from jobs import run_job, run_on_two_hosts, spread, torchrun
from workloads import WORKLOADS

PEERS = ["accelerate", "fabric", "ddp", "deepspeed"]
NOT_IN_THE_MEAN = ("lstm", "resnet18")  # it is over the dense, embedding and transformer models
VARIED = ["mlp", "minilm", "resnet18"]


class Case(NamedTuple):
    scale: int = 1
    precision: str = "no"
    accumulation: int = 1
    processes: int = 2
    hosts: int = 1
    times_epochs: bool = False


CASES = {
    "usual": Case(),
    "large_batch": Case(scale=4),
    "bf16": Case(precision="bf16"),
    "accumulation": Case(accumulation=4),
    "one_process": Case(processes=1),
    "four_processes": Case(processes=4),
    "two_hosts": Case(hosts=2),
    "epochs": Case(times_epochs=True),
}


def measure(options, paceline, name, case_name, others=None):
    """Each library's results, round by round."""
    case, runs = CASES[case_name], {library: [] for library in ["paceline", *(others or options.peers)]}
    for _ in range(options.rounds):
        for library, results in runs.items():
            job, is_ours = ("step_worker.py", library, name, case_name), library.startswith("paceline")
            if case.hosts > 1:
                results.append(run_on_two_hosts(sys.executable if is_ours else options.peer, is_ours, *job))
            else:
                results.append(run_job(paceline if is_ours else torchrun(options), *job, processes=case.processes))
            ours, theirs = runs["paceline"][-1], results[-1]
            tolerance = 1e-3 if case.precision == "no" else 3e-2
            losses = zip(theirs["losses"], ours["losses"], strict=True)
            if theirs["threads"] != ours["threads"] or not all(
                math.isclose(*pair, rel_tol=tolerance) for pair in losses
            ):
                sys.exit(f"{library} and Paceline did not train {name} alike:\n{theirs}\n{ours}")
    return runs


def speed_ups(runs, peer):
    return [theirs["ms"] / ours["ms"] for theirs, ours in zip(runs[peer], runs["paceline"], strict=True)]


def print_head(first, peers):
    print_titles(first, peers[0], "Paceline", *(f"Speed-up over {peer}" for peer in peers), "Beyond compute", "Memory")


def print_titles(*titles):
    print("", *(f" {title} " for title in titles), "\n" + "|---" * len(titles) + "|", sep="|")


def print_row(title, runs, peers):
    def middle(library, key):
        return median(run[key] for run in runs[library])

    times = [middle(peers[0], "ms"), middle("paceline", "ms")]
    memory = middle("paceline", "peak_mib")
    cells = [title, *(f"{ms:,.{max(2 - math.floor(math.log10(ms)), 0)}f} ms" for ms in times)]
    cells += (spread(speed_ups(runs, peer)) for peer in peers)
    cells.append(f"{middle('paceline', 'over_compute') - 1:+.0%}" if "over_compute" in runs["paceline"][0] else "")
    cells.append(f"{memory:,.0f} MiB ({memory / middle(peers[0], 'peak_mib') - 1:+.0%})")
    print(f"| {' | '.join(cells)} |", flush=True)


def bench_steps(options, paceline):
    print_head("Model", options.peers)
    in_the_mean = []
    for name in options.models or WORKLOADS:
        print_row(name, runs := measure(options, paceline, name, "usual"), options.peers)
        in_the_mean += [runs] * (name not in NOT_IN_THE_MEAN)
    means = (
        list(map(geometric_mean, zip(*(speed_ups(runs, peer) for runs in in_the_mean), strict=True)))
        for peer in options.peers
    )
    print(f"| Geometric mean | | | {' | '.join(map(spread, means))} | | |\n" if in_the_mean else "")


def bench_cases(options, paceline):
    print_head("Case", options.peers)
    for case in options.cases:
        for name in options.models or VARIED:
            print_row(f"{case}, {name}", measure(options, paceline, name, case), options.peers)


def bench_levers(options, paceline):
    print_titles("Model", *options.levers)
    for name in options.models or VARIED:
        runs = measure(options, paceline, name, "usual", without := [f"paceline-{each}" for each in options.levers])
        print(f"| {name} | {' | '.join(spread(speed_ups(runs, each)) for each in without)} |", flush=True)


def bench_growth(options, paceline):
    for name in options.models or ["tiny", "mlp"]:
        mib = run_job(paceline, "growth_worker.py", name, processes=options.processes)
        print(f"{name}, MiB after each number of steps:", *(f"{steps}: {size:.1f}" for steps, size in mib.items()))
