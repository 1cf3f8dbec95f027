import fcntl
import multiprocessing
import os
from collections import defaultdict
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import settings
from support import wait_until

from paceline.testing import pool

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# For loaders made of local functions. Scripts that tests launch keep Python's default.
multiprocessing.set_start_method("fork")


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="run all cases of the tests that are marked `sampled`")


def pytest_collection_modifyitems(config, items):
    cases = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled") and not (config.option.every_case or config.option.keyword):
            cases[item.function].append(item)
    left_out = {item for each in cases.values() for item in set(each) - set(telling_cases(each))}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def telling_cases(items):
    """A few that, together, have each value of each parameter."""
    values = {item: {(name, repr(value)) for name, value in item.callspec.params.items()} for item in items}
    uses, chosen = dict.fromkeys(set().union(*values.values()), 0), []
    while not all(uses.values()):
        chosen.append(min(items, key=lambda item: sorted(uses[value] for value in values[item])))
        uses |= {value: uses[value] + 1 for value in values[chosen[-1]]}
    return chosen


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # which a forked child would keep


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        needed = marker.kwargs.get("count", 1)
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} CUDA device(s)")


@pytest.fixture(autouse=True)
def on_cpu_unless_marked(request, monkeypatch):
    monkeypatch.setenv("PACELINE_QUIET", "1")
    monkeypatch.setenv("PACELINE_CONFIG_FILE", os.devnull)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("PACELINE_CPU", "1")


@pytest.fixture(autouse=True, scope="module")
def without_worn_workers():
    """DeepSpeed's engines are never freed. Their groups' threads poll, and would slow every later test."""
    yield
    for worker in pool._idle:
        if worker.process.poll() is None and psutil.Process(worker.process.pid).num_threads() > 50:
            worker.stop()


@pytest.fixture
def small_memory():
    """A control group below this process's own."""
    groups = dict(line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines())
    place, limit = ("memory" + groups["memory"], "limit_in_bytes") if "memory" in groups else (groups[""], "max")
    group = Path(f"/sys/fs/cgroup/{place}/paceline-{os.getpid()}")
    try:
        group.mkdir()
    except OSError:
        pytest.skip("needs to make a control group")
    try:
        if not (group / f"memory.{limit}").exists():
            pytest.skip("needs a control group with a memory limit")
        (group / f"memory.{limit}").write_text(str(2**30))
        yield group / "cgroup.procs"
    finally:
        wait_until(lambda: not (group / "cgroup.procs").read_text())
        group.rmdir()
