"""What a checkpoint can hold, and how damage is found."""

import argparse
import enum
import json
import os
import random
import shutil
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
from saving import MANIFEST, Marked, assert_same, files, flip_bit, load, save
from support import assert_refused, errors, on

from paceline import Accelerator, PacelineError
from paceline.checkpoint import codec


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
    forge(Path(save(1, project_dir=tmp_path)), lambda content: content.update(format=3, files=None))
    assert_refused(2, lambda each: Marked(each).load(), MANIFEST, "format 3", "Upgrade", project_dir=tmp_path)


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

    @settings(max_examples=400)
    @given(
        st.sampled_from(["files", "tensors", "shared", "own"]),
        st.integers(0, 500),
        st.sampled_from([None, -1, 10**30, "x", [], {}, {"$": "eval", "of": "1"}]),
    )
    def check(part, number, value):
        def change(content):
            node, key = (found := list(places({part: content[part]})))[number % len(found)]
            (content if key == part else node)[key] = value

        (tmp_path / MANIFEST).write_bytes(whole)
        forge(tmp_path, change)
        run = Marked(Accelerator(tune=False), mark=-1, width=2)
        try:
            run.accelerator.load_state(tmp_path)
            assert part in ("shared", "own") or run.mark == 1  # those hold values, which the forger has chosen
        except PacelineError as error:
            assert "only in part" in str(error) or run.mark == -1

    Marked(Accelerator(tune=False), width=2).save(1, tmp_path)
    whole = (tmp_path / MANIFEST).read_bytes()
    check()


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
