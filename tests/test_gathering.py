"""Results come back as one process would have had them."""

import itertools
from collections.abc import MutableMapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from support import assert_refused, ids, on
from torch.utils.data import DataLoader

TRANSPORTS = pytest.mark.parametrize("transport", ["shm", "gloo"])


def in_loop(accelerator, loader, result=lambda batch: batch):
    return [accelerator.gather_for_metrics(result(batch)) for batch in accelerator.prepare(loader)]


@TRANSPORTS
@pytest.mark.parametrize(("count", "batch"), [(5, 2), (5, 1)])
def test_each_id_once_in_order(count, batch, transport):
    results = on(2, lambda a: torch.cat(in_loop(a, ids(count, batch))).tolist(), transport=transport)
    assert results == [list(range(count))] * 2


def test_dict_of_tensors_and_strings():
    def script(accelerator):
        gathered = in_loop(accelerator, DataLoader([{"id": id, "text": f"t{id}"} for id in range(4)], 3))
        return [(batch["id"].tolist(), batch["text"]) for batch in gathered]

    assert on(2, script) == [[([0, 1, 2], ["t0", "t1", "t2"]), ([3], ["t3"])]] * 2


class Pair(NamedTuple):
    id: object
    name: object


@dataclass
class Output:
    pair: Pair
    missing: None = None


FORMS = {
    "tensor": lambda batch: batch,
    "numpy": lambda batch: batch.numpy(),
    "list": lambda batch: batch.tolist(),
    "several rows a sample": lambda batch: batch.repeat_interleave(3),
    "ragged lists": lambda batch: [[id] * (id % 3 + 1) for id in batch.tolist()],
    "ragged tensors": lambda batch: [torch.full((id % 4 + 7,), id) for id in batch.tolist()],
    "records": lambda batch: [{"id": id, "text": str(id)} for id in batch.tolist()],
    "tuple": lambda batch: (batch, batch[:, None] * 0.5),
    "fields": lambda batch: [batch * 2, batch + 1, batch],
    "nested": lambda batch: {"out": Output(Pair(batch, [str(id) for id in batch.tolist()]))},
}


@pytest.mark.parametrize("processes", [1, 2, 3, 4])
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.sampled
def test_any_form_in_the_loop_and_after_it(name, processes):
    form = FORMS[name]

    def script(accelerator):
        for count, batch in itertools.product(range(1, 14), range(1, 7)):
            during = in_loop(accelerator, ids(count, batch), form)
            assert repr(during) == repr(list(map(form, ids(count, batch)))), (count, batch, during)
            after = accelerator.gather_for_metrics(form(torch.cat(list(accelerator.prepare(ids(count, batch))))))
            assert repr(after) == repr(form(torch.arange(count))), (count, batch, after)

    on(processes, script)


def test_flattened_tokens():
    results = on(2, lambda a: torch.cat(in_loop(a, ids(11, 5), FORMS["several rows a sample"])).tolist())
    assert results == [[id for id in range(11) for _ in range(3)]] * 2


def test_samples_with_different_numbers_of_rows():
    results = on(2, lambda a: torch.cat(in_loop(a, ids(5, 2), lambda batch: batch.repeat_interleave(batch))).tolist())
    assert results == [[1, 2, 2, 3, 3, 3, 4, 4, 4, 4]] * 2


@pytest.mark.parametrize("batch", [4, 5, 8])
def test_zipped_loaders(batch):
    def script(accelerator):
        short, long = accelerator.prepare(ids(11, batch), ids(40, batch))
        pairs = [accelerator.gather_for_metrics((a, b)) for a, b in zip(short, long, strict=False)]
        return [torch.cat(column).tolist() for column in zip(*pairs, strict=True)]

    assert on(2, script) == [[list(range(11)), list(range(-(-11 // batch) * batch))]] * 2


@pytest.mark.parametrize("processes", [2, 3])
def test_results_gathered_after_the_loop(processes):
    def script(accelerator):
        loader = accelerator.prepare(ids(11, 5))
        kept = [batch * 1 for batch in loader]
        by_batch = accelerator.gather_for_metrics(kept)
        return accelerator.gather_for_metrics(torch.cat(kept)).tolist(), [each.tolist() for each in by_batch]

    assert on(processes, script) == [(list(range(11)), [[0, 1, 2, 3, 4], [5, 6, 7, 8, 9], [10]])] * processes


def test_validation_inside_a_training_loop():
    def script(accelerator):
        train, validation = accelerator.prepare(ids(7, 3), ids(5, 2))
        seen = []
        for batch in train:
            kept = [id for each in validation for id in each.tolist()]
            seen.append((accelerator.gather_for_metrics(kept), accelerator.gather_for_metrics(batch).tolist()))
        return seen

    assert on(2, script) == [[([0, 1, 2, 3, 4], batch) for batch in ([0, 1, 2], [3, 4, 5], [6])]] * 2


def test_scalar_gives_a_value_for_each_process_with_samples():
    results = on(2, lambda a: [each.tolist() for each in in_loop(a, ids(5, 4), torch.sum)])
    assert results == [[[1, 5], [4]]] * 2


def test_filler_counts_for_nothing_in_gather_and_reduce():
    def script(accelerator):
        for batch in accelerator.prepare(DataLoader([5.0], 2)):
            total = batch.sum()
            reduced = [accelerator.reduce(total, how).item() for how in ("sum", "mean", "min", "max")]
            result = accelerator.gather(batch + 1).tolist(), reduced, accelerator.mean(total).item()
        return result

    assert on(3, script) == [([6], [5, 5, 5, 5], 5)] * 3


def test_rows_that_cannot_be_placed_raise():
    def script(accelerator):
        kept = torch.cat(list(accelerator.prepare(ids(11, 4))))
        accelerator.gather_for_metrics(kept[kept % 3 == 0])

    assert_refused(2, script, "cannot tell which row")


@TRANSPORTS
def test_gather_accepts_different_first_dimensions(transport):
    def script(accelerator):
        rank = accelerator.process_index
        gathered = accelerator.gather({"x": torch.full((rank, 2), rank), "text": "é" * 3_000_000 * rank})
        return gathered["x"].tolist(), list(map(len, gathered["text"]))

    assert on(3, script, transport=transport) == [([[1, 1], [2, 2], [2, 2]], [0, 3_000_000, 6_000_000])] * 3


@TRANSPORTS
@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda a, rank: a.reduce(torch.ones((2, 3) if rank else (3, 2))), ["(3, 2)", "(2, 3)"]),
        (lambda a, rank: a.gather(torch.ones(2, dtype=torch.int32 if rank else None)), ["float32", "int32"]),
        (lambda a, rank: a.gather(torch.ones(2, 3 + rank)), ["(2, 4)", "pad_across_processes"]),
        (lambda a, rank: a.gather({"ab"[rank]: torch.ones(1)}), ["'a'", "'b'"]),
        (lambda a, rank: a.gather((each for each in ()) if rank else 1), ["cannot send"]),
        (lambda a, rank: a.reduce(1, ("sum", "max")[rank]), ["sum of", "max of"]),
        (lambda a, rank: a.reduce("text"), ["Use gather"]),
        (lambda a, rank: a.broadcast(torch.ones(1 + rank)), ["(1,)", "(2,)"]),
        (lambda a, rank: a.broadcast(1, from_process=2), ["from 0 to 1"]),
        (lambda a, rank: a.reduce(1) if rank else a.wait_for_everyone(), ["reduce", "wait_for_everyone"]),
    ],
)
def test_disagreement_shows_both_sides(call, phrases, transport):
    assert_refused(2, lambda a: call(a, a.process_index), *phrases, transport=transport)


def test_reduce_over_any_nesting_leaves_its_input_alone():
    def script(accelerator):
        own = torch.tensor([1.0 + accelerator.process_index])
        total = accelerator.reduce({"t": own, "n": (2, 0.5 if accelerator.process_index else 0), "a": np.ones(2)})
        mean = accelerator.reduce(own, "mean", scale=2)
        return own.item(), total["t"].item(), total["n"], total["a"].tolist(), mean.item()

    assert on(2, script) == [(own, 3.0, (4, 0.5), [2.0, 2.0], 3.0) for own in (1.0, 2.0)]


def test_broadcast_of_objects_and_in_place():
    def script(accelerator):
        own = torch.tensor([accelerator.process_index])
        accelerator.broadcast([own], from_process=1)
        sent = accelerator.broadcast({"a": "text", "b": torch.ones(2)} if accelerator.is_main_process else None)
        return own.item(), sent["a"], sent["b"].tolist()

    assert on(3, script) == [(1, "text", [1, 1])] * 3


def test_pad_across_processes():
    def script(accelerator):
        own = torch.ones(1, 1 + accelerator.process_index)
        return [accelerator.pad_across_processes(own, 1, -1, first).tolist() for first in (False, True)]

    assert on(2, script) == [[[[1, -1]], [[-1, 1]]], [[[1, 1]], [[1, 1]]]]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("count", [0, 2, 7])
def test_split_between_processes_and_back(count, padded):
    prompts = {"text": [f"p{id}" for id in range(count)], "id": torch.arange(count)}

    def script(accelerator):
        with accelerator.split_between_processes(prompts, apply_padding=padded) as own:
            answers = [text.upper() for text in own["text"]]
        return len(own["id"]), accelerator.gather_for_metrics(answers)

    sizes, answers = zip(*on(3, script), strict=True)
    assert list(answers) == [[f"P{id}" for id in range(count)]] * 3
    assert sum(sizes) == (-(-count // 3) * 3 if padded else count)


class Wrapper(MutableMapping):
    def __init__(self, **items):
        self.inner = items

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


def test_a_mapping_that_wraps_a_dict_is_left_as_it_was():
    def script(accelerator):
        with accelerator.split_between_processes(whole := Wrapper(ids=torch.arange(4))) as own:
            return len(own["ids"]), len(whole["ids"])

    assert on(2, script) == [(2, 4)] * 2


def test_total_of_a_loop_with_filler_is_refused_unless_the_script_left_that_out():
    def script(accelerator, samples=7, leaves_out=False):
        loader = accelerator.prepare(ids(samples, 3))
        total = sum(len(batch[: loader.share_size] if leaves_out else batch) for batch in loader)
        return accelerator.reduce(total)

    assert_refused(2, script, "ran filler", "gather_for_metrics")
    assert on(2, script, 7, True) == [7, 7]
    assert on(2, script, 8) == [8, 8]


@pytest.mark.parametrize("join", ["reduce", "gather_for_metrics"])
def test_any_value_may_be_reduced_after_a_loop_whose_results_were_joined(join):
    def script(accelerator):
        for batch in accelerator.prepare(ids(7, 3)):
            getattr(accelerator, join)(batch.sum())
        return accelerator.reduce(1)

    assert on(2, script) == [2, 2]
