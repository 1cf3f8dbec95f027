"""The manual's samples run, with small stand-ins for what they leave to the reader."""

import copy
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from layouts import Llama
from support import network, regression_data
from torch.utils.data import DataLoader

import paceline
from paceline.cli import launch, main
from paceline.testing import run

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(language):
    for page in PAGES:
        for number, code in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M), 1):
            yield pytest.param(code, id=f"{page.stem}-{number}")


def build(batch_size=4, is_language=False):
    model = Llama() if is_language else network()
    loader = DataLoader(Llama.data(8) if is_language else regression_data(8), batch_size)
    return model, torch.optim.AdamW(model.parameters()), loader


def names_for(code):
    import logging

    import transformers

    names = {name: getattr(paceline, name) for name in paceline.__all__}
    names |= {name: getattr(transformers, name) for name in ("AutoConfig", "AutoModelForCausalLM")}
    names |= {
        "paceline": paceline,
        "torch": torch,
        "sys": sys,
        "copy": copy,
        "logging": logging,
        "build": build,
        "epochs": 2,
    }
    model, optimizer, loader = build(is_language=bool(re.search("tokens|name|folder", code)))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    (x, y), config = next(iter(loader)), getattr(model, "config", None)
    if config:
        model.save_pretrained(folder := f"model{id(model)}")
        names |= {"config": config, "name": folder, "folder": folder, "batch": {"input_ids": x, "max_new_tokens": 1}}
    if "Accelerator(" not in code:
        accelerator = names["accelerator"] = paceline.Accelerator()
        if config:
            names["folder"] = accelerator.broadcast(folder)
        if "prepare(" not in code and "_dispatch(" not in code:
            model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    if "bf16" in code:
        model, loader = model.float(), DataLoader(regression_data(8, torch.float32), 4)
    names |= {"prompts": list("abc"), "complete": list, "train_one_step": lambda: model(x), "loss": torch.ones(())}
    parts = {"model": model, "optimizer": optimizer, "loader": loader, "scheduler": scheduler, "x": x, "y": y}
    return names | parts | {"validation": loader, "loss_fn": torch.nn.functional.mse_loss, "__name__": "__main__"}


@pytest.mark.parametrize("code", list(blocks("python")))
def test_python_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    degrees = [int(each) for each in re.findall(r"(?:shard|tensor)=(\d+)", code)]
    if re.search(r"notebook_launcher\(|testing\.run\(", code):  # which start their own processes
        exec(code, {"model": network(), "__name__": "__main__"})
    else:
        run(lambda: exec(code, names_for(code)), max(torch.tensor([1, *degrees]).prod().item(), 2))


@pytest.mark.parametrize("code", [each for each in blocks("sh") if "paceline launch" in each.values[0]])
def test_launch_takes_the_flags(code):
    for line in re.findall(r"paceline (launch .*)", code):
        with mock.patch.object(launch, "run", return_value=0) as started:
            assert main.main(shlex.split(line, comments=True)) == 0
        assert started.call_args.args[0].command
