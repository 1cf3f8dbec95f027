import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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
