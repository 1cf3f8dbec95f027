"""Time Paceline beside Accelerate on one GPU, and print the tables of docs/performance.md. Nothing is downloaded."""

import argparse
import json
import math
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from jobs import spread

WORKER = Path(__file__).with_name("gpu_worker.py")
STEPS = ["mlp", "small_transformer", "resnet50", "llama", "llama_fp8"]
CASES = [*STEPS, "decoding_from_memory", "decoding_from_disk", "checkpoint"]
NEED_THE_WHOLE_GPU = ("llama", "llama_fp8")


class Pair:
    """Both libraries on one case. They stay alive, so that they can take turns without building anything again."""

    def __init__(self, stack, options, case, settings):
        self.case, self.settings, self._stack = case, settings, stack.enter_context(ExitStack())
        pythons = {"accelerate": options.peer, "paceline": options.dropin if "decoding" in case else sys.executable}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._workers = [
            self._stack.enter_context(subprocess.Popen([python, WORKER, library, settings, case], **pipes))
            for library, python in pythons.items()
        ]

    def begin_building(self):
        for worker in self._workers:
            print(file=worker.stdin, flush=True)

    def end_building(self):
        self._outputs = list(map(result_of, self._workers))

    def rows(self, rounds):
        with self._stack:
            tolerance = 3e-2 if self.case in STEPS else 0
            if None in self._outputs or not all(
                math.isclose(*pair, rel_tol=tolerance) for pair in zip(*self._outputs, strict=True)
            ):
                raise ChildProcessError(f"The libraries did not run {self.case} alike: {self._outputs}")
            pairs = [list(map(time_round, self._workers)) for _ in range(rounds)]
        for figure in (name for name in pairs[0][0] if name != "mib"):
            ms, mib = ([median(pair[side][key] for pair in pairs) for side in (0, 1)] for key in (figure, "mib"))
            speed_up = spread([theirs[figure] / ours[figure] for theirs, ours in pairs])
            yield (
                f"| {self.case}, {figure} | {self.settings} | {ms[0]:,.2f} ms | {ms[1]:,.2f} ms | {speed_up} "
                f"| {mib[0]:,.0f} MiB | {mib[1]:,.0f} MiB |"
            )


def result_of(worker):
    """None if it has failed."""
    return next((json.loads(line[7:]) for line in worker.stdout if line.startswith("result ")), None)


def time_round(worker):
    print(file=worker.stdin, flush=True)
    if (result := result_of(worker)) is None:
        raise ChildProcessError(f"{worker.args[2:]} failed.")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", default=".venv-peer/bin/python", help="the Python that has Accelerate")
    parser.add_argument("--dropin", default=".venv-dropin/bin/python", help="and the one that has the drop-in")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--settings", nargs="+", choices=["default", "best"], default=["default", "best"])
    options, failures = parser.parse_args(), []
    print("| Case | Settings | Accelerate | Paceline | Speed-up | Accelerate's memory | Paceline's memory |")
    print("|---|---|---|---|---|---|---|")
    with ExitStack() as stack:
        pairs = [
            Pair(stack, options, case, settings)
            for case in options.cases
            for settings in (options.settings if case in STEPS else ["default"])
        ]
        # Importing and compiling take far longer than the timings, so all that fit do those at once.
        light = [pair for pair in pairs if pair.case not in NEED_THE_WHOLE_GPU]
        for together in [light, *([pair] for pair in pairs if pair not in light)]:
            for pair in together:
                pair.begin_building()
            for pair in together:
                pair.end_building()
            for pair in together:
                try:
                    print(*pair.rows(options.rounds), sep="\n", flush=True)
                except ChildProcessError as error:
                    failures.append(str(error))
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
