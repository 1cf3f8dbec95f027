"""The planner, and the schedule of streamed layers."""

import subprocess
import sys
from itertools import cycle, islice, pairwise

import pytest
import torch
from big import Net, empty
from hypothesis import given
from hypothesis import strategies as st
from layouts import Llama

from paceline import PacelineError, infer_auto_device_map
from paceline.bigmodel import memory
from paceline.bigmodel.planning import STRATEGIES, Layer, lineage, plan, shorten
from paceline.bigmodel.schedule import Schedule

SIZES = st.lists(st.integers(0, 50), min_size=1, max_size=12)


@given(
    SIZES, st.lists(st.integers(0, 200), min_size=1, max_size=4), st.sampled_from(STRATEGIES), st.booleans(), st.data()
)
def test_a_plan_keeps_its_budgets_and_ties(sizes, rooms, strategy, backfills, data):
    keys = st.sets(st.integers(0, len(sizes) - 1), max_size=2)
    layers = [Layer(f"{at // 3}.{at}", {key: sizes[key] for key in data.draw(keys)}) for at in range(len(sizes))]
    budgets = dict(enumerate(rooms[1:])) | {"cpu": rooms[0]}
    main, *_ = computing = [device for device in list(budgets)[:-1] if budgets[device]] or ["cpu"]
    try:
        places = plan(layers, budgets, strategy, backfills)
    except PacelineError:
        assert max(sum(each.tensors.values()) for each in layers) > budgets[main]
        return
    homes = {(key, places[layer.path]) for layer in layers for key in layer.tensors}
    assert len(homes) == len({key for key, _ in homes})
    window = 2 * max((sum(each.tensors.values()) for each in layers if places[each.path] not in computing), default=0)
    for device, budget in budgets.items():
        assert sum(sizes[key] for key, home in homes if home == device) <= max(budget - window * (device == main), 0)
    if sum(sizes[key] for key, _ in homes) <= budgets[main]:
        assert not window
    short = shorten(places)
    assert all([short[each] for each in lineage(path) if each in short] == [at] for path, at in places.items())


@pytest.mark.parametrize(
    ("strategy", "budget", "counts"),
    [
        ("sequential", 100, [10, 2, 0, 0]),
        ("balanced", 100, [4, 4, 4, 0]),
        ("auto", 100, [4, 4, 4, 0]),
        ("balanced_low_0", 100, [0, 6, 6, 0]),
        ("balanced_low_0", 50, [2, 5, 5, 0]),
        ("balanced", 30, [1, 3, 3, 5]),
    ],
)
def test_strategies(strategy, budget, counts):
    places = plan([Layer(str(at), {at: 10}) for at in range(12)], dict.fromkeys([0, 1, 2], budget), strategy, False)
    assert [list(places.values()).count(device) for device in (0, 1, 2, "disk")] == counts


def test_a_map_keeps_blocks_and_ties_whole_and_follows_dtypes():
    options = {"max_memory": {"cpu": "1.5 MB", "cuda:0": "1.5mb"}, "activation_memory": 0, "offload_buffers": True}
    assert infer_auto_device_map(empty(), **options) == {
        **dict.fromkeys(["gain", "embed", "layers.0", "head"], 0),
        **dict.fromkeys(["layers.1", "layers.2", "layers.3"], "cpu"),
    }
    assert infer_auto_device_map(empty(), dtype=torch.bfloat16, **options) == {"": 0}
    wide = {f"layers.{n}.saved": "float64" for n in range(4)}
    assert infer_auto_device_map(empty(), dtype="bfloat16", special_dtypes=wide, **options) != {"": 0}
    assert "layers.2.called" in infer_auto_device_map(Net(), no_split_module_classes=[], **options)
    assert infer_auto_device_map(empty(), {"cpu": 1_900_000}, activation_memory=0) == {"": "cpu"}
    assert infer_auto_device_map(empty(), {"cpu": 1_900_000}) != {"": "cpu"}


def test_the_main_gpu_runs_what_is_offloaded_even_if_it_holds_nothing():
    device_map = infer_auto_device_map(empty(), {0: "600KB", "cpu": "1GB"}, offload_buffers=True)
    assert device_map == {"": "cpu"} and device_map.main_device == 0


def test_a_transformers_models_own_blocks_stay_whole():
    device_map = infer_auto_device_map(empty(Llama), {0: 20_000, 1: 20_000, 2: 20_000}, strategy="balanced")
    assert {path for path in device_map if "layers" in path} == {"model.layers.0", "model.layers.1"}


@pytest.mark.parametrize(
    ("text", "size"), [("10GB", 10**10), ("10 GiB", 10 * 2**30), ("1.5gb", 15 * 10**8), (1e9, 10**9), (0, 0)]
)
def test_sizes_as_people_write_them(text, size):
    assert memory.read_budgets({"CPU": text}) == {"cpu": size}


def test_a_containers_limit_is_the_budget(small_memory):
    code = "from paceline.bigmodel import memory; print(memory.read_budgets(None)['cpu'])"
    job = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, preexec_fn=lambda: small_memory.write_text("0")
    )
    assert 2**29 < int(job.stdout) < 2**30


@given(SIZES, st.integers(0, 150), st.data())
def test_a_schedule_keeps_its_room_and_has_what_is_used(sizes, room, data):
    schedule, held = Schedule(sizes, room), set()
    for layer in data.draw(st.lists(st.integers(0, len(sizes) - 1))):
        drop, fetch = schedule.use(layer)
        assert held >= set(drop) and not held & set(fetch)
        held = held - set(drop) | set(fetch)
        assert layer in held and (sum(sizes[each] for each in held) <= room or held == {layer})


@given(st.permutations(range(7)), st.booleans())
def test_a_schedule_learns_any_order_and_then_fetches_only_ahead_and_once(order, goes_back):
    order = [*order, *order[-2:0:-1]] if goes_back else order
    schedule = Schedule([1] * 7, 2)
    for turn, (layer, following) in enumerate(islice(pairwise(cycle(order)), 3 * len(order))):
        fetch = schedule.use(layer).fetch
        if turn >= 2 * len(order):
            assert schedule.at_hand == [layer, following] and fetch in ([following], [])
