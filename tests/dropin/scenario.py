"""Runs several scenarios in one job, since starting one takes longer than most of them."""

import os
import sys

import accelerate
import torch
from accelerate.state import AcceleratorState, GradientState
from one_gpu import as_a_machine_of_its_own

SCENARIOS = {}
ON_CPU = os.environ["ACCELERATE_USE_CPU"] == "true"
DEVICE = "cpu" if ON_CPU else "cuda"


def scenario(*variants):
    """Each variant is a dict of arguments."""

    def register(function):
        for options in variants or [{}]:
            name = "-".join([function.__name__, *(f"{key}={value}" for key, value in options.items())])
            SCENARIOS[name] = function, options
        return function

    return register


def main():
    if "paceline" not in accelerate.__name__:
        sys.tracebacklimit = 0  # it is a black box
    found = {}
    with as_a_machine_of_its_own():
        accelerate.PartialState(cpu=ON_CPU)
    for name, (function, options) in SCENARIOS.items():
        if name.startswith(tuple(sys.argv[1:])) if sys.argv[1:] else not name.startswith("gpu"):
            print("scenario", name, file=sys.stderr, flush=True)
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()
            accelerate.PartialState(cpu=ON_CPU)
            found[name] = function(**options)
    torch.save(found, f"results-{os.environ.get('RANK', 0)}.pt")
    accelerate.PartialState().wait_for_everyone()
