"""Context parallelism."""

import pytest
import torch
import torch.nn.functional as F
from layouts import WITH_CONTEXT, Llama, expected, in_layout, train
from support import assert_all_close, assert_refused, on
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from paceline import Parallelism


@pytest.mark.parametrize("layout", WITH_CONTEXT)
@pytest.mark.parametrize(("window", "recomputes"), [(1, False), (2, True)])
@pytest.mark.sampled
def test_llama_matches_plain_pytorch(layout, window, recomputes):
    options = {"gradient_accumulation_steps": window, "activation_checkpointing": recomputes}
    assert_all_close(
        in_layout(layout, train, Llama, None, 6 // window, plan=None, **options), expected(train, Llama), 2e-6
    )


def test_mixed_precision():
    def script(accelerator):
        model, tokens = accelerator.prepare(Llama().float()), Llama.data(2).tensors[0]
        accelerator.backward(loss := model(tokens, labels=tokens).loss)
        return loss.detach(), accelerator.clip_grad_norm_(model.parameters(), 1.0)

    assert_all_close(in_layout("context", script, plan=None, mixed_precision="bf16"), expected(script), 2e-2)


@pytest.mark.parametrize("length", [1, 5, 6, 7])
@pytest.mark.parametrize("is_padded", [False, True])
def test_padding_and_short_sequences(length, is_padded):
    def script(accelerator):
        model, tokens = accelerator.prepare(Llama()), Llama.data(2).tensors[0][:, :length]
        mask = torch.ones_like(tokens)
        mask[0, length // 2 + 1 :] = not is_padded
        logits = model(tokens, attention_mask=mask).logits
        accelerator.backward(logits.square().mean())
        return logits.detach(), accelerator.clip_grad_norm_(model.parameters(), 1.0)

    assert_all_close(on(3, script, parallelism=Parallelism(context=3)), expected(script), 2e-6)


def test_each_process_computes_its_part_and_generation_still_works():
    def script(accelerator):
        model, lengths = accelerator.prepare(Llama()), []
        model.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
        model(tokens := torch.arange(1, 8)[None])
        return lengths[-1], model.generate(tokens, max_new_tokens=5).tolist()

    assert in_layout("context", script, plan=None) == [(length, expected(script)[1]) for length in (4, 3)]


class Attention(nn.Module):
    def __init__(self, mixes):
        super().__init__()
        self.project, self.gain, self.mixes = nn.Linear(4, 12), nn.Parameter(torch.tensor(0.5)), mixes

    def forward(self, x):
        return x + self.gain * self.mixes(*self.project(x).chunk(3, -1))


class Encoder(nn.Sequential):
    def __init__(self, mixes=lambda *each: F.scaled_dot_product_attention(*each)):
        torch.manual_seed(0)
        super().__init__(nn.Linear(2, 4), Attention(mixes), Attention(mixes), nn.Flatten())
        self.double()

    @staticmethod
    def data(samples):
        return TensorDataset(torch.randn(samples, 5, 2, generator=torch.Generator().manual_seed(0)).double())

    def loss(self, x):
        return self(x).square().mean()


def test_a_model_of_ones_own_and_its_checkpoint(tmp_path):
    def save(accelerator):
        result = train(accelerator, Encoder)
        accelerator.save_state(tmp_path)
        return result

    def load(accelerator):
        model = accelerator.prepare(Encoder())
        accelerator.load_state(tmp_path)
        return model.state_dict()

    assert_all_close(in_layout("replicate x context", save, plan=None), expected(train, Encoder))
    assert_all_close(on(1, load), expected(train, Encoder)[0])


@pytest.mark.parametrize("order", [1, -1])
def test_recomputing_a_split_and_an_unsplit_forward_in_one_backward(order):
    def script(accelerator):
        model, (tokens, _) = accelerator.prepare(Llama()), Llama.data(2).tensors
        accelerator.backward(sum(model(tokens[:, :length]).logits.square().mean() for length in (7, 3)[::order]))
        return accelerator.clip_grad_norm_(model.parameters(), 1.0)

    assert_all_close(in_layout("context", script, plan=None, activation_checkpointing=True), expected(script), 2e-6)


def test_bert():
    def script(accelerator):
        import transformers

        torch.manual_seed(0)
        config = transformers.BertConfig(vocab_size=19, hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
        return train(accelerator, Llama, transformers.BertForMaskedLM(config).double().eval())

    assert_all_close(in_layout("context", script, plan=None), expected(script), 1e-10)


def asks_for_hidden_states(model, tokens):
    model(tokens, output_hidden_states=True)


def skips_the_last_block(model, tokens):
    model.config.num_hidden_layers = 1
    model(tokens)


@pytest.mark.parametrize("later", [asks_for_hidden_states, skips_the_last_block])
def test_a_later_forward_that_would_show_a_part_is_refused(later):
    def script(accelerator):
        model, tokens = accelerator.prepare(Llama()), torch.arange(8)[None]
        model(tokens)
        later(model, tokens)

    assert_refused(2, script, "For context parallelism", parallelism=Parallelism(context=2))


@pytest.mark.parametrize(
    "mixes",
    [lambda q, k, v: (q @ k.mT).softmax(-1) @ v, lambda q, k, v: F.scaled_dot_product_attention(q, k, v.cumsum(1))],
)
def test_blocks_that_mix_positions_otherwise_are_refused(mixes):
    def script(accelerator):
        model, loader = accelerator.prepare(Encoder(mixes), DataLoader(Encoder.data(2), 2))
        model.register_forward_hook(lambda _, __, output: 0 * output.sum())  # which tells nothing
        model(*next(iter(loader)))

    assert_refused(2, script, "mix them only in", parallelism=Parallelism(context=2))
