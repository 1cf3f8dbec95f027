"""Pipelines train and infer as plain PyTorch does, and refuse what they cannot."""

import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from layouts import WITH_PIPELINE, Block, Llama, Tower, expected, in_layout, train
from support import assert_all_close, assert_refused, on, squared_error
from torch import nn, optim
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, TensorDataset

from paceline import Parallelism
from paceline.parallel.pipeline.plans import Action, actions, first_blocks
from paceline.tensors.elsewhere import is_elsewhere

PIPELINE = Parallelism(pipeline=2)
SCHEDULES = ["1f1b", "gpipe", "interleaved"]


class Spy(nn.Module):
    def __init__(self, note):
        super().__init__()
        self.note = note

    def forward(self, x):
        self.note(x)
        return F.silu(x)


def deep(kind):
    return Tower(depth=4) if kind is Tower else Llama(num_hidden_layers=4)


@pytest.mark.parametrize("layout", WITH_PIPELINE)
@pytest.mark.parametrize(("window", "schedule"), [(1, "1f1b"), (2, "gpipe"), (2, "interleaved")])
@pytest.mark.parametrize(("kind", "tolerance"), [(Tower, 1e-12), (Llama, 2e-6)])
@pytest.mark.sampled
def test_matches_plain_pytorch(layout, window, schedule, kind, tolerance):
    def script(accelerator, batch):
        return train(accelerator, kind, deep(kind), batch)

    details = {"schedule": schedule, "micro_batches": 4}
    results = in_layout(
        layout, script, 6 // window, plan=kind.PLAN, details=details, gradient_accumulation_steps=window
    )
    assert_all_close(results, expected(script, 6), tolerance)


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_with_context(schedule):
    def script(accelerator):
        model, lengths = deep(Llama), set()
        for layer in model.model.layers:
            layer.mlp.act_fn = Spy(lambda x: lengths.add(x.shape[1] * torch.is_grad_enabled()))
        return train(accelerator, Llama, model), max(lengths)

    results, lengths = zip(
        *in_layout("pipeline x context", script, plan=None, details={"schedule": schedule}), strict=True
    )
    assert_all_close(results, expected(script)[0], 2e-6)
    assert lengths == (4, 3, 4, 3)


@pytest.mark.parametrize("layout", ["pipeline", "pipeline x shard"])
@pytest.mark.parametrize("options", [{"tie_word_embeddings": True}, {"family": "Qwen3"}])
def test_tied_embeddings_and_recomputation(layout, options):
    def script(accelerator):
        return train(accelerator, Llama, Llama(**options), make_optimizer=partial(optim.Adagrad, eps=1e-2))

    assert_all_close(in_layout(layout, script, plan=None, activation_checkpointing=True), expected(script), 2e-6)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_the_older_weight_norm():
    def script(accelerator):
        return train(accelerator, Tower, Tower(lambda: [nn.utils.weight_norm(nn.Linear(5, 5))]))

    assert_all_close(in_layout("pipeline", script), expected(script))


def test_a_models_own_checkpointing():
    def script(accelerator):
        model = Llama()
        model.gradient_checkpointing_enable()
        return train(accelerator, Llama, model)

    assert_all_close(in_layout("pipeline", script, plan=None), expected(script), 2e-6)


@pytest.mark.parametrize("layout", ["pipeline", "pipeline x shard"])
@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.sampled
def test_a_loss_of_terms_with_unrelated_counts(layout, window):
    def loss_of(model, x, y):
        output = model(x)
        labels = y.argmax(1).masked_fill(x[:, 0] > 0.9, -100)
        return F.cross_entropy(output, labels, label_smoothing=0.1) + 0.01 * output.square().sum() + output.mean()

    results = in_layout(
        layout, partial(train, loss_of=loss_of), Tower, None, 8 // window, gradient_accumulation_steps=window
    )
    assert_all_close(results, expected(partial(train, loss_of=loss_of), Tower, None, 8))


@pytest.mark.parametrize("processes", [3, 4])
def test_longer_pipelines_hold_only_their_own_blocks(processes):
    def script(accelerator):
        model = Llama(num_hidden_layers=8)
        result = train(accelerator, Llama, model)
        return result, [name for name, each in model.named_parameters() if not is_elsewhere(each)]

    results, held = zip(*on(processes, script, parallelism=Parallelism(pipeline=processes)), strict=True)
    assert_all_close(results, expected(script)[0], 1e-5)
    assert sorted(name for each in held for name in each) == sorted(
        [*results[0][0], *["model.norm.weight"] * (processes - 1)]
    )
    assert "model.embed_tokens.weight" in held[0] and "lm_head.weight" in held[-1]


class Conditioned(nn.Module):
    """Its residuals are added outside the blocks, and each block also gets a value that is made before them."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.mood = nn.Linear(4, 3), nn.Linear(4, 3)
        self.first, self.second, self.third = (nn.Bilinear(3, 3, 3) for _ in range(3))
        self.third.bias = self.first.bias
        self.double()

    def forward(self, x):
        hidden, mood = self.stem(x), self.mood(x)
        for block in (self.first, self.second, self.third):
            hidden = hidden + block(hidden, mood).tanh() * hidden.new_ones(3)
        return hidden


@pytest.mark.parametrize("point", ["second", "third"])
def test_named_split_points(point):
    def script(accelerator):
        model = Conditioned()
        return train(accelerator, Tower, model), is_elsewhere(model.second.weight)

    details = {"split_points": point, "blocks": nn.Bilinear}
    results, lacks = zip(*in_layout("pipeline", script, details=details), strict=True)
    assert_all_close(results, expected(script)[0])
    assert lacks == (point == "second", point == "third")


def test_a_split_point_among_layers_that_do_not_repeat():
    def script(accelerator):
        torch.manual_seed(0)
        layers = [nn.Linear(4, 5), nn.ReLU(inplace=True), Block(), nn.LayerNorm(5), nn.Linear(5, 3)]
        return train(accelerator, Tower, nn.Sequential(*layers).double())

    assert_all_close(in_layout("pipeline", script, details={"split_points": "1"}), expected(script))


@pytest.mark.parametrize("layout", ["pipeline x replicate", "pipeline x shard"])
def test_results_and_metrics_are_the_whole_batchs(layout):
    def script(accelerator):
        model, loader = accelerator.prepare(Llama(), DataLoader(Llama.data(11), 5))

        def step(tokens, labels):
            output = model(tokens, labels=labels)
            return output.loss, {"logits": output.logits, "names": [str(row) for row in tokens.tolist()]}

        seen = []
        for batch in loader:
            loss, outputs = accelerator.pipeline_step(step, *batch)
            with torch.no_grad():
                inferred = accelerator.pipeline_step(model, batch[0]).logits
                called = model(batch[0]).logits
            names = accelerator.gather_for_metrics(outputs["names"])
            assert len(names) == len(set(names)) and isinstance(names[0], str)
            tensors = accelerator.gather_for_metrics((outputs["logits"].detach(), inferred, called))
            seen.append((accelerator.mean(loss).detach(), len(names), *tensors))
        return seen

    assert_all_close(in_layout(layout, script, plan=None), expected(script), 2e-6)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda output, y: 0.01 * output.square().sum() + F.mse_loss(output, y),
        lambda output, y: output.mean() + F.cross_entropy(output, y.argmax(1), label_smoothing=0.1) + output.sum(),
        lambda output, y: -0.5 * (output - y).square().sum(),
        lambda output, y: (output - y.mul_(2)).square().sum() / len(y),
        lambda output, y: (output * (mask := y > -1)).sum() / mask.sum(),
        lambda output, y: F.mse_loss(output, y).reshape(1),
    ],
)
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_the_loss_that_is_returned_is_the_whole_shares(loss_of, schedule):
    def script(accelerator):
        model, (x, y) = accelerator.prepare(Tower(depth=4).float()).double(), Tower.data(16).tensors
        loss = accelerator.pipeline_step(lambda x, y: loss_of(model(x.div_(2)), y), x, y)
        return (
            loss.detach(),
            accelerator.clip_grad_norm_(model.parameters(), 1),
            dict(accelerator.get_state_dict(model)),
        )

    assert_all_close(in_layout("pipeline", script, details={"schedule": schedule}), expected(script))


def test_count_and_reduction():
    def script(accelerator):
        model, (tokens, labels) = accelerator.prepare(Llama()), Llama.data(7).tensors
        with torch.inference_mode():
            count = lambda _, labels: (labels[:, 1:] != -100).sum()  # noqa: E731
            mean = accelerator.pipeline_step(partial(Llama.loss, model), tokens, labels, count=count)
            total = accelerator.pipeline_step(lambda x: model(x).logits.sum(), tokens, reduction="sum")
        half = accelerator.pipeline_step(lambda x: model(x).logits.square().sum() / 2, tokens, reduction="sum")
        return mean, total, half.detach(), accelerator.clip_grad_norm_(model.parameters(), 1.0)

    assert_all_close(in_layout("pipeline", script, plan=None), expected(script), 2e-6)


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"do_sample": True}, {"use_cache": False}])
@pytest.mark.parametrize("family", [{}, {"family": "Mistral", "sliding_window": 4}])
def test_generate(options, family):
    def script(accelerator):
        model = accelerator.prepare(Llama(num_hidden_layers=3, **family).eval())
        tokens = Llama.data(2).tensors[0]
        torch.manual_seed(1)
        return model.generate(tokens, attention_mask=(torch.arange(7) > tokens[:, :1] % 3), max_new_tokens=8, **options)

    assert_all_close(on(3, script, parallelism=Parallelism(pipeline=3)), expected(script), 0)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_draws_agree_on_the_stages_and_differ_between_micro_batches_and_steps(schedule):
    def script(accelerator):
        model, inputs, noises = Tower(lambda: [nn.Dropout(0.5)], depth=4), [], []
        model.blocks[0].norm.append(Spy(lambda x: len(x) == 1 and inputs.append(noises[-1])))
        accelerator.prepare(model)

        def step(x):
            noises.append(noise := torch.randn_like(x))
            return model(x + noise).mean(), noise

        drawn = [accelerator.pipeline_step(step, torch.zeros(4, 4).double())[1] for _ in range(2)]
        with torch.no_grad():
            outputs = accelerator.pipeline_step(model, torch.zeros(4, 4).double())
        return torch.cat(drawn), inputs[:8], outputs

    (used_last, used_first, outputs), _ = in_layout("pipeline", script, details={"schedule": schedule})
    assert torch.equal(used_last, torch.cat(used_first))
    assert len(used_last.unique(dim=0)) == 8 and len(outputs.unique(dim=0)) == 4


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(precision):
    def script(accelerator):
        class Single(Tower):
            data = staticmethod(lambda n: TensorDataset(*(each.float() for each in Tower.data(n).tensors)))

        return train(accelerator, Single, Tower().float())[0]

    results = in_layout("pipeline", script, mixed_precision=precision, compile="eager")
    assert_all_close(results, on(1, script, mixed_precision=precision)[0], 2e-2)


def test_a_teacher_an_average_and_a_frozen_first_stage():
    def script(accelerator):
        student, teacher, head = Tower(), Tower(depth=2).requires_grad_(False), nn.Linear(3, 3).double()
        nn.ModuleList([student.stem, *student.blocks[:2]]).requires_grad_(False)
        average, optimizer = copy.deepcopy(student), optim.SGD([*student.parameters(), *head.parameters()], 0.1)
        *_, loader = accelerator.prepare(student, teacher, head, average, optimizer, DataLoader(Tower.data(9), 4))
        for x, _ in loader:
            accelerator.pipeline_step(lambda x, y: F.mse_loss(head(student(x)), y), x, teacher(x))
            optimizer.step()
            optimizer.zero_grad()
            for kept, new in zip(average.parameters(), student.parameters(), strict=True):
                kept.data.lerp_(new.data, 0.1)
        return [dict(accelerator.get_state_dict(each)) for each in (student, head, average)]

    assert_all_close(in_layout("pipeline x replicate", script), expected(script))


@pytest.mark.parametrize("layout", ["pipeline", "pipeline x replicate"])
def test_batchnorm_in_one_micro_batch(layout):
    def script(accelerator):
        return train(accelerator, Tower, Tower(lambda: [nn.BatchNorm1d(5)]), batch=7)

    assert_all_close(in_layout(layout, script, details={"micro_batches": 1}), expected(script))


class Skipping(Tower):
    def __init__(self, how):
        super().__init__()
        self.how = how

    def forward(self, x):
        hidden = [self.stem(x)]
        for block in self.blocks[::-1] if self.how == "reversed" else self.blocks:
            hidden.append(block(hidden[-1]))
            if self.how == "read" and hidden[-1].sum() > 1e9:
                break
        return self.head(hidden[-1] + hidden[1] * (self.how == "skip"))


class Auxiliary(nn.Module):
    def forward(self, x):
        self.losses = {"size": x.square().mean(1)}
        return x


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Llama()

    def forward(self, x):
        return self.inner(x.long().abs(), output_hidden_states=True).hidden_states[1]


def hooked():
    model = Tower()
    model.blocks[0].up.register_forward_hook(lambda *_: None)
    return model


def continues_without_cache(accelerator):
    model, tokens = accelerator.prepare(Llama()), torch.ones(2, 3).long()
    with torch.no_grad():
        model(tokens, past_key_values=accelerator.pipeline_step(model, tokens).past_key_values)


def step_of(model, loss_of=squared_error):
    def script(accelerator):
        prepared = accelerator.prepare(model())
        accelerator.pipeline_step(partial(loss_of, prepared), *Tower.data(4).tensors)
        nn.utils.clip_grad_norm_(prepared.parameters(), 1.0)

    return script


TOTAL = torch.tensor(4.0)


@pytest.mark.parametrize(
    ("script", "phrase"),
    [
        (step_of(Tower), "accelerator.clip_grad_norm_"),
        (step_of(lambda: Tower(lambda: [nn.BatchNorm1d(5)])), "blocks.0.norm.1 takes statistics"),
        (step_of(lambda: Tower(lambda: [Auxiliary()])), "leaves a result in an attribute"),
        (step_of(lambda: Skipping("reversed")), "in the order"),
        (step_of(lambda: Skipping("read")), "The output of blocks.0 is on another stage"),
        (step_of(lambda: Tower(depth=1)), "finds no repeated blocks"),
        (step_of(Tower, lambda m, x, y: (m(x) - m(x + 1)).mean()), "one split model, once"),
        (step_of(Tower, lambda m, x, y: m.stem(x).mean()), "one split model, once"),
        (step_of(Tower, lambda m, x, y: m.forward(x).mean()), "model.forward"),
        (step_of(Tower, lambda m, x, y: m(x)), "must return the loss"),
        (step_of(Tower, lambda m, x, y: (m(x).mean(), y.sum())), "a sum or a mean"),
        (step_of(Tower, lambda m, x, y: m(x).sum() / TOTAL.clamp(min=1)), "a count of the whole batch"),
        (step_of(Tower, lambda m, x, y: m(x).square().mean().sqrt()), "nonlinear function of a total"),
        (step_of(Tower, lambda m, x, y: m(x).sum() / 3), "a count of the whole batch"),
        (step_of(Tower, lambda m, x, y: m(x).mean() * len(x)), "the size of its micro-batch"),
        (step_of(Tower, lambda m, x, y: 1 / len(x) * m(x).sum()), "the size of its micro-batch"),
        (step_of(Tower, lambda m, x, y: (m(x).mean(), y.mean(0))), "a value for each sample"),
        (step_of(Wrapped), "LlamaForCausalLM runs with output_hidden_states"),
        (step_of(hooked), "blocks.0.up has a forward hook"),
        (step_of(lambda: Tower(lambda: [spectral_norm(nn.Linear(5, 5))])), "changes the buffer _u"),
        (continues_without_cache, "use_cache=False"),
        (
            lambda a: torch.save(a.prepare(m := Tower(), optim.SGD(m.parameters()))[1].state_dict(), "/dev/null"),
            "save_state",
        ),
        (
            step_of(Tower, lambda m, x, y: m(x).mean() + m.blocks[0].up.weight.norm()),
            "blocks.0.up.weight is on another",
        ),
        (step_of(Llama, lambda m, x, y: m(x.long().abs(), output_hidden_states=True)), "output_hidden_states"),
        (lambda a: a.prepare(Tower())(torch.zeros(2, 4)), "pipeline_step"),
        (lambda a: a.prepare(Tower()).blocks[0](torch.zeros(2, 5)), "only in a call of the prepared model"),
        (lambda a: torch.save(a.prepare(Tower()).state_dict(), "/dev/null"), "get_state_dict"),
        (lambda a: a.prepare(m := Tower(), optim.LBFGS(m.parameters())), "LBFGS"),
        (lambda a: a.pipeline_step(a.prepare(Tower()), torch.zeros(2, 4) + a.process_index), "share one batch"),
        (lambda a: a.pipeline_step(a.prepare(Tower()), torch.zeros(2, 4), torch.zeros(3)), "Argument 2 has length 3"),
    ],
)
def test_refusals_reach_every_stage(script, phrase):
    assert_refused(2, script, phrase, parallelism=PIPELINE)


@pytest.mark.parametrize(
    ("details", "phrase"),
    [
        ({"split_points": "blocks.9"}, "no module's path"),
        ({"split_points": "blocks.0"}, "can begin only with"),
        ({"split_points": "blocks.1,blocks.2"}, "2 split points make 3 stages, but pipeline 2"),
        ({"schedule": "interleaved"}, "4 stages, but the model has only 3 blocks"),
        ({"pipeline": None, "micro_batches": 2}, "Set pipeline too"),
        ({"pipeline": 3}, "pipeline 3 takes a multiple of 3"),
        ({"split_points": "blocks.2"}, "The output of blocks.0 is on another stage"),
    ],
)
def test_a_layout_that_does_not_fit(details, phrase):
    assert_refused(2, step_of(lambda: Skipping("skip")), phrase, parallelism=Parallelism(**{"pipeline": 2} | details))


def test_an_error_on_one_stage_is_raised_on_all_and_the_next_step_works():
    def script(accelerator):
        model = accelerator.prepare(Tower())
        with pytest.raises(Exception, match="division by zero"):
            accelerator.pipeline_step(lambda x: (model(x), 1 / 0), torch.zeros(8, 4).double())
        return accelerator.pipeline_step(partial(squared_error, model), *Tower.data(8).tensors).detach()

    assert_all_close(in_layout("pipeline", script), expected(script))


@given(st.sampled_from(SCHEDULES), st.integers(2, 5), st.integers(2, 3), st.integers(1, 13))
def test_schedules_do_all_the_work_and_never_deadlock(schedule, processes, chunks, pieces):
    stages = processes * (chunks if schedule == "interleaved" else 1)
    plans = [actions(schedule, rank, processes, stages, pieces) for rank in range(processes)]
    assert sum(map(len, plans)) == 2 * stages * pieces

    def needs(action):
        if action.is_backward:
            return Action(action.stage < stages - 1, min(action.stage + 1, stages - 1), action.piece)
        return action._replace(stage=action.stage - 1) if action.stage else None

    done, turns = {None}, 0
    while ready := [plan.pop(0) for plan in plans if plan and needs(plan[0]) in done]:
        done.update(ready)
        turns += 1
        if schedule == "1f1b":  # what it is for
            assert sum((-1) ** each.is_backward for each in done if each and each.stage == 0) <= processes
    assert len(done) == 1 + 2 * stages * pieces
    if pieces % processes == 0:
        assert turns == 2 * (pieces * stages // processes + processes - 1)


@given(st.lists(st.integers(0, 100), min_size=2, max_size=20), st.data())
def test_every_stage_gets_a_block_and_equal_blocks_are_shared_evenly(sizes, data):
    stages = data.draw(st.integers(2, len(sizes)))
    for each in (sizes, [7] * len(sizes)):
        firsts = [0, *first_blocks(each, stages), len(sizes)]
        lengths = [later - first for first, later in itertools.pairwise(firsts)]
        assert len(lengths) == stages and min(lengths) > 0
    assert max(lengths) - min(lengths) <= 1
