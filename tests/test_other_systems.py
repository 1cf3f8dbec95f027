"""The portable paths, on a Linux that pretends. It shows that they work, and not that those systems agree."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import PACELINE, write_script

import paceline

TESTS = Path(__file__).parent
SCRIPT = """
    import sys
    import torch
    import paceline.compat
    from big import TOKENS, Net, empty
    from paceline import Accelerator, disk_offload, load_checkpoint_and_dispatch
    from paceline.config.system import IS_WINDOWS
    from support import Plain, assert_all_close, fit, network, regression_data

    def train(accelerator):
        return fit(accelerator, network(), torch.utils.data.DataLoader(regression_data(13), 4, shuffle=True))

    if IS_WINDOWS:
        del torch.distributed.HashStore
    accelerator = Accelerator(project_dir=sys.argv[1])
    assert_all_close([train(accelerator)], train(Plain()))
    assert not accelerator.should_stop
    assert accelerator.save_state(blocking=False).wait() == accelerator.load_state()
    accelerator.save_model(Net(), folder := f"{sys.argv[1]}/model")
    for model in (load_checkpoint_and_dispatch(empty(), folder, {"": "disk"}), disk_offload(Net(), f"{folder}/spill")):
        torch.testing.assert_close(model(TOKENS), Net()(TOKENS))
    accelerator.end_training()

    theirs = paceline.compat.Accelerator()
    theirs.prepare(network())
    theirs.save_state(f"{sys.argv[1]}/named")
    theirs.wait_for_everyone()
    theirs.load_state(f"{sys.argv[1]}/named")
    accelerator.print(accelerator.transport)
"""
LAUNCH = [*PACELINE, "launch", "-n", "2"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", "--local-addr", "127.0.0.1"]


def pretending(name, *command):
    paths = os.pathsep.join(map(str, [TESTS / "other_systems", TESTS]))
    variables = os.environ | {"PRETEND": name, "PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "starter", "transport"),
    [
        ("macOS", LAUNCH, "gloo"),
        ("Windows", TORCHRUN, "gloo"),
        ("Windows", [sys.executable], "gloo"),
        ("musl on Arm", LAUNCH, "shm"),
    ],
)
def test_training_checkpoints_and_offloading(tmp_path, name, starter, transport):
    job = pretending(name, *starter, write_script(tmp_path, SCRIPT), tmp_path)
    assert (job.returncode, job.stdout) == (0, f"{transport}\n"), job.stderr


def test_on_windows_the_launcher_says_what_to_use():
    job = pretending("Windows", *LAUNCH, __file__)
    assert job.returncode == 2 and "python or torchrun" in job.stderr


def test_one_module_asks_which_system_this_is():
    asking = re.compile(r"sys\.platform|os\.name\b|platform\.(system|libc_ver)")
    sources = Path(paceline.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if asking.search(path.read_text())] == ["system.py"]
