"""What does not fit a layout is refused, and what torch alone would get wrong in silence is right."""

import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from layouts import LAYOUTS, Block, Llama, Tower, expected, in_layout, train
from support import assert_all_close, assert_refused, errors, fit, on
from torch import nn, optim
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from paceline import Accelerator, PacelineError, Parallelism, set_seed
from paceline.testing import run

SHARD = Parallelism(shard=2)


@pytest.mark.parametrize(
    ("parallelism", "phrase"),
    [
        (Parallelism(shard=2, tensor=2), "shard 2 x tensor 2 takes a multiple of 4 processes, but the job has 2"),
        (Parallelism(replicate=3), "replicate 3 takes 3 processes, but the job has 2"),
        (Parallelism(shard=0), "The argument shard is 0"),
        (Parallelism(cpu_offload=True), "Set shard too"),
        ({"shard": 2}, "such as Parallelism(shard=2)"),
    ],
)
def test_layout_that_does_not_fit_the_job(parallelism, phrase):
    with pytest.raises(PacelineError) as caught:
        run(lambda: Accelerator(parallelism=parallelism), 2)
    assert phrase in str(caught.value)


@pytest.mark.parametrize(
    ("make", "options", "phrase"),
    [
        (Tower, {"tensor": 2}, "needs a plan"),
        (Tower, {"tensor": 2, "tensor_plan": {"stem": "colwise"}}, "tensor is 2, but stem has 5 outputs"),
        (Tower, {"tensor": 2, "tensor_plan": {"haed": "colwise"}}, "Did you mean head?"),
        (Tower, {"tensor": 2, "tensor_plan": {"head": "columns"}}, "Use one of colwise"),
        (Tower, {"tensor": 2, "tensor_plan": {"blocks.0": "colwise"}}, "not a plain Linear"),
        (partial(Llama, num_key_value_heads=1), {"tensor": 2}, "num_key_value_heads is 1"),
        (Tower, {"shard": 2, "blocks": "Blok"}, "Did you mean Block?"),
        (lambda: torch.compile(Tower()), {"shard": 2, "blocks": Block}, "compiled model cannot be split"),
    ],
)
def test_layout_that_does_not_fit_the_model(make, options, phrase):
    assert_refused(2, lambda accelerator: accelerator.prepare(make()), phrase, parallelism=Parallelism(**options))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("layout", ["shard", "tensor"])
def test_a_forward_on_one_process_is_refused(layout, transport):
    def script(accelerator):
        model = accelerator.prepare(Tower())
        if accelerator.is_main_process:
            model(torch.ones(1, 4).double())
        accelerator.wait_for_everyone()

    parallelism = Parallelism(**LAYOUTS[layout][1], tensor_plan=Tower.PLAN)
    assert_refused(2, script, "process 1: wait_for_everyone", parallelism=parallelism, transport=transport)


def test_processes_in_different_blocks_of_one_size_are_refused():
    def script(accelerator):
        model = accelerator.prepare(Tower())
        del model.blocks[accelerator.process_index]
        model(torch.ones(1, 4).double())

    assert_refused(2, script, "weights of blocks.0", "weights of blocks.1", parallelism=SHARD)


def test_different_inputs_to_one_tensor_parallel_model_are_refused():
    def script(accelerator):
        accelerator.prepare(Tower())(torch.ones(1, 4).double() * accelerator.process_index)

    assert_refused(2, script, "the model's input", parallelism=Parallelism(tensor=2, tensor_plan=Tower.PLAN))


@pytest.mark.parametrize("use", [lambda weight: weight, lambda weight: weight.full_tensor()])
def test_a_penalty_on_sharded_weights_is_refused(use):
    def script(accelerator):
        model = accelerator.prepare(Tower())
        accelerator.backward(model(torch.ones(1, 4).double()).mean() + use(model.stem.weight).square().sum())

    assert all("weight_decay" in message for message in errors(2, script, parallelism=SHARD))


def penalises_the_gradient(accelerator, model, x):
    torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)


def changes_a_weight_in_its_forward(accelerator, model, x):
    model.stem.register_forward_pre_hook(lambda layer, _: layer.weight.data.clamp_(0) is None or None)
    model(x)


def hooks_a_shard(accelerator, model, x):
    model.stem.weight.register_hook(torch.zeros_like)
    accelerator.backward(model(x).mean())


def goes_round_the_output(accelerator, model, x):
    features = []
    model.stem.register_forward_hook(lambda _, __, output: features.append(output))
    model(x)
    accelerator.backward(features[0].mean())


@pytest.mark.parametrize(
    ("layout", "act", "phrase"),
    [
        ("shard", penalises_the_gradient, "create_graph=True"),
        ("tensor", penalises_the_gradient, "create_graph=True"),
        ("shard", changes_a_weight_in_its_forward, "changes its own weights"),
        ("shard", hooks_a_shard, "stem.weight has a hook"),
        ("shard", goes_round_the_output, "from what its forward returns"),
        ("shard", lambda it, model, x: it.backward(model(x).mean(), inputs=[model.stem.bias]), "inputs=..."),
        ("tensor", lambda _, model, __: model.head.weight.norm().item(), "full_tensor()"),
        ("shard", lambda it, model, _: it.mean(model.head.weight.norm()), "full_tensor()"),
        ("shard", lambda it, model, _: it.gather(model.head.weight), "full_tensor()"),
    ],
)
def test_what_a_split_model_cannot_do(layout, act, phrase):
    def script(accelerator):
        act(accelerator, accelerator.prepare(Tower()), torch.ones(1, 4).double())

    assert_refused(2, script, phrase, parallelism=Parallelism(**LAYOUTS[layout][1], tensor_plan=Tower.PLAN))


class Policy(Tower):
    def __init__(self, returns):
        super().__init__()
        self.spread, self.returns = nn.Parameter(torch.ones(3).double()), returns

    def forward(self, x):
        return self.returns(super().forward(x), self.spread)


@pytest.mark.parametrize(
    ("returns", "loss"),
    [
        (lambda mean, spread: (mean, spread), lambda output, y: (output[0] * output[1] - y).square().mean()),
        (lambda mean, spread: SimpleNamespace(it=mean * spread), lambda output, y: (output.it - y).square().mean()),
        (lambda mean, spread: torch.distributions.Normal(mean, spread.exp()), lambda it, y: -it.log_prob(y).mean()),
    ],
)
def test_a_sharded_model_may_return_a_weight_or_any_object(returns, loss):
    def script(accelerator):
        return train(accelerator, Tower, Policy(returns), loss_of=lambda model, x, y: loss(model(x), y))

    assert_all_close(in_layout("shard", script), expected(script))


def by_parts(model, x):
    for part in (model.stem, *model.blocks, model.head):
        x = part(x)
    return x


@pytest.mark.parametrize("layout", ["shard", "shard x tensor"])
def test_parts_of_a_sharded_model_may_be_called_from_outside(layout):
    def loss_of(model, x, y):
        return (by_parts(model, x) + model(x) - y).square().mean()

    def script(accelerator):
        trained = train(accelerator, Tower, model := Tower(), loss_of=loss_of)
        with torch.no_grad():
            return trained, by_parts(model, torch.ones(1, 4).double())

    assert_all_close(in_layout(layout, script), expected(script))


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_part_may_be_recomputed_and_first_run_in_inference_mode(is_reentrant):
    def loss_of(model, x, y):
        output = checkpoint(lambda hidden: model.head(hidden).tanh(), model.stem(x), use_reentrant=is_reentrant)
        return (output - y).square().mean()

    def script(accelerator):
        model = accelerator.prepare(Tower())
        with torch.inference_mode():
            model(torch.ones(1, 4).double())
        return train(accelerator, Tower, model, loss_of=loss_of)

    assert_all_close(in_layout("shard", script), expected(script))


class Penalised(Tower):
    def forward(self, x, y):
        weight = self.stem.weight
        return (super().forward(x) - y).square().mean() + 0.1 * weight.square().sum() + 0.1 * weight.norm()


def test_a_penalty_inside_a_sharded_models_forward_counts_once():
    def script(accelerator):
        return train(accelerator, Tower, Penalised(), loss_of=lambda model, x, y: model(x, y))

    assert_all_close(in_layout("shard", script), expected(script))


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_sum_over_samples_through_one_sharded_square_matrix_is_no_penalty(needs_gradient):
    def script(accelerator):
        def loss_of(model, x, y):
            return model(x.requires_grad_(needs_gradient)).square().sum()

        torch.manual_seed(0)
        return fit(accelerator, nn.Linear(4, 4, bias=False).double(), DataLoader(Tower.data(8), 8), loss_of)

    assert_all_close(in_layout("shard", script), expected(script))


def test_a_sharded_encoder_decoder_generates():
    def script(accelerator):
        from transformers import T5Config, T5ForConditionalGeneration

        torch.manual_seed(0)
        config = T5Config(vocab_size=9, d_model=8, d_kv=4, d_ff=8, num_layers=2, num_heads=2, decoder_start_token_id=0)
        model = accelerator.prepare(T5ForConditionalGeneration(config).double().eval())
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(torch.tensor([[2, 3, 4]]), **options).logits

    assert_all_close(in_layout("shard", script), expected(script))


def test_a_model_that_stays_whole_takes_a_gradient_penalty():
    def script(accelerator):
        maker, critic = Tower(), nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).double()
        accelerator.prepare_model(critic, shard=False)
        assert {type(each) for each in critic.parameters()} == {nn.Parameter}

        def loss_of(model, x, y):
            (slope,) = torch.autograd.grad(critic(y.requires_grad_()).sum(), y, create_graph=True)
            return critic(model(x)).mean() + slope.square().sum(1).mean()

        def optimizer(parameters):
            return optim.SGD([*parameters, *critic.parameters()], 0.1)

        return train(accelerator, Tower, maker, make_optimizer=optimizer, loss_of=loss_of), critic.state_dict()

    assert_all_close(in_layout("shard", script), expected(script))
    assert_refused(2, script, "cannot be combined", parallelism=Parallelism(pipeline=2))
    assert_refused(2, lambda a: a.prepare_model(a.prepare(Tower()), shard=False), "first", parallelism=SHARD)


class Assigning(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for each in self.param_groups[0]["params"]:
            each.data = each.data - 0.1 * each.grad.data


@pytest.mark.parametrize("layout", ["shard", "tensor"])
@pytest.mark.skipif(torch.__version__ < "2.11", reason="this torch is refused other projects' optimizers")
def test_an_optimizer_may_assign_to_data(layout):
    script = partial(train, kind=Tower, make_optimizer=Assigning)
    assert_all_close(in_layout(layout, script), expected(script))


class Noisy(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, features):
        noise = random.random() + torch.rand((), generator=self.generator) + self.training
        return (super().forward(sum(features)) * noise).tanh()


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Noisy() for _ in range(3))

    def forward(self, x):
        features = [x]
        for block in self.blocks:
            features.append(block(features))
        return features[-1]


def test_recomputation_has_the_arguments_modes_and_draws_of_the_first_run():
    def script(accelerator):
        set_seed(0)
        model = accelerator.prepare(Dense())
        loss = model(torch.ones(2)).sum()
        model.eval()
        accelerator.backward(loss)
        return [each.grad for each in model.parameters()], model(torch.ones(2)).detach()

    assert_all_close(on(1, script, activation_checkpointing=True), on(1, script)[0], 0)
