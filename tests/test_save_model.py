"""`save_model` writes what `from_pretrained` loads."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, load_model
from saving import files
from support import assert_all_close, assert_refused, on
from torch import nn

from paceline.config import kinds

MODELS = {
    "GPT2LMHeadModel": {"n_embd": 16, "n_layer": 2, "n_head": 2},
    "BertForMaskedLM": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8},
    "T5ForConditionalGeneration": {"d_model": 16, "d_ff": 8, "num_layers": 1, "num_heads": 2},
}


@pytest.mark.parametrize("size", ["10GB", "4 KiB"])
@pytest.mark.parametrize("name", MODELS)
def test_from_pretrained_loads_it(tmp_path, name, size):
    def script(accelerator):
        kind = getattr(transformers, name)
        model = accelerator.prepare(kind(kind.config_class(vocab_size=300, **MODELS[name])).bfloat16())
        accelerator.save_model(model, tmp_path, max_shard_size=size)
        return dict(model.state_dict())

    expected = on(2, script)[1]
    model, report = getattr(transformers, name).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values()) and model.config.architectures == [name]
    assert_all_close([dict(model.state_dict())], expected, 0)
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    stored = {
        key: (path.name, each.nbytes)
        for path in tmp_path.glob("*.safetensors")
        for key, each in load_file(path).items()
    }
    assert len(stored) == len(list(model.parameters()))
    if size != "10GB":
        index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
        assert index["weight_map"] == {key: file for key, (file, _) in stored.items()}
        assert index["metadata"]["total_size"] == sum(size for _, size in stored.values())


def tied():
    model = nn.Sequential(nn.Embedding(50, 10), nn.Linear(10, 10), nn.Linear(10, 50, bias=False))
    model[2].weight = model[0].weight
    return model


def test_earlier_weights_are_replaced_and_other_files_stay(tmp_path):
    def script(accelerator, size):
        accelerator.save_model(torch.compile(model := tied()), tmp_path, size)
        return dict(model.state_dict())

    (tmp_path / "notes.txt").write_text("mine")
    for size, count in [(10**6, 1), (100, 4), (100, 4), (2000, 3), (10**6, 1)]:
        expected = on(1, script, size)[0]
        assert len(files(tmp_path)) == count + 1
    load_model(model := tied(), tmp_path / "model.safetensors")
    assert_all_close([dict(model.state_dict())], expected, 0)


@pytest.mark.parametrize(
    ("model", "size", "phrase"),
    [(tied, "big", "a size such as"), (dict, 1, "needs a model"), (lambda: tied().to("meta"), 1, "0.weight")],
)
def test_bad_input(tmp_path, model, size, phrase):
    assert_refused(2, lambda accelerator: accelerator.save_model(model(), tmp_path, size), phrase)
    assert files(tmp_path) == []


@pytest.mark.parametrize(
    ("text", "size"), [("10GB", 10**10), ("10 GiB", 10 * 2**30), ("1.5gb", 15 * 10**8), (" 200kB", 200_000), ("7", 7)]
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert kinds.BYTES.read(text, "size") == size
