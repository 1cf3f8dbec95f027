"""Each sample is seen once, in the order of one process."""

import multiprocessing
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    Plain,
    Stream,
    assert_all_close,
    assert_refused,
    fit,
    ids,
    network,
    on,
    regression_data,
)
from torch.utils import data
from torch.utils.data import DataLoader

from paceline import Accelerator
from paceline.data.orders import lean
from paceline.data.shares import Layout, deal, dealt_slice
from paceline.tensors.fingerprint import fingerprint
from paceline.testing import run


def batches(accelerator, make, options=None, epochs=2):
    """The global batches of a loader, put together from the shares."""
    torch.manual_seed(3)
    loader = accelerator.prepare_data_loader(make(), **(options or {}))
    return [accelerator.gather_for_metrics(batch).tolist() for _ in range(epochs) for batch in loader]


class Lengthening:
    """A batch sampler with batches of many sizes, drawn from Python's generator."""

    def __iter__(self):
        order = random.Random(torch.randint(99, ()).item()).sample(range(15), 15)
        return (order[size * (size - 1) // 2 :][:size] for size in range(1, 6))

    def __len__(self):
        return 5


class Doubling(DataLoader):
    def __iter__(self):
        return (batch * 2 for batch in super().__iter__())


def sharded_by_worker():
    worker = data.get_worker_info()
    return range(worker.id, 23, worker.num_workers)


LOADERS = {
    "in order": lambda: ids(23, 5),
    "shuffled": lambda: ids(23, 5, shuffle=True),
    "drop_last": lambda: ids(23, 5, shuffle=True, drop_last=True),
    "batch of one": lambda: ids(5, 1),
    "own generator": lambda: ids(23, 5, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "workers": lambda: ids(23, 5, shuffle=True, num_workers=2),
    "persistent workers": lambda: ids(23, 5, shuffle=True, num_workers=1, persistent_workers=True),
    "weighted": lambda: ids(9, 4, sampler=data.WeightedRandomSampler(range(1, 10), 14)),
    "subset sampler": lambda: ids(23, 4, sampler=data.SubsetRandomSampler(range(3, 16))),
    "list as sampler": lambda: ids(23, 2, sampler=[4, 4, 9, 1, 0]),
    "batch sampler": lambda: DataLoader(range(15), batch_sampler=Lengthening()),
    "ready-made": lambda: DataLoader(torch.arange(23).split(5), None, shuffle=True),
    "stream": lambda: DataLoader(Stream(lambda: range(23)), 5),
    "shuffled stream": lambda: DataLoader(Stream(lambda: torch.randperm(23)), 5),
    "ready-made stream": lambda: DataLoader(Stream(lambda: torch.randperm(23).split(5)), None),
    "stream with workers": lambda: DataLoader(Stream(sharded_by_worker), 5, num_workers=2),
    "loader subclass": lambda: Doubling(range(23), 5, shuffle=True),
    "empty": lambda: ids(0, 5),
}


@pytest.mark.parametrize("name", LOADERS)
@pytest.mark.parametrize("options", [{}, {"dispatch_batches": True}, {"collate_whole": True}], ids=str)
def test_batches_are_those_of_plain_pytorch(name, options):
    expected = batches(Plain(), LOADERS[name])
    for processes in (1, 3):
        assert on(processes, batches, LOADERS[name], options) == [expected] * processes


@pytest.mark.parametrize("name", ["shuffled", "batch sampler", "ready-made", "stream", "workers"])
@pytest.mark.parametrize("dispatch", [False, True])
def test_whole_batches_are_dealt_in_turn(name, dispatch):
    plain = batches(Plain(), LOADERS[name], epochs=1)
    expected = [[id for batch in plain[start : start + 3] for id in batch] for start in range(0, len(plain), 3)]
    options = {"split_batches": False, "dispatch_batches": dispatch}
    assert on(3, batches, LOADERS[name], options, 1) == [expected] * 3


@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(1, 8))
def test_dealt_samples_go_back_in_order(sizes, processes):
    made = [[(number, at) for at in range(size)] for number, size in enumerate(sizes)]
    held = [[id for b in made for id in b[dealt_slice(len(b), processes, rank)]] for rank in range(processes)]
    layout = Layout([deal(size, processes) for size in sizes])
    assert layout.held == list(map(len, held))
    joined = [id for rank, start, stop in layout.spans(1) for id in held[rank][start:stop]]
    assert joined == [id for batch in made for id in batch]


def test_each_process_loads_only_its_share():
    class Noting(data.Dataset):
        def __init__(self):
            self.loaded = []

        def __len__(self):
            return 6

        def __getitem__(self, index):
            self.loaded.append(index)
            return index

    def script(accelerator):
        loader = accelerator.prepare(DataLoader(Noting(), 5))
        sizes = [loader.share_size for _ in loader]
        return len(loader), loader.batch_size, loader.epoch, sizes, loader.dataset.loaded

    assert on(2, script) == [(2, 5, 1, [3, 1], [0, 1, 2, 5]), (2, 5, 1, [2, 0], [3, 4, 5])]


def test_user_is_told_that_processes_idle():
    def script(accelerator):
        with (
            pytest.warns(UserWarning, match="1 of 2 processes idle") if accelerator.is_main_process else torch.no_grad()
        ):
            return len(accelerator.prepare(ids(4, 1)))

    assert on(2, script) == [4, 4]


@pytest.mark.parametrize(("samples", "processes"), [(8, 2), (7, 2), (7, 3)])
def test_loader_split_by_rank_is_not_split_again(samples, processes):
    def script(accelerator):
        loader = accelerator.prepare(ids(samples, 2, sampler=data.DistributedSampler(range(samples))))
        return sorted(id for batch in loader for id in accelerator.gather_for_metrics(batch).tolist())

    assert on(processes, script) == [list(range(samples))] * processes


def test_set_epoch_reaches_the_sampler():
    def script(accelerator):
        loader = accelerator.prepare(ids(8, 2, sampler=data.DistributedSampler(range(8))))
        loader.set_epoch(3)
        return loader.epoch, loader.sampler.epoch

    assert on(2, script) == [(3, 3)] * 2


def test_unseeded_split_is_refused():
    def script():
        train, _ = data.random_split(range(100), [80, 20])
        Accelerator().prepare(DataLoader(train, 4))

    with pytest.raises(RuntimeError, match="random_split"):
        run(script, 2)


def test_split_made_after_the_accelerator_agrees_without_a_seed():
    first, second = on(2, lambda _: data.random_split(range(100), [80, 20])[0].indices)
    assert first == second


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (lambda rank: ids(8 + rank, 2), "9 samples"),
        (lambda rank: ids(8, 2 + rank), "batch_size=3"),
        (lambda rank: ids(8, 2, sampler=[0, 1, 2, 3 + rank]), "batch 2"),
        (lambda rank: DataLoader(Stream(lambda: range(rank, 8, 2)), 2), "split=False"),
        (lambda rank: DataLoader(Stream(lambda: range(4 + 2 * rank)), 2), "no more data"),
        (lambda rank: ids(8, 2, sampler=data.DistributedSampler(range(8), 4, rank)), "among 4 processes"),
        (lambda rank: DataLoader([(torch.ones(4), torch.ones(3))], None), "has length 3"),
    ],
)
def test_data_that_cannot_be_divided_is_refused(make, phrase):
    assert_refused(2, lambda a: list(a.prepare(make(a.process_index))), phrase)


@pytest.mark.parametrize("dispatch", [False, True])
def test_streamed_strings_and_ragged_batches_arrive_intact(dispatch):
    def made():
        for size in (3, 1, 4):
            yield {"text": [f"é{size}{at}" for at in range(size)], "x": torch.arange(size**2).view(size, size)}

    def script(accelerator):
        loader = accelerator.prepare(DataLoader(Stream(made), None))
        return [accelerator.gather_for_metrics(batch) for batch in loader]

    for result in on(2, script, dispatch_batches=dispatch):
        assert [(b["text"], b["x"].tolist()) for b in result] == [(b["text"], b["x"].tolist()) for b in made()]


@pytest.mark.parametrize("window", [1, 2])
def test_split_stream_that_ends_early_on_one_process(window):
    samples = regression_data(10)

    def script(accelerator):
        own = [[0, 1, 4, 5, 8, 9], [2, 3, 6, 7]][accelerator.process_index]
        loader = accelerator.prepare_data_loader(DataLoader(Stream(lambda: (samples[i] for i in own)), 2), split=False)
        return fit(accelerator, network(), loader)

    expected = fit(Plain(), network(), DataLoader(samples, 4 * window))
    assert_all_close(on(2, script, gradient_accumulation_steps=window), expected)


def test_collate_whole_mixes_samples_of_the_global_batch():
    def mix(samples):
        values = torch.tensor(samples, dtype=torch.float64)
        return values + np.random.rand() * values[torch.randperm(len(values))]

    def script(accelerator, collate):
        return batches(accelerator, lambda: ids(11, 4, collate_fn=collate), {"collate_whole": True})

    def flip(samples):
        return torch.tensor(samples) + 100 * torch.tensor(samples).flip(0)

    assert on(3, script, flip) == [script(Plain(), flip)] * 3
    assert on(3, script, mix) == on(1, script, mix) * 3


def test_dropped_loader_stops_its_persistent_workers():
    def script(accelerator):
        before = set(multiprocessing.active_children())
        list(accelerator.prepare(ids(4, 2, num_workers=1, persistent_workers=True)))
        return len(set(multiprocessing.active_children()) - before)

    assert on(2, script) == [0, 0]


def test_worker_init_fn_sees_the_users_dataset():
    class Offset(list):
        offset = 0

        def __getitem__(self, index):
            return index + self.offset

    def start(_):
        data.get_worker_info().dataset.offset = 100

    results = on(2, batches, lambda: DataLoader(Offset(range(4)), 4, num_workers=1, worker_init_fn=start), {}, 1)
    assert results == [[[100, 101, 102, 103]]] * 2


@given(st.integers(1, 40_000), st.integers(1, 3000), st.booleans(), st.booleans())
def test_lean_shuffle_has_torchs_batches_and_draws(samples, size, drop_last, has_generator):
    def epochs(wrap):
        generator = torch.manual_seed(samples) and torch.Generator().manual_seed(1)
        shuffle = data.RandomSampler(range(samples), generator=generator if has_generator else None)
        sampler = data.BatchSampler(shuffle, max(size, samples // 50), drop_last)
        return [(batch, torch.rand(1, generator=shuffle.generator).item()) for _ in range(2) for batch in wrap(sampler)]

    assert epochs(lean) == epochs(iter)


@pytest.mark.parametrize("indices", [None, [4, 0, 2, 5, 1], [4, -1, 2], np.array([3, 1, 2]), torch.tensor([3, 1])])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bool, torch.uint16])
def test_rows_of_tensors_are_the_collated_samples(indices, dtype):
    def script(accelerator):
        dataset = data.TensorDataset(torch.arange(6).to(dtype), torch.arange(72.0).view(3, 4, 6).permute(2, 1, 0))
        loader = DataLoader(dataset if indices is None else data.Subset(dataset, indices), 4)
        torch.testing.assert_close(list(accelerator.prepare(loader)), list(loader), check_stride=True)

    on(1, script)


@given(st.lists(st.integers()))
def test_a_list_of_indices_has_the_fingerprint_of_any_sequence(indices):
    assert fingerprint(indices) == fingerprint(tuple(indices))
