"""Folders that Accelerate's `save_state` wrote."""

import pickle
import random
import shutil

import numpy as np
import pytest
import torch
from fixtures import make
from saving import assert_same, files, save
from support import Plain, assert_all_close, assert_refused, on


def from_accelerate(accelerator, folder):
    *parts, box = make.parts(False)
    parts = accelerator.prepare(*parts)
    accelerator.register_for_checkpointing(box)
    accelerator.load_state(folder)
    assert_same(box.state, {"best": 0.25, "history": np.arange(3)})
    draw = random.random()
    make.steps(accelerator, *parts, 3)
    return list(parts[0].parameters()), draw


@pytest.mark.parametrize("processes", [1, 2])
def test_accelerates_folder_goes_on_as_plain_pytorch_does(processes):
    *parts, _ = make.parts(False)
    make.steps(Plain(), *parts, 6)
    expected = list(parts[0].parameters()), random.random()
    assert_all_close(on(processes, from_accelerate, make.HERE / "accelerate_1_16"), expected, 1e-6)


def test_accelerates_numbered_folder_is_resumed_and_never_pruned(tmp_path):
    folder = shutil.copytree(make.HERE / "accelerate_1_16", tmp_path / "checkpoints" / "checkpoint_4")
    options = {"project_dir": tmp_path, "keep_checkpoints": 1}
    on(1, from_accelerate, None, **options)
    assert save(1, **options).endswith("checkpoint_5") and files(folder) == files(make.HERE / "accelerate_1_16")


@pytest.mark.parametrize("name", ["optimizer.bin", "random_states_0.pkl", "custom_checkpoint_0.pkl"])
@pytest.mark.parametrize("dump", [torch.save, lambda value, path: path.write_bytes(pickle.dumps(value, 2))])
def test_accelerates_pickles_run_no_code(tmp_path, name, dump):
    class Trap:
        def __reduce__(self):
            return shutil.copy, (__file__, str(tmp_path / "ran"))

    folder = shutil.copytree(make.HERE / "accelerate_1_16", tmp_path / "state")
    dump({"state": Trap()}, folder / name)
    why = "would call shutil.copy" if dump is torch.save or torch.__version__ < "2.16" else "cannot be read"
    assert_refused(2, lambda accelerator: from_accelerate(accelerator, folder), name, why)
    assert not (tmp_path / "ran").exists()


def test_scheduler_that_is_both_prepared_and_registered(tmp_path):
    def script(accelerator):
        *parts, box = make.parts(False)
        scheduler = accelerator.prepare(*parts)[2]
        accelerator.register_for_checkpointing(box, scheduler)
        accelerator.load_state(tmp_path)
        return scheduler.last_epoch

    shutil.copytree(make.HERE / "accelerate_1_16", tmp_path, dirs_exist_ok=True)
    shutil.copy(tmp_path / "scheduler.bin", tmp_path / "custom_checkpoint_1.pkl")
    assert on(1, script) == [3]
