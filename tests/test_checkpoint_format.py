"""What a checkpoint can hold, and what is refused before any state changes."""

import argparse
import enum
import json
import os
import pickle
import random
import shutil
import warnings
from collections import OrderedDict, defaultdict, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
import xxhash
from fixtures import make
from fixtures.make import Box
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from saving import MANIFEST, Marked, files, flip_bit, load, save
from support import Plain, assert_all_close, assert_refused, errors, ids, on
from torch import nn
from torch.optim import lr_scheduler

from paceline import Accelerator, PacelineError
from paceline.checkpoint import codec


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout, actual.shape) == (expected.dtype, expected.layout, expected.shape)
        assert repr(actual.to_dense().tolist()) == repr(expected.to_dense().tolist())
    elif isinstance(expected, dict | list | tuple):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        assert len(actual) == len(keys) and (not isinstance(expected, dict) or list(actual) == keys)
        for key in keys:
            assert_same(actual[key], expected[key])
    else:
        assert actual == expected if isinstance(expected, set | frozenset) else repr(actual) == repr(expected)


def round_trip(accelerator, value, folder, blocking=True):
    accelerator.register_for_checkpointing(box := Box(value()))
    accelerator.save_state(folder, blocking)
    box.state = None
    accelerator.load_state(folder)
    assert_same(box.state, value())


def odd_values():
    grid = torch.arange(24.0).view(4, 6)
    dtypes = [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.complex64]
    return {
        **make.assorted(),
        "views": [grid[1:3, ::2], grid[0].expand(3, 6), grid[0, 0], grid[:0], torch.tensor([1j]).conj()],
        "dtypes": [grid.to(dtype) for dtype in dtypes] + [torch.tensor(1j, dtype=torch.complex128)],
        "sparse": [grid.to_sparse(), grid.to_sparse_csr()],
        "numpy": [np.array(["a", "bc"]), np.zeros((0, 2)), np.array(2.0), np.eye(3)[:, 1], np.bool_(1), np.str_("")],
        "$": {"a/b": grid + 1, "a": {"b": grid + 2}, "\udc80": grid + 3, 1: grid + 4, "1": grid + 5},
        "floats": [float("nan"), -0.0, 5e-324, OrderedDict(b=1, a=2), argparse.Namespace(rate=0.1)],
    }


@pytest.mark.parametrize("blocking", [True, False])
def test_values_come_back_with_their_types(tmp_path, blocking):
    on(2, round_trip, odd_values, tmp_path, blocking)


KEYS = st.one_of(st.text(), st.integers(), st.none(), st.binary(), st.tuples(st.integers()), st.just("$"))
VALUES = st.recursive(
    st.one_of(KEYS, st.floats(), st.booleans(), st.frozensets(KEYS)),
    lambda inner: st.one_of(st.lists(inner), st.lists(inner).map(tuple), st.dictionaries(KEYS, inner)),
    max_leaves=12,
)


@given(VALUES)
def test_any_nesting_comes_back(value):
    text = json.dumps(codec.Encoder().encode(value, "state"), allow_nan=False)
    assert_same(codec.decode(json.loads(text), None), value)


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        (object, "it is a object"),
        (lambda: print, "builtin_function"),
        (lambda: namedtuple("Pair", "a b")(1, 2), "Pair"),
        (lambda: enum.IntEnum("Phase", "a").a, "Phase"),
        (lambda: defaultdict(lambda: 1), "defaultdict"),
        (lambda: np.array([None]), "dtype object"),
        (lambda: torch.empty(2, device="meta"), "meta tensor"),
        (looped, "contains itself"),
    ],
)
def test_state_that_cannot_be_stored_is_refused_at_the_save(tmp_path, value, phrase):
    def script(accelerator):
        Marked(accelerator).box.state = {"odd": value()} if accelerator.is_last_process else 0
        accelerator.save_state(tmp_path, blocking=False)

    save(1, tmp_path)
    assert_refused(2, script, "objects/0", phrase)
    assert load(tmp_path) == 1


def refusal(folder, processes=2):
    """The error of a load, which must leave all state as it was."""

    def script(accelerator):
        run = Marked(accelerator, 7)
        try:
            accelerator.load_state(folder)
        finally:
            assert run.mark == 7

    (message,) = set(errors(processes, script))
    return message


@pytest.mark.parametrize("harm", [flip_bit, Path.unlink, lambda path: os.truncate(path, 100)])
def test_damage_to_any_file_is_named(tmp_path, harm):
    save(1, tmp_path / "whole")
    for number, name in enumerate(files(tmp_path / "whole")):
        harm(shutil.copytree(tmp_path / "whole", tmp_path / str(number)) / name)
        assert all(name in refusal(tmp_path / str(number), processes) for processes in (1, 2, 3))


def test_any_flipped_bit_of_the_manifest_is_refused(tmp_path):
    def script(accelerator):
        run, path = Marked(accelerator), tmp_path / MANIFEST
        run.save(1, tmp_path)
        whole, choose = path.read_bytes(), random.Random(0).randrange
        for at in [*range(14), *(choose(len(whole)) for _ in range(400))]:
            path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << choose(8)]) + whole[at + 1 :])
            with pytest.raises(PacelineError, match=MANIFEST):
                accelerator.load_state(tmp_path)

    on(1, script)


def forge(folder, change):
    """Change the manifest and give it a right checksum, as docs/checkpoint-format.md says."""
    content = json.loads((folder / MANIFEST).read_text())
    del content["checksum"]
    change(content)
    checksum = xxhash.xxh3_64_hexdigest(json.dumps(content, separators=(",", ":")).encode())
    (folder / MANIFEST).write_text("\ufeff" + json.dumps(content | {"checksum": checksum}, indent=2), newline="\r\n")


def test_format_is_as_documented_and_survives_an_editor(tmp_path):
    save(3, tmp_path)
    content = json.loads((tmp_path / MANIFEST).read_text())
    for name, file in content["files"].items():
        data = (tmp_path / name).read_bytes()
        assert file == {"bytes": len(data), "xxh3": xxhash.xxh3_64_hexdigest(data)}
    name = content["shared"]["models"][0]["0.weight"]["name"]
    (part,) = content["tensors"][name]["parts"]
    assert torch.equal(load_file(tmp_path / part["file"])[name], torch.full((128, 128), 3.0))
    sizes = [file["bytes"] for file in content["files"].values()]
    assert len(sizes) == 2 and max(sizes) < 1.2 * min(sizes)
    forge(tmp_path, lambda content: None)
    assert load(tmp_path) == 3


def test_newer_format_is_refused_and_not_passed_over(tmp_path):
    save(0, project_dir=tmp_path)
    forge(Path(save(1, project_dir=tmp_path)), lambda content: content.update(format=2, files=None))
    assert_refused(2, lambda each: Marked(each).load(), MANIFEST, "format 2", "Upgrade", project_dir=tmp_path)


@pytest.mark.parametrize("place", ["files", "tensors"])
@pytest.mark.parametrize("name", ["../0-0.safetensors", "{outside}/0-0.safetensors", "{data}/../../0-0.safetensors"])
def test_manifest_cannot_name_files_outside_its_folder(tmp_path, name, place):
    save(1, tmp_path / "state", processes=1)
    (data,) = (tmp_path / "state").rglob("*.safetensors")
    shutil.copy(data, tmp_path)
    name = name.format(outside=tmp_path, data=data.parent.name)

    def change(content):
        if place == "files":
            content["files"] = {name: content["files"].popitem()[1]}
        for tensor in content["tensors"].values():
            tensor["parts"][0]["file"] = name

    forge(tmp_path / "state", change)
    assert "outside" in refusal(tmp_path / "state").replace(str(tmp_path), "")


def test_forged_manifest_gives_a_clear_error_or_loads(tmp_path):
    def places(node):
        for key, item in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            if isinstance(item, dict | list):
                yield from places(item)

    @settings(max_examples=150)
    @given(st.integers(0, 10**6), st.sampled_from([None, -1, 10**30, "x", [], {}, {"$": "eval", "of": "1"}]))
    def check(run, number, value):
        def change(content):
            node, key = (found := list(places({k: content[k] for k in ("files", "tensors")})))[number % len(found)]
            node[key] = value

        (tmp_path / MANIFEST).write_bytes(whole)
        forge(tmp_path, change)
        try:
            assert run.load(tmp_path) == 1
        except PacelineError:
            assert run.mark == -1

    run = Marked(Accelerator(tune=False), width=2)
    run.save(1, tmp_path)
    whole = (tmp_path / MANIFEST).read_bytes()
    check(run)


def layers(*widths, dtype=torch.float32):
    return nn.Sequential(*(nn.Linear(4, width, dtype=dtype) for width in widths))


def tied():
    model = layers(3, 3)
    model[1].weight = model[0].weight
    return model


class Picky(Box):
    def load_state_dict(self, state):
        self.state = state
        assert state != "saved", "not this one"


def adam(model):
    return torch.optim.Adam(model.parameters())


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"model": lambda: layers(3, 5)}, ["1.weight of model 0", "(5, 4) here", "(3, 4) in the checkpoint"]),
        ({"model": lambda: layers(3, 3, dtype=torch.float64)}, ["0.weight", "float64"]),
        ({"model": lambda: layers(3)}, ["this run lacks 1.weight, 1.bias"]),
        ({"model": lambda: layers(3, 3, 3)}, ["the checkpoint lacks 2.weight"]),
        ({"model": tied}, ["0.weight and 1.weight", "tied"]),
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters())}, ["1 (Adam)", "1 (SGD)"]),
        ({"optimizer": lambda model: adam(model[0])}, ["groups of [2]", "[4]"]),
        ({"optimizer": lambda model: adam(model[::-1])}, ["has 0/1.weight where the checkpoint has 0/0.weight"]),
        ({"objects": lambda: [Box("live")]}, ["Of objects", "2 (Box, Box)"]),
        ({"objects": lambda: [Box("live"), Picky("live")]}, ["registered object 1 (Picky)", "not this one"]),
    ],
)
def test_mismatch_is_refused_before_any_state_changes(tmp_path, change, phrases):
    def script(accelerator, call, model=lambda: layers(3, 3), optimizer=adam, objects=None):
        model, objects = model(), objects() if objects else [Box(call), Box(call)]
        accelerator.prepare(model, optimizer(model))
        accelerator.register_for_checkpointing(*objects)
        before = [each.clone() for each in model.parameters()], [each.state for each in objects], torch.get_rng_state()
        try:
            (accelerator.save_state if call == "saved" else accelerator.load_state)(tmp_path)
        finally:
            assert_all_close([list(model.parameters()), before[0]], before[0], 0)
            assert [each.state for each in objects] == before[1] and torch.equal(torch.get_rng_state(), before[2])

    on(2, script, "saved")
    assert_refused(2, lambda accelerator: script(accelerator, "live", **change), *phrases)


def test_evaluation_loads_the_model_alone_and_a_late_optimizer_is_refused(tmp_path):
    def script(accelerator, **options):
        model, loader = accelerator.prepare(nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))), ids(5, 2))
        accelerator.load_state(tmp_path, **options)
        assert (model[3].bias == 4).all() and len(list(loader)) == 3
        accelerator.prepare(adam(model))

    save(4, tmp_path)
    assert_refused(2, script, "load_state came too early", "skip=['optimizers']")
    on(2, lambda accelerator: script(accelerator, skip=["optimizers", "objects"]))


def test_compiling_is_no_part_of_a_checkpoint(tmp_path):
    def script(accelerator, wrap, call):
        model = layers(3, 3)
        model[1] = wrap(model[1])
        accelerator.prepare(wrap(model), adam(model))
        getattr(accelerator, call)(tmp_path)
        return list(model.parameters())

    expected = on(1, script, torch.compile, "save_state")[0]
    assert_all_close(on(1, script, lambda model: model, "load_state"), expected, 0)


def test_buffers_that_take_their_shape_from_the_data_and_extra_state(tmp_path):
    class Noting(nn.Linear):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    def script(accelerator, size, call):
        model = Noting(2, 2)
        model.note = {"seen": np.arange(size)}
        model.register_buffer("ranges", torch.arange(size))
        accelerator.prepare(model)
        getattr(accelerator, call)(tmp_path)
        return model.ranges.tolist(), model.note["seen"].tolist()

    assert on(2, script, 3, "save_state") == on(2, script, 0, "load_state")


SCHEDULERS = [
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
    lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, scale_fn=lambda x: 1 / x, cycle_momentum=False),
    lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.05),
    lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=3),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [4]
    ),
]


@pytest.mark.parametrize("make_scheduler", SCHEDULERS)
def test_schedulers(tmp_path, make_scheduler):
    def script(accelerator, first):
        optimizer = adam(model := layers(3))
        scheduler = make_scheduler(optimizer)
        metric = [1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []
        scheduler = accelerator.prepare(model, optimizer, scheduler)[2]
        rates = []
        for step in range(first, 8):
            if step == 3:
                (accelerator.load_state if first else accelerator.save_state)(tmp_path)
            optimizer.step()
            scheduler.step(*metric)
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    assert on(1, script, 0)[0][3:] == on(1, script, 3)[0]


def test_scheduler_that_was_not_prepared_is_reported(tmp_path):
    def script(accelerator):
        lr_scheduler.StepLR(Marked(accelerator).optimizer, 2)
        with pytest.warns(UserWarning, match="scheduler that was not passed to prepare"):
            accelerator.save_state(tmp_path)

    on(1, script)


def test_registered_generators_and_objects_that_differ_by_process(tmp_path):
    def script(accelerator, call):
        rank = accelerator.process_index if call == "save_state" else 9
        own = [torch.Generator().manual_seed(rank), np.random.default_rng(rank), np.random.RandomState(rank)]
        own += [random.Random(rank), average := layers(300)]
        nn.init.constant_(average[0].weight, rank)
        accelerator.register_for_checkpointing(*own)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            getattr(accelerator, call)(tmp_path)
        draws = [torch.rand((), generator=own[0]).item(), *(each.random() for each in own[1:4])]
        return [*draws, average[0].weight.mean().item()], len(caught)

    saved = on(2, script, "save_state")
    assert saved[0] != saved[1] and on(2, script, "load_state") == saved
    assert on(3, script, "load_state") == [(saved[0][0], 5), saved[0], saved[0]]


@pytest.mark.parametrize("loaded_on", [(1,), (2,), (3,), (2, 2)])
@pytest.mark.parametrize("saved_on", [(2,), (2, 2)])
def test_sharded_module_is_written_and_read_in_parts(tmp_path, saved_on, loaded_on):
    def script(accelerator, mesh, call):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(call == "load_state")
        model = layers(7, 1)
        if mesh != (1,):
            fully_shard(model, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("copy", "part")[-len(mesh) :]))
        accelerator.register_for_checkpointing(model)
        getattr(accelerator, call)(tmp_path)
        return [each if mesh == (1,) else each.full_tensor() for each in model.state_dict().values()]

    torch.manual_seed(0)
    on(int(np.prod(saved_on)), script, saved_on, "save_state")
    assert_all_close(on(int(np.prod(loaded_on)), script, loaded_on, "load_state"), list(layers(7, 1).parameters()), 0)
    parts = json.loads((tmp_path / MANIFEST).read_text())["tensors"]["objects/0/0.weight"]["parts"]
    assert [(part["file"].split("/")[1][0], part["offset"]) for part in parts] == [("0", [0, 0]), ("1", [4, 0])]


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_format_1_loads_whole(processes):
    def script(accelerator):
        result, box = make.train(accelerator, load_from=make.HERE / "format_1")
        assert_same(box, make.assorted())
        return result

    expected = json.loads((make.HERE / "format_1" / "expected.json").read_text())
    for result in on(processes, script, gradient_accumulation_steps=3):
        assert result["batches"] == expected["batches"]
        torch.testing.assert_close(result["weights"], expected["weights"], rtol=1e-6, atol=1e-6)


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
    assert_refused(2, lambda accelerator: from_accelerate(accelerator, folder), name, "would call shutil.copy")
    assert not (tmp_path / "ran").exists()
