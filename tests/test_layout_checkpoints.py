"""Checkpoints and weight files of split models."""

import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
from layouts import EVERY, LAYOUTS, WITH_PIPELINE, Llama, Tower, in_layout
from safetensors.torch import load_file, save_file
from support import PACELINE, Plain, assert_all_close, assert_refused, launch, on, write_script
from torch import nn
from torch.utils.data import DataLoader

from paceline import Parallelism, init_empty_weights, set_seed

pytestmark = pytest.mark.integration


def run(accelerator, folder=None, resume=None, batch=3, make=Tower):
    """Saves after each micro-batch, and so also inside windows."""
    set_seed(0)
    model = make()
    loader = DataLoader(Tower.data(13), batch, shuffle=True, generator=torch.Generator().manual_seed(0))
    model, optimizer, loader = accelerator.prepare(model, torch.optim.Adam(model.parameters(), 0.01), loader)
    if resume:
        accelerator.load_state(resume)
    for epoch in range(getattr(loader, "epoch", 0), 2):
        for step, inputs in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.pipeline_step(partial(Tower.loss, model), *inputs)
                optimizer.step()
                optimizer.zero_grad()
            if folder and epoch == 0:
                accelerator.save_state(folder / str(step), blocking=bool(step % 2))
    if folder:
        accelerator.end_training()
    return dict(accelerator.get_state_dict(model))


def anywhere(layout, *args, **options):
    options["gradient_accumulation_steps"] = 2
    return in_layout(layout, run, *args, **options) if layout in EVERY else on(layout, run, *args, **options)


@pytest.mark.parametrize("saved_in", [1, 2, *LAYOUTS, *WITH_PIPELINE])
@pytest.mark.parametrize("loaded_in", [1, 3, *LAYOUTS, "pipeline", "pipeline x shard"][::-1])
@pytest.mark.sampled
def test_any_layout_resumes_any_other(tmp_path, saved_in, loaded_in):
    unbroken = run(Plain(), batch=6)
    assert_all_close(anywhere(saved_in, tmp_path), unbroken, 1e-10)
    for step in "12":
        assert_all_close(anywhere(loaded_in, None, tmp_path / step), unbroken, 1e-10)


@pytest.mark.parametrize("layout", LAYOUTS | WITH_PIPELINE)
@pytest.mark.parametrize("step", "0234")
@pytest.mark.sampled
def test_the_same_layout_resumes_bit_for_bit(tmp_path, layout, step):
    noisy = lambda: Tower(lambda: [nn.Dropout(0.3)])  # noqa: E731
    unbroken = anywhere(layout, tmp_path, None, 3, noisy)[0]
    assert_all_close(anywhere(layout, None, tmp_path / step, 3, noisy), unbroken, 0)


@pytest.mark.parametrize("layout", ["shard", "shard x tensor", "pipeline", "pipeline x shard"])
@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.sampled
def test_export_merge_and_load_into_an_empty_model(tmp_path, layout, is_tied):
    import transformers

    def save(accelerator):
        model = accelerator.prepare(Llama(tie_word_embeddings=is_tied))
        accelerator.save_model(model, tmp_path / "exported", max_shard_size=8000)
        accelerator.save_state(tmp_path / "state")

    def load(accelerator, path):
        with init_empty_weights():
            model = Llama(tie_word_embeddings=is_tied)
        accelerator.prepare(model)
        accelerator.load_state(path) if path.name == "state" else accelerator.load_model(model, path)
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
        with torch.no_grad():
            return model(tokens).logits

    tokens, original = torch.arange(7)[None], Llama(tie_word_embeddings=is_tied)
    in_layout(layout, save, plan=None)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert_all_close([loaded.state_dict()], original.state_dict(), 0)
    subprocess.run([*PACELINE, "merge-weights", tmp_path / "state", tmp_path / "merged"], check=True)
    merged = {name: value for name, value in original.state_dict().items() if not (is_tied and "lm_head" in name)}
    assert_all_close([load_file(tmp_path / "merged/model.safetensors")], merged, 0)
    for name in ("exported", "merged", "state"):
        assert_all_close(in_layout(layout, load, tmp_path / name, plan=None), original(tokens).logits, 1e-6)
    assert_all_close(on(1, load, tmp_path / "exported"), original(tokens).logits, 1e-6)


def test_tied_pair_stored_under_its_second_name_and_in_another_dtype(tmp_path):
    def script(accelerator):
        with init_empty_weights():
            model = nn.Sequential(nn.Linear(3, 3, bias=False), nn.Linear(3, 3, bias=False))
            model[1].weight = model[0].weight
        accelerator.load_model(accelerator.prepare(model), tmp_path / "weights.safetensors")
        return model(torch.ones(3)).detach()

    save_file({"1.weight": 2 * torch.eye(3).bfloat16()}, tmp_path / "weights.safetensors")
    assert_all_close(on(2, script, parallelism=Parallelism(shard=2)), torch.full((3,), 4.0), 0)


@pytest.mark.parametrize(
    ("act", "phrase"),
    [
        (lambda accelerator, model, _: model(torch.ones(4).double()), "has no values yet"),
        (lambda accelerator, model, folder: accelerator.save_state(folder / "new"), "has no values yet"),
        (lambda accelerator, model, folder: accelerator.save_model(model, folder / "new"), "has no values yet"),
        (lambda accelerator, model, folder: accelerator.load_model(model, folder / "nothing"), "is neither"),
        (lambda accelerator, model, folder: accelerator.load_model(model, folder / "lacking"), "lacks gain"),
        (lambda accelerator, model, folder: accelerator.load_model(model, folder / "misshapen"), "(2,) in "),
        (lambda accelerator, model, _: accelerator.load_model(model, Path(__file__)), "no file of weights"),
    ],
)
def test_an_empty_model_is_used_for_nothing_until_it_is_filled(tmp_path, act, phrase):
    def script(accelerator):
        with init_empty_weights():
            model = Tower()
        act(accelerator, accelerator.prepare(model), tmp_path)

    state = Tower().state_dict()
    save_file({name: value for name, value in state.items() if name != "gain"}, tmp_path / "lacking")
    save_file(state | {"gain": torch.ones(2).double()}, tmp_path / "misshapen")
    assert_refused(2, script, phrase, parallelism=Parallelism(shard=2))


def test_no_process_holds_the_whole_of_a_model_that_is_loaded_into_shards(tmp_path):
    text = """
        import re, sys, torch
        from pathlib import Path
        from paceline import Accelerator, init_empty_weights

        def megabytes(name):
            return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1000

        accelerator = Accelerator()
        accelerator.prepare(torch.nn.Linear(2, 2))  # which imports FSDP
        before = megabytes("VmRSS")
        with init_empty_weights():
            model = torch.nn.Sequential(*(torch.nn.Linear(1000, 1000, bias=False) for _ in range(50)))
        accelerator.load_model(accelerator.prepare(model), sys.argv[1])
        assert all(layer.weight.to_local().eq(number).all() for number, layer in enumerate(model))
        accelerator.print(accelerator.reduce(megabytes("VmHWM") - before, "max"))
    """
    save_file({f"{n}.weight": torch.full((1000, 1000), float(n)) for n in range(50)}, tmp_path / "model.safetensors")
    job = launch("-n", 2, "--shard", "all", write_script(tmp_path, text), tmp_path)
    assert 90 <= float(job.stdout) < 140, job.stderr


class Average:
    def __init__(self, model):
        self.weights, self.updates = [each.detach() * 0 for each in model.parameters()], 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def test_a_registered_average_of_the_weights_is_sharded_as_they_are(tmp_path):
    def script(accelerator, saves):
        model = accelerator.prepare(Tower())
        accelerator.register_for_checkpointing(average := Average(model))
        if not saves:
            accelerator.load_state(tmp_path)
        for mean, weight in zip(average.weights, model.parameters(), strict=True):
            mean.lerp_(weight.detach(), 0.5)
        if saves:
            accelerator.save_state(tmp_path)
        return [each.full_tensor() if hasattr(each, "full_tensor") else each for each in average.weights]

    in_layout("shard", script, True)
    for layout in ("shard", "tensor"):
        assert_all_close(in_layout(layout, script, False), [0.75 * each.detach() for each in Tower().parameters()])


def test_shards_beside_a_processes_own_state_are_refused(tmp_path):
    def script(accelerator):
        accelerator.register_for_checkpointing(average := Average(accelerator.prepare(Tower())))
        average.updates = accelerator.process_index
        accelerator.save_state(tmp_path)

    assert_refused(2, script, "as separate objects", parallelism=Parallelism(shard=2))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.one = self.other = nn.Parameter(torch.zeros(2))
        self.level = 0.0

    def get_extra_state(self):
        return torch.tensor(self.level)

    def set_extra_state(self, state):
        self.level = state.item()


def test_load_model_keeps_ties_and_extra_state_and_refuses_a_mix(tmp_path):
    def script(accelerator, name):
        with init_empty_weights():
            model = Pair()
        accelerator.load_model(accelerator.prepare(model), tmp_path / name)
        return model.one is model.other, model.other.tolist(), model.level

    for name, other in (("0", 1.0), ("1", 1.0), ("untied", 2.0)):
        save_file(
            {"one": torch.ones(2), "other": torch.full((2,), other), "_extra_state": torch.tensor(7.0)}, tmp_path / name
        )
    assert on(1, script, "0") == [(True, [1, 1], 7)]
    assert_refused(1, lambda accelerator: script(accelerator, "untied"), "are tied here, but differ")
    assert_refused(2, lambda accelerator: script(accelerator, str(accelerator.process_index)), "the path of load_model")


def test_load_model_takes_a_folder_from_the_hub():
    from huggingface_hub import snapshot_download

    def script(accelerator):
        import transformers

        with init_empty_weights():
            model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
        accelerator.load_model(accelerator.prepare(model), folder)
        original = transformers.AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)

    folder = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    on(1, script)
