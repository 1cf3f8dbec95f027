"""The models that the benchmarks train, each with seeded random data."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Workload(NamedTuple):
    model: nn.Module
    inputs: torch.Tensor
    targets: torch.Tensor
    loss: Callable


def mlp(samples):
    model = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10))
    inputs, targets = torch.randn(samples, 784), torch.randint(10, (samples,))
    return Workload(model, inputs, targets, lambda model, x, y: F.cross_entropy(model(x), y))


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


def small_layers(samples):
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(2500)))
    inputs = torch.randn(samples, 32)
    return Workload(model, inputs, inputs, lambda model, x, y: F.mse_loss(model(x), y))


def _transformers_loss(model, x, y):
    return model(input_ids=x, labels=y).loss


# name: (builder, samples for each process, steps timed)
WORKLOADS = {"mlp": (mlp, 32, 400), "minilm": (minilm, 8, 12), "distilgpt2": (distilgpt2, 2, 8)}
# Whose state, with AdamW's, the checkpoint benchmark saves
STATES = {"distilgpt2": distilgpt2, "small_layers": small_layers, "mlp": mlp}
