"""However the loss is written, its gradient is the one-process gradient, or backward says why it cannot be."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_matches_plain,
    assert_refused,
    assert_windows_match_plain,
    fit,
    network,
    on,
    regression_data,
    squared_error,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def token_data(samples=23):
    """Three tokens a sample, many ignored. Samples 0 to 2, a whole share, have no label at all."""
    generator = torch.Generator().manual_seed(1)
    x = torch.randn(samples, 3, 4, generator=generator, dtype=torch.float64)
    labels = torch.randint(3, (samples, 3), generator=generator)
    labels[torch.rand(samples, 3, generator=generator) < 0.4] = -100
    labels[:3] = -100
    return TensorDataset(x, labels)


def entropy(model, x, y, **options):
    return F.cross_entropy(model(x).flatten(0, 1), y.flatten(), **options)


def l2(model):
    return sum(parameter.square().sum() for parameter in model.parameters())


def mask(y):
    return (y != -100).flatten()


def ragged_mean(model, sample, short, long):
    return model(sample.repeat(3, 1)[: long if sample[0, 0] > 0 else short]).square().mean()


LOSSES = {
    "ignored labels": entropy,
    "label smoothing": lambda m, x, y: entropy(m, x, y, label_smoothing=0.1),
    "smoothing, a second mean and L2": lambda m, x, y: (
        entropy(m, x, y, label_smoothing=0.1) + 0.3 * m(x).square().mean() + 0.01 * l2(m)
    ),
    "class weights": lambda m, x, y: entropy(m, x, y, weight=torch.tensor([1, 2, 5.0], dtype=x.dtype)),
    "unflattened": lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y),
    "sum over a tensor": lambda m, x, y: (entropy(m, x, y, reduction="none") * mask(y)).sum() / mask(y).sum(),
    "mean of a selection": lambda m, x, y: entropy(m, x, y, reduction="none")[mask(y)].mean(),
    "plain sum": lambda m, x, y: entropy(m, x, y, reduction="sum"),
    "a squared norm": lambda m, x, y: 0.1 * m(x).norm() ** 2 + 0.01 * m[0].weight.norm() ** 2,
    "a 1-norm over the share's size": lambda m, x, y: m(x).norm(1) / len(x),
    "scaled sum": lambda m, x, y: 0.1 * m(x).square().sum(),
    "sum over the share's size": lambda m, x, y: m(x).square().sum() / len(x),
    "sum over the elements": lambda m, x, y: m(x).square().sum() / (len(x) * 9),
    "sum, then mean": lambda m, x, y: m(x).square().sum((1, 2)).mean(),
    "mean, then sum": lambda m, x, y: m(x).square().mean(0).sum(),
    "mean and sum": lambda m, x, y: m(x).abs().mean() - 0.05 * m(x).sin().sum(),
    "stacked means": lambda m, x, y: torch.stack([entropy(m, x, y), m(x).square().mean()]).mean(),
    "halved mean": lambda m, x, y: (entropy(m, x, y) + m(x).square().mean()) / 2,
    "batchmean": lambda m, x, y: F.kl_div(m(x).log_softmax(-1), x[..., :3].softmax(-1), reduction="batchmean"),
    "norm of the weights": lambda m, x, y: entropy(m, x, y) + 0.1 * m[0].weight.norm(),
    "pull to fixed weights": lambda m, x, y: entropy(m, x, y) + (m[0].weight - torch.ones(5, 4)).square().sum(),
    "a loop over samples": lambda m, x, y: sum(m(each).square().mean() for each in x) / len(x),
    "a loop over ragged samples": lambda m, x, y: torch.stack([ragged_mean(m, each, 5, 7) for each in x]).mean(),
    "divided by one": lambda m, x, y: entropy(m, x, y) / 1,
    "count given": lambda m, x, y: (entropy(m, x, y, reduction="sum") / max(n := int(mask(y).sum()), 1), {"count": n}),
    "count given for 0 / 0": lambda m, x, y: (entropy(m, x, y), {"count": mask(y).sum()}),
    "sum given": lambda m, x, y: (m(x).square().sum() / 7, {"reduction": "sum"}),
    "mean given": lambda m, x, y: (m(x).square().sum() / (2 * len(x)), {"reduction": "mean"}),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("samples", [23, 25])
def test_gradient_across_processes_and_windows(name, samples):
    def script(accelerator, batch):
        return fit(accelerator, network(), DataLoader(token_data(samples), batch), LOSSES[name])

    assert_windows_match_plain(script, batch=6)


@pytest.mark.parametrize(("processes", "window"), [(2, 1), (1, 2)])
def test_count_weights_tokens_not_shares(processes, window):
    def script(accelerator):
        weight = nn.Parameter(torch.ones(()))
        accelerator.prepare(torch.optim.SGD([weight], lr=1))
        for tokens in [torch.ones(1), torch.zeros(3)][accelerator.process_index :: processes]:
            with accelerator.accumulate():
                accelerator.backward((weight * tokens).sum() / len(tokens), count=len(tokens))
        return weight.grad.item()

    assert on(processes, script, gradient_accumulation_steps=window) == [0.25] * processes


def test_transformers_loss_with_padding():
    def script(accelerator, batch):
        from transformers import GPT2Config, GPT2LMHeadModel

        torch.manual_seed(0)
        dropouts = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        model = GPT2LMHeadModel(GPT2Config(vocab_size=11, n_embd=8, n_layer=1, n_head=2, **dropouts)).double()
        tokens = torch.randint(11, (13, 6))
        labels = tokens.masked_fill(torch.arange(6) > torch.randint(1, 6, (13, 1)), -100)
        loader = DataLoader(TensorDataset(tokens, labels), batch)
        return fit(accelerator, model, loader, lambda model, x, y: model(x, labels=y).loss)

    # transformers computes its loss in fp32.
    assert_windows_match_plain(script, batch=4, layouts=[(2, 1), (2, 2)], tolerance=1e-6)


def test_gradient_penalty():
    def loss_of(model, x, y):
        x = x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return squared_error(model, x, y) + 10 * (slope.norm(dim=1) - 1).square().mean()

    assert_windows_match_plain(lambda a, batch: fit(a, network(), DataLoader(regression_data(13), batch), loss_of), 4)


@pytest.mark.parametrize("keys_only", [False, True])
def test_contrastive_loss_over_gathered_samples(keys_only):
    def script(accelerator):
        def loss_of(model, x, y):
            queries, keys = model(x), accelerator.gather(model(x.flip(1)), grad=True)
            if keys_only:
                return (queries @ keys.T).logsumexp(1).mean()
            scores = accelerator.gather(queries, grad=True) @ keys.T
            return F.cross_entropy(scores, torch.arange(len(scores)))

        return fit(accelerator, network(), DataLoader(regression_data(16), 7), loss_of)

    assert_matches_plain(script)


def test_mean_is_the_one_process_value():
    def script(accelerator):
        model, loader = accelerator.prepare(network(), DataLoader(token_data(25), 6))
        values = []
        for x, y in loader:
            loss = entropy(model, x, y)
            before = accelerator.mean(loss).detach()
            accelerator.backward(loss)
            values.append([before, accelerator.mean({"loss": loss.item(), "x": x.mean(0)})])
        return values

    assert_matches_plain(script)


@pytest.mark.parametrize(
    "loss_of",
    [
        entropy,
        partial(entropy, label_smoothing=0.1),
        partial(entropy, weight=torch.tensor([1, 2, 5.0]).double()),
        lambda m, x, y: nn.NLLLoss(ignore_index=0)(m(x).log_softmax(-1).flatten(0, 1), y.flatten().clamp(min=0)),
    ],
)
def test_mean_of_a_cross_entropy_needs_no_graph(loss_of):
    def script(accelerator):
        model, loader = accelerator.prepare(network(), DataLoader(token_data(24), 6))
        with torch.inference_mode():
            values = [accelerator.mean([loss := loss_of(model, x, y), loss.item()]) for x, y in loader]
        for x, y in loader:
            accelerator.backward(model(x).square().mean() + (part := loss_of(model, x, y)))
            values.append(accelerator.mean(part.item()))
        return values

    assert_matches_plain(script)


@pytest.mark.parametrize("name", ["label smoothing", "mean of a selection"])
def test_mean_of_a_loss_that_backward_got_divided(name):
    def script(accelerator):
        model, loader = accelerator.prepare(network(), DataLoader(token_data(24), 6))
        values = []
        for x, y in loader:
            accelerator.backward((loss := LOSSES[name](model, x, y)) / 3)
            values.append([accelerator.mean(loss).detach(), accelerator.mean(loss.item())])
        return values

    assert_matches_plain(script)


def test_noting_cross_entropies_leaves_compiling_and_transforms_alone():
    def script(accelerator):
        def loss_of(scores, labels):
            return F.cross_entropy(scores, labels)

        scores, labels = torch.arange(6.0).view(2, 3), torch.tensor([0, 2])
        compiled = torch.compile(loss_of, fullgraph=True, backend="eager")(scores, labels)
        return compiled, accelerator.mean(torch.vmap(loss_of)(scores, labels).mean().item())

    assert_matches_plain(script, processes=[2], tolerance=1e-6)


@pytest.mark.parametrize(
    "score",
    [
        lambda queries, keys, scale: queries @ keys.T / 0.1,
        lambda queries, keys, scale: scale.exp() * queries @ keys.T,
        lambda queries, keys, scale: scale.exp() * (queries @ keys.T),
        lambda queries, keys, scale: torch.einsum("id,jd->ij", queries, keys),
        lambda queries, keys, scale: queries @ keys.detach().T,
    ],
)
def test_contrastive_loss_over_one_share_is_refused(score):
    def loss_of(model, x, y):
        queries, keys = F.normalize(model(torch.cat([x, x.flip(1)]))).chunk(2)
        scores, labels = score(queries, keys, model[0].bias[0]), torch.arange(len(x))
        return (F.cross_entropy(scores, labels) + F.cross_entropy(scores.T, labels)) / 2

    assert_refused(2, lambda a: fit(a, network(), DataLoader(regression_data(16), 16), loss_of), "contrastive")


@pytest.mark.parametrize("head", [F.normalize, lambda weight: weight + weight @ weight.T @ weight])
def test_classifier_with_as_many_classes_as_samples_is_no_contrastive_loss(head):
    def loss_of(model, x, y):
        return F.cross_entropy(F.normalize(model[0](x)) @ head(model[2].weight).T, x[:, 0].long())

    data = TensorDataset(torch.arange(12.0).remainder(3)[:, None].repeat(1, 4).double(), torch.zeros(12))

    assert_matches_plain(lambda a: fit(a, network(), DataLoader(data, 6), loss_of))


@pytest.mark.parametrize(
    ("loss_of", "phrase"),
    [
        (lambda m, x, y: (m(x) - y).square().sum() / 7, "count="),
        (lambda m, x, y: ((m(x) - y).square().sum() + l2(m)) / len(x), "penalty"),
        (lambda m, x, y: m(x), "mean() or sum()"),
        (lambda m, x, y: m(x).mean().item(), "as a tensor"),
        (lambda m, x, y: m(x).mean().detach(), "does not require gradients"),
        (lambda m, x, y: (m(x).mean(), {"count": -1}), "count is -1"),
        (lambda m, x, y: (m(x).mean(), {"reduction": "avg"}), "mean, sum"),
        (lambda m, x, y: (m(x).mean(), {"count": 3, "reduction": "sum"}), "count= says"),
        (lambda m, x, y: m(x).mean() if torch.distributed.get_rank() else m(x).sum(), "is reduced"),
        (lambda m, x, y: (m(x).mean(), {"count": 3} if torch.distributed.get_rank() else {}), "arguments of backward"),
    ],
)
def test_unclear_or_bad_loss_is_refused_on_every_process(loss_of, phrase):
    assert_refused(2, lambda a: fit(a, network(), DataLoader(regression_data(12), 6), loss_of), phrase)


NONLINEAR = {
    "root mean square": lambda out, y: (F.mse_loss(out, y) + 1e-8).sqrt(),
    "Dice": lambda out, y: 1 - (2 * (out.sigmoid() * (y > 0)).sum() + 1) / (out.sigmoid().sum() + (y > 0).sum() + 1),
    "a norm beside a mean": lambda out, y: F.l1_loss(out, y) + 0.1 * (out - y).norm(),
    "a product of means": lambda out, y: F.l1_loss(out, y) * out.square().mean(),
    "a ratio in decibels": lambda out, y: -10 * torch.log10(1 / F.mse_loss(out, y)),
    "a spread": lambda out, y: (out - y).std(),
}


@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_function_of_a_total_is_refused_and_is_exact_once_gathered(name):
    def script(accelerator, gathers=True):
        def loss_of(model, x, y):
            return NONLINEAR[name](*(accelerator.gather((model(x), y), grad=True) if gathers else (model(x), y)))

        return fit(accelerator, network(), DataLoader(regression_data(13), 6), loss_of)

    assert_refused(2, lambda accelerator: script(accelerator, gathers=False), "gather(x, grad=True)")
    assert_matches_plain(script)


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda m, x, y: squared_error(m, x, y) * (-m[0].bias[0]).exp() + m[0].bias[0],
        lambda m, x, y: squared_error(m, x, y) / m[0].weight.norm(),
        lambda m, x, y: squared_error(m, x, y) + l2(m).sqrt(),
        lambda m, x, y: squared_error(m, x, y).clamp(max=1e4),
        lambda m, x, y: sum(each.logsumexp(0) - each[0] for each in m(x)) / len(x),
        lambda m, x, y: sum(squared_error(m, *each).sqrt() for each in zip(x, y, strict=True)) / len(x),
    ],
)
def test_nonlinear_function_of_the_weights_or_of_one_sample_is_exact(loss_of):
    assert_matches_plain(lambda a: fit(a, network(), DataLoader(regression_data(14), 6), loss_of))


def test_loop_that_looks_like_several_batch_losses_is_refused():
    def loss_of(model, x, y):
        return sum(ragged_mean(model, each, 2, 4) for each in x) / len(x)

    assert_refused(2, lambda a: fit(a, network(), DataLoader(token_data(), 4), loss_of), "reduction='mean'")
