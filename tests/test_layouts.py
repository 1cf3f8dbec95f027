"""Sharded and tensor-parallel models train as plain PyTorch does."""

from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from layouts import LAYOUTS, Llama, Tower, expected, in_layout, train
from support import Plain, assert_all_close, fit, ids, on, regression_data, squared_error
from torch import nn, optim
from torch.utils.data import DataLoader, TensorDataset

from paceline import PacelineError, Parallelism
from paceline.config import internals
from paceline.config.parallelism import Degrees, fit_degrees
from paceline.config.settings import Config
from paceline.parallel.blocks import find_blocks
from paceline.tensors import sharded
from paceline.tuning import matmul

EVERY_LAYOUT = pytest.mark.parametrize("layout", LAYOUTS)
SHARD = Parallelism(shard=2)


IS_OLD = torch.__version__ < "2.11"


class TrustRatio(optim.Optimizer):
    """An update that depends on the norms of whole tensors, as in LARS."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            speed = self.state[each].setdefault("speed", torch.zeros_like(each)).mul_(0.5).add_(each.grad)
            each.sub_(speed * ((each.norm() + 1) / speed.norm()), alpha=self.defaults["lr"])


@EVERY_LAYOUT
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(("kind", "tolerance"), [(Tower, 1e-12), (Llama, 2e-6)])
@pytest.mark.sampled
def test_matches_plain_pytorch(layout, window, kind, tolerance):
    results = in_layout(layout, train, kind, None, 6 // window, plan=kind.PLAN, gradient_accumulation_steps=window)
    assert_all_close(results, expected(train, kind), tolerance)


@pytest.mark.parametrize("layout", ["shard", "shard x tensor"])
@pytest.mark.parametrize("options", [{"tie_word_embeddings": True}, {"family": "Qwen3"}])
@pytest.mark.sampled
def test_tied_embeddings_and_norms_between_split_layers(layout, options):
    def script(accelerator):
        return train(accelerator, Llama, Llama(**options))

    assert_all_close(in_layout(layout, script, plan=None), expected(script), 2e-6)


@EVERY_LAYOUT
def test_each_process_has_only_its_part_and_the_model_keeps_its_names(layout):
    def script(accelerator):
        model = Llama(vocab_size=20)
        names, whole = list(model.state_dict()), model.model.layers[0].mlp.up_proj.weight
        assert accelerator.prepare(model) is model
        model(torch.ones(1, 3).long())
        assert list(model.state_dict()) == names and type(model).__name__ == "LlamaForCausalLM"
        part = model.model.layers[0].mlp.up_proj.weight
        whole.requires_grad_(False)  # the old object stands for the new one
        assert not part.requires_grad
        return sharded.local(part).untyped_storage().nbytes() / 8 / whole.numel()

    degrees = LAYOUTS[layout][1]
    parts = degrees.get("shard", 1) * degrees.get("tensor", 1)
    assert in_layout(layout, script, plan=None) == pytest.approx([1 / parts] * LAYOUTS[layout][0], rel=0.1)


@pytest.mark.parametrize("layout", ["shard", "shard x tensor"])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adagrad, optim.RMSprop, optim.NAdam, TrustRatio])
@pytest.mark.sampled
def test_optimizers(layout, kind):
    script = partial(train, kind=Tower, make_optimizer=partial(kind, lr=0.01))
    with pytest.raises(PacelineError, match="upgrade torch") if kind is TrustRatio and IS_OLD else nullcontext():
        assert_all_close(in_layout(layout, script), expected(script), 1e-9)


@pytest.mark.parametrize("norm_type", [1, torch.inf])
def test_other_norms(norm_type):
    script = partial(train, kind=Tower, norm_type=norm_type)
    assert_all_close(in_layout("replicate x shard", script), expected(script))


@pytest.mark.parametrize("layout", ["shard", "replicate x tensor"])
def test_batchnorm_and_a_loss_of_several_terms(layout):
    def loss_of(model, x, y):
        output = model(x)
        labels = y.argmax(1).masked_fill(x[:, 0] > 0.9, -100)
        return F.cross_entropy(output, labels, label_smoothing=0.1) + 0.01 * output.square().sum()

    def script(accelerator):
        return train(accelerator, Tower, Tower(lambda: [nn.BatchNorm1d(5)]), batch=7, loss_of=loss_of)

    assert_all_close(in_layout(layout, script), expected(script))


class Experts(nn.Module):
    """Two experts of one size in each block, of which a process may use either, both or, as filler, the wrong one."""

    def __init__(self):
        super().__init__()
        self.experts, self.idle = nn.ModuleList(nn.Linear(4, 4) for _ in range(2)), nn.Linear(4, 4)

    def forward(self, x):
        return torch.stack([row + self.experts[int(row[0] > 0)](row) for row in x])


class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(Experts(), nn.ReLU(inplace=True), Experts(), nn.Linear(4, 3)).double()
        self.body[3].bias.requires_grad_(False)

    def forward(self, x, y):
        output = self.body(x)
        return 0.5 * (F.cross_entropy(output, y.argmax(1).masked_fill(x[:, 0] > 2.5, -100)) + output.square().sum())


@pytest.mark.parametrize("window", [1, 2])
def test_unused_and_frozen_parameters_in_a_model_that_returns_its_loss(window):
    def script(accelerator, batch):
        optimizer = partial(torch.optim.SGD, lr=0.01, momentum=0.5, weight_decay=0.1)
        return train(accelerator, Tower, OwnLoss(), batch, optimizer, lambda model, x, y: model(x, y) * 1)

    with_count = partial(script, batch=4 // window)
    results = on(2, with_count, parallelism=SHARD, gradient_accumulation_steps=window)
    assert_all_close(results, expected(script, 4))


def test_two_models_and_optimizers_prepared_later():
    def script(accelerator):
        maker, judge = Tower(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        makes = torch.optim.Adam(maker.parameters(), 0.01)
        maker, judge, loader = accelerator.prepare(maker, judge, DataLoader(regression_data(13), 4))
        makes, judges = accelerator.prepare(makes, torch.optim.SGD(judge.parameters(), 0.1))
        for x, y in loader:
            judges.zero_grad(set_to_none=False)
            accelerator.backward(F.softplus(-judge(y)).mean())
            accelerator.backward(F.softplus(judge(maker(x).detach())).mean())
            accelerator.clip_grad_value_(judge.parameters(), 0.1)
            judges.step()
            maker.zero_grad()
            accelerator.backward(F.softplus(-judge(maker(x))).mean())
            makes.step()
        return [accelerator.get_state_dict(each) for each in (maker, judge)]

    for layout in ("shard", "shard x tensor"):
        assert_all_close(in_layout(layout, script), expected(script), 1e-10)


@EVERY_LAYOUT
def test_results_are_gathered_once_each(layout):
    def script(accelerator):
        model, loader = accelerator.prepare(Tower(), DataLoader(regression_data(9), 4))
        with torch.no_grad():
            outputs = [(accelerator.gather_for_metrics(model(x)), accelerator.mean(y.mean())) for x, y in loader]
        return outputs, accelerator.gather_for_metrics(torch.cat([model(x).detach() for x, _ in loader]))

    assert_all_close(in_layout(layout, script), expected(script))


def test_processes_with_one_share_draw_alike():
    def script(accelerator):
        return [(batch.tolist(), torch.rand(()).item()) for batch in accelerator.prepare(ids(8, 4, shuffle=True))]

    first, second, third, fourth = in_layout("replicate x tensor", script)
    assert first == second and third == fourth
    assert all(not set(one[0]) & set(other[0]) and one[1] != other[1] for one, other in zip(first, third, strict=True))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_keeps_fp32_shards_and_gives_the_bits_of_a_replicated_model(precision):
    def script(accelerator):
        model = Tower().float()
        return train(accelerator, Tower, model, loss_of=lambda model, x, y: squared_error(model, x.float(), y.float()))

    results = on(2, script, parallelism=SHARD, mixed_precision=precision)
    assert results[0][0]["stem.weight"].dtype == torch.float32
    assert_all_close(results, on(2, script, mixed_precision=precision)[0], 1e-2 if precision == "fp16" else 1e-5)


def test_autocast_keeps_no_copy_of_the_weights():
    def script(accelerator):
        model = accelerator.prepare(nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(8))))
        with torch.profiler.profile(profile_memory=True) as profile:
            output = model(torch.ones(1, 1024))
        accelerator.backward(output.mean())
        return sum(event.self_cpu_memory_usage for event in profile.events()) / (8 * 2 * 1024**2)

    assert (
        max(on(2, script, mixed_precision="bf16", parallelism=SHARD)) < 0.6 < min(on(2, script, mixed_precision="bf16"))
    )


@pytest.mark.parametrize("degrees", [{}, {"shard": 2, "cpu_offload": True}])
@pytest.mark.parametrize("kind", [Tower, Llama])
def test_activation_checkpointing_runs_blocks_twice_and_changes_nothing(kind, degrees):
    def script(accelerator):
        middle = lambda: [nn.Dropout(0.3), nn.BatchNorm1d(5), nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5))]  # noqa: E731
        model = Tower(middle) if kind is Tower else Llama(attention_dropout=0.3)
        runs = []
        (model.blocks[0].up if kind is Tower else model.model.layers[0].mlp).register_forward_pre_hook(
            lambda *_: runs.append(1)
        )
        return train(accelerator, kind, model, batch=7), len(runs)

    plain, again = (
        on(2, script, parallelism=Parallelism(**degrees), activation_checkpointing=it) for it in (False, True)
    )
    assert_all_close([result for result, _ in again], plain[0][0], 0)
    assert (plain[0][1], again[0][1]) == (8, 16)


@pytest.mark.parametrize("layout", ["shard", "tensor", "shard x tensor"])
def test_layers_that_are_large_enough_for_onednn(layout):
    """It is forced on, so that the test means the same on any CPU."""

    def script(accelerator):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(inplace=True), nn.Linear(512, 256), nn.Linear(256, 257))
        loader = DataLoader(TensorDataset(torch.randn(8, 64, 256), torch.randn(8, 64, 257)), 4)
        with (
            mock.patch.object(matmul, "onednn_is_faster", return_value=True),
            mock.patch.object(internals, "onednn_linear", side_effect=internals.onednn_linear) as product,
        ):
            weights = fit(accelerator, model, loader, optimizer=optim.SGD(model.parameters(), 1))
        assert product.call_count == (0 if isinstance(accelerator, Plain) else 4 * 8)
        return weights

    plan = {"0": "colwise", "2": "rowwise", "3": "colwise_gather_output"}
    assert_all_close(in_layout(layout, script, plan=plan), expected(script), 1e-5)


@pytest.mark.parametrize("degrees", [{"context": 2}, {"shard": 2}])
def test_activation_checkpointing_keeps_less_under_other_patches(degrees):
    def script(accelerator):
        model, kept = accelerator.prepare(Llama()), []
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(1) or each.detach(), lambda each: each):
            model(torch.arange(8)[None])
        return len(kept)

    options = {"parallelism": Parallelism(**degrees), "compile": "shard" in degrees and "eager"}
    assert on(2, script, activation_checkpointing=True, **options)[0] < on(2, script, **options)[0] / 3


@pytest.mark.parametrize("layout", ["shard", "shard x tensor"])
def test_initialising_after_prepare(layout):
    def script(accelerator):
        model = accelerator.prepare(Tower())
        torch.manual_seed(1)
        model.blocks[0].up.reset_parameters()
        nn.init.trunc_normal_(model.blocks[1].down.weight)
        model.head.weight.data.normal_(0, 0.1)
        return dict(accelerator.get_state_dict(model))

    assert_all_close(in_layout(layout, script), expected(script))


def test_a_plan_of_torchs_own_styles():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    assert_all_close(in_layout("tensor", train, Tower, plan=plan), expected(train, Tower))


def test_generation_with_prompts_that_end_apart():
    def script(accelerator):
        model, loader = accelerator.prepare(Llama(eos_token_id=[3, 5, 7]).eval(), DataLoader(Llama.data(4), 2))
        rows = [
            model.generate(tokens + 0, attention_mask=torch.ones_like(tokens), max_new_tokens=9) for tokens, _ in loader
        ]
        return [accelerator.gather_for_metrics(F.pad(each, (0, 16 - each.shape[1]))) for each in rows]

    for layout in ("shard", "tensor"):
        assert_all_close(in_layout(layout, script, plan=None), expected(script), 0)


def test_which_modules_are_blocks():
    assert list(find_blocks(Llama(), ())) == ["model.layers.0", "model.layers.1"]
    assert list(find_blocks(Tower(), ())) == ["blocks.0", "blocks.1", "blocks.2"]
    assert list(find_blocks(Tower(), ["blocks.1.*", "head"])) == [
        "head",
        "blocks.1.norm",
        "blocks.1.up",
        "blocks.1.down",
    ]
    assert list(find_blocks(nn.Sequential(nn.Linear(1, 1), nn.ReLU(), nn.Conv1d(1, 1, 1)), ())) == []


@given(*[st.integers(1, 4)] * 3)
def test_teams_divide_the_job(replicate, shard, tensor):
    degrees = fit_degrees(size := replicate * shard * tensor, size, Config(shard=shard, tensor=tensor))
    assert (
        degrees
        == Degrees(1, replicate, shard, 1, tensor)
        == fit_degrees(size, shard * tensor, Config(shard="machine", tensor=tensor))
    )
    for data in degrees.teams("replicate", "shard"):
        assert [rank // tensor for rank in data] == list(range(replicate * shard))
        assert all(len(set(data) & set(peers)) == 1 for peers in degrees.teams("tensor"))
