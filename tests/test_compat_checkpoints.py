"""The drop-in's `save_state` and `load_state`."""

import json
import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from compat_runs import Marked, train
from safetensors.torch import load_file, save_file
from support import network, regression_data, squared_error
from torch import nn

import paceline
from paceline import PacelineError
from paceline.compat import Accelerator, FullyShardedDataParallelPlugin, utils
from paceline.compat.commands import accelerate_cli
from paceline.testing import run

FIXTURES = Path(__file__).parent / "fixtures"


def assert_resumes(folder, processes, at, **options):
    unbroken = run(lambda: train(folder, save_at=at, **options), processes)
    seed = 0 if options.get("on_main_alone") else 1
    resumed = run(lambda: train(folder, resume_at=at, seed=seed, **options), processes)
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


@pytest.mark.parametrize("kind", ["plain", "seedable", "stateful", "stream"])
@pytest.mark.parametrize(("processes", "at"), [(1, 13), (1, 10), (2, 7), (2, 5)])
def test_resumes_bit_for_bit_within_an_epoch_and_at_its_end(tmp_path, kind, processes, at):
    assert_resumes(tmp_path, processes, at, kind=kind)


@pytest.mark.parametrize(("processes", "at"), [(1, 13), (2, 5)])
def test_resumes_with_persistent_workers(tmp_path, processes, at):
    assert_resumes(tmp_path, processes, at, kind="persistent")


@pytest.mark.parametrize("kind", ["plain", "full", "sharded"])
def test_resumes_inside_a_window(tmp_path, kind):
    assert_resumes(tmp_path, 2, 7, kind=kind, window=3)
    names = {"full": {"pytorch_model_fsdp.bin", "optimizer.bin"}, "sharded": {"pytorch_model_fsdp_0", "optimizer_0"}}
    assert {each.name for each in tmp_path.iterdir()} >= names.get(kind, set())


@pytest.mark.parametrize(
    ("before", "after"),
    [((2, False), (3, False)), ((2, False), (1, False)), ((3, True), (2, True)), ((2, True), (1, False))],
)
def test_an_unfinished_window_goes_on_in_another_layout(tmp_path, before, after):
    x, y = regression_data(12).tensors

    def half(is_sharded, is_second):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2) if is_sharded else None
        accelerator, model = Accelerator(gradient_accumulation_steps=2, fsdp_plugin=plugin), network()
        model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
        if is_second:
            accelerator.load_state(tmp_path)
        own = slice(6 * is_second + accelerator.process_index, 6 + 6 * is_second, accelerator.num_processes)
        with accelerator.accumulate(model):
            accelerator.backward(squared_error(model, x[own], y[own]))
            optimizer.step()
        return accelerator.get_state_dict(model) if is_second else accelerator.save_state(tmp_path)

    squared_error(plain := network(), x, y).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    run(half, before[0], (before[1], False))
    torch.testing.assert_close(run(half, after[0], (after[1], True))[0], plain.state_dict())


def test_resumes_on_deepspeed(tmp_path):
    assert_resumes(tmp_path, 2, 7, kind="deepspeed")


def test_main_process_may_save_alone(tmp_path):
    assert_resumes(tmp_path, 2, 7, on_main_alone=True)


def test_shards_are_merged_and_load_on_another_number_of_processes(tmp_path):
    def alone():
        accelerator = Accelerator()
        model = accelerator.prepare(network(nn.Dropout()))
        accelerator.load_state(tmp_path)
        return model.state_dict()

    (state, _), _ = run(lambda: train(tmp_path, save_at=15, kind="sharded"), 2)
    assert accelerate_cli.main(["merge-weights", str(tmp_path / "pytorch_model_fsdp_0"), str(tmp_path / "merged")]) == 0
    torch.testing.assert_close([load_file(tmp_path / "merged" / "model.safetensors"), *run(alone, 1)], [state] * 2)


def test_numbering_goes_on_after_a_resume_and_damage_falls_back(tmp_path):
    def marked():
        return Marked(
            project_config=utils.ProjectConfiguration(tmp_path, automatic_checkpoint_naming=True, total_limit=2)
        )

    def save_six():
        each = marked()
        return [each.save(number).name for number in range(6)][-1]

    def go_on():
        return (each := marked()).load(), each.save(6).name, each.load()

    assert run(save_six, 2) == ["checkpoint_5"] * 2
    assert run(go_on, 2) == [(5, "checkpoint_6", 6)] * 2
    assert sorted(each.name for each in (tmp_path / "checkpoints").iterdir()) == ["checkpoint_5", "checkpoint_6"]
    (tmp_path / "checkpoints" / "checkpoint_6" / "optimizer.bin").write_bytes(b"torn")
    assert run(lambda: marked().load(), 2) == [5, 5]


@pytest.mark.parametrize("name", ["model.safetensors", "optimizer.bin", "custom_checkpoint_0.pkl"])
def test_flipped_bit_is_named_before_anything_changes(tmp_path, name):
    def load():
        marked = Marked()
        with pytest.raises(PacelineError, match=f"{name} does not match its checksum"):
            marked.load(tmp_path)
        return marked.number

    run(lambda: Marked().save(1, tmp_path), 1)
    content = bytearray((tmp_path / name).read_bytes())
    content[-2] ^= 1
    (tmp_path / name).write_bytes(content)
    assert run(load, 1) == [None]


def test_same_weights_written_over_the_checkpoints_still_load(tmp_path):
    run(lambda: Marked().save(1, tmp_path), 1)
    weights = {name: each.clone() for name, each in load_file(tmp_path / "model.safetensors").items()}
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt", "by": "save_pretrained"})
    assert run(lambda: Marked().load(tmp_path), 1) == [1]


def test_hook_that_fails_leaves_the_old_checkpoint_and_tells_all(tmp_path):
    def script():
        (marked := Marked()).save(1, tmp_path)
        marked.accelerator.register_save_state_pre_hook(lambda *_: 1 / marked.accelerator.process_index)
        with pytest.raises((ZeroDivisionError, PacelineError), match="division by zero"):
            marked.save(2, tmp_path)
        return marked.load(tmp_path)

    assert run(script, 2) == [1, 1]


def test_hooks_take_over_a_model_and_strict_may_be_off(tmp_path):
    def script():
        accelerator = Accelerator()
        first, second = accelerator.prepare(nn.Linear(1, 1), nn.Linear(2, 2))
        saving = accelerator.register_save_state_pre_hook(
            lambda models, weights, _: (weights.pop(), weights[0].pop("bias"))
        )
        accelerator.register_load_state_pre_hook(lambda models, _: models.pop())
        nn.init.ones_(first.weight)
        accelerator.save_state(tmp_path)
        saving.remove()
        [nn.init.zeros_(each) for model in (first, second) for each in model.parameters()]
        with pytest.raises(PacelineError, match="lacks bias"):
            accelerator.load_state(tmp_path)
        accelerator.load_state(tmp_path, strict=False)
        return [each.sum().item() for model in (first, second) for each in model.parameters()]

    assert run(script, 1) == [[1, 0, 0, 0]]
    assert not (tmp_path / "model_1.safetensors").exists()


def test_each_name_loads_the_others_checkpoint(tmp_path):
    def weights(make, seed, call, folder):
        torch.manual_seed(seed)
        accelerator, model = make(), nn.Linear(2, 2)
        accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        getattr(accelerator, call)(folder)
        return model.weight.detach()

    for first, second in ((Accelerator, paceline.Accelerator), (paceline.Accelerator, Accelerator)):
        saved = run(weights, 2, (first, 0, "save_state", tmp_path))
        torch.testing.assert_close(run(weights, 2, (second, 1, "load_state", tmp_path)), saved)


def test_format_2_loads(tmp_path):
    folder = shutil.copytree(FIXTURES / "format_2", tmp_path / "state")
    expected = json.loads((folder / "expected.json").read_text())
    for state, _ in run(lambda: train(folder, resume_at=7, window=3, seed=1), 2):
        torch.testing.assert_close({name: each.tolist() for name, each in state.items()}, expected)


def test_each_machine_saves_where_ranks_are_dealt_round_the_hosts(tmp_path):
    def script():
        local_rank, host = divmod(int(os.environ["RANK"]), 2)
        os.environ.update(LOCAL_RANK=str(local_rank), LOCAL_WORLD_SIZE="2")
        with mock.patch("socket.gethostname", lambda: f"host {host}"):
            marked = Marked(project_config=utils.ProjectConfiguration(save_on_each_node=True))
        marked.save(3, tmp_path / str(host))

    run(script, 4)
    assert [sorted(each.stem[-1] for each in (tmp_path / host).glob("random*")) for host in "01"] == [
        ["0", "2"],
        ["1", "3"],
    ]
