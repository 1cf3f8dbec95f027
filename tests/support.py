"""The one-process PyTorch reference, and small data and models to compare on."""

import socket
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, nullcontext

import psutil
import pytest
import torch
from one_gpu import as_a_machine_of_its_own
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from paceline import Accelerator, PacelineError
from paceline.testing import run


class Plain:
    """Lets a script written for Paceline run as plain PyTorch."""

    device = torch.device("cpu")
    clip_grad_norm_ = staticmethod(nn.utils.clip_grad_norm_)
    clip_grad_value_ = staticmethod(nn.utils.clip_grad_value_)

    def prepare(self, *objects):
        return objects[0] if len(objects) == 1 else objects

    def prepare_data_loader(self, loader, **_):
        return loader

    prepare_model = prepare_data_loader

    def get_state_dict(self, model):
        return model.state_dict()

    def backward(self, loss, count=None, reduction=None, **options):
        loss.backward(**options)

    def pipeline_step(self, function, *batch, **_):
        result = function(*batch)
        if torch.is_grad_enabled():
            (result[0] if isinstance(result, tuple) else result).backward()
        return result

    def accumulate(self, *_):
        return nullcontext()

    no_sync = same_randomness = accumulate

    def gather(self, value, **_):
        return value

    mean = gather_for_metrics = gather


def accelerator_on_any_gpus(**options):
    with as_a_machine_of_its_own():
        return Accelerator(**options)


def on(processes, script, *args, **options):
    """Each process's `script(Accelerator(**options), *args)`."""
    return run(lambda: script(accelerator_on_any_gpus(**options), *args), processes)


def errors(processes, script, **options):
    """The message of the `PacelineError` that every process must get."""

    def attempt():
        try:
            script(accelerator_on_any_gpus(**options))
        except PacelineError as error:
            return str(error)
        raise AssertionError("this process got no error")

    return run(attempt, processes)


def assert_refused(processes, script, *phrases, **options):
    for message in errors(processes, script, **options):
        assert all(phrase in message for phrase in phrases), message


def assert_all_close(results, expected, tolerance=1e-12):
    """Every process has the expected result, and all have the very same bits."""
    for result in results:
        torch.testing.assert_close(result, expected, rtol=tolerance, atol=tolerance, check_device=False)
        torch.testing.assert_close(result, results[0], rtol=0, atol=0, check_device=False)


def assert_matches_plain(script, processes=(1, 2, 3), tolerance=1e-12, **options):
    expected = script(Plain())
    for count in processes:
        assert_all_close(on(count, script, **options), expected, tolerance)


def regression_data(samples, dtype=torch.float64):
    generator = torch.Generator().manual_seed(samples)
    return TensorDataset(*(torch.randn(samples, width, generator=generator, dtype=dtype) for width in (4, 3)))


def network(*middle, dtype=torch.float64):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), *middle, nn.Tanh(), nn.Linear(5, 3)).to(dtype)


def squared_error(model, x, y):
    return (model(x) - y).square().mean()


def fit(accelerator, model, loader, loss_of=squared_error, optimizer=None, epochs=2):
    """The usual loop. `loss_of` returns a loss, or a loss and the other arguments of `backward`."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for _ in range(epochs):
        for batch in loader:
            with accelerator.accumulate(model):
                loss = loss_of(model, *batch)
                loss, options = loss if isinstance(loss, tuple) else (loss, {})
                accelerator.backward(loss, **options)
                optimizer.step()
                optimizer.zero_grad()
    return accelerator.get_state_dict(model)


def assert_windows_match_plain(script, batch, layouts=((2, 1), (3, 1), (1, 2), (2, 3)), tolerance=1e-12):
    """`script(accelerator, batch)` on each (processes, window) equals plain PyTorch with the window as a batch."""
    for processes, window in layouts:
        results = on(processes, script, batch, gradient_accumulation_steps=window)
        assert_all_close(results, script(Plain(), batch * window), tolerance)


def ids(count, batch_size, **options):
    return DataLoader(range(count), batch_size, **options)


class Stream(IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        return iter(self.make())


def write_script(folder, text, name="script.py"):
    path = folder / name
    path.write_text(textwrap.dedent(text))
    return path


PACELINE = [sys.executable, "-m", "paceline"]


reads_stdout = pytest.mark.skipif(torch.__version__ < "2.10", reason="this torch's gloo prints on standard output")


def launch(*arguments, **options):
    return subprocess.run([*PACELINE, "launch", *map(str, arguments)], capture_output=True, text=True, **options)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def running(*command, **options):
    """A process that does not outlive the test, with its output as text."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(list(map(str, command)), **(pipes | options)) as process:
        try:
            yield process
        finally:
            process.kill()


def launching(*arguments, **options):
    return running(*PACELINE, "launch", *arguments, **options)


def finish(process, seconds=100):
    """Its status, stdout and stderr."""
    output = process.communicate(timeout=seconds)
    return process.returncode, *output


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
