"""The models that the benchmarks train, each with seeded random data."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Workload(NamedTuple):
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    loss: Callable


def tiny(samples):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 1))
    return Workload(model, torch.randn(samples, 16), torch.randn(samples, 1), _squared_error)


def mlp(samples):
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    return Workload(model, torch.randn(samples, 784), torch.randint(10, (samples,)), _cross_entropy)


class Recommender(nn.Module):
    def __init__(self, fields, rows, width):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for _ in range(fields))
        self.head = nn.Sequential(nn.Linear(fields * width, 128), nn.ReLU(), nn.Linear(128, 2))

    def forward(self, ids):
        return self.head(torch.cat([table(column) for table, column in zip(self.tables, ids.T, strict=True)], 1))


def embeddings(samples):
    ids = torch.randint(100_000, (samples, 4))
    return Workload(Recommender(4, 100_000, 64), ids, torch.randint(2, (samples,)), _cross_entropy)


def minilm(samples):
    from transformers import AutoModelForSequenceClassification

    model = AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    tokens = torch.randint(model.config.vocab_size, (samples, 48))
    return Workload(model, tokens, torch.randint(2, (samples,)), _transformers_loss)


def distilgpt2(samples):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokens = torch.randint(model.config.vocab_size, (samples, 64))
    return Workload(model, tokens, tokens, _transformers_loss)


def vit(samples):
    """ViT-Small's width and half of its depth, on CIFAR's images."""
    from transformers import ViTConfig, ViTForImageClassification

    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 6}
    model = ViTForImageClassification(ViTConfig(image_size=32, patch_size=4, num_labels=10, **sizes))
    return Workload(model, *_images(samples), _transformers_loss)


def llama(samples):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_hidden_layers": 6, "num_attention_heads": 8}
    tokens = torch.randint(16000, (samples, 128))
    model = LlamaForCausalLM(LlamaConfig(vocab_size=16000, use_cache=False, **sizes))
    return Workload(model, tokens, tokens, _transformers_loss)


class LowRank(nn.Module):
    def __init__(self, base, rank=8):
        super().__init__()
        self.base, self.drop = base, nn.Dropout(0.05)
        self.down, self.up = nn.Linear(base.in_features, rank, False), nn.Linear(rank, base.out_features, False)
        nn.init.zeros_(self.up.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(self.drop(x)))


def lora(samples):
    workload = llama(samples)
    for layer in workload.model.requires_grad_(False).model.layers:
        attention = layer.self_attn
        attention.q_proj, attention.v_proj = LowRank(attention.q_proj), LowRank(attention.v_proj)
    return workload


class Recurrent(nn.Module):
    def __init__(self, words, width):
        super().__init__()
        self.table, self.head = nn.Embedding(words, width), nn.Linear(width, words)
        self.layers = nn.LSTM(width, width, 2, batch_first=True, dropout=0.2)

    def forward(self, tokens):
        return self.head(self.layers(self.table(tokens))[0])


def lstm(samples):
    def loss(model, x, y):
        return F.cross_entropy(model(x).flatten(0, 1), y.flatten())

    tokens = torch.randint(10_000, (samples, 36))
    return Workload(Recurrent(10_000, 384), tokens[:, :-1], tokens[:, 1:], loss)


def resnet18(samples):
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "layer_type": "basic"}
    model = ResNetForImageClassification(ResNetConfig(num_labels=10, **sizes))
    return Workload(model, *_images(samples, 96), _transformers_loss)


def small_layers(samples):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(2500)))
    inputs = torch.randn(samples, 32)
    return Workload(model, inputs, inputs, _squared_error)


def _images(samples, side=32):
    return torch.randn(samples, 3, side, side), torch.randint(10, (samples,))


def _cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def _squared_error(model, x, y):
    return F.mse_loss(model(x), y)


def _transformers_loss(model, x, y):
    return model(x, labels=y).loss


class Plan(NamedTuple):
    build: Callable
    share: int
    """Samples for each of two processes."""
    steps: int
    optimizer: Callable = partial(torch.optim.AdamW, lr=1e-4)


WORKLOADS = {
    "tiny": Plan(tiny, 8, 1000),
    "mlp": Plan(mlp, 32, 300),
    "embeddings": Plan(embeddings, 256, 10),
    "minilm": Plan(minilm, 8, 8),
    "distilgpt2": Plan(distilgpt2, 2, 5),
    "vit": Plan(vit, 8, 7),
    "llama": Plan(llama, 2, 6),
    "lora": Plan(lora, 2, 8),
    "lstm": Plan(lstm, 16, 8),
    "resnet18": Plan(resnet18, 16, 8, partial(torch.optim.SGD, lr=1e-3, momentum=0.9, weight_decay=1e-4)),
}
# Whose state, with AdamW's, the checkpoint benchmark saves
STATES = {"distilgpt2": distilgpt2, "small_layers": small_layers, "mlp": mlp}
