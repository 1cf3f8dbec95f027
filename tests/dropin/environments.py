"""Running a script that imports `accelerate`, with the real package or with the drop-in. `make test` builds both."""

import os
import subprocess
from pathlib import Path

import pytest
import torch
from support import free_port

HERE = Path(__file__).parent
FOLDERS = {"accelerate": HERE.parents[1] / ".venv-peer", "dropin": HERE.parents[1] / ".venv-dropin"}
VARIABLES = {
    "PACELINE_CONFIG_FILE": os.devnull,
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def program(library, name="python"):
    if not (path := FOLDERS[library] / "bin" / name).exists():
        pytest.skip(f"needs {path}, which `make test` builds")
    return path


def call(*command, folder=None, **variables):
    """The finished process. The real package's source is not shown in tracebacks."""
    environment = os.environ | VARIABLES | variables
    return subprocess.run(list(map(str, command)), env=environment, cwd=folder, capture_output=True, text=True)


def results(library, script, processes, folder, *names, flags=(), on_cpu=True):
    """For each scenario of the script, what each process returned."""
    folder.mkdir(exist_ok=True)
    command = [HERE / script, *names]
    if library == "dropin" and on_cpu:
        command = [program(library, "accelerate"), "launch", "--cpu", "--num_processes", processes, *flags, *command]
    elif processes > 1:
        meeting = ["--master-addr", "127.0.0.1", "--master-port", free_port(), "--nproc-per-node", processes]
        command = [program(library), "-m", "torch.distributed.run", *meeting, *command]
    else:
        command = [program(library), *command]
    device = {"ACCELERATE_USE_CPU": str(on_cpu).lower(), "DS_ACCELERATOR": "cpu" if on_cpu else "cuda"}
    done = call(*command, folder=folder, HF_HOME=str(folder / "home"), PYTHONPATH=str(HERE.parent), **device)
    paths = [folder / f"results-{rank}.pt" for rank in range(processes)]
    assert all(map(Path.exists, paths)), done.stdout[-3000:] + done.stderr[-6000:]
    by_rank = [torch.load(path, weights_only=False) for path in paths]
    return {name: [each[name] for each in by_rank] for name in by_rank[0]}


def assert_agree(ours, theirs, tolerance=1e-9, place="result"):
    if isinstance(theirs, dict):
        assert sorted(map(str, ours)) == sorted(map(str, theirs)), f"{place}: {list(ours)} against {list(theirs)}"
        for key in theirs:
            assert_agree(ours[key], theirs[key], tolerance, f"{place}[{key!r}]")
    elif isinstance(theirs, list | tuple):
        assert len(ours) == len(theirs), f"{place}: {ours} against {theirs}"
        for at, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_agree(*pair, tolerance, f"{place}[{at}]")
    elif isinstance(theirs, torch.Tensor | float):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, msg=lambda text: f"{place}: {text}")
    else:
        assert ours == theirs, f"{place}: {ours} against {theirs}"
