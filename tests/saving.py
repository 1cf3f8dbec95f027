"""A small run whose whole state shows one number, so that a load tells which save it came from."""

from pathlib import Path

import torch
from fixtures.make import Box
from support import on
from torch import nn

MANIFEST = "paceline-manifest.json"


class Marked:
    def __init__(self, accelerator, mark=0, width=128):
        self.accelerator = accelerator
        self.model = nn.Sequential(*(nn.Linear(width, width) for _ in range(4)))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.box = Box()
        accelerator.prepare(self.model, self.optimizer)
        accelerator.register_for_checkpointing(self.box)
        accelerator.backward(self.model(torch.ones(1, width)).mean())
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.set(mark)

    def tensors(self):
        return [*self.model.parameters(), *(state["exp_avg"] for state in self.optimizer.state.values())]

    def set(self, mark):
        self.box.state = mark
        for tensor in self.tensors():
            tensor.detach().fill_(mark)

    @property
    def mark(self):
        assert all((tensor == self.box.state).all() for tensor in self.tensors()), "a mix of two states"
        return self.box.state

    def save(self, mark, path=None, **options):
        self.set(mark)
        return self.accelerator.save_state(path, **options)

    def load(self, path=None):
        self.set(-1)
        return None if self.accelerator.load_state(path) is None else self.mark


def save(mark, path=None, processes=2, **options):
    return on(processes, lambda accelerator: Marked(accelerator).save(mark, path), **options)[0]


def load(path=None, processes=2, **options):
    marks = on(processes, lambda accelerator: Marked(accelerator).load(path), **options)
    assert marks == marks[:1] * processes
    return marks[0]


def files(folder):
    """Without the timings, which a thread writes into a project_dir once a run has lasted some seconds."""
    found = (each.relative_to(folder) for each in Path(folder).rglob("*") if each.is_file())
    return sorted(str(each) for each in found if each.parts[0] != "timing")


def flip_bit(path, at=-5):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


def assert_same(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout, actual.shape) == (expected.dtype, expected.layout, expected.shape)
        assert repr(actual.to_dense().tolist()) == repr(expected.to_dense().tolist())
    elif isinstance(expected, dict | list | tuple):
        keys = list(expected) if isinstance(expected, dict) else range(len(expected))
        assert len(actual) == len(keys) and (not isinstance(expected, dict) or list(actual) == keys)
        for key in keys:
            assert_same(actual[key], expected[key])
    else:
        assert actual == expected if isinstance(expected, set | frozenset) else repr(actual) == repr(expected)
