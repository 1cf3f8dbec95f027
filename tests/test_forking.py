"""A forked process is, to its script, the one that `python` would have started."""

import json
import os
import signal
import subprocess
import sys
import zipapp

import pytest
from support import launch, write_script

from paceline.launch.program import Program
from paceline.launch.prologue import find_prologue

pytestmark = pytest.mark.integration
WHO_AM_I = """
    "A docstring."
    import atexit, pickle, signal, sys, threading, time
    import torch

    class Own:
        pass

    def later():
        time.sleep(0.1)
        print("thread", type(pickle.loads(pickle.dumps(Own()))).__name__)

    if __name__ == "__main__":
        signals = [str(signal.getsignal(each)) for each in (2, 13, 15)], list(signal.pthread_sigmask(0, []))
        names = sorted(name for name in globals() if name.startswith("__"))
        print(__file__, __doc__, __package__, __spec__ and __spec__.name, sys.argv, sys.path, signals, names)
        atexit.register(print, "exit handler")
        threading.Thread(target=later).start()
        unclosed = open("unclosed.txt", "w")
        unclosed.write("flushed at exit")
"""


def is_forked(text, tmp_path):
    return bool(find_prologue(Program("script", [str(write_script(tmp_path, text))])).statements)


@pytest.mark.parametrize(
    ("start", "command"),
    [
        ("--fork", ["package/__main__.py"]),
        ("--fork", ["-m", "package"]),
        ("--no-fork", ["-m", "package.__main__"]),
        ("--fork", ["app.pyz"]),
    ],
)
def test_script_sees_what_python_shows_it(tmp_path, start, command):
    (tmp_path / "package").mkdir()
    write_script(tmp_path / "package", WHO_AM_I, "__main__.py")
    zipapp.create_archive(tmp_path / "package", tmp_path / "app.pyz")
    command += ["--flag", "-m", "a b"]
    options = {"cwd": tmp_path, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    job = launch(start, *command, **options)
    assert (job.stderr, (tmp_path / "unclosed.txt").read_text()) == ("", "flushed at exit")
    assert job.stdout == subprocess.check_output([sys.executable, *command], text=True, **options)


REPORT = """
    import json, random, sys
    import numpy, psutil, torch
    is_forked = "paceline.launch.keeper" in psutil.Process().cmdline()
    facts = [torch.get_num_threads(), torch.backends.cpu.get_cpu_capability(), is_forked]
    sys.stdout.write(json.dumps([facts, [torch.rand(()).item(), numpy.random.rand(), random.random()]]) + "\\n")
"""


@pytest.mark.parametrize(
    ("top", "forks"),
    [
        ('os.environ["OMP_NUM_THREADS"] = "2"; os.environ.setdefault("ATEN_CPU_CAPABILITY", "default")', True),
        ('os.environ.update(OMP_NUM_THREADS=str(1 + 1), ATEN_CPU_CAPABILITY="default")', False),
        ("import yaml", False),
    ],
)
def test_variables_set_before_the_imports_hold_and_random_draws_differ(tmp_path, top, forks):
    write_script(
        tmp_path, 'import os; os.environ.update(OMP_NUM_THREADS="2", ATEN_CPU_CAPABILITY="default")', "yaml.py"
    )
    job = launch("-n", 2, write_script(tmp_path, f"    import os; {top}{REPORT}"), check=True)
    (facts, draws), (other_facts, other_draws) = map(json.loads, job.stdout.splitlines())
    assert facts == other_facts == [2, "DEFAULT", forks]
    assert not set(draws) & set(other_draws)


def test_spawned_children_can_send_back_the_scripts_own_classes(tmp_path):
    text = """
        import multiprocessing, torch

        class Own:
            pass

        def make():
            return Own()

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(type(pool.apply_async(make).get(60)) is Own)
    """
    assert launch(write_script(tmp_path, text)).stdout == "True\n"


def test_a_variable_is_not_set_before_its_line(tmp_path):
    text = "import os, torch\nimport pandas\nos.environ['LATE'] = '1'"
    (tmp_path / "packages").mkdir()
    write_script(tmp_path / "packages", "import os; print(os.environ.get('LATE'))", "pandas.py")
    assert (
        launch(write_script(tmp_path, text), env=os.environ | {"PYTHONPATH": str(tmp_path / "packages")}).stdout
        == "None\n"
    )


def test_scripts_own_module_is_not_hidden_by_one_that_was_preloaded(tmp_path):
    script = write_script(tmp_path, "import torch\nimport psutil\nprint(psutil.MINE)")
    write_script(tmp_path, "MINE = 'mine'", "psutil.py")
    assert launch(script).stdout == "mine\n"


@pytest.mark.parametrize(
    "statement",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[9], daemon=True).start()",
        "f = open('/dev/zero')",
    ],
)
def test_a_process_with_a_thread_or_an_open_device_is_not_forked(statement):
    text = "import sys; from paceline.launch.preloading import preload; print(preload(sys.argv[1:], '.'))"
    statements = [statement + "; import sys; sys.kept = dict(globals())"]
    assert subprocess.check_output([sys.executable, "-c", text, *statements]) == b"False\n"
    assert subprocess.check_output([sys.executable, "-c", text, "import numpy"]) == b"True\n"


def test_a_failing_import_is_reported_at_its_own_line(tmp_path):
    job = launch("-n", 2, write_script(tmp_path, "import os\nfrom torch import nothing"))
    assert job.returncode == 1 and job.stderr.count("Traceback") == 1 and 'script.py", line 2' in job.stderr


@pytest.mark.parametrize(
    ("text", "forks"),
    [
        ("from __future__ import annotations\nimport argparse\nimport datasets\nimport torch.nn as nn", True),
        ("from paceline import Accelerator\nimport anything", True),
        ("import torch\nrun()", True),
        ("import unsloth\nimport torch", False),
        ("import os\nos.environ['X'] = os.environ['RANK']\nimport torch", False),
        ("from . import settings\nimport torch", False),
        ("def main():\n    import torch", False),
        ("import torch\n(", False),
    ],
)
def test_which_scripts_are_forked(tmp_path, text, forks):
    assert is_forked(text, tmp_path) == forks


def test_a_packages_init_comes_before_its_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "package").mkdir()
    write_script(tmp_path / "package", "import torch", "train.py")
    write_script(tmp_path / "package", "configure()", "__init__.py")
    assert "line 1 of __init__.py" in find_prologue(Program("module", ["package.train"])).obstacle
