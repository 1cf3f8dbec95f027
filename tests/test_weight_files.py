"""Bad checkpoints and device maps are refused by name, before the model changes. And `estimate-memory`."""

import json
import re
import subprocess

import pytest
import torch
from big import TOKENS, Net, empty
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from support import PACELINE

from paceline import Accelerator, PacelineError, dispatch_model, load_checkpoint_and_dispatch
from paceline.bigmodel import headers

INDEX, SHARD = "model.safetensors.index.json", "model-00002-of-00006.safetensors"


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def repoint(name):
    def change(folder):
        index = json.loads((folder / INDEX).read_text())
        index["weight_map"]["gain"] = name
        (folder / INDEX).write_text(json.dumps(index))

    return change


def single(change):
    def write(folder):
        state = {name: each.clone() for name, each in Net().state_dict().items()}
        change(state)
        save_file(state, folder / "model.safetensors")

    return write


def pickled(make):
    def write(folder):
        (folder / INDEX).unlink()
        torch.save(make(folder), folder / "pytorch_model.bin")

    return write


def cut(name, length):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:length])


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda folder: (folder / SHARD).unlink(), f"names {SHARD}, which is missing"),
        (lambda folder: (folder / INDEX).unlink(), "no one index"),
        (cut(SHARD, -1), f"{SHARD} is truncated"),
        (cut(SHARD, 20), f"{SHARD} is truncated"),
        (cut(SHARD, 0), f"{SHARD} is truncated"),
        (cut(INDEX, -9), "is not an index"),
        (lambda folder: (folder / SHARD).write_text("version https://git-lfs\n"), "git lfs pull"),
        (repoint("../model.safetensors"), "not a file beside it"),
        (repoint("/model.safetensors"), "not a file beside it"),
        (repoint(SHARD), f"gain is in {SHARD}, but it is not"),
        (single(lambda state: state.update(gain=torch.ones(2))), "gain is torch.float32 () here"),
        (single(lambda state: state.update(gain=torch.tensor(1))), "but torch.int64"),
        (single(lambda state: state.update(gain=state["gain"].to(torch.float8_e4m3fn))), "but torch.float8"),
        (single(lambda state: state.pop("layers.3.called.bias")), "lacks layers.3.called.bias"),
        (single(lambda state: state["head.weight"].add_(1)), "tied here, but differ"),
        (pickled(lambda folder: {"gain": Trap(folder / "sprung")}), "is a pickle that would call"),
        (pickled(lambda _: {"model": Net().state_dict()}), "holds no state_dict"),
        (
            lambda folder: [pickled(lambda _: Net().state_dict())(folder), cut("pytorch_model.bin", -99)(folder)],
            "truncated",
        ),
    ],
)
def test_a_bad_checkpoint(tmp_path, spoil, phrase):
    Accelerator().save_model(Net(), tmp_path, max_shard_size="400KB")
    spoil(tmp_path)
    with pytest.raises(PacelineError, match=re.escape(phrase)):
        load_checkpoint_and_dispatch(model := empty(), tmp_path, "auto")
    assert all(each.is_meta for each in model.parameters()) and not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"max_memory": {"cpu": "100KB"}}, "layers.0 takes 288.0 KiB, and must run on 'cpu'"),
        ({"max_memory": {"cpu": "1.5MB", "disk": "1MB"}}, "must go to disk, whose budget"),
        ({"max_memory": {"cpu": "ten GB"}}, "max_memory['cpu'] is 'ten GB'"),
        ({"max_memory": {"ram": "1GB"}}, "the device 'ram'"),
        ({"max_memory": "1GB"}, "must be such as"),
        ({"max_memory": {7: "1GB"}}, "uses GPU 7"),
        ({"device_map": "balance"}, "one of auto, balanced"),
        ({"device_map": {"layers": "cpu"}}, "no device for gain, embed.weight, head.weight"),
        ({"device_map": {"": "cpu", "layer": "disk"}}, "Did you mean"),
        ({"max_memory": {"cpu": "800KB"}}, "or pass offload_buffers=True"),
        ({"dtype": "int8"}, "pass quantization="),
        ({"device_map": "auto", "no_split_module_classes": ["Layr"]}, "Did you mean"),
        ({"offload_folder": "/dev/null/folder"}, "cannot be written in /dev/null/folder"),
        ({"dtype": "bf17"}, "none of torch's"),
        ({"quantization": "int3"}, "one of int8, int4"),
        ({"checkpoint": "tests/nothing"}, "is neither a file"),
        ({"checkpoint": "s3://bucket/model"}, "download"),
    ],
)
def test_bad_arguments(tmp_path, options, phrase):
    save_model(Net(), tmp_path / "model.safetensors")
    with pytest.raises(PacelineError, match=re.escape(phrase)):
        load_checkpoint_and_dispatch(model := empty(), **{"checkpoint": tmp_path} | options)
    assert all(each.is_meta for each in model.parameters())


def test_a_file_url_is_a_local_folder_as_it_is_for_saving(tmp_path):
    save_model(Net(), tmp_path / "model.safetensors")
    torch.testing.assert_close(load_checkpoint_and_dispatch(empty(), f"file://{tmp_path}")(TOKENS), Net()(TOKENS))


def test_an_empty_model_is_not_dispatched():
    with pytest.raises(PacelineError, match="no values for gain"):
        dispatch_model(empty(), {"": "cpu"})


def test_a_weight_that_the_checkpoint_lacks_stays_only_on_request(tmp_path):
    single(lambda state: state.update(other=state.pop("gain")))(tmp_path)
    with pytest.raises(PacelineError, match=r"lacks gain.*strict=False"):
        load_checkpoint_and_dispatch(Net(seed=1), tmp_path)
    with pytest.warns(UserWarning, match="checkpoint lacks gain; the model lacks other"):
        model = load_checkpoint_and_dispatch(Net(seed=1), tmp_path, strict=False)
    torch.testing.assert_close(model(TOKENS) / model.gain, Net()(TOKENS) / Net().gain)


def test_a_weight_too_many_is_told_of_or_with_strict_refused(tmp_path):
    single(lambda state: state.update(other=state["gain"].clone()))(tmp_path)
    with pytest.warns(UserWarning, match="the model lacks other"):
        torch.testing.assert_close(load_checkpoint_and_dispatch(Net(seed=1), tmp_path)(TOKENS), Net()(TOKENS))
    with pytest.raises(PacelineError, match="the model lacks other"):
        load_checkpoint_and_dispatch(Net(), tmp_path, strict=True)


VALUES = st.none() | st.integers(-1, 9) | st.sampled_from(["F32", "U8"]) | st.lists(st.integers(-1, 9), max_size=3)


@given(st.dictionaries(st.sampled_from(["dtype", "shape", "data_offsets"]), VALUES) | VALUES)
def test_any_header_gives_tensors_inside_the_file_or_an_error(tmp_path_factory, entry):
    header = json.dumps({"a": entry}).encode()
    path = tmp_path_factory.getbasetemp() / "odd.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(8))
    try:
        found = headers.read_entries(path)["a"]
    except PacelineError as error:
        assert "odd.safetensors" in str(error) or "dtype" in str(error)
    else:
        assert found.offset + found.numel * found.itemsize <= path.stat().st_size


def estimate(*arguments):
    job = subprocess.run([*PACELINE, "estimate-memory", *map(str, arguments)], capture_output=True, text=True)
    return (
        job.stdout,
        {line.split()[0]: re.findall(r"[\d.]+ \w*B", line) for line in job.stdout.splitlines() if line},
        job,
    )


@pytest.mark.integration
def test_estimate_memory_of_a_hub_id():
    text, rows, _ = estimate("openai-community/gpt2", "--shards", 1, 4)
    assert "124,439,808 parameters" in text
    assert rows["float32"] == ["474.7 MiB", "294.5 MiB", "1.9 GiB", "769.2 MiB"]
    assert rows["bfloat16"][0] == "237.4 MiB" and rows["int8"] == ["156.4 MiB", "147.2 MiB"]


def test_estimate_memory_of_a_folder_runs_none_of_its_code(tmp_path):
    torch.save(Net().state_dict(), tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text('{"auto_map": {"AutoModel": "model.Model"}}')
    (tmp_path / "model.py").write_text("raise SystemExit(9)")
    count = sum(each.numel() for each in Net().state_dict().values()) - Net().head.weight.numel()
    assert f"{count:,} parameters" in estimate(tmp_path)[0]
    job = estimate(tmp_path / "nothing")[2]
    assert job.returncode == 2 and "is neither a file" in job.stderr
