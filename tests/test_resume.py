"""After `load_state` the run goes on as if it had never stopped."""

import itertools
from functools import partial

import pytest
import torch
from resuming import Augmented, Script, Steps, assert_resumes, noise, shuffled
from support import Plain, assert_all_close, fit, network, on, regression_data, squared_error
from torch import nn
from torch.utils.data import DataLoader

from paceline import set_seed


@pytest.mark.parametrize("processes", [1, 2, 3])
def test_shuffled_data_with_dropout_resumes_bit_for_bit(tmp_path, processes):
    """Also from an epoch's last batch, after which the per-epoch scheduler must tick once."""
    assert_resumes(Script(partial(shuffled, 48, 12)), tmp_path, processes)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(2, [1, 3]), (1, [2]), (3, [2])])
def test_adam_goes_on_with_other_processes(tmp_path, saved_on, loaded_on):
    assert_resumes(Script(is_noisy=False), tmp_path, saved_on, loaded_on)


def test_resumed_run_ends_where_plain_pytorch_does(tmp_path):
    def script(accelerator, epochs, resume=False):
        model = network()
        optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
        model, optimizer, loader = accelerator.prepare(model, optimizer, shuffled())
        if resume:
            accelerator.load_state(tmp_path)
        weights = fit(accelerator, model, loader, optimizer=optimizer, epochs=epochs)
        if not isinstance(accelerator, Plain):
            accelerator.save_state(tmp_path)
        return weights

    on(2, script, 1)
    assert_all_close(on(3, script, 2, True), script(Plain(), 3))


def test_background_saves_hold_the_state_of_their_moment(tmp_path):
    assert_resumes(Script(blocking=False), tmp_path, gradient_accumulation_steps=2)


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_inside_an_accumulation_window(tmp_path, transport):
    assert_resumes(Script(partial(shuffled, 25, 4)), tmp_path, gradient_accumulation_steps=3, transport=transport)


@pytest.mark.parametrize(("saved_on", "loaded_on"), [(2, [1, 3]), (1, [2]), (3, [2])])
def test_window_goes_on_with_other_processes(tmp_path, saved_on, loaded_on):
    def two_counts(model, x, y):
        output, positive = model(x), y > 0
        return ((output - y).square() * positive).sum() / positive.sum() + output.abs().mean()

    script = Script(partial(shuffled, 17, 4), is_noisy=False, loss=two_counts, epochs=1)
    assert_resumes(script, tmp_path, saved_on, loaded_on, gradient_accumulation_steps=3)


@pytest.mark.parametrize("window", [1, 2])
def test_batch_that_is_not_yet_trained_on_comes_again(tmp_path, window):
    script = Script(lambda: DataLoader(Augmented(22), 6, shuffle=True), saves_first=True)
    assert_resumes(script, tmp_path, gradient_accumulation_steps=window)


def test_loss_scale(tmp_path):
    script = Script(dtype=torch.float32, loss=lambda *parts: 8 * squared_error(*parts))
    assert_resumes(script, tmp_path, mixed_precision="fp16")


@pytest.mark.parametrize("optimizer", [torch.optim.NAdam, partial(torch.optim.SGD, lr=0.1, momentum=0.9)])
def test_optimizer_state_keeps_its_dtype(tmp_path, optimizer):
    assert_resumes(Script(optimizer=optimizer), tmp_path, 1, every=3)


def run_steps(accelerator, build, step, folder, save_after, resume, steps=6):
    """`step` a number of times, with no loader."""
    torch.manual_seed(resume)
    model, *rest = build(accelerator)
    accelerator.register_for_checkpointing(done := Steps())
    if resume:
        accelerator.load_state(folder)
    while done.count < steps:
        done.count += 1
        step(accelerator, done.count, model, *rest)
        if done.count == save_after:
            accelerator.save_state(folder)
    return [dict(model.state_dict()), *(each for each in rest if isinstance(each, torch.Tensor))]


def assert_steps_resume(build, step, folder, save_after=3, loaded_on=2, **options):
    expected = on(2, run_steps, build, step, folder, save_after, False, **options)[0]
    resumed = on(loaded_on, run_steps, build, step, folder, None, True, **options)
    assert_all_close(resumed, expected, 0 if loaded_on == 2 else 1e-12)


def linear(accelerator, *middle):
    model = nn.Sequential(nn.Linear(4, 3), *middle).double()
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5))


def share(accelerator, number):
    """This process's part of six samples."""
    x = regression_data(6 + number).tensors[0][:6]
    return x.chunk(accelerator.num_processes)[accelerator.process_index]


def test_dropout_without_a_loader(tmp_path):
    def step(accelerator, number, model, optimizer):
        accelerator.backward(model(share(accelerator, number) + noise()).square().mean())
        optimizer.step()
        optimizer.zero_grad()

    assert_steps_resume(lambda accelerator: linear(accelerator, nn.Dropout()), step, tmp_path)


@pytest.mark.parametrize("loaded_on", [1, 2, 3])
@pytest.mark.parametrize("puts_off_sum", [False, True])
def test_gradients_added_up_by_hand(tmp_path, loaded_on, puts_off_sum):
    def step(accelerator, number, model, optimizer):
        with accelerator.no_sync() if puts_off_sum and number % 2 else Plain().no_sync():
            accelerator.backward(model(share(accelerator, number)).square().mean())
        if number % 2 == 0:
            optimizer.step()
            optimizer.zero_grad()

    assert_steps_resume(linear, step, tmp_path, loaded_on=loaded_on)


def test_gradients_that_are_never_cleared(tmp_path):
    def step(accelerator, number, model, optimizer):
        accelerator.backward(model(share(accelerator, number)).square().mean())
        optimizer.step()

    assert_steps_resume(linear, step, tmp_path)


def test_gradients_that_wait_only_for_zero_grad_take_no_room(tmp_path):
    def step(accelerator, number, model, optimizer):
        optimizer.zero_grad()
        accelerator.backward(model(share(accelerator, number)).square().mean())
        optimizer.step()

    assert_steps_resume(linear, step, tmp_path)
    assert "/gradients/" not in (tmp_path / "paceline-manifest.json").read_text()


@pytest.mark.parametrize("loaded_on", [1, 2, 3])
def test_two_optimizers_saved_inside_accumulate(tmp_path, loaded_on):
    def script(accelerator, resume):
        torch.manual_seed(resume)
        forger, critic = nn.Linear(4, 4).double(), nn.Linear(4, 1).double()
        optimizers = [torch.optim.Adam(each.parameters(), lr=0.05) for each in (forger, critic)]
        *_, loader = accelerator.prepare(forger, critic, *optimizers, shuffled(30, 5))
        if resume:
            accelerator.load_state(tmp_path)
        for number, (x, _) in enumerate(loader):
            with accelerator.accumulate(forger, critic):
                optimizers[1].zero_grad()
                accelerator.backward(critic(x).square().mean())
                accelerator.backward((critic(forger(x).detach()) - 1).square().mean())
                optimizers[1].step()
                optimizers[0].zero_grad()
                accelerator.backward(critic(forger(x)).square().mean())
                optimizers[0].step()
                if number == 3 and not resume:
                    accelerator.save_state(tmp_path)
        return forger.state_dict(), critic.state_dict()

    expected = on(2, script, False, gradient_accumulation_steps=3)[0]
    assert_all_close(on(loaded_on, script, True, gradient_accumulation_steps=3), expected, 1e-12 * (loaded_on != 2))


def test_bare_parameter_sparse_momentum_and_channels_last(tmp_path):
    def build(accelerator):
        layers = {"table": nn.Embedding(9, 4, sparse=True), "wide": nn.Conv2d(4, 8, 3), "point": nn.Conv2d(8, 8, 1)}
        model = nn.ModuleDict(layers).to(memory_format=torch.channels_last)
        scale = nn.Parameter(torch.rand(()))
        dense = torch.optim.AdamW([*model.wide.parameters(), *model.point.parameters(), scale], lr=0.05)
        return *accelerator.prepare(model, dense, torch.optim.SGD(model.table.parameters(), 0.1, 0.9)), scale

    def step(accelerator, number, model, dense, sparse, scale):
        ids = (torch.arange(9).view(1, 3, 3) * number + accelerator.process_index) % 9
        accelerator.backward((model.point(model.wide(model.table(ids).permute(0, 3, 1, 2))) * scale).square().mean())
        for optimizer in (dense, sparse):
            optimizer.step()
            optimizer.zero_grad()

    assert_steps_resume(build, step, tmp_path)


def test_tied_embedding_is_stored_once_and_stays_one_tensor(tmp_path):
    def script(accelerator, resume):
        torch.manual_seed(resume)
        model = nn.Sequential(nn.Embedding(1000, 100), nn.Linear(100, 1000, bias=False))
        model[1].weight = model[0].weight
        accelerator.prepare(model)
        (accelerator.load_state if resume else accelerator.save_state)(tmp_path)
        assert model[1].weight is model[0].weight
        return model[1].weight

    expected = on(2, script, False)[0]
    assert_all_close(on(2, script, True), expected, 0)
    assert sum(each.stat().st_size for each in tmp_path.rglob("*.safetensors")) < 1.2 * expected.nbytes


class Loop:
    """Trains on whatever batches it is given, and notes them."""

    def __init__(self, accelerator, *loaders):
        set_seed(0)
        self.accelerator, self.seen = accelerator, []
        self.model = network(nn.Dropout())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        _, _, *self.loaders = accelerator.prepare(self.model, self.optimizer, *loaders)
        accelerator.register_for_checkpointing(steps := Steps())
        self.steps = steps

    def train(self, *batches):
        self.seen.append([x for x, _ in batches])
        self.accelerator.backward(sum(squared_error(self.model, *batch) for batch in batches))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.steps.count += 1


def assert_loop_resumes(script, folder, makers, places):
    """`script(loop, checkpoint)` calls `checkpoint()` wherever it might save. True tells it to end."""

    def job(accelerator, stop_at=None, resume=False):
        loop, calls = Loop(accelerator, *(make() for make in makers)), itertools.count()
        if resume:
            accelerator.load_state(folder)
        script(loop, lambda: next(calls) == stop_at and accelerator.save_state(folder))
        return loop.seen, loop.model.state_dict()

    seen, weights = on(2, job)[1]
    for place in places:
        before, _ = on(2, job, place)[1]
        after, resumed_weights = on(2, job, None, True)[1]
        assert len(before) < len(seen)
        assert_all_close([(before + after, resumed_weights)], (seen, weights), 0)


def test_zipped_loaders(tmp_path):
    def script(loop, checkpoint):
        short, long = loop.loaders
        for _ in range(short.epoch, 2):
            for batches in zip(short, long, strict=False):
                loop.train(*batches)
                if checkpoint():
                    return
            if checkpoint():
                return

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 12, 4), partial(shuffled, 40, 4)], range(6))


@pytest.mark.parametrize("is_started_early", [False, True])
def test_second_loader_that_cycles_across_epochs(tmp_path, is_started_early):
    def script(loop, checkpoint):
        main, other = loop.loaders
        first = [iter(other) if is_started_early else other]
        endless = itertools.chain.from_iterable(itertools.chain(first, itertools.repeat(other)))
        for _ in range(main.epoch, 3):
            for batch in main:
                loop.train(batch, next(endless))
                if checkpoint():
                    return
            if checkpoint():
                return

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 12, 4), partial(shuffled, 20, 4)], range(9))


def test_looking_at_a_batch_and_evaluating_on_the_training_data(tmp_path):
    def script(loop, checkpoint):
        (loader,) = loop.loaders
        if not loop.steps.count or loop.steps.count % 3:
            next(iter(loader))
        for _ in range(loader.epoch, 3):
            for batch in loader:
                loop.train(batch)
                if checkpoint():
                    return
            assert len(list(loader)) == 3

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 12, 4)], [0, 1, 2, 4, 5])


def test_epochs_that_are_cut_short_start_over(tmp_path):
    def script(loop, checkpoint):
        while loop.steps.count < 8:
            for batch in itertools.islice(loop.loaders[0], 2):
                loop.train(batch)
            if checkpoint():
                return

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 40, 4)], [1, 2])


@pytest.mark.parametrize("breaks_first", [False, True])
def test_break_and_then_save(tmp_path, breaks_first):
    def job(accelerator, last, resume=False):
        loop = Loop(accelerator, shuffled(20, 4))
        if resume:
            accelerator.load_state(tmp_path)
        for batch in loop.loaders[0]:
            if breaks_first and loop.steps.count == last:
                break
            loop.train(batch)
            if not breaks_first and loop.steps.count == last:
                break
        accelerator.save_state(tmp_path)
        return loop.model.state_dict(), loop.steps.count

    expected = on(2, job, None)[0]
    on(2, job, 2)
    assert_all_close(on(2, job, None, True), expected, 0)


def test_load_inside_the_loop_takes_it_back(tmp_path):
    def job(accelerator, rolls_back):
        loop = Loop(accelerator, DataLoader(Augmented(24), 4, shuffle=True))
        for turn, batch in enumerate(loop.loaders[0]):
            loop.train(batch)
            if turn == 1:
                accelerator.save_state(tmp_path)
            if turn == 3 and rolls_back:
                accelerator.load_state(tmp_path)
        return loop.model.state_dict(), loop.steps.count, len(loop.seen) - 2 * rolls_back

    assert_all_close(on(2, job, True), on(2, job, False)[0], 0)


def test_loader_that_is_made_for_each_epoch(tmp_path):
    def script(loop, checkpoint):
        for epoch in range(loop.steps.count // 3, 3):
            loader = loop.accelerator.prepare(shuffled(12, 4, generator=torch.Generator().manual_seed(epoch)))
            for batch in loader:
                loop.train(batch)
                if loop.steps.count % 3 and checkpoint():
                    return
            if checkpoint():
                return

    assert_loop_resumes(script, tmp_path, [], range(7))


def test_saving_again_before_the_loop_is_resumed(tmp_path):
    def script(loop, checkpoint):
        if loop.steps.count:
            loop.accelerator.load_state(loop.accelerator.save_state(tmp_path / "again"))
        for batch in loop.loaders[0]:
            loop.train(batch)
            if checkpoint():
                return

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 16, 4)], [1])


@pytest.mark.parametrize("cut", [lambda loader, _: zip(range(3), loader, strict=False), zip])
def test_epochs_that_end_without_running_out_are_counted(tmp_path, cut):
    def script(loop, checkpoint):
        loader, shorter = loop.loaders
        for _ in range(loader.epoch, 4):
            for batches in cut(loader, shorter):
                loop.train(*(each for each in batches if isinstance(each, list)))
            assert list(shorter)
            if checkpoint():
                return

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 12, 4), partial(shuffled, 8, 4)], range(3))


def test_pass_before_training_is_no_epoch():
    def job(accelerator):
        (loader,) = Loop(accelerator, shuffled()).loaders
        return len(list(loader)), loader.epoch

    assert on(2, job) == [(4, 0)] * 2


def test_evaluation_on_the_training_data_just_after_a_load_gets_all_of_it(tmp_path):
    def script(loop, checkpoint):
        (loader,) = loop.loaders
        with torch.no_grad():
            assert len(list(loader)) == 4
        for batch in loader:
            loop.train(batch)
            if checkpoint():
                return

    def careless(accelerator):
        (loader,) = Loop(accelerator, shuffled(16, 4)).loaders
        accelerator.load_state(tmp_path)
        with pytest.warns(UserWarning, match="2 batches that were left"):
            list(loader)

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 16, 4)], [1])
    on(2, careless)


def test_save_within_a_validation_does_not_cut_the_next_one_short(tmp_path):
    def script(loop, checkpoint):
        loader, validation = loop.loaders
        for _ in range(loader.epoch, 3):
            for batch in loader:
                loop.train(batch)
            for count, _ in enumerate(validation, 1):
                if count == 2 and checkpoint():
                    return
            assert count == 3

    assert_loop_resumes(script, tmp_path, [partial(shuffled, 8, 4), partial(shuffled, 12, 4)], [0, 1])


def test_endless_training_and_validation_iterators(tmp_path):
    def script(loop, checkpoint):
        batches, validation = (itertools.chain.from_iterable(itertools.repeat(each)) for each in loop.loaders)
        while loop.steps.count < 9:
            loop.train(next(batches))
            if loop.steps.count % 2:
                with torch.no_grad():
                    loop.seen.append(loop.model(next(validation)[0]))
            if checkpoint():
                return

    # At the other places the validation pass has seen no training yet, so it starts over like any validation.
    assert_loop_resumes(script, tmp_path, [partial(shuffled, 12, 4), partial(shuffled, 8, 4)], [1, 2, 3, 5, 6])
