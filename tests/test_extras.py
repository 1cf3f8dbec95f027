"""A feature whose package is missing names the extra that has it."""

import sys

import pytest
from torch import nn

from paceline import Accelerator, DeepSpeed, PacelineError, load_checkpoint_and_dispatch


def quantise(folder):
    Accelerator(tune=False).save_model(nn.Linear(2, 2), folder)
    load_checkpoint_and_dispatch(nn.Linear(2, 2), folder, quantization="int8")


USES = {
    "deepspeed": ("deepspeed", lambda _: Accelerator(deepspeed=DeepSpeed(zero_stage=2))),
    "fp8": ("torchao.float8", lambda _: Accelerator(mixed_precision="fp8", tune=False).prepare(nn.Linear(2, 2))),
    "hub": ("huggingface_hub", lambda _: load_checkpoint_and_dispatch(nn.Linear(2, 2), "owner/model")),
    "quantization": ("torchao", quantise),
    "s3": ("s3fs", lambda _: Accelerator(project_dir="s3://bucket", tune=False)),
}


@pytest.mark.parametrize("extra", USES)
def test_a_missing_extra_is_named(tmp_path, monkeypatch, extra):
    package, use = USES[extra]
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(PacelineError, match=rf"pip install 'paceline\[{extra}\]'"):
        use(tmp_path)
