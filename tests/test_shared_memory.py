"""What is particular to the shared-memory group: torch's own users of it, failures and leftovers."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import Plain, assert_all_close, assert_refused, errors, network, on, regression_data, squared_error

from paceline import Accelerator, PacelineError
from paceline.shm.channel import Channel
from paceline.testing import run


@pytest.mark.parametrize("size", [5, 100_000])
def test_sums_run_in_rank_order(size):
    inputs = torch.randn(4, size, generator=torch.Generator().manual_seed(0))

    def script(accelerator):
        own = inputs[accelerator.process_index].clone()
        dist.all_reduce(own)
        return own

    assert_all_close(on(4, script), ((inputs[0] + inputs[1]) + inputs[2]) + inputs[3], 0)


def test_strided_tensors_parameters_and_inference_mode():
    def script(_):
        strided, parameter = torch.ones(3, 4), torch.ones(2, requires_grad=True)
        dist.all_reduce(strided[:, 1])
        dist.all_reduce(parameter)
        with torch.inference_mode():
            made_inside = torch.ones(1)
            dist.all_reduce(made_inside, async_op=True).wait()
        return strided[0].tolist(), parameter.tolist(), made_inside.item()

    assert on(2, script) == [([1, 2, 1, 1], [2, 2], 2)] * 2


def test_asynchronous_calls_do_not_block_and_keep_their_order(tmp_path):
    def script(accelerator):
        while not accelerator.is_main_process and not (tmp_path / "started").exists():
            time.sleep(0.01)
        tensor = torch.ones(3)
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(3)]
        (tmp_path / "started").touch()
        dist.all_reduce(tensor)
        return works[0].get_future().wait()[0].tolist()

    assert on(2, script) == [[16, 16, 16]] * 2


def test_a_callback_may_start_a_collective_and_wait_for_it():
    def script(accelerator):
        def again(done):
            return dist.all_reduce(done.value()[0], async_op=True).get_future().wait()

        time.sleep(0.2 * accelerator.process_index)  # so that one attaches it while the first call still runs
        dist.all_reduce(tensor := torch.ones(1), async_op=True).get_future().then(again)
        dist.all_reduce(tensor)
        return tensor.item()

    assert on(2, script) == [8, 8]


def test_subgroups_and_objects():
    def script(accelerator):
        rank = accelerator.process_index
        groups = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])]
        tensor, names = torch.tensor([rank]), [None] * 4
        dist.all_reduce(tensor, group=groups[rank % 2])
        sent = torch.tensor([rank])
        dist.broadcast(sent, 2 + rank % 2, groups[rank % 2])
        dist.all_gather_object(names, f"p{rank}")
        return tensor.item(), sent.item(), names, dist.get_backend(groups[rank % 2])

    assert on(4, script) == [(2 + rank % 2 * 2, 2 + rank % 2, ["p0", "p1", "p2", "p3"], "shm") for rank in range(4)]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_torchs_own_parallelism_runs_in_shared_memory(wrapper):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def script(accelerator):
        model, (x, y) = network(), regression_data(8).tensors
        if isinstance(accelerator, Plain):
            squared_error(model, x, y).backward()
            return model[0].weight.grad
        if wrapper == "ddp":
            wrapped = torch.nn.parallel.DistributedDataParallel(model)
        else:
            wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        own = slice(accelerator.process_index, None, 2)
        loss = squared_error(wrapped, x[own], y[own])
        with mock.patch.object(Channel, "slots", autospec=True, side_effect=Channel.slots) as slots:
            loss.backward()
        assert slots.called
        return model[0].weight.grad if wrapper == "ddp" else model[0].weight.grad.full_tensor()

    assert_all_close(on(2, script), script(Plain()))


def test_more_processes_than_cores():
    def script(_):
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, [min(cores)])
        total = 0
        for step in range(2000):
            dist.all_reduce(tensor := torch.tensor([step]))
            total += tensor.item()
        os.sched_setaffinity(0, cores)
        return total

    assert on(4, script, tune=False) == [4 * sum(range(2000))] * 4


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda rank: dist.all_reduce(torch.ones((2, 3) if rank else (3, 2))), ["(3, 2)", "(2, 3)"]),
        (lambda rank: dist.all_reduce(torch.ones(2, dtype=torch.int32 if rank else None)), ["float32", "int32"]),
        (lambda rank: dist.all_reduce(torch.ones(1), dist.ReduceOp.MAX if rank else dist.ReduceOp.SUM), ["max", "sum"]),
        (lambda rank: dist.all_reduce(torch.ones(10**6 * rank + 1), async_op=True).wait(), ["(1,)", "(1000001,)"]),
        (lambda rank: dist.broadcast(torch.ones(1), rank), ["from 0", "from 1"]),
        (lambda rank: dist.barrier() if rank else dist.all_reduce(torch.ones(1)), ["barrier", "all_reduce"]),
        (lambda rank: dist.reduce(torch.ones((2, 3) if rank else (3, 2)), 0), ["(3, 2)", "(2, 3)"]),
        (lambda rank: dist.all_gather([torch.ones(2)] * 3, torch.ones(2 + (rank == 1))), ["on process 1"]),
    ],
)
def test_mismatch_raises_on_every_process(call, phrases):
    assert_refused(3, lambda accelerator: call(accelerator.process_index), *phrases)


def test_group_stays_failed():
    def script(accelerator):
        with pytest.raises(PacelineError):
            dist.all_reduce(torch.ones(1 + accelerator.process_index))
        dist.barrier()

    assert_refused(2, script, "disagree")


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_killed_peer_raises_on_the_others(tmp_path, transport):
    def script(accelerator):
        accelerator.wait_for_everyone()
        if accelerator.process_index == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(PacelineError, match="ended") as caught:
            accelerator.reduce(1)
        (tmp_path / str(accelerator.process_index)).write_text(str(caught.value))

    with pytest.raises(PacelineError, match="Process 0 died"):
        on(3, script, transport=transport)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1", "2"]


def test_peer_that_never_comes_is_named():
    def script(accelerator):
        accelerator = Accelerator(timeout=0.2)
        time.sleep(accelerator.process_index)
        accelerator.wait_for_everyone()

    assert all("Process 1 did not come within 0.2 s" in message for message in errors(2, script))


def test_nothing_outlives_a_killed_job(tmp_path):
    def script(accelerator):
        mapped = [line for line in Path("/proc/self/maps").read_text().splitlines() if "paceline-" in line]
        (tmp_path / str(accelerator.process_index)).write_text(mapped[0])
        accelerator.wait_for_everyone()
        os.kill(os.getpid(), signal.SIGKILL)

    before = set(Path("/dev/shm").iterdir())
    with pytest.raises(PacelineError, match="died"):
        on(2, script)
    # A mapping with no name in any file system goes with its last user.
    assert all("/memfd:" in path.read_text() for path in tmp_path.iterdir())
    assert set(Path("/dev/shm").iterdir()) <= before


def test_falls_back_to_gloo_when_one_process_cannot_attach():
    def script(transport):
        with mock.patch("paceline.shm.segment.Segment.attach", side_effect=PermissionError):
            accelerator = Accelerator(transport=transport)
        return accelerator.transport, accelerator.reduce(1)

    assert run(script, 2, ["auto"]) == [("gloo", 2)] * 2
    with pytest.raises(PacelineError, match="asks for shm"):
        run(script, 2, ["shm"])
