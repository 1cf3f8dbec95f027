import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from support import wait_until

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# For loaders made of local functions. Scripts that tests launch keep Python's default.
multiprocessing.set_start_method("fork")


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
