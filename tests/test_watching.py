"""Progress, logging, profiles and trackers, through both Accelerators and on real processes."""

import io
import json
import logging
import os
import pty
import re
import termios
import time
from contextlib import contextmanager, redirect_stderr
from types import SimpleNamespace

import fsspec
import pytest
import torch
from support import Stream, ids, network, on, regression_data, squared_error
from torch.utils.data import DataLoader

from paceline import Accelerator, PacelineError, compat, get_logger
from paceline.testing import run
from paceline.tracking import progress


@contextmanager
def watched():
    """Yields what `progress` has printed, and a clock for it that only the test moves."""
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    with pytest.MonkeyPatch.context() as patch, redirect_stderr(io.StringIO()) as printed:
        patch.setattr(progress, "time", clock)
        yield printed, clock


def lines_of(batches, seconds=1.0):
    with watched() as (printed, clock):
        for _ in batches:
            clock.now += seconds
    return printed.getvalue().splitlines()


def test_progress_counts_the_whole_job_on_the_main_process():
    def script(accelerator):
        return lines_of(accelerator.progress(accelerator.prepare(ids(42, 8)), "Epoch 1", every=2))

    expected = [
        "Epoch 1: batch 2 of 6, 8 samples/s, 00:04 left",
        "Epoch 1: batch 4 of 6, 8 samples/s, 00:02 left",
        "Epoch 1: batch 6 of 6, 7 samples/s, took 00:06",
    ]
    assert on(2, script) == [expected, []]
    assert on(2, script, split_batches=False)[0][-1] == "Epoch 1: batch 3 of 3, 14 samples/s, took 00:03"


def test_progress_of_a_stream_and_of_any_iterable():
    def script(accelerator):
        loader = accelerator.prepare(DataLoader(Stream(lambda: range(12)), 4))
        return [lines_of(accelerator.progress(each, every=2)) for each in (loader, range(1), [])]

    assert on(2, script)[0] == [
        ["paceline: batch 2, 4 samples/s", "paceline: batch 3, 4 samples/s, took 00:03"],
        ["paceline: batch 1 of 1, 1 batches/s, took 00:01"],
        [],
    ]


@pytest.mark.parametrize("is_loaded_inside", [False, True])
def test_progress_after_a_resume(tmp_path, is_loaded_inside):
    def script(accelerator, stop):
        model = network()
        optimizer, loader = torch.optim.SGD(model.parameters()), DataLoader(regression_data(80), 8)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        with watched() as (printed, clock):
            batches = iter(accelerator.progress(loader, every=1)) if is_loaded_inside else None
            accelerator.load_state()
            for number, batch in enumerate(batches or accelerator.progress(loader, every=1), 1):
                accelerator.backward(squared_error(model, *batch))
                optimizer.step()
                clock.now += 2
                if number == stop:
                    accelerator.save_state()
                    break
            del batches
        return printed.getvalue().splitlines()

    assert on(2, script, 7, project_dir=tmp_path)[0][-1] == "paceline: batch 7 of 10, 4 samples/s, took 00:14"
    assert on(2, script, None, project_dir=tmp_path)[0] == [
        "paceline: batch 8 of 10, 4 samples/s, 00:04 left",
        "paceline: batch 9 of 10, 4 samples/s, 00:02 left",
        "paceline: batch 10 of 10, 4 samples/s, took 00:06",
    ]


def test_progress_in_the_drop_in_after_skipped_batches():
    def script():
        accelerator = compat.Accelerator(cpu=True)
        loader = accelerator.skip_first_batches(accelerator.prepare(ids(40, 4)), 3)
        return lines_of(accelerator.progress(loader, every=1))

    expected = ["paceline: batch 4 of 5, 8 samples/s, 00:01 left", "paceline: batch 5 of 5, 8 samples/s, took 00:02"]
    assert run(script, 2) == [expected, []]


def test_progress_leaves_the_loader_as_it_is():
    def script(accelerator, is_wrapped):
        torch.manual_seed(0)
        read, seen = [], []
        loader = accelerator.prepare(ids(20, 4, shuffle=True, collate_fn=lambda batch: read.append(batch) or batch))
        batches = accelerator.progress(loader) if is_wrapped else loader
        for stop in (1, None):
            for number, batch in enumerate(batches):
                seen.append((batch, len(read), torch.rand(1).item()))
                if number == stop:
                    break
            seen.append((loader.epoch, len(read), torch.rand(1).item()))  # a loop that is still open draws apart
        iter(batches)
        return seen, len(batches), torch.rand(1).item()

    assert on(2, script, True) == on(2, script, False)


def test_a_terminal_gets_one_bar():
    def script(accelerator):
        screen, terminal = pty.openpty()
        termios.tcsetwinsize(terminal, (24, 100))
        with open(screen, "rb", 0) as reading, watched() as (_, clock), open(terminal, "w") as file:  # noqa: PTH123
            with redirect_stderr(file):
                for _ in accelerator.progress(accelerator.prepare(ids(32, 8)), "{Training}"):
                    clock.now += 1
            print("\0", end="", file=file, flush=True)
            return b"".join(iter(lambda: reading.read(1), b"\0")).decode()

    shown, other = on(2, script)
    assert other == "" and shown.count("\n") == 1
    assert re.search(r"\r\{Training\}:  50% \|.+\| batch 2 of 4, 8 samples/s, 00:02 left\r", shown)
    assert shown.rstrip().endswith("| batch 4 of 4, 8 samples/s, took 00:04")


def test_mistakes_in_progress_and_profile(tmp_path):
    def script(accelerator):
        with pytest.raises(PacelineError, match="takes a loader or another iterable, but got 5"):
            accelerator.progress(5)
        with pytest.raises(PacelineError, match="every is -1"):
            accelerator.progress([], every=-1)
        with pytest.raises(PacelineError, match="Did you mean record_shapes"), accelerator.profile(record_shape=True):
            pass
        with pytest.raises(PacelineError, match="Cannot write a profile in"), accelerator.profile(f"{os.devnull}/a"):
            pytest.fail("the block ran")

    on(1, script, project_dir=tmp_path)


def test_a_logger_speaks_once_or_in_rank_order(tmp_path):
    def script(accelerator):
        logger, handler = get_logger("watching", "info"), logging.FileHandler(tmp_path / "log")
        handler.setFormatter(logging.Formatter("%(funcName)s %(message)s"))
        logger.logger.addHandler(handler)
        logger.info("once, from %d", accelerator.process_index)
        logger.debug("hidden", in_order=True)
        time.sleep(0.1 * (1 - accelerator.process_index))
        logger.info("turn %d", accelerator.process_index, in_order=True)
        if accelerator.is_last_process:
            logger.warning("alone", main_process_only=False)
        logger.logger.removeHandler(handler)

    on(2, script)
    expected = ["once, from 0", "[process 0] turn 0", "[process 1] turn 1", "[process 1] alone"]
    assert (tmp_path / "log").read_text().splitlines() == [f"script {line}" for line in expected]


def test_each_process_writes_a_trace(tmp_path):
    def script(accelerator):
        with accelerator.profile() as profiler, torch.profiler.record_function(f"work {accelerator.process_index}"):
            torch.ones(4).sum()
        with accelerator.profile(
            "memory://traces", schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)
        ) as cycles:
            for _ in range(4):
                cycles.step()
        return [each.key for each in profiler.key_averages()], fsspec.filesystem("memory").find("traces")

    for rank, (events, remote) in enumerate(on(2, script, project_dir=tmp_path)):
        trace = json.loads((tmp_path / f"profiles/profile_{rank}.json").read_text())
        assert {each["name"] for each in trace["traceEvents"]} & {"work 0", "work 1"} == {f"work {rank}"}
        assert "aten::sum" in events and remote == [f"/traces/profile_{rank}.json", f"/traces/profile_{rank}_1.json"]


@pytest.mark.parametrize("is_drop_in", [False, True])
@pytest.mark.parametrize("is_loaded_first", [False, True])
def test_a_resumed_job_continues_its_run(tmp_path, is_drop_in, is_loaded_first):
    def script(is_resumed):
        accelerator = (compat.Accelerator if is_drop_in else Accelerator)(log_with="jsonl", project_dir=tmp_path)
        accelerator.prepare(network())
        for action in ("load", "start") if is_loaded_first else ("start", "load"):
            if action == "start":
                accelerator.init_trackers("digits", {"lr": 0.5})
            elif is_resumed:
                accelerator.load_state(tmp_path / "saved")
        accelerator.log({"rank": torch.tensor(accelerator.process_index)})
        if not is_resumed:
            accelerator.save_state(tmp_path / "saved")
            accelerator.log({"lost": 1})
        accelerator.end_training()

    for is_resumed in (False, True):
        run(script, 2, [is_resumed])
    (file,) = (tmp_path / "logs").iterdir()
    first, *between, resumed, last = map(json.loads, file.read_text().splitlines())
    assert (resumed["run"], resumed["resumed_from"], resumed["config"]) == (first["run"], 0, {"lr": 0.5})
    logged = [(line["step"], line["values"]) for line in (*between, last)]
    assert logged == [(0, {"rank": 0}), (1, {"lost": 1}), (1, {"rank": 0})]
