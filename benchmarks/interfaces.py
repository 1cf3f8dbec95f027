"""Time every call but the step, under both of Paceline's names, and what watching a run costs."""

import subprocess
import sys
from statistics import median

from interface_worker import CALLS
from jobs import dropin_launcher, run_job, spread, torchrun

IMPORT = (
    "import time, torch; began = time.perf_counter(); from {} import Accelerator; print(time.perf_counter() - began)"
)


def bench_interfaces(options, paceline):
    sides = [
        (options.peer, torchrun(options), "accelerate"),
        (sys.executable, paceline, "paceline"),
        (options.dropin, dropin_launcher(options), "accelerate"),
    ]
    rounds = [
        [
            {"import": (float(subprocess.check_output([python, "-c", IMPORT.format(name)])), None)}
            | run_job(launcher, "interface_worker.py", name, ",".join(options.calls), processes=options.processes)
            for python, launcher, name in sides
        ]
        for _ in range(options.rounds)
    ]
    titles = {"import": "Importing `Accelerator`, after torch"} | {
        f"{call} {size}": f"{call}, {size:,} {CALLS[call][1]}"
        for call in options.calls
        for size in (CALLS[call][0], 10 * CALLS[call][0])
    }
    print("| Call | Accelerate | Paceline | Speed-up | Drop-in | Speed-up |\n" + "|---" * 6 + "|")
    for key, title in titles.items():
        if len(outputs := {str(side[key][1]) for each in rounds for side in each}) > 1:
            sys.exit(f"The libraries did not do {key} alike: {outputs}")
        ms = [f"{median(each[side][key][0] for each in rounds) * 1e3:,.1f} ms" for side in range(3)]
        core, dropin = (spread([each[0][key][0] / each[side][key][0] for each in rounds]) for side in (1, 2))
        print(f"| {title} | {ms[0]} | {ms[1]} | {core} | {ms[2]} | {dropin} |")


def bench_watching(options, paceline):
    print("| Cost | Time | The step | Share |\n|---|---|---|---|")
    results = run_job(paceline, "watching_worker.py", processes=options.processes)
    for title, (cost, step) in results.items():
        print(f"| {title} | {cost * 1e6:,.1f} µs | {step * 1e3:,.2f} ms | {cost / step:.2%} |")
