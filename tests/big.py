"""Models and stand-ins for the tests of offloaded models."""

import re
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from paceline import init_empty_weights
from paceline.bigmodel import copying

WIDTH = 192  # a square matrix of it is large enough to be mapped or streamed


class Layer(nn.Module):
    """It uses a child's weight without calling the child, and has a saved and an unsaved buffer."""

    def __init__(self):
        super().__init__()
        self.called, self.borrowed = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("saved", torch.randn(WIDTH, WIDTH) / WIDTH)
        self.register_buffer("unsaved", torch.linspace(0.5, 1.5, WIDTH), persistent=False)

    def forward(self, x):
        return x + F.linear(self.called(x).tanh(), self.borrowed.weight[:, :].t()) @ self.saved * self.unsaved


class Net(nn.Module):
    def __init__(self, seed=0, depth=4):
        super().__init__()
        torch.manual_seed(seed)
        self.embed = nn.Embedding(100, WIDTH)
        self.layers = nn.ModuleList(Layer() for _ in range(depth))
        self.head = nn.Linear(WIDTH, 100, bias=False)
        self.head.weight = self.embed.weight
        self.gain = nn.Parameter(torch.rand(()))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x) * self.gain


TOKENS = torch.arange(12).view(2, 6)


def empty(make=Net, *args):
    with init_empty_weights():
        return make(*args)


class Adapted(nn.Module):
    """LoRA."""

    def __init__(self, base):
        super().__init__()
        self.base = base
        self.down = nn.Parameter(torch.randn(base.in_features, 2).to(base.weight.device) / 10)
        self.up = nn.Parameter(torch.zeros(2, base.out_features).to(base.weight.device))

    def forward(self, x):
        return self.base(x) + x @ self.down @ self.up


def with_adapters(model):
    torch.manual_seed(1)
    for layer in model.requires_grad_(False).layers:
        layer.called = Adapted(layer.called)
    return model


def stream_on_cpu(patch):
    """Treat the CPU as a device of its own, with the code that serves a GPU. Returns the list of copies' sizes."""
    copies = []
    nothing = lambda *_: None  # noqa: E731
    event = SimpleNamespace(record=nothing, synchronize=nothing)
    module = SimpleNamespace(
        Stream=nothing,
        device=lambda _: nullcontext(),
        stream=lambda _: nullcontext(),
        Event=lambda: event,
        current_stream=lambda _: SimpleNamespace(wait_event=nothing),
    )

    class Counted(copying.PinnedLink):
        def copy(self, parts, size):
            copies.append(size)
            return super().copy(parts, size)

    patch.setattr(copying, "_STAGING_BYTES", 50_000)  # so that tensors straddle the buffers
    patch.setattr(copying, "link_maker", lambda device: partial(Counted, device, module, pins=False))
    return copies


def kibibytes(name, file="status"):
    return int(re.search(rf"^{name}:\s+(\d+)", Path(f"/proc/self/{file}").read_text(), re.MULTILINE)[1])
