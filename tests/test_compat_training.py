"""The faults that the drop-in fixes, and what it does where there is no Accelerate to compare with."""

import copy
import gc
import itertools
import pickle
import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Plain, Stream, assert_all_close, fit, ids, network, regression_data, squared_error
from torch import nn
from torch.optim import SGD, lr_scheduler
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, WeightedRandomSampler

from paceline import PacelineError
from paceline.compat import Accelerator, DataLoaderConfiguration, FullyShardedDataParallelPlugin, debug_launcher, utils
from paceline.data.turns.padding import Dealer
from paceline.testing import run


def on(processes, script, *args, **options):
    return run(lambda: script(Accelerator(**options), *args), processes)


def listed(loader):
    return [batch.tolist() for batch in loader]


def trained(accelerator, batch):
    return fit(accelerator, network(), DataLoader(regression_data(24), batch))


@pytest.mark.parametrize("transport", ["shm", "gloo"])
@pytest.mark.parametrize("window", [1, 2])
def test_two_batches_of_each_process_are_one_large_one(window, transport, monkeypatch):
    monkeypatch.setenv("PACELINE_TRANSPORT", transport)
    assert_all_close(on(2, trained, 3, gradient_accumulation_steps=window), trained(Plain(), 6 * window))


def test_fsdp1_settings_shard_on_the_cpu():
    def script():
        plugin = FullyShardedDataParallelPlugin(sharding_strategy="SHARD_GRAD_OP", use_orig_params=True)
        accelerator = Accelerator(fsdp_plugin=plugin, gradient_accumulation_steps=2)
        return trained(accelerator, 3), len(accelerator._models[0][0].weight.to_local())

    (state, rows), (nothing, other_rows) = run(script, 2)
    torch.testing.assert_close(state, trained(Plain(), 12))
    assert (rows, other_rows, nothing) == (3, 2, {})


def test_fp16_scales_and_skips_an_overflow():
    def script():
        accelerator = Accelerator(mixed_precision="fp16", kwargs_handlers=[utils.GradScalerKwargs(init_scale=8.0)])
        model, bare = nn.Linear(1, 1, bias=False), nn.Parameter(torch.ones(1))
        nn.init.ones_(model.weight)
        model, optimizer = accelerator.prepare(model, SGD([model.weight, bare], 0.5))
        seen = []
        for x in (torch.inf if accelerator.is_main_process else 1.0, 1.0):
            accelerator.backward((model(torch.tensor([x])) * bare).sum())
            optimizer.step(), optimizer.zero_grad()
            seen.append((accelerator.optimizer_step_was_skipped, accelerator.scaler.get_scale(), bare.item()))
        return seen, model.module.weight.item()

    assert run(script, 2) == [([(True, 4.0, 1.0), (False, 4.0, 0.5)], 0.5)] * 2


@pytest.mark.parametrize("owner", ["optimizer", "model"])
@pytest.mark.parametrize("place", ["top", "bottom"])
@pytest.mark.parametrize("optimizers", [1, 2])
def test_zero_grad_keeps_the_window(owner, place, optimizers):
    def script(accelerator):
        model, gradients = nn.Linear(1, 1), []
        groups = [[model.weight], [model.bias]][:optimizers]
        model, *steppers = accelerator.prepare(model, *(SGD(group, 0.0) for group in groups))
        clear = (model if owner == "model" else steppers[0]).zero_grad
        for x in (1.0, 3.0) * 2:
            with accelerator.accumulate(model):
                clear() if place == "top" else None
                accelerator.backward(model(torch.tensor([x])).sum())
                if accelerator.sync_gradients:
                    steppers[0].step()
                    gradients.append(groups[0][0].grad.item())
                clear() if place == "bottom" else None
        return gradients

    assert on(2, script, gradient_accumulation_steps=2) == [[2.0, 2.0]] * 2


@pytest.mark.parametrize("generator_first", [False, True])
def test_gan_accumulates_without_the_other_losss_gradients(generator_first):
    def script(accelerator, batch):
        maker, judge = network(), nn.Linear(3, 1).double()
        # Neither sees the other's update, which a window would put off.
        of_maker, of_judge = SGD(maker.parameters(), 0.1), SGD(judge.parameters(), 0.1)
        of_maker.param_groups[0]["lr"], of_judge.param_groups[0]["lr"] = (0, 0.1) if generator_first else (0.1, 0)
        parts = accelerator.prepare(maker, judge, of_maker, of_judge, DataLoader(regression_data(24), batch))
        turns = [
            (parts[3], lambda x, y: (parts[1](y) - parts[1](parts[0](x).detach())).mean()),
            (parts[2], lambda x, _: parts[1](parts[0](x)).square().mean()),
        ][:: -1 if generator_first else 1]
        for batch in parts[4]:
            with accelerator.accumulate():
                for optimizer, loss_of in turns:
                    optimizer.zero_grad()
                    accelerator.backward(loss_of(*batch))
                    optimizer.step()
        return [each.detach() for each in (*maker.parameters(), *judge.parameters())]

    assert_all_close(on(2, script, 2, gradient_accumulation_steps=3), script(Plain(), 12))


def test_schedulers_of_epochs_and_metrics_tick_once():
    def script(accelerator):
        model = network()
        optimizers = [SGD([each], 1.0) for each in model.parameters()][:3]
        plateau = lr_scheduler.ReduceLROnPlateau(optimizers[0], patience=1)
        by_epoch, by_batch = (lr_scheduler.StepLR(each, 1, 0.5) for each in optimizers[1:])
        loader = DataLoader(regression_data(8), 2)
        model, loader, plateau, by_epoch, by_batch, *optimizers = accelerator.prepare(
            model, loader, plateau, by_epoch, by_batch, *optimizers
        )
        for epoch in range(2):
            for batch in loader:
                accelerator.backward(0 * squared_error(model, *batch))
                [each.step() for each in (*optimizers, by_batch)]
            plateau.step(1.0 + epoch * (accelerator.process_index - 0.5))
            by_epoch.step()
        return [each.param_groups[0]["lr"] for each in optimizers]

    assert on(2, script) == [[1.0, 0.5**2, 0.5**8]] * 2


def test_loader_that_is_split_already_is_not_split_again():
    def script(accelerator):
        loader = accelerator.prepare(DataLoader(range(7), 2, sampler=DistributedSampler(range(7), shuffle=False)))
        return sorted(
            torch.cat([accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(loader)]).tolist()
        )

    assert on(2, script) == [list(range(7))] * 2


def test_trainers_way_of_turning_sharding_off():
    def script(accelerator):
        loader = accelerator.prepare(DataLoader(range(9), batch_sampler=[[accelerator.process_index], [5, 6]]))
        loader.batch_sampler.num_processes, loader.batch_sampler.process_index = 1, 0
        return listed(loader), len(loader)

    assert on(2, script) == [([[rank], [5, 6]], 2) for rank in range(2)]


@pytest.mark.parametrize("seedable", [False, True])
def test_processes_with_seeds_of_their_own_share_one_order_and_draw_differently(seedable):
    def script(accelerator):
        weighted = WeightedRandomSampler([1] * 12, 12, replacement=False)
        loaders = accelerator.prepare(ids(12, 2, shuffle=True), ids(12, 2, sampler=weighted))
        epochs = [accelerator.gather(torch.cat(list(loader))).tolist() for loader in loaders for _ in range(2)]
        return epochs, torch.rand(1).item()

    (epochs, draw), (_, other) = on(2, script, dataloader_config=DataLoaderConfiguration(use_seedable_sampler=seedable))
    assert [sorted(each) for each in epochs] == [list(range(12))] * 4 and len(set(map(tuple, epochs))) == 4
    assert draw != other


@pytest.mark.parametrize("kind", ["map", "uneven", "dispatched", "stream", "workers", "ready-made"])
def test_gather_for_metrics_gives_each_sample_once(kind):
    def script(accelerator):
        accelerator.even_batches = kind != "uneven"
        accelerator.dataloader_config.dispatch_batches = kind == "dispatched"
        data = Stream(lambda: range(13)) if kind in ("dispatched", "stream", "workers") else range(13)
        loader = DataLoader(data, 2, num_workers=int(kind == "workers"))
        if kind == "ready-made":
            loader = DataLoader(torch.arange(13).split(1), None)
        loader, inside, kept = accelerator.prepare(loader), [], []
        for batch in loader:
            kept.append(batch + 0)
            if kind != "uneven":
                mixed = {"id": batch + 0, "text": list(map(str, batch.tolist())), "tokens": batch.repeat_interleave(3)}
                inside.append(accelerator.gather_for_metrics(mixed))
        assert [text for each in inside for text in each["text"]] == list(map(str, range(13 * bool(inside))))
        assert sum(len(each["tokens"]) for each in inside) == 39 * bool(inside)
        return accelerator.gather_for_metrics(torch.cat(kept)).tolist()

    assert on(2, script) == [list(range(13))] * 2


@pytest.mark.parametrize("samples", [8, 9])
@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_columns_gathered_in_different_ways_after_a_loop_stay_paired(order, samples):
    def script(accelerator):
        own = torch.cat(list(accelerator.prepare(ids(samples, 2))))
        ways = [
            accelerator.gather_for_metrics,
            accelerator.gather,
            lambda x: torch.tensor(utils.gather_object(x.tolist())),
        ]
        return [ways[at](own).tolist() for at in order]

    first, second, third = on(2, script)[0]
    assert first == second == third and set(first) == set(range(samples))
    assert order[0] or first == list(range(samples))


def test_plain_backward_through_the_unwrapped_model_is_local_until_a_step():
    def script(accelerator):
        layer = nn.Linear(1, 1, bias=False)
        model, optimizer = accelerator.prepare(layer, SGD(layer.parameters(), 0.1))
        x, seen = torch.tensor([1.0 + accelerator.process_index]), []
        if accelerator.is_main_process:
            layer(x).backward()
        for called in (model, layer):
            optimizer.zero_grad()
            called(x).backward()
            seen.append(layer.weight.grad.item())
        optimizer.step()
        return [*seen, layer.weight.grad.item()]

    assert on(2, script) == [[1.5, 1, 1.5], [1.5, 2, 1.5]]


def test_a_copy_keeps_mixed_precision_and_has_weights_of_its_own():
    def script(accelerator):
        model, x = accelerator.prepare(nn.Sequential(nn.Linear(4, 4, bias=False))), torch.rand(4).bfloat16()
        twin, expected = copy.deepcopy(model), model(x)
        assert torch.equal(twin(x), expected)
        nn.init.zeros_(next(twin.parameters()))
        return twin(x).any().item(), torch.equal(model(x), expected)

    assert on(2, script, mixed_precision="bf16") == [(False, True)] * 2


def test_zipped_loaders_are_each_trimmed_by_their_own_tail():
    def script(accelerator):
        pairs = zip(*accelerator.prepare(ids(11, 2), ids(40, 2)), strict=False)
        gathered = [accelerator.gather_for_metrics(pair) for pair in pairs]
        return [len(torch.cat(column)) for column in zip(*gathered, strict=True)]

    assert on(2, script) == [[11, 12]] * 2


def test_dispatched_batches_may_hold_strings_and_differ_in_length():
    def script(accelerator):
        batches = [{"x": torch.ones(2, length), "text": ["a" * length] * 2} for length in (1, 2, 3)]
        loader = accelerator.prepare(DataLoader(Stream(lambda: batches), None))
        return [accelerator.gather_for_metrics(batch["text"]) for batch in loader]

    assert on(2, script) == [[["a", "a", "aa", "aa"], ["aaa", "aaa"]]] * 2


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda a: a.reduce(torch.ones((3, 2) if a.is_main_process else (2, 3))), ["(3, 2)", "(2, 3)"]),
        (lambda a: a.gather(torch.ones(2, dtype=torch.int32 if a.is_main_process else torch.float32)), ["int32"]),
        (lambda a: a.gather(torch.ones(2)) if a.is_main_process else a.wait_for_everyone(), ["wait_for_everyone"]),
    ],
)
def test_mismatched_collectives_are_errors(call, phrases):
    def script(accelerator):
        with pytest.raises(PacelineError) as caught:
            call(accelerator)
        return str(caught.value)

    assert all(phrase in message for message in on(2, script) for phrase in phrases)


def test_one_process_may_evaluate_and_end_alone():
    def script(accelerator):
        if accelerator.is_main_process:
            model, loader = accelerator.prepare(network().requires_grad_(False), DataLoader(regression_data(8), 2))
            x = next(iter(loader))[0].requires_grad_()
            accelerator.backward(model(x).sum())
            Accelerator().free_memory()
            accelerator.end_training()
        return trained(accelerator, 3)

    assert_all_close(on(2, script), trained(Plain(), 6))


def test_uneven_inputs_end_with_equal_weights_optimizers_and_rates():
    def script(accelerator):
        model = network()
        optimizer = SGD(model.parameters(), 0.1, momentum=0.5)
        parts = model, optimizer, lr_scheduler.StepLR(optimizer, 1, 0.9), DataLoader(regression_data(10), 2)
        model, optimizer, scheduler, loader = accelerator.prepare(*parts)
        counts = []
        for _ in range(2):
            with accelerator.join_uneven_inputs([model], even_batches=False):
                counts.append(len(loader))
                for batch in loader:
                    accelerator.backward(squared_error(model, *batch))
                    optimizer.step(), scheduler.step(), optimizer.zero_grad()
        return counts, (model.state_dict(), optimizer.state_dict()["state"], scheduler.get_last_lr())

    counts, states = zip(*on(2, script), strict=True)
    assert counts == ([3, 3], [2, 2]) and states[0][2] == [pytest.approx(0.1 * 0.9**12)]
    assert_all_close(states, states[0])


def test_free_memory_frees_what_was_dropped_and_the_rest_trains_on():
    def script(accelerator):
        dropped = network(nn.BatchNorm1d(5))
        fit(accelerator, dropped, DataLoader(regression_data(8), 2))
        reference, dropped = weakref.ref(dropped[0].weight), None

        def loss_of(model, x, y):
            accelerator.free_memory() if next(calls) == 2 else None
            return squared_error(model, x, y)

        calls = itertools.count()
        state = fit(accelerator, network(), DataLoader(regression_data(24), 3), loss_of)
        gc.collect()
        assert reference() is None and accelerator._models == []
        return state

    assert_all_close(on(2, script), trained(Plain(), 6))


def test_prepared_objects_can_be_unwrapped_copied_and_pickled():
    def script(accelerator):
        plain = network()
        model, optimizer = accelerator.prepare(plain, SGD(plain.parameters(), 0.1))
        assert model.module is plain is accelerator.unwrap_model(model) and accelerator.prepare(model) is model
        assert accelerator.prepare(optimizer) is optimizer and len(accelerator._models) == 1
        assert accelerator.unwrap_model(torch.compile(model), keep_torch_compile=False) is plain
        state = pickle.loads(pickle.dumps(accelerator.state))
        assert (state.process_index, state.is_main_process) == (accelerator.process_index, accelerator.is_main_process)
        x = torch.ones(1, 4, dtype=torch.float64)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            other(x).sum().backward()
            other.zero_grad()
            assert other.module[0].weight.grad is None and torch.equal(other(x), model(x))
        return list(model.state_dict())[:1]

    assert on(2, script) == [["module.0.weight"]] * 2


@pytest.mark.parametrize("name", ["MegatronLMPlugin", "TERecipeKwargs", "install_xla", "load_and_quantize_model"])
def test_what_is_lacking_imports_and_says_so_when_used(name):
    with pytest.raises(PacelineError, match=f"{name} needs .*, which Paceline does not have"):
        getattr(utils, name)()


def test_dummies_become_what_deepspeeds_json_describes():
    def script():
        content = {
            "zero_optimization": {"stage": 0},
            "optimizer": {"type": "SGD", "params": {"lr": "auto", "momentum": 0.5}},
            "gradient_accumulation_steps": 2,
        }
        accelerator = Accelerator(deepspeed_plugin=utils.DeepSpeedPlugin(content))
        model, data = network(dtype=torch.float32), regression_data(24, torch.float32)
        optimizer = utils.DummyOptim(model.parameters(), lr=0.05)
        scheduler = utils.DummyScheduler(optimizer, lr_scheduler_callable=lambda o: lr_scheduler.StepLR(o, 1, 1.0))
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        return fit(accelerator, model, DataLoader(data, 3), optimizer=optimizer), scheduler.last_epoch

    expected = fit(Plain(), network(dtype=torch.float32), DataLoader(regression_data(24, torch.float32), 12))
    assert_all_close(run(script, 2), (expected, 4), 1e-6)


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_padded_rounds_are_full_and_their_real_samples_are_the_data(samples, processes, share, splits):
    size = share * processes if splits else share
    batches, dealer = list(BatchSampler(range(samples), size, False)), Dealer(processes, size, splits, True, False)
    rounds = list(dealer.rounds(batches))
    real = [batch[:count] for each in rounds for batch, count in zip(each.batches, each.share.sizes, strict=True)]
    assert list(itertools.chain(*real)) == list(range(samples))
    assert {len(batch) for each in rounds for batch in each.batches} == {share}
    assert {dealer.length(len(batches), rank) for rank in range(processes)} == {len(rounds)}


def test_debug_launcher_runs_a_function_on_two_processes(tmp_path):
    def script(folder):
        accelerator = Accelerator()
        gathered = accelerator.gather(torch.tensor([accelerator.process_index]))
        (folder / str(accelerator.process_index)).write_text(str(gathered.tolist()))

    debug_launcher(script, (tmp_path,))
    assert [each.read_text() for each in tmp_path.iterdir()] == ["[0, 1]"] * 2
