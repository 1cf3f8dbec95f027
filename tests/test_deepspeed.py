"""DeepSpeed's real engine, on the CPU, trains as plain PyTorch does or refuses."""

import copy
import json
from contextlib import suppress
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from layouts import Llama, Tower, expected, train
from safetensors.torch import load_file
from support import Plain, assert_all_close, assert_refused, fit, launch, on, regression_data, write_script
from torch import nn, optim
from torch.utils.data import DataLoader

from paceline import DeepSpeed, PacelineError, Parallelism, set_seed
from paceline.config import deepspeed
from paceline.config.settings import resolve

pytestmark = pytest.mark.integration
OFFLOAD = {"offload_optimizer_device": "cpu"}
STAGES = {
    "1": DeepSpeed(zero_stage=1),
    "2": DeepSpeed(zero_stage=2, config={"zero_optimization": {"round_robin_gradients": True}}),
    "3": DeepSpeed(config={"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 5}}),
    "1 offloaded": DeepSpeed(zero_stage=1, **OFFLOAD),
    "2 offloaded": DeepSpeed(zero_stage=2, **OFFLOAD),
    "3 offloaded": DeepSpeed(zero_stage=3, offload_param_device="cpu", **OFFLOAD),
}
EVERY_STAGE = pytest.mark.parametrize("stage", STAGES)


class Single(Tower):
    """DeepSpeed has no fp64."""

    def __init__(self, *args):
        super().__init__(*args)
        self.float()

    data = staticmethod(partial(regression_data, dtype=torch.float32))


def with_fp16(script):
    """DeepSpeed refuses fp16 on a CPU that only emulates it."""

    def run(*args):
        with mock.patch("deepspeed.accelerator.cpu_accelerator.CPU_Accelerator.is_fp16_supported", lambda _: True):
            return script(*args)

    return run


def single(kind):
    return Single() if kind is Single else Llama(tie_word_embeddings=True).float()


@EVERY_STAGE
@pytest.mark.parametrize(("processes", "window"), [(1, 2), (2, 1), (3, 2)])
@pytest.mark.parametrize("kind", [Single, Llama])
@pytest.mark.sampled
def test_matches_plain_pytorch(stage, processes, window, kind):
    def script(accelerator, batch):
        return train(accelerator, kind, single(kind), batch)

    results = on(processes, script, 6 // window, deepspeed=STAGES[stage], gradient_accumulation_steps=window)
    assert_all_close(results, expected(script, 6), 2e-5)


@pytest.mark.parametrize("stage", "123")
def test_groups_a_scheduler_frozen_weights_batchnorm_and_several_losses(stage):
    def script(accelerator):
        model = Single(lambda: [nn.BatchNorm1d(5)])
        model.stem.requires_grad_(False)
        rest = [each for name, each in model.named_parameters() if not name.startswith(("stem", "head"))]
        groups = [
            {"params": model.stem.parameters()},
            {"params": model.head.parameters(), "lr": 0.02},
            {"params": rest},
        ]
        optimizer = optim.SGD(groups, 0.05, momentum=0.5, weight_decay=0.1)
        model, optimizer, scheduler, loader = accelerator.prepare(
            model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.8), DataLoader(Single.data(23), 5)
        )
        for x, y in loader:
            optimizer.zero_grad()
            labels = y.argmax(1).masked_fill(x[:, 0] > 0.9, -100)
            accelerator.backward(F.cross_entropy(output := model(x), labels) + 0.01 * output.square().sum())
            accelerator.backward(F.mse_loss(model(x * 2), y))
            optimizer.step()
            scheduler.step()
        return dict(accelerator.get_state_dict(model))

    assert_all_close(on(2, script, deepspeed=STAGES[stage]), expected(script), 1e-4)


@pytest.mark.parametrize("stage", "123")
def test_recomputation_and_each_process_holds_a_part(stage):
    def script(accelerator):
        model = single(Llama)
        return train(accelerator, Llama, model), model.model.layers[0].mlp.up_proj.weight.numel()

    results, sizes = zip(*on(2, script, deepspeed=STAGES[stage], activation_checkpointing=True), strict=True)
    assert_all_close(results, expected(script)[0], 2e-5)
    assert sizes == (0 if stage == "3" else 22 * 16,) * 2


@pytest.mark.parametrize("stage", ["2", "3", "3 offloaded"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 3e-2), ("fp16", 5e-3)])
def test_mixed_precision(stage, precision, tolerance):
    def script(accelerator, batch):
        return train(accelerator, Single, batch=batch)

    settings = DeepSpeed(
        **vars(STAGES[stage]) | {"config": (STAGES[stage].config or {}) | {"fp16": {"loss_scale": 256}}}
    )
    results = on(2, with_fp16(script), 3, deepspeed=settings, mixed_precision=precision, gradient_accumulation_steps=2)
    assert_all_close(results, expected(script, 6), tolerance)
    assert not torch.equal(results[0][0]["head.weight"], results[0][0]["head.weight"].bfloat16().float())


@pytest.mark.parametrize("stage", "123")
def test_two_forwards_a_method_a_kept_graph_and_evaluation_between_steps(stage):
    def script(accelerator):
        model = Single()
        model, optimizer, loader = accelerator.prepare(
            model, optim.SGD(model.parameters(), 0.1), DataLoader(Single.data(12), 4)
        )
        for x, y in loader:
            accelerator.backward(F.mse_loss(model(x), y) + F.mse_loss(model(2 * x), y))
            if stage != "3":
                accelerator.backward((output := model.forward(x)).mean(), retain_graph=True)
                accelerator.backward(output.square().mean())
            optimizer.step()
            model.zero_grad()
            with torch.inference_mode():
                model(x)
        return dict(accelerator.get_state_dict(model))

    assert_all_close(on(2, script, deepspeed=STAGES[stage]), expected(script), 1e-5)


@pytest.mark.parametrize("processes", [1, 2])
def test_batchnorm_in_bf16(processes):
    def script(accelerator):
        model = Single(lambda: [nn.BatchNorm1d(5)])
        fit(accelerator, model, DataLoader(Single.data(16), 8))
        return model.eval()(torch.ones(2, 4)).detach()

    assert_all_close(on(processes, script, deepspeed=STAGES["2"], mixed_precision="bf16"), expected(script), 5e-2)


def resumable(accelerator, folder=None, resume=None, kind=optim.AdamW):
    set_seed(0)
    model = Single()
    model.stem.bias.requires_grad_(False)
    if resume:
        model.stem.bias.data += 1
    groups = [{"params": [each for each in model.parameters() if (each.dim() > 1) == side]} for side in (True, False)]
    optimizer = kind(groups, 0.01)
    loader = DataLoader(Single.data(13), 4, shuffle=True, generator=torch.Generator().manual_seed(0))
    *_, scheduler, loader = accelerator.prepare(model, optimizer, optim.lr_scheduler.StepLR(optimizer, 1, 0.9), loader)
    if resume:
        accelerator.load_state(resume)
    if folder:
        accelerator.save_state(folder / "start")
    for epoch in range(getattr(loader, "epoch", 0), 2):
        for step, inputs in enumerate(loader):
            accelerator.backward(Single.loss(model, *inputs))
            optimizer.step()
            if not getattr(accelerator, "optimizer_step_was_skipped", False):
                scheduler.step()
            optimizer.zero_grad()
            if folder and (epoch, step) == (0, 1):
                accelerator.save_state(folder / "middle", blocking=False)
    if folder:
        accelerator.save_model(model, folder / "model")
        accelerator.end_training()
    return dict(accelerator.get_state_dict(model))


@EVERY_STAGE
def test_checkpoints_move_between_deepspeed_and_other_layouts(tmp_path, stage):
    unbroken, zero = resumable(Plain()), {"deepspeed": STAGES[stage]}
    assert_all_close(own := on(2, resumable, tmp_path, **zero), unbroken, 1e-5)
    assert_all_close([load_file(tmp_path / "model/model.safetensors")], own[0], 0)
    assert_all_close(on(2, resumable, tmp_path / "again", tmp_path / "middle", **zero), own[0], 0)
    assert_all_close(on(2, resumable, None, tmp_path / "again/start", **zero), own[0], 0)
    assert_all_close(on(3, resumable, None, tmp_path / "start", **zero), unbroken, 1e-5)
    assert_all_close(on(2, resumable, None, tmp_path / "middle", parallelism=Parallelism(shard=2)), unbroken, 1e-5)
    on(1, resumable, tmp_path / "plain")
    assert_all_close(on(3, resumable, None, tmp_path / "plain/middle", **zero), unbroken, 1e-5)


@pytest.mark.parametrize("stage", "23")
@pytest.mark.parametrize(
    ("precision", "kind"), [("bf16", optim.AdamW), ("fp16", optim.AdamW), ("no", optim.Adagrad), ("no", optim.NAdam)]
)
@pytest.mark.sampled
def test_other_state_resumes_bit_for_bit(tmp_path, stage, precision, kind):
    config = (STAGES[stage].config or {}) | {"fp16": {"initial_scale_power": 18, "hysteresis": 1}}
    options = {"deepspeed": DeepSpeed(zero_stage=int(stage), config=config), "mixed_precision": precision}
    unbroken = on(2, with_fp16(resumable), tmp_path, None, kind, **options)[0]
    assert not torch.equal(unbroken["head.bias"], Single().head.bias)
    assert_all_close(on(2, with_fp16(resumable), None, tmp_path / "middle", kind, **options), unbroken, 0)


@pytest.mark.parametrize("stage", "13")
def test_load_model_and_an_optimizer_that_has_state(tmp_path, stage):
    def script(accelerator):
        model, loader = Single(), DataLoader(Single.data(8), 4)
        optimizer = optim.Adam(model.parameters(), 0.01)
        fit(Plain(), model, loader, optimizer=optimizer)
        accelerator.prepare(model, optimizer)
        model.load_state_dict(weights) if isinstance(accelerator, Plain) else accelerator.load_model(model, tmp_path)
        return dict(fit(accelerator, model, loader, optimizer=optimizer))

    weights = Single().state_dict()
    on(1, lambda accelerator: accelerator.save_model(Single(), tmp_path))
    assert_all_close(on(2, script, deepspeed=STAGES[stage]), expected(script), 1e-5)


JSON = """{
  // as transformers' own examples are
  "bf16": {"enabled": "auto"},
  "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": [0.9, 0.999], "weight_decay": "auto"}},
  "scheduler": {"type": "WarmupLR", "params": {
    "warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": 4, "warmup_type": "linear"}},
  "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto", "offload_optimizer": {"device": "none"}},
  "gradient_accumulation_steps": 2, "gradient_clipping": 0.5, "flops_profiler": {"enabled": false},
  "train_batch_size": 8, "train_micro_batch_size_per_gpu": "auto",
}"""


def test_a_launch_with_the_users_own_files(tmp_path):
    (tmp_path / "ds.json").write_text(JSON, "utf-8-sig")
    section = {"deepspeed_config_file": str(tmp_path / "ds.json"), "zero3_init_flag": True}
    (tmp_path / "a.json").write_text(json.dumps({"distributed_type": "DEEPSPEED", "deepspeed_config": section}))
    script = """
        import sys, torch
        from layouts import Llama
        from paceline import Accelerator
        from support import fit
        model, accelerator = Llama().float(), Accelerator()
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3)
        fit(accelerator, model, torch.utils.data.DataLoader(Llama.data(24), 4), Llama.loss, optimizer)
        accelerator.save_model(model, sys.argv[1])
    """
    prologue = f"import sys; sys.path.append({str(Path(__file__).parent)!r})"
    path = write_script(tmp_path, f"\n        {prologue}{script}")
    result = launch("--config_file", tmp_path / "a.json", "--cpu", "--no-quiet", "-n", 2, path, tmp_path / "out")
    assert result.returncode == 0 and "DeepSpeed ZeRO-3" in result.stderr, result.stderr

    model = Llama().float()
    optimizer = optim.AdamW(model.parameters(), eps=1e-3)
    for step, batch in enumerate([*DataLoader(Llama.data(24), 8)] * 2):
        optimizer.param_groups[0]["lr"] = 0.01 * min(max(step - 1, 0) / 4, 1)
        Llama.loss(model, *batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    assert_all_close([load_file(tmp_path / "out/model.safetensors")], dict(model.state_dict()), 1e-5)


def doing(*steps, make=Single, kind=optim.AdamW):
    def script(accelerator):
        model = make()
        model, optimizer, loader = accelerator.prepare(model, kind(model.parameters()), DataLoader(Single.data(8), 4))
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(Single.loss(model, *inputs))
                for step in steps:
                    step(accelerator, model, optimizer)

    return script


def clip(accelerator, model, _):
    accelerator.clip_grad_norm_(model.parameters(), 1.0)


def step(*objects):
    objects[2].step()


def with_spare():
    model = Single()
    model.spare = nn.Linear(2, 2)
    return model


class Branching(Single):
    def forward(self, x):
        return self.head(self.blocks[torch.distributed.get_rank()](self.stem(x)))


@pytest.mark.parametrize(
    ("script", "options", "phrase"),
    [
        (doing(step, make=with_spare), {}, "spare.weight has no gradient"),
        (doing(step, make=Branching), {}, "which parameters were used"),
        (doing(make=Tower), {}, "torch.float64"),
        (doing(kind=optim.Adafactor), {}, "Adafactor"),
        (doing(clip), {}, "cannot be skipped"),
        (doing(clip, lambda a, m, o: o.param_groups[0].update(lr=1), step), {}, "set the learning rate before"),
        (doing(lambda a, m, o: o.zero_grad()), {}, "cannot drop gradients"),
        (doing(lambda a, m, o: a.clip_grad_norm_(m.head.parameters(), 1)), {}, "all of the optimizer's"),
        (doing(lambda a, m, o: a.clip_grad_value_(m.parameters(), 1)), {}, "only by the norm"),
        (doing(step, lambda a, m, o: m.head.requires_grad_(False)), {}, "cannot freeze"),
        (doing(lambda a, m, o: m.zero_grad()), {}, "cannot drop gradients"),
        (doing(lambda a, m, o: nn.utils.clip_grad_norm_(m.parameters(), 1)), {}, "accelerator.clip_grad_norm_"),
        (doing(step, lambda a, m, o: m.head.bias.data.zero_()), {}, "head.bias has been changed"),
        (doing(step, lambda a, m, o: nn.init.zeros_(m.head.bias)), {"deepspeed": STAGES["3"]}, "has been changed"),
        (doing(step, lambda a, m, o: o.state.clear()), {}, "holds this optimizer's state"),
        (doing(step, lambda a, m, o: copy.deepcopy(m)), {}, "Copy it before prepare"),
        (doing(make=Branching), {"deepspeed": STAGES["3"]}, "which modules ran"),
        (doing(step, lambda a, m, o: o.state_dict()), {}, "save_state"),
        (doing(step, lambda a, m, o: m.load_state_dict(Single().state_dict())), {}, "load_model"),
        (doing(step, lambda a, m, o: a.prepare(optim.SGD(m.parameters()))), {}, "one optimizer"),
        (
            doing(step, lambda a, m, o: torch.save(m.head.state_dict(), "/dev/null")),
            {"deepspeed": STAGES["3"]},
            "spread",
        ),
        (doing(step, lambda a, m, o: a.save_state("unused")), {"gradient_accumulation_steps": 2}, "sync_gradients"),
        (
            doing(lambda a, m, o: a.backward(m(torch.ones(2, 4)).mean())),
            {"gradient_accumulation_steps": 2},
            "one loss for each micro-batch",
        ),
        (doing(), {"parallelism": Parallelism(shard=2)}, "splits the model"),
        (doing(), {"deepspeed": DeepSpeed(**OFFLOAD)}, "Set zero_stage too"),
        (doing(), {"deepspeed": DeepSpeed(zero_stage=2, offload_param_device="cpu")}, "stage 3"),
        (doing(), {"deepspeed": DeepSpeed(config="absent.json")}, "Cannot read"),
    ],
)
def test_what_deepspeed_cannot_do_exactly_is_refused(script, options, phrase):
    assert_refused(2, script, phrase, **{"deepspeed": STAGES["2"]} | options)


@pytest.mark.parametrize(
    ("config", "phrase"),
    [
        ({"gradient_cliping": 1}, "Did you mean"),
        ({"zero_optimization": {"stage": 1}}, "The argument zero_stage sets it to 2"),
        ({"zero_optimization": {"zero_quantized_gradients": True}}, "depends on the number of processes"),
        ({"zero_optimization": {"overlap": True}}, "DeepSpeed refused its settings"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "must be one of none, cpu"),
        ({"zero_optimization": {"offload_optimizer": {"device": "cpu", "ratio": 0.3}}}, "save_state cannot read"),
        ({"train_micro_batch_size_per_gpu": 4}, "the loader makes it 2"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.5}}}, "has lr 0.5"),
        ({"optimizer": {"type": "Adam", "params": {"adam_w_mode": False}}}, "the script has AdamW"),
        ({"optimizer": {"type": "Adam", "params": {"weight_decy": 1}}}, "has weight_decy 1"),
        ({"communication_data_type": "bf16"}, "would round"),
        ({"optimizer": {"type": "Lamb"}}, "the script has AdamW"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}}}, "Write the number"),
        ({"bf16": True}, "must be a JSON object"),
    ],
)
def test_json_that_cannot_be_honoured(config, phrase):
    assert_refused(2, doing(step), phrase, deepspeed=DeepSpeed(zero_stage=2, config=config))


def test_keys_that_only_choose_a_method_and_open_mpis_local_rank(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "1")
    config = {"zero_optimization": {"stage": 1, "overlap_comm": True, "compute_grad_norm": False}}
    assert_all_close(on(2, train, Single, deepspeed=DeepSpeed(config=config)), expected(train, Single), 1e-5)


KEYS = st.sampled_from([*deepspeed._KEYS, "stage", "enabled", "device", "offload_optimizer", "offload_param"])
ANY_JSON = st.recursive(
    st.sampled_from([None, True, False, 0, 1, 2, -1.5, "auto", "cpu", "", []]),
    lambda inner: st.dictionaries(KEYS, inner),
)


@settings(max_examples=300)
@given(
    ANY_JSON.map(json.dumps)
    | ANY_JSON.map(lambda zero: json.dumps({"zero_optimization": zero}))
    | st.text("{}[]:,\"a1/*'\n ")
)
def test_any_json_gives_settings_or_a_paceline_error(tmp_path_factory, text):
    (path := tmp_path_factory.getbasetemp() / "ds.json").write_text(text)
    with suppress(PacelineError):
        config, content = deepspeed.adopt(resolve({"deepspeed_config_file": path, "zero_stage": 2}), None)
        assert deepspeed.for_engine(content, config, 8, 100)["zero_optimization"]["stage"] == 2
