"""Offloaded models give their in-memory results, within their memory."""

import copy
import io
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from big import TOKENS, WIDTH, Net, empty, kibibytes, stream_on_cpu, with_adapters
from safetensors.torch import load_file, save_file, save_model
from support import Plain, assert_all_close, fit, on, write_script
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import (
    Accelerator,
    PacelineError,
    cpu_offload,
    cpu_offload_with_hook,
    disk_offload,
    dispatch_model,
    infer_auto_device_map,
    load_checkpoint_and_dispatch,
)
from paceline.bigmodel.streaming import Streamed
from paceline.runtime import progress
from paceline.tensors import mapped
from paceline.testing import run

pytestmark = pytest.mark.integration
TIGHT = {"cpu": "1.5MB"}
close = torch.testing.assert_close


@pytest.fixture
def file(tmp_path):
    save_model(Net(), path := tmp_path / "model.safetensors")
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before


@pytest.fixture(params=["mapped", "streamed"])
def way(request, monkeypatch):
    if request.param == "streamed":
        stream_on_cpu(monkeypatch)
    return request.param


def tight(file, **options):
    model = load_checkpoint_and_dispatch(empty(), file, "auto", TIGHT, **options)
    assert "disk" in model.hf_device_map.values()
    return model


@pytest.mark.parametrize("offload_buffers", [False, True])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_borrowed_weight_ties_and_buffers(file, way, offload_buffers, mode):
    with mode():
        model = tight(file, offload_buffers=offload_buffers)
        for _ in range(3):
            close(model(TOKENS), Net()(TOKENS))
    assert model.head.weight is model.embed.weight
    for tensor, is_offloaded in ((model.layers[3].borrowed.weight, True), (model.layers[3].saved, offload_buffers)):
        assert (isinstance(tensor, Streamed) if way == "streamed" else bool(mapped.pages_of(tensor))) == is_offloaded
    close(model.layers[3].called.weight.sum(), Net().layers[3].called.weight.sum())  # outside any forward


@pytest.mark.parametrize("kept", ["embed.weight", "head.weight"])
def test_a_tied_pair_under_either_name(tmp_path, kept):
    state = {name: each for name, each in Net().state_dict().items() if name == kept or each.shape != (100, WIDTH)}
    save_file(state, tmp_path / "model.safetensors")
    model = load_checkpoint_and_dispatch(empty(), tmp_path, {"": "cpu", "head": "disk"}, strict=True)
    assert model.head.weight is model.embed.weight
    close(model(TOKENS), Net()(TOKENS))


@pytest.mark.parametrize("form", ["shards", "bin", "old bin", "bin shards", "one file of any name", "misaligned"])
def test_every_form_of_checkpoint(tmp_path, form):
    model = Net()
    model.layers[3].called.weight.data = model.layers[3].called.weight.data.t().contiguous().t()
    state = model.state_dict()
    if form == "shards":
        Accelerator().save_model(model, tmp_path, max_shard_size="400KB")
    elif form == "bin shards":
        for name, tensor in state.items():
            torch.save({name: tensor}, tmp_path / f"{name}.bin")
        index = json.dumps({"weight_map": {name: f"{name}.bin" for name in state}})
        (tmp_path / "pytorch_model.bin.index.json").write_text(index, "utf-8-sig")
    elif "bin" in form:
        torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=form == "bin")
    else:
        save_model(model, path := tmp_path / "my weights.safetensors", force_contiguous=True)
        data = path.read_bytes()
        length = int.from_bytes(data[:8], "little")
        if form == "misaligned":
            path.write_bytes((length + 3).to_bytes(8, "little") + data[8 : 8 + length] + b"   " + data[8 + length :])
    if form == "old bin" and torch.__version__ >= "2.16":
        with pytest.raises(PacelineError, match=r"before PyTorch 1\.6"):
            tight(tmp_path)
        return
    loaded = tight(tmp_path)
    close(loaded(TOKENS), model(TOKENS))
    name = mapped.pages_of(loaded.layers[3].called.weight).mapping.name
    assert name.startswith(str(tmp_path)) == ("bin" not in form)


def test_another_dtype_goes_through_the_offload_folder_and_leaves_nothing(file, way, tmp_path):
    model = tight(file, dtype="float64", offload_buffers=True, offload_folder=tmp_path / "new folder")
    close(model(TOKENS), Net().double()(TOKENS))
    assert not list((tmp_path / "new folder").iterdir())


def test_a_model_in_memory_is_offloaded(way, tmp_path):
    expected, stale = Net()(TOKENS), disk_offload(Net(seed=1), tmp_path)
    device_map = infer_auto_device_map(Net(), TIGHT)
    models = [disk_offload(Net(), tmp_path), cpu_offload(Net()), dispatch_model(Net(), device_map)]
    models.append(cpu_offload(empty(), state_dict=Net().state_dict()))
    models.append(dispatch_model(disk_offload(Net(), tmp_path), device_map))
    for model in models:
        close(model(TOKENS), expected)
    close(stale(TOKENS), Net(seed=1)(TOKENS))
    assert mapped.pages_of(models[0].state_dict()["layers.0.called.weight"])


def test_accelerates_offload_index(file, tmp_path):
    state, raw = load_file(file), "layers.0.called.weight"
    state[raw].numpy().tofile(tmp_path / f"{raw}.dat")
    index = {name: {"safetensors_file": str(file), "weight_name": name} for name in state}
    index[raw] = {"dtype": "float32", "shape": [WIDTH, WIDTH]}
    (tmp_path / "index.json").write_text(json.dumps(index))
    close(
        dispatch_model(
            model := empty(),
            {"": "disk"},
            state_dict={n: state[n] for n in state if "saved" in n},
            offload_dir=tmp_path,
        )(TOKENS),
        Net()(TOKENS),
    )
    assert mapped.pages_of(model.layers[0].called.weight).mapping.name.endswith(".dat")


def test_several_threads_call_one_model(file, way):
    model, plain = tight(file), Net()
    inputs = [TOKENS.roll(n) for n in range(24)]
    with ThreadPoolExecutor(6) as threads:
        outputs = list(threads.map(torch.no_grad()(model), inputs))
    close(outputs, list(map(plain, inputs)))


def test_a_forked_child_can_call_it(file, way):
    model = tight(file)
    expected = model(TOKENS)
    if not (child := os.fork()):
        torch.set_num_threads(1)
        os._exit(not torch.allclose(model(TOKENS), expected, atol=1e-4))
    assert os.waitpid(child, 0)[1] == 0


def test_changes_to_weights_are_kept_and_never_reach_the_file(file, way):
    model, plain = tight(file), Net()
    model(TOKENS)
    for each in (model, plain):
        each.layers[2].called.weight.data.mul_(2)
        each.layers[2].borrowed.weight.data[3, ::2] += 1
        each.layers[3].called.weight.data.copy_(torch.eye(WIDTH))
        each.state_dict()["embed.weight"].mul_(0.5)
        each.layers[1].load_state_dict(Net(seed=2).layers[1].state_dict())
    for _ in range(3):
        close(model(TOKENS), plain(TOKENS))


def test_state_dict_save_model_and_copies(file, way, tmp_path):
    model, plain = tight(file, offload_buffers=True), Net()
    torch.save(model.state_dict(), buffer := io.BytesIO())
    assert buffer.tell() < 1.1 * file.stat().st_size
    close(torch.load(io.BytesIO(buffer.getvalue())), plain.state_dict())
    Accelerator().save_model(model, tmp_path)  # over the file that it is read from
    close(model(TOKENS), plain(TOKENS))
    close(tight(tmp_path)(TOKENS), plain(TOKENS))
    close(copy.deepcopy(model)(TOKENS), plain(TOKENS))
    save_model(plain, file)


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("is_streamed", [False, True])
def test_lora_over_an_offloaded_base(file, tmp_path, processes, is_streamed):
    def script(accelerator):
        is_plain = isinstance(accelerator, Plain)
        with pytest.MonkeyPatch.context() as patch:
            if is_streamed and not is_plain:
                stream_on_cpu(patch)
            model = with_adapters(Net() if is_plain else tight(file))
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1e-3)
        loader = DataLoader(TensorDataset(torch.arange(30).view(5, 6)), 2)
        fit(
            accelerator,
            model,
            loader,
            lambda m, x: F.cross_entropy(m(x).flatten(0, 1), x.roll(1, 1).flatten()),
            optimizer,
        )
        if not is_plain:
            accelerator.load_state(accelerator.save_state(tmp_path / "state"))
            assert mapped.pages_of(model.state_dict()["layers.3.borrowed.weight"])._are_unwritten()
        return {name: each.clone() for name, each in model.state_dict().items()}

    expected = script(Plain())
    assert expected["layers.0.called.up"].any()
    assert_all_close(on(processes, script), expected, 1e-4)


def test_all_weights_can_be_trained(file, way):
    def train(model):
        optimizer = torch.optim.Adam(model.parameters(), 1e-3, eps=1e-2)
        for _ in range(3):
            model(TOKENS).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.state_dict()

    close(train(tight(file)), train(Net()), atol=1e-5, rtol=1e-4)


def test_a_stream_copies_each_layer_once_a_pass_and_autograd_keeps_no_copy(file, monkeypatch):
    copies = stream_on_cpu(monkeypatch)
    model = with_adapters(load_checkpoint_and_dispatch(empty(), file, {"": "disk"}))
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        for _ in range(10):
            model(TOKENS)
    assert 9 * 10 - 9 <= len(copies) <= 9 * 10 + 3
    buffers = {layer.saved.data_ptr() for layer in model.layers}
    weights = [each for each in kept if each.shape == (WIDTH, WIDTH)]
    assert weights and all(isinstance(each, Streamed) or each.data_ptr() in buffers for each in weights)


def test_inputs_move_to_each_modules_device():
    """The meta device stands for a second one."""
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Tanh(), nn.Linear(2, 2)))
    seen = []
    model[1][0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].device.type))
    dispatch_model(model, {"0": "cpu", "1": "meta"}, main_device="cpu")
    assert model[1](torch.ones(2)).is_meta and seen == ["meta"] and model[0].weight.is_cpu


def test_a_chain_of_models_takes_turns():
    moves = []

    class Watched(nn.Linear):
        def to(self, device):
            moves.append((self.in_features, str(device)))
            return self

        def forward(self, x):
            return x

    first, handle = cpu_offload_with_hook(Watched(1, 1), "meta")
    second, last = cpu_offload_with_hook(Watched(2, 2), "meta", handle)
    moves.clear()
    assert second(second(first(torch.ones(1)))).is_meta
    last.offload()
    last.remove()
    assert second(torch.ones(1)).is_cpu and moves == [(1, "meta"), (1, "cpu"), (2, "meta"), (2, "cpu")]


@pytest.mark.parametrize(("kind", "part", "error"), [("int8", 0.27, 0.01), ("int4", 0.16, 0.12)])
def test_quantised_loading(tmp_path, way, kind, part, error):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)), nn.Linear(512, 3))

    save_model(plain := make(), tmp_path / "model.safetensors")
    options = {"quantization": kind, "activation_memory": 0}
    held = load_checkpoint_and_dispatch(empty(make), tmp_path, "auto", {"cpu": int(4.3e6 * part)}, **options)
    offloaded = load_checkpoint_and_dispatch(empty(make), tmp_path, "auto", {"cpu": int(3e6 * part)}, **options)
    assert held.hf_device_map == {"": "cpu"} and "disk" in offloaded.hf_device_map.values()
    weight, x = held[0].weight, torch.randn(5, 512)
    assert sum(getattr(weight, name).nbytes for name in weight.__tensor_flatten__()[0]) <= part * plain[0].weight.nbytes
    with torch.no_grad():
        assert 0 < (held(x) - plain(x)).norm() / plain(x).norm() < error
        close(offloaded(x), expected := held(x))
        close(disk_offload(held, tmp_path)(x), expected)


HUB = {
    "openai-community/gpt2": "AutoModelForCausalLM",
    "google-t5/t5-small": "AutoModelForSeq2SeqLM",
    "openai/whisper-tiny": "AutoModelForSpeechSeq2Seq",
    "microsoft/resnet-50": "AutoModelForImageClassification",
}


@pytest.mark.filterwarnings("error:Of the model")
@pytest.mark.parametrize("name", HUB)
@pytest.mark.sampled
def test_models_from_the_hub(name, way, tmp_path):
    import transformers

    kind, torch_inputs = getattr(transformers, HUB[name]), torch.Generator().manual_seed(0)
    plain = kind.from_pretrained(name).eval()
    model = empty(kind.from_config, transformers.AutoConfig.from_pretrained(name)).eval()
    budget = {"cpu": sum(each.nbytes for each in plain.parameters()) * 2 // 3}
    load_checkpoint_and_dispatch(model, name, "auto", budget)
    assert "disk" in model.hf_device_map.values()
    shapes = {"pixel_values": (2, 3, 224, 224), "input_features": (1, 80, 3000)}
    tokens, shape = torch.arange(100, 112)[None], shapes.get(plain.main_input_name)
    inputs = torch.randn(shape, generator=torch_inputs) if shape else tokens
    others = {"decoder_input_ids": tokens} if plain.config.is_encoder_decoder else {}
    with torch.no_grad():
        close(model(inputs, **others).logits, plain(inputs, **others).logits, atol=2e-3, rtol=1e-4)
    if plain.can_generate():
        close(model.generate(inputs, max_new_tokens=6), plain.generate(inputs, max_new_tokens=6))
    if "t5" in name:
        model.save_pretrained(tmp_path)
        close(kind.from_pretrained(tmp_path).state_dict(), plain.state_dict())


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """400 MB."""
    path = tmp_path_factory.mktemp("large") / "model.safetensors"
    save_file({f"{n}.inner.weight": torch.eye(1000) for n in range(100)}, path)
    yield path
    path.unlink()


class Wide(nn.Module):
    def __init__(self, borrows):
        super().__init__()
        self.inner, self.borrows = nn.Linear(1000, 1000, bias=False), borrows

    def forward(self, x):
        return x @ self.inner.weight if self.borrows else self.inner(x)


def wide(borrows=False):
    return nn.Sequential(*(Wide(borrows) for _ in range(100)))


@pytest.mark.parametrize("use", ["infer", "borrow", "train", "convert", "save"])
def test_memory_stays_within_the_budget(large, tmp_path, use):
    text = f"""
        import sys, torch
        sys.path.append({str(Path(__file__).parent)!r})
        from test_offload import *
        use, dtype = {use!r}, torch.float64 if {use!r} == "convert" else torch.float32
        model = empty(wide, use == "borrow").requires_grad_(False)
        x = torch.ones(4, 1000, dtype=dtype, requires_grad=use == "train")
        accelerator = Accelerator()
        Path("/proc/self/clear_refs").write_text("5")
        before = kibibytes("VmRSS")
        load_checkpoint_and_dispatch(model, {str(large)!r}, "auto", {{"cpu": "100MB"}}, dtype=dtype)
        for _ in range(3):
            assert (y := model(x)).eq(1).all()
            if use == "train":
                y.sum().backward()
        if use == "save":
            accelerator.save_model(model, {str(tmp_path)!r})
        print((kibibytes("VmHWM") - before) * 1024)
    """
    job = subprocess.run([sys.executable, write_script(tmp_path, text)], capture_output=True, text=True)
    assert job.returncode == 0, job.stderr
    assert 70e6 < int(job.stdout) < 125e6  # the libraries' own pages come on top


def test_processes_share_one_copy(large):
    def script():
        accelerator, model = Accelerator(), empty(wide).requires_grad_(False)
        before = kibibytes("Pss", "smaps_rollup")
        accelerator.prepare(load_checkpoint_and_dispatch(model, large, "auto"))
        with accelerator.split_between_processes(torch.arange(7.0)[:, None].expand(7, 1000)) as rows:
            gathered = accelerator.gather_for_metrics(model(rows)[:, 0])
        return gathered.tolist(), accelerator.reduce(kibibytes("Pss", "smaps_rollup") - before) * 1024

    for gathered, size in run(script, 3):
        assert gathered == list(range(7)) and 300e6 < size < 500e6


def test_a_long_load_shows_progress(file, monkeypatch, capsys):
    monkeypatch.delenv("PACELINE_QUIET")
    tight(file)
    assert not capsys.readouterr().err
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    tight(file)
    first, last = capsys.readouterr().err.splitlines()
    assert "Loading weights" in first and "1.8 MiB of 1.8 MiB" in last


def test_a_file_that_is_overwritten_in_place_is_noticed(tmp_path):
    save_model(Net(), path := tmp_path / "model.safetensors")
    model = tight(path)
    compiled = torch.compile(model, backend="eager")
    close(compiled(TOKENS), Net()(TOKENS))
    path.write_bytes(b"short")
    for use in (model, compiled, model.layers[3], lambda _: Accelerator().save_model(model, tmp_path / "new")):
        with pytest.raises(PacelineError, match="has been overwritten"):
            use(TOKENS)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_operations_that_may_or_may_not_copy(file, way, mode):
    def results(model):
        weight = model.layers[3].called.weight
        with mode():
            forms = weight.t().contiguous(), weight.t().reshape(-1), weight[:, :96].flatten(), weight.half()
            with torch.autocast("cpu"):
                return [each + 0 for each in forms], model(TOKENS)

    close(results(tight(file)), results(Net()))


def test_a_compiled_model(file, way):
    close(torch.compile(tight(file), backend="eager")(TOKENS), Net()(TOKENS))


def test_a_write_just_after_a_forward_is_never_lost(file, monkeypatch):
    model, check = tight(file).requires_grad_(False), mapped.Pages._are_unwritten
    monkeypatch.setattr(mapped.Pages, "_are_unwritten", lambda pages: (check(pages), time.sleep(0.005))[0])
    model(TOKENS)
    for _ in range(30):
        for layer in model.layers:
            layer.called.weight.add_(1)
        time.sleep(0.002)
    close([each.called.weight for each in model.layers], [each.called.weight + 30 for each in Net().layers])


def test_an_lstm_and_views_of_one_storage(tmp_path, way):
    torch.save((plain := nn.LSTM(WIDTH, WIDTH)).state_dict(), tmp_path / "lstm.bin")
    model = load_checkpoint_and_dispatch(empty(nn.LSTM, WIDTH, WIDTH), tmp_path / "lstm.bin", {"": "disk"})
    close(model(x := torch.ones(2, WIDTH)), plain(x))
    whole = torch.ones(300, WIDTH)
    torch.save({"0.weight": whole[:WIDTH], "1.weight": whole[-WIDTH:]}, tmp_path / "views.bin")
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))).requires_grad_(False)
    load_checkpoint_and_dispatch(model, tmp_path / "views.bin", {"": "disk"})[1].weight.zero_()
    assert model[0].weight.eq(1).all()
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
    model[1].weight = nn.Parameter(model[0].weight.t())
    disk_offload(model, tmp_path)[0].weight.data.zero_()
    assert not model[1].weight.any()


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_a_model_can_be_saved_over_its_own_bin_file(tmp_path, place):
    torch.save(Net().state_dict(), path := tmp_path / "model.bin")
    torch.save(load_checkpoint_and_dispatch(empty(), path, {"": place}).state_dict(), path)
    close(torch.load(path), Net().state_dict())
