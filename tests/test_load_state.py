"""What `load_state` takes, and what it refuses before any state changes."""

import copy
import io
import json
import random
import warnings
from collections import Counter
from contextlib import redirect_stderr
from dataclasses import dataclass, field, make_dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures.make import Box
from saving import MANIFEST, save
from support import assert_all_close, assert_refused, ids, on
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader

from paceline import PacelineError


def layers(*widths, dtype=torch.float32):
    return nn.Sequential(*(nn.Linear(4, width, dtype=dtype) for width in widths))


def tied():
    model = layers(3, 3)
    model[1].weight = model[0].weight
    return model


class Picky(Box):
    def load_state_dict(self, state):
        self.state = state
        assert state != "saved", "not this one"


def adam(model):
    return torch.optim.Adam(model.parameters())


@pytest.mark.parametrize(
    ("change", "phrases"),
    [
        ({"model": lambda: layers(3, 5)}, ["1.weight of model 0", "(5, 4) here", "(3, 4) in the checkpoint"]),
        ({"model": lambda: layers(3, 3, dtype=torch.float64)}, ["0.weight", "float64"]),
        ({"model": lambda: layers(3)}, ["this run lacks 1.weight, 1.bias"]),
        ({"model": lambda: layers(3, 3, 3)}, ["the checkpoint lacks 2.weight"]),
        ({"model": tied}, ["0.weight and 1.weight", "tied"]),
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters())}, ["1 (Adam)", "1 (SGD)"]),
        ({"optimizer": lambda model: adam(model[0])}, ["groups of [2]", "[4]"]),
        ({"optimizer": lambda model: adam(model[::-1])}, ["has 0/1.weight (3, 4) where the checkpoint has 0/0.weight"]),
        ({"objects": lambda: [Box("live")]}, ["Of objects", "2 (Box, Box)"]),
        ({"objects": lambda: [Box("live"), Picky("live")]}, ["registered object 1 (Picky)", "not this one"]),
    ],
)
def test_mismatch_is_refused_before_any_state_changes(tmp_path, change, phrases):
    def script(accelerator, call, model=lambda: layers(3, 3), optimizer=adam, objects=None):
        model, objects = model(), objects() if objects else [Box(call), Box(call)]
        accelerator.prepare(model, optimizer(model))
        accelerator.register_for_checkpointing(*objects)
        before = [each.clone() for each in model.parameters()], [each.state for each in objects], torch.get_rng_state()
        try:
            (accelerator.save_state if call == "saved" else accelerator.load_state)(tmp_path)
        finally:
            assert_all_close([list(model.parameters()), before[0]], before[0], 0)
            assert [each.state for each in objects] == before[1] and torch.equal(torch.get_rng_state(), before[2])

    on(2, script, "saved")
    assert_refused(2, lambda accelerator: script(accelerator, "live", **change), *phrases)


def test_evaluation_loads_the_model_alone_and_a_late_optimizer_is_refused(tmp_path):
    def script(accelerator, **options):
        model, loader = accelerator.prepare(nn.Sequential(*(nn.Linear(128, 128) for _ in range(4))), ids(5, 2))
        accelerator.load_state(tmp_path, **options)
        assert (model[3].bias == 4).all() and len(list(loader)) == 3
        accelerator.prepare(adam(model))

    save(4, tmp_path)
    assert_refused(2, script, "load_state came too early", "skip=['optimizers']")
    on(2, lambda accelerator: script(accelerator, skip=["optimizers", "objects"]))


def test_compiling_is_no_part_of_a_checkpoint(tmp_path):
    def script(accelerator, wrap, call):
        model = layers(3, 3)
        model[1] = wrap(model[1])
        accelerator.prepare(wrap(model), adam(model))
        getattr(accelerator, call)(tmp_path)
        return list(model.parameters())

    expected = on(1, script, torch.compile, "save_state")[0]
    assert_all_close(on(1, script, lambda model: model, "load_state"), expected, 0)


def test_buffers_that_take_their_shape_from_the_data_and_extra_state(tmp_path):
    class Noting(nn.Linear):
        def get_extra_state(self):
            return self.note

        def set_extra_state(self, note):
            self.note = note

    def script(accelerator, size, call):
        model = Noting(2, 2)
        model.note = {"seen": np.arange(size)}
        model.register_buffer("ranges", torch.arange(size))
        accelerator.prepare(model)
        getattr(accelerator, call)(tmp_path)
        return model.ranges.tolist(), model.note["seen"].tolist()

    assert on(2, script, 3, "save_state") == on(2, script, 0, "load_state")


SCHEDULERS = [
    lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 5]),
    lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 10),
    lambda optimizer: lr_scheduler.CyclicLR(optimizer, 0.01, 0.1, 2, scale_fn=lambda x: 1 / x, cycle_momentum=False),
    lambda optimizer: torch.optim.swa_utils.SWALR(optimizer, 0.05),
    lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=3),
    lambda optimizer: lr_scheduler.SequentialLR(
        optimizer, [lr_scheduler.LinearLR(optimizer), lr_scheduler.CosineAnnealingLR(optimizer, 5)], [4]
    ),
]


@pytest.mark.parametrize("make_scheduler", SCHEDULERS)
def test_schedulers(tmp_path, make_scheduler):
    def script(accelerator, first):
        optimizer = adam(model := layers(3))
        scheduler = make_scheduler(optimizer)
        metric = [1.0] if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau) else []
        scheduler = accelerator.prepare(model, optimizer, scheduler)[2]
        rates = []
        for step in range(first, 8):
            if step == 3:
                (accelerator.load_state if first else accelerator.save_state)(tmp_path)
            optimizer.step()
            scheduler.step(*metric)
            rates.append(optimizer.param_groups[0]["lr"])
        return rates

    assert on(1, script, 0)[0][3:] == on(1, script, 3)[0]


def test_scheduler_that_was_not_prepared_stops_a_start_but_no_save_or_rollback(tmp_path):
    def script(accelerator):
        lr_scheduler.StepLR(optimizer := accelerator.prepare(torch.optim.SGD(layers(3).parameters())), 2)
        with pytest.raises(PacelineError, match="would begin its schedule again"):
            accelerator.load_state()
        with pytest.warns(UserWarning, match="scheduler that was not passed to prepare") as caught:
            folder = accelerator.save_state()
        assert caught[0].filename == __file__
        assert accelerator.load_state(skip=["schedulers"]) == folder
        optimizer.step()
        assert accelerator.load_state() == folder

    on(1, script, project_dir=tmp_path)


def test_registered_generators_and_objects_that_differ_by_process(tmp_path):
    def script(accelerator, call):
        rank = accelerator.process_index if call == "save_state" else 9
        own = [torch.Generator().manual_seed(rank), np.random.default_rng(rank), np.random.RandomState(rank)]
        own += [random.Random(rank), average := layers(300)]
        nn.init.constant_(average[0].weight, rank)
        accelerator.register_for_checkpointing(*own)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            getattr(accelerator, call)(tmp_path)
        draws = [torch.rand((), generator=own[0]).item(), *(each.random() for each in own[1:4])]
        return [*draws, average[0].weight.mean().item()], len(caught)

    saved = on(2, script, "save_state")
    assert saved[0] != saved[1] and on(2, script, "load_state") == saved
    assert on(3, script, "load_state") == [(saved[0][0], 5), saved[0], saved[0]]


@pytest.mark.parametrize("loaded_on", [(1,), (2,), (3,), (2, 2)])
@pytest.mark.parametrize("saved_on", [(2,), (2, 2)])
def test_sharded_module_is_written_and_read_in_parts(tmp_path, saved_on, loaded_on):
    def script(accelerator, mesh, call):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        torch.manual_seed(call == "load_state")
        model = layers(7, 1)
        if mesh != (1,):
            fully_shard(model, mesh=init_device_mesh("cpu", mesh, mesh_dim_names=("copy", "part")[-len(mesh) :]))
        accelerator.register_for_checkpointing(model)
        getattr(accelerator, call)(tmp_path)
        return [each if mesh == (1,) else each.full_tensor() for each in model.state_dict().values()]

    torch.manual_seed(0)
    on(int(np.prod(saved_on)), script, saved_on, "save_state")
    assert_all_close(on(int(np.prod(loaded_on)), script, loaded_on, "load_state"), list(layers(7, 1).parameters()), 0)
    parts = json.loads((tmp_path / MANIFEST).read_text())["tensors"]["objects/0/0.weight"]["parts"]
    assert [(part["file"].split("/")[1][0], part["offset"]) for part in parts] == [("0", [0, 0]), ("1", [4, 0])]


def test_loading_in_inference_mode_and_into_buffers_made_there(tmp_path):
    def script(accelerator):
        model = layers(3)
        model.register_buffer("seen", torch.zeros(2))
        _, optimizer = accelerator.prepare(model, adam(model))
        for _ in range(2):
            accelerator.backward(model(torch.ones(1, 4)).mean())
            optimizer.step()
            accelerator.save_state(tmp_path)
            with torch.inference_mode():
                model.seen = model.seen + 1
                accelerator.load_state(tmp_path)
        return model.seen.tolist(), optimizer.state[model[0].bias]["step"].item()

    assert on(1, script) == [([0, 0], 2)]


def test_refusal_by_extra_state_changes_nothing_and_keeps_objects_tensors(tmp_path):
    class Refusing(nn.Linear):
        def get_extra_state(self):
            return {}

        def set_extra_state(self, state):
            raise ValueError("not mine")

    class InPlace(Box):
        def load_state_dict(self, state):
            self.state.copy_(state)

    def script(accelerator):
        model, tensors = accelerator.prepare(Refusing(2, 2)), [torch.zeros(2), torch.zeros(2)]
        accelerator.register_for_checkpointing(
            *(boxes := [Box(tensors[0]), InPlace(tensors[1]), picky := Picky("saved")])
        )
        accelerator.save_state(tmp_path)
        for each in (model.bias.detach(), *tensors):
            each.fill_(7)
        picky.state = "live"
        for skip, phrase in (("objects", "not mine"), ("models", "not this one")):
            with pytest.raises(PacelineError, match=phrase):
                accelerator.load_state(tmp_path, skip=skip)
        assert boxes[0].state is tensors[0] and all((each == 7).all() for each in (model.bias, *tensors))

    on(2, script)


def test_objects_with_no_state_yet_with_graphs_with_parameters_and_with_module_versions(tmp_path):
    class Lazy:
        def state_dict(self):
            return self.state

        def load_state_dict(self, state):
            self.state = state

    def script(accelerator):
        lazy, best = Lazy(), Box(torch.ones((), requires_grad=True) * 2)
        lazy.state = [nn.Parameter(torch.ones(2)), nn.BatchNorm1d(2).state_dict()]
        accelerator.register_for_checkpointing(lazy, best)
        accelerator.save_state(tmp_path)
        del lazy.state
        accelerator.load_state(tmp_path)
        return type(lazy.state[0]), lazy.state[0].requires_grad, lazy.state[1]._metadata, best.state.item()

    assert on(1, script) == [(nn.Parameter, True, {"": {"version": 2}}, 2)]


def test_skipped_model_keeps_its_gradients_and_its_optimizer_is_still_checked(tmp_path):
    def script(accelerator, width):
        model = layers(width)
        accelerator.prepare(model, adam(model))
        accelerator.backward(model(torch.ones(1, 4)).sum())
        if width == 3:
            return accelerator.save_state(tmp_path)
        with pytest.raises(PacelineError, match=r"0.weight \(5, 4\)"):
            accelerator.load_state(tmp_path, skip=["models"])
        accelerator.load_state(tmp_path, skip=["models", "optimizers"])
        return model[0].bias.grad.tolist()

    on(1, script, 3)
    assert on(1, script, 5) == [[1] * 5]


@dataclass(slots=True)
class Best:
    score: float = 0.0
    losses: list = field(default_factory=list)


def test_dataclasses_dicts_and_namespaces_are_saved_whole(tmp_path):
    def script(accelerator):
        records = [Best(0.5, [1.0]), {"step": 3}, Counter(seen=2), SimpleNamespace(step=3)]
        saved = copy.deepcopy(records)
        accelerator.register_for_checkpointing(*records)
        accelerator.save_state(tmp_path)
        records[0].losses.append(2.0)
        records[1]["later"] = records[2]["seen"] = records[3].step = 9
        accelerator.load_state(tmp_path)
        assert records == saved

    def renamed(accelerator):
        accelerator.register_for_checkpointing(make_dataclass("Other", ["score"])(0), {}, {}, {})
        accelerator.load_state(tmp_path)

    on(2, script)
    assert_refused(1, renamed, "a field losses")


def test_a_record_is_filled_in_place_and_checked_at_once(tmp_path):
    def script(accelerator):
        weight, history, twin = nn.Parameter(torch.ones(2)), [1], torch.zeros(1)
        record = {"weight": weight, "history": history, "a": torch.ones(1), "b": torch.zeros(1)}
        accelerator.register_for_checkpointing(record)
        accelerator.save_state(tmp_path)
        nn.init.zeros_(weight), history.append(2), record.update(a=twin, b=twin)
        accelerator.load_state(tmp_path)
        assert record["weight"] is weight and record["history"] is history
        assert [weight.tolist(), history, record["a"].item(), record["b"].item()] == [[1, 1], [1], 1, 0]
        with pytest.raises(PacelineError, match="average"):
            accelerator.register_for_checkpointing({"average": layers(3)})

    on(1, script)


def test_scheduler_inside_a_registered_object_needs_no_preparing(tmp_path):
    def script(accelerator):
        scheduler = lr_scheduler.StepLR(accelerator.prepare(torch.optim.SGD(layers(3).parameters())), 2)
        holder = SimpleNamespace(state_dict=lambda: {"it": scheduler.state_dict()}, load_state_dict=lambda _: None)
        accelerator.register_for_checkpointing(holder)
        return accelerator.load_state()

    assert on(1, script, project_dir=tmp_path) == [None]


def test_load_state_says_what_it_found(tmp_path):
    def script(accelerator):
        with redirect_stderr(io.StringIO()) as said:
            accelerator.load_state(), accelerator.save_state(), accelerator.load_state()
        return said.getvalue()

    lines = f"paceline: there is no checkpoint to load yet\npaceline: loaded {tmp_path}/checkpoints/checkpoint_0\n"
    assert on(2, script, project_dir=tmp_path, quiet=False) == [lines, ""]


@pytest.mark.parametrize("split_batches", [True, False])
def test_batches_are_counted_on_through_a_resume(tmp_path, split_batches):
    def script(accelerator, saves):
        model, loader = layers(3), accelerator.prepare(DataLoader(range(8), 2 if split_batches else 1))
        optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))[1]
        if not saves:
            accelerator.load_state(tmp_path)
        seen = []
        for _ in range(2):
            for number, _ in enumerate(loader, loader.resumes_at):
                optimizer.step()
                seen.append(number)
                if saves and len(seen) == 3:
                    accelerator.save_state(tmp_path)
        return seen

    whole = on(2, script, True, split_batches=split_batches)[0]
    assert whole == [0, 1, 2, 3] * 2
    assert on(2, script, False, split_batches=split_batches) == [whole[3:]] * 2
