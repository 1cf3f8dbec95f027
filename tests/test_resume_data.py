"""Every kind of loader resumes with the samples, and the random draws, of the unbroken run."""

import random
import warnings
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from resuming import Augmented, Script, assert_resumes, noise, shuffled
from support import Stream, assert_refused, ids, on, regression_data
from torch.utils import data
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

pytestmark = pytest.mark.integration
WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


def own_samples(count=22):
    info = get_worker_info()
    samples = list(regression_data(count))
    return samples if info is None else samples[: count // 4] if info.id == 0 else samples[count // 4 :]


def noisy_buffer():
    """Draws at every sample, and what comes next depends on all draws so far."""
    waiting = []
    for x, y in own_samples():
        waiting.append((x + noise(), y))
        if len(waiting) > 4:
            yield waiting.pop(torch.randint(len(waiting), ()))
    yield from waiting


def noisy_collate(samples):
    x, y = data.default_collate(samples)
    return x + noise(), y


class Resumable(IterableDataset):
    def __init__(self, ballast=0):
        self.place, self.ballast, self.reads = {"next": 0}, bytes(ballast), []

    def __iter__(self):
        samples = own_samples()
        while self.place["next"] < len(samples):
            x, y = samples[self.place["next"]]
            self.place["next"] += 1
            yield x + noise(), y
        self.place["next"] = 0

    def state_dict(self):
        return {"place": self.place, "ballast": self.ballast}

    def load_state_dict(self, state):
        self.place = state["place"]


class Counting(IterableDataset):
    """Its order follows from how often it has been read."""

    def __init__(self):
        self.passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(random.Random(self.passes).sample(own_samples(), 22))


class Pending(IterableDataset):
    """Hides its epoch, and begins the next pass where the state that it was given says."""

    def __init__(self):
        self.hidden = SimpleNamespace(epoch=0, next=0, start=0)

    def __iter__(self):
        hidden = self.hidden
        hidden.next, hidden.start = hidden.start, 0
        hidden.epoch += hidden.next == 0
        samples = own_samples()
        for sample in random.Random(hidden.epoch).sample(samples, len(samples))[hidden.next :]:
            hidden.next += 1
            yield sample

    def state_dict(self):
        return {"epoch": self.hidden.epoch, "start": self.hidden.next}

    def load_state_dict(self, state):
        vars(self.hidden).update(state)


class Buckets(data.Sampler):
    def __init__(self):
        self.buckets = {size: [(index, size) for index in range(size, 22, 4)] for size in range(4)}

    def __iter__(self):
        for bucket in self.buckets.values():
            random.shuffle(bucket)
            yield [index for index, _ in bucket]


class InPlace(data.Sampler):
    def __init__(self):
        self.order, self.generator = list(range(22)), np.random.default_rng(0)

    def __iter__(self):
        self.generator.shuffle(self.order)
        return iter(self.order)


class Eager(data.Sampler):
    def __iter__(self):
        return iter(torch.randperm(22).split(6))


class Lazy(data.Sampler):
    def __iter__(self):
        left = list(range(22))
        while left:
            yield left.pop(torch.randint(len(left), ()))


class Opaque(DataLoader):
    def __iter__(self):
        return ([x + noise(), y] for x, y in super().__iter__())


def sampled(sampler, **options):
    return lambda: DataLoader(Augmented(22), 6, sampler=sampler(), **options)


def distributed(batch=12):
    dataset = regression_data(46)
    return DataLoader(dataset, batch // dist.get_world_size(), sampler=data.DistributedSampler(dataset))


def hub_stream(shuffles=False, **options):
    import datasets

    x, y = regression_data(22).tensors
    stream = datasets.Dataset.from_dict({"x": x.tolist(), "y": y.tolist()}).to_iterable_dataset(2)
    stream = stream.shuffle(seed=0, buffer_size=5).map(dict) if shuffles else stream
    return DataLoader(
        stream, 6, collate_fn=lambda rows: [torch.tensor([row[k] for row in rows]) for k in "xy"], **options
    )


def stateful_loader():
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(regression_data(22), 6, shuffle=True)


LOADERS = {
    "augmented": lambda: DataLoader(Augmented(22), 6, shuffle=True),
    "workers": lambda: DataLoader(Augmented(22), 6, shuffle=True, **WORKERS),
    "persistent workers": lambda: DataLoader(Augmented(22), 6, shuffle=True, **PERSISTENT),
    "own generator": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "own generator, persistent": lambda: shuffled(generator=torch.Generator().manual_seed(1), **PERSISTENT),
    "weighted": sampled(lambda: data.WeightedRandomSampler(range(1, 23), 22)),
    "shuffled in place": sampled(InPlace),
    "lazy sampler": sampled(Lazy),
    "lazy sampler, workers": sampled(Lazy, **WORKERS),
    "eager batches, persistent": lambda: DataLoader(Augmented(22), batch_sampler=Eager(), **PERSISTENT),
    "distributed sampler": distributed,
    "stream": lambda: DataLoader(Stream(noisy_buffer), 6, collate_fn=noisy_collate),
    "stream, workers": lambda: DataLoader(Stream(noisy_buffer), 6, collate_fn=noisy_collate, **WORKERS),
    "stream, persistent": lambda: DataLoader(Stream(noisy_buffer), 6, collate_fn=noisy_collate, **PERSISTENT),
    "counting stream": lambda: DataLoader(Counting(), 6),
    "state_dict": lambda: DataLoader(Resumable(), 6),
    "large state_dict": lambda: DataLoader(Resumable(100_000), 6),
    "state_dict, workers": lambda: DataLoader(Resumable(), 6, **WORKERS),
    "state_dict, persistent": lambda: DataLoader(Resumable(), 6, **PERSISTENT),
    "datasets": hub_stream,
    "datasets, workers": partial(hub_stream, **WORKERS),
    "datasets, shuffled": partial(hub_stream, shuffles=True),
    "state across epochs": lambda: DataLoader(Pending(), 6),
    "state across epochs, workers": lambda: DataLoader(Pending(), 6, **WORKERS),
    "wrapped stream": lambda: DataLoader(data.ChainDataset([Counting()]), 6),
    "buckets": lambda: DataLoader(Augmented(22), batch_sampler=Buckets()),
    "arrays as batches": lambda: DataLoader(Augmented(22), batch_sampler=np.array_split(np.arange(22), 4)),
    "own __iter__": lambda: Opaque(regression_data(22), 6, shuffle=True),
    "torchdata": stateful_loader,
}


@pytest.mark.parametrize("name", LOADERS)
def test_loader_resumes(tmp_path, name, pytestconfig):
    is_slow = ("workers" in name or "persistent" in name) and not pytestconfig.option.every_case
    assert_resumes(Script(LOADERS[name]), tmp_path, every=3 if is_slow else 1)


@pytest.mark.parametrize("name", ["lazy sampler", "stream", "state_dict", "state_dict, workers", "own generator"])
@pytest.mark.parametrize("saves_first", [False, True])
@pytest.mark.sampled
def test_with_reading_ahead_and_other_draws_in_between(tmp_path, name, saves_first):
    script = Script(LOADERS[name], validates_within=True, saves_first=saves_first)
    assert_resumes(script, tmp_path, gradient_accumulation_steps=2)


def test_stream_that_is_interrupted_at_every_batch(tmp_path):
    script = Script(lambda: DataLoader(Stream(noisy_buffer), 2), validates_within=True, is_noisy=False, epochs=1)
    assert_resumes(script, tmp_path, 2, [1, 2])


@pytest.mark.parametrize("name", ["augmented", "stream", "state_dict"])
@pytest.mark.parametrize("option", [{"split_batches": False}, {"dispatch_batches": True}, {"split": False}], ids=str)
def test_ways_of_dealing(tmp_path, name, option):
    assert_resumes(Script(LOADERS[name], loader_options=option), tmp_path, gradient_accumulation_steps=2)


@pytest.mark.parametrize("name", ["counting stream", "state_dict", "state_dict, workers", "datasets"])
def test_stream_goes_on_with_other_processes(tmp_path, name):
    assert_resumes(Script(LOADERS[name], is_noisy=False), tmp_path, 2, [1, 3], every=2)


def take(accelerator, make, folder, count=None, **options):
    """Resume, or else save after `count` batches. Returns the gathered batches."""
    loader = accelerator.prepare_data_loader(make(), **options)
    if count is None:
        accelerator.load_state(folder)
    batches = []
    for batch in loader:
        batches.append(accelerator.gather_for_metrics(batch).tolist())
        if len(batches) == count:
            accelerator.save_state(folder)
            break
    return batches


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(2, 1), (2, 3), (1, 2)])
def test_distributed_sampler_goes_on_with_the_same_global_batch(tmp_path, saved_on, loaded_on):
    def resume(accelerator):
        with warnings.catch_warnings(action="error"):
            return take(accelerator, make, tmp_path)

    def make():
        return DataLoader(range(46), 12 // dist.get_world_size(), sampler=data.DistributedSampler(range(46)))

    whole = on(2, take, make, tmp_path, 4)[0]
    on(saved_on, take, make, tmp_path, 1)
    assert list(map(set, on(loaded_on, resume)[0])) == list(map(set, whole[1:]))


@pytest.mark.parametrize("loaded_on", [1, 3])
def test_per_process_batches_go_on_with_the_next_sample(tmp_path, loaded_on):
    script = partial(take, split_batches=False)
    on(2, script, partial(ids, 23, 2), tmp_path, 2)
    assert sum(on(loaded_on, script, partial(ids, 23, 2), tmp_path)[0], []) == list(range(8, 23))  # noqa: RUF017


class Guarded(data.Dataset):
    def __init__(self, first):
        self.first = first

    def __len__(self):
        return 20

    def __getitem__(self, index):
        assert index >= self.first, "a skipped sample was loaded"
        return index


class GuardedStream(IterableDataset):
    def __init__(self, first):
        self.samples, self.place = Guarded(first), {"next": 0}

    def __iter__(self):
        for index in range(self.place["next"], 20):
            self.place["next"] = index + 1
            yield self.samples[index]

    def state_dict(self):
        return self.place

    def load_state_dict(self, state):
        self.place = state


@pytest.mark.parametrize(("kind", "workers"), [(Guarded, 0), (Guarded, 2), (GuardedStream, 0), (GuardedStream, 1)])
def test_skipped_samples_are_not_loaded(tmp_path, kind, workers):
    on(2, take, lambda: DataLoader(kind(0), 4, num_workers=workers), tmp_path, 3)
    resumed = on(2, take, lambda: DataLoader(kind(12), 4, num_workers=workers), tmp_path)
    assert resumed[0] == [[12, 13, 14, 15], [16, 17, 18, 19]]


def test_map_style_draws_do_not_depend_on_the_workers(tmp_path):
    def script(accelerator, workers):
        torch.manual_seed(0)
        return torch.cat([x for x, _ in accelerator.prepare(DataLoader(Augmented(9), 4, num_workers=workers))])

    assert torch.equal(on(2, script, 0)[1], on(2, script, 2)[1])


@pytest.mark.parametrize(
    ("make", "phrase"),
    [
        (partial(ids, 20, 5), "batch_size=4, but this run's has batch_size=5"),
        (partial(ids, 21, 4), "samples=20, but this run's has samples=21"),
        (partial(ids, 20, 4, shuffle=True), "sampler=SequentialSampler"),
    ],
)
def test_other_loader_within_an_epoch_is_refused(tmp_path, make, phrase):
    on(2, take, partial(ids, 20, 4), tmp_path, 2)
    assert_refused(2, lambda accelerator: take(accelerator, make, tmp_path), phrase, "skip=['loaders']")


def test_data_of_their_own_cannot_be_redivided_within_an_epoch(tmp_path):
    on(2, partial(take, split=False), partial(ids, 20, 4), tmp_path, 2)
    assert_refused(3, lambda each: take(each, partial(ids, 20, 4), tmp_path, split=False), "processes=2", "processes=3")


def save_after_an_epoch(accelerator, loader, folder):
    loader = accelerator.prepare(loader)
    list(loader)
    accelerator.save_state(folder)


def test_other_batch_size_between_epochs_keeps_the_epoch(tmp_path):
    def resume(accelerator):
        loader = accelerator.prepare(ids(30, 5))
        accelerator.load_state(tmp_path)
        return loader.epoch, len(list(loader))

    on(2, save_after_an_epoch, ids(20, 4), tmp_path)
    assert on(3, resume) == [(1, 6)] * 3


@pytest.mark.parametrize(
    "split",
    [
        lambda indices: DataLoader(data.Subset(range(9), indices)),
        lambda indices: DataLoader(data.Subset({str(n): n for n in range(9)}, list(map(str, indices)))),
        lambda indices: DataLoader(range(9), sampler=data.SubsetRandomSampler(indices)),
    ],
)
def test_other_split_of_the_data_is_refused(tmp_path, split):
    on(1, save_after_an_epoch, split([1, 2, 3]), tmp_path)
    other = split([1, 2, 4])
    assert_refused(1, lambda accelerator: take(accelerator, lambda: other, tmp_path), "subset has other indices")


def test_stream_that_cannot_be_repeated_is_reported(tmp_path):
    def make():
        return DataLoader(Stream(lambda: np.random.default_rng().permutation(1000)[:20]), 4)

    def resume(accelerator):
        with pytest.warns(UserWarning, match="does not begin its epoch as it did"):
            return len(take(accelerator, make, tmp_path))

    on(1, take, make, tmp_path, 2)
    assert on(1, resume) == [3]


def test_recording_takes_any_sample_and_a_state_dict_that_fails():
    class Failing(Stream):
        def state_dict(self):
            raise OSError

        load_state_dict = state_dict

    def script(accelerator):
        cyclic = []
        cyclic.append(cyclic)
        loader = DataLoader(Failing(lambda: [cyclic, np.arange(3), np.arange(2)]), 2, collate_fn=len)
        return list(accelerator.prepare(loader))

    assert on(1, script) == [[2, 1]]
