"""The promise on CUDA. Nothing is downloaded. The reference is plain PyTorch on the CPU."""

import copy
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from big import TOKENS, Net, empty, with_adapters
from fixtures.make import Box
from layouts import Llama, Tower, expected, in_layout, train
from resuming import Script, assert_resumes
from safetensors.torch import load_file, save_file, save_model
from support import (
    PACELINE,
    Plain,
    assert_all_close,
    assert_refused,
    fit,
    ids,
    launch,
    network,
    on,
    regression_data,
    squared_error,
    write_script,
)
from test_layout_guards import by_parts
from test_loss import entropy, token_data
from test_training import Branches
from torch import nn
from torch.utils.data import DataLoader

from paceline import (
    Accelerator,
    DeepSpeed,
    PacelineError,
    Parallelism,
    cpu_offload_with_hook,
    dispatch_model,
    infer_auto_device_map,
    init_empty_weights,
    load_checkpoint_and_dispatch,
    notebook_launcher,
    set_seed,
)
from paceline.testing import run

pytestmark = pytest.mark.gpu
PROCESSES = pytest.mark.parametrize("processes", [1, 2])


def to_cpu(state):
    return {name: value.cpu() for name, value in state.items()}


@PROCESSES
@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_weights_match_plain_pytorch(processes, window, kind):
    def loss_of(model, x, y):
        labels = y.argmax(1).masked_fill(x[:, 0] > 1, -100)
        return F.cross_entropy(model(x), labels) + squared_error(model, x, y)

    def script(accelerator, batch):
        model = network()
        loader = DataLoader(regression_data(50), batch, shuffle=True, pin_memory=True)
        return to_cpu(fit(accelerator, model, loader, loss_of, kind(model.parameters(), lr=0.01)))

    assert_all_close(on(processes, script, 6, gradient_accumulation_steps=window), script(Plain(), 6 * window), 1e-7)


def test_gradients_sent_during_backward_with_filler_and_changing_use():
    def script(accelerator):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("paceline.parallel.buckets._NETWORK_BYTES", 64)
            return to_cpu(fit(accelerator, Branches(), DataLoader(regression_data(31), 3)))

    assert_all_close(on(2, script), script(Plain()), 1e-10)


def test_a_pinned_buffer_of_the_scripts_may_be_filled_again():
    def script(accelerator):
        buffer, busy = torch.empty(4).pin_memory(), torch.ones(8192, 8192, device="cuda")
        loader = accelerator.prepare(DataLoader(range(8), collate_fn=lambda batch: buffer.fill_(batch[0])))
        return torch.stack([batch + 0 * (busy @ busy)[0, 0] for batch in loader])[:, 0].tolist()

    assert on(1, script) == [list(range(8))]


def test_mean_of_an_evaluations_cross_entropy():
    def script(accelerator):
        model, loader = accelerator.prepare(network(), DataLoader(token_data(24), 6))
        with torch.no_grad():
            return [accelerator.mean(entropy(model, x, y)).item() for x, y in loader]

    assert_all_close(on(2, script), script(Plain()), 1e-7)


def test_parts_of_a_sharded_model_called_from_outside():
    def script(accelerator):
        return train(accelerator, Tower, loss_of=lambda model, x, y: (by_parts(model, x) - y).square().mean())

    assert_all_close(in_layout("shard", script), expected(script), 1e-7)


@PROCESSES
def test_batchnorm(processes):
    def script(accelerator):
        return to_cpu(fit(accelerator, network(nn.BatchNorm1d(5)), DataLoader(regression_data(50), 12)))

    assert_all_close(on(processes, script), script(Plain()), 1e-10)


@PROCESSES
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_stays_near_fp32(processes, precision):
    def script(accelerator):
        loader = DataLoader(regression_data(24, torch.float32), 6)
        model = network(dtype=torch.float32)
        return to_cpu(fit(accelerator, model, loader, lambda *batch: 0.1 * squared_error(*batch)))

    assert_all_close(on(processes, script, mixed_precision=precision), script(Plain()), 3e-3)


@PROCESSES
def test_batches_and_results_are_on_the_device(processes):
    def script(accelerator):
        gathered = torch.cat([accelerator.gather_for_metrics(batch) for batch in accelerator.prepare(ids(5, 2))])
        return gathered.tolist(), gathered.device == accelerator.device, accelerator.transport

    assert on(processes, script) == [([0, 1, 2, 3, 4], True, "nccl")] * processes


@PROCESSES
def test_device_draws_differ_in_a_loop_and_repeat(processes):
    def script(accelerator):
        set_seed(0)
        inside = [torch.rand((), device="cuda").item() for _ in accelerator.prepare(ids(4, 2))]
        return inside, torch.rand((), device="cuda").item()

    results = on(processes, script)
    assert results == on(processes, script)
    assert len({value for inside, _ in results for value in inside}) == 2 * processes
    assert len({after for _, after in results}) == 1


def test_step_does_not_wait_for_the_device():
    def script(accelerator):
        model, (x, y) = network(), (each.cuda() for each in regression_data(8).tensors)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
        try:
            for mode in ("default", "error"):
                torch.cuda.set_sync_debug_mode(mode)
                accelerator.backward(loss := squared_error(model, x, y))
                accelerator.mean(loss)
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return optimizer.state_dict()["state"][0]["step"]

    torch.testing.assert_close(on(1, script), [torch.tensor(2.0)])


def test_cpu_setting_wins():
    assert on(2, lambda accelerator: (accelerator.device.type, accelerator.transport), cpu=True) == [("cpu", "shm")] * 2


def test_more_processes_than_devices_is_refused():
    with pytest.raises(PacelineError, match="Start fewer processes"):
        run(Accelerator, torch.cuda.device_count() + 1)


@PROCESSES
@pytest.mark.parametrize("blocking", [True, False])
def test_checkpoint_resumes_bit_for_bit(tmp_path, processes, blocking):
    """With the device's generator, fused optimizer state, an open window, and the pinned copy."""
    assert_resumes(Script(blocking=blocking), tmp_path, processes, every=2, gradient_accumulation_steps=3)


@PROCESSES
def test_checkpoint_resumes_with_a_loss_scale(tmp_path, processes):
    assert_resumes(Script(dtype=torch.float32), tmp_path, processes, every=3, mixed_precision="fp16")


@pytest.mark.parametrize("saved_on_cpu", [True, False])
def test_checkpoint_moves_between_cpu_and_gpu(tmp_path, saved_on_cpu):
    script = Script(is_noisy=False)
    _, _, end = on(1, script, tmp_path, cpu=saved_on_cpu)[0]
    assert_all_close([on(1, script, None, tmp_path / "1", cpu=not saved_on_cpu)[0][2]], end, 1e-6)


def test_registered_tensors_return_to_their_device_and_the_model_is_exported(tmp_path):
    def script(accelerator):
        model = accelerator.prepare(network())
        accelerator.register_for_checkpointing(
            box := Box([torch.ones(2**25, device=accelerator.device), torch.ones(1)])
        )
        accelerator.load_state(accelerator.save_state(tmp_path))
        accelerator.save_model(model, tmp_path)
        return [(each.device.type, each.all().item()) for each in box.state]

    assert on(1, script) == [[("cuda", True), ("cpu", True)]]
    assert_all_close([load_file(tmp_path / "model.safetensors")], dict(network().state_dict()), 0)


@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.gpu(count=2))])
@pytest.mark.parametrize("start", ["--fork", "--no-fork"])
def test_launched_processes_start_cuda_with_seeds_of_their_own(tmp_path, processes, start):
    text = """
        import torch
        from paceline import Accelerator

        seed = torch.cuda.initial_seed()
        accelerator = Accelerator()
        assert len(set(accelerator.gather([seed]))) == accelerator.num_processes
        accelerator.print(accelerator.gather(torch.tensor([accelerator.device.index], device="cuda")).tolist())
    """
    gpus = ",".join(os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")[:processes])
    job = launch("--multi_gpu", "--gpu_ids", gpus, start, write_script(tmp_path, text))
    assert (job.returncode, job.stdout) == (0, f"{list(range(processes))}\n"), job.stderr


def test_a_cuda_build_is_fit_to_fork_until_its_driver_has_started():
    text = "import sys; from paceline.launch.preloading import preload; print(preload(sys.argv[1:], '.'))"
    imports = [sys.executable, "-c", text, "import torch", "from paceline import Accelerator"]
    assert subprocess.check_output(imports) == b"True\n"
    assert subprocess.check_output([*imports, "import torch; torch.cuda.is_available()"]) == b"False\n"


def test_the_test_command_on_every_gpu():
    job = subprocess.run([*PACELINE, "test", "--multi_gpu"], capture_output=True, text=True)
    assert "on cuda over nccl" in job.stdout and job.stdout.endswith("All checks passed.\n"), job.stderr


def test_cores_near_the_gpu():
    (cores,) = on(1, lambda _: os.sched_getaffinity(0), enable_cpu_affinity=True)
    assert cores and cores <= os.sched_getaffinity(0)


def test_notebook_launcher_after_cuda_has_been_used():
    own = torch.ones(2, device="cuda")
    result = notebook_launcher(lambda: Accelerator().reduce(own.to(Accelerator().device)))
    assert result.tolist() == [torch.cuda.device_count()] * 2


def test_batchnorm_against_another_call_is_refused_on_nccl():
    def script(accelerator):
        model = accelerator.prepare(network(nn.BatchNorm1d(5)))
        if accelerator.is_main_process:
            model(torch.ones(2, 4, dtype=torch.float64, device=accelerator.device))
        accelerator.wait_for_everyone()

    assert_refused(2, script, "BatchNorm", "wait_for_everyone at ")


def on_cpu(results):
    return [(to_cpu(weights), norms) for weights, norms in results]


@pytest.mark.parametrize("layout", ["shard", "tensor", "context", "pipeline"])
def test_split_llama_matches_plain_pytorch(layout):
    assert_all_close(on_cpu(in_layout(layout, train, Llama, plan=None)), expected(train, Llama), 1e-5)


@pytest.mark.parametrize("schedule", ["gpipe", "interleaved"])
def test_pipeline_schedules(schedule):
    def script(accelerator):
        return train(accelerator, Tower, Tower(depth=4))

    assert_all_close(on_cpu(in_layout("pipeline", script, details={"schedule": schedule})), expected(script), 1e-7)


@PROCESSES
@pytest.mark.parametrize("settings", [{"zero_stage": 2}, {"zero_stage": 3, "offload_optimizer_device": "cpu"}])
def test_deepspeed(processes, settings):
    def script(accelerator):
        return train(accelerator, Llama, Llama().float())

    pytest.importorskip("deepspeed")
    assert_all_close(on_cpu(on(processes, script, deepspeed=DeepSpeed(**settings))), expected(script), 1e-4)


@pytest.mark.parametrize("offloads", [False, True])
def test_empty_model_is_sharded_filled_and_trained(tmp_path, offloads):
    def script(accelerator):
        with init_empty_weights():
            model = Tower()
        accelerator.load_model(accelerator.prepare(model), tmp_path)
        assert model.stem.weight.is_cpu == offloads
        return train(accelerator, Tower, model)

    save_file(Tower().state_dict(), tmp_path / "model.safetensors")
    results = on(2, script, parallelism=Parallelism(shard=2, cpu_offload=offloads))
    assert_all_close(on_cpu(results), expected(train, Tower), 1e-7)


@pytest.mark.parametrize("options", [{"activation_checkpointing": True}, {"compile": True}])
def test_recomputed_or_compiled_blocks(options):
    assert_all_close(on_cpu(on(1, train, Tower, **options)), expected(train, Tower), 1e-7)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_weights_are_streamed_for_inference_and_for_lora(tmp_path, place):
    def gradient(model):
        model = with_adapters(model)
        with ThreadPoolExecutor(3) as threads:
            outputs = list(threads.map(model, [TOKENS] * 6))
        sum(each.square().mean() for each in outputs).backward()
        return outputs[-1].detach(), model.layers[0].called.up.grad.cpu()

    save_model(Net(), tmp_path / "model.safetensors")
    model = load_checkpoint_and_dispatch(empty(), tmp_path, {"": place, "layers.0": 0})
    assert model.layers[2].called.weight.is_cuda and model.state_dict()["layers.2.called.weight"].is_cpu
    torch.testing.assert_close(gradient(model), gradient(Net()), atol=1e-2, rtol=1e-3)


def test_streaming_keeps_within_the_gpus_budget():
    model, x = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(32))), torch.randn(4096, 2048)
    expected = model(x[:4]).detach()
    F.linear(x.cuda(), x[:2048].cuda(), x[0].cuda())  # cuBLAS and the activations take their own memory
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    dispatch_model(model, infer_auto_device_map(model, {0: "150MB", "cpu": "1GB"}))
    with torch.no_grad():
        for _ in range(3):
            torch.testing.assert_close(model(x)[:4], expected, atol=1e-4, rtol=1e-3)
    assert torch.cuda.max_memory_reserved() - before < 150e6 + 3 * x.nbytes


@pytest.mark.gpu(count=2)
def test_a_model_over_two_gpus():
    device_map = infer_auto_device_map(Net(), {0: "1GB", 1: "1GB"}, strategy="balanced")
    assert set(device_map.values()) == {0, 1}
    torch.testing.assert_close(dispatch_model(Net(), device_map)(TOKENS), Net()(TOKENS), atol=1e-2, rtol=1e-3)


def test_a_chain_of_models_on_one_gpu():
    first, handle = cpu_offload_with_hook(nn.Linear(2, 2))
    second, _ = cpu_offload_with_hook(nn.Linear(2, 2), prev_module_hook=handle)
    assert second(first(torch.ones(2))).is_cuda and first.weight.is_cpu and second.weight.is_cuda


@pytest.mark.parametrize("kind", ["int8", "int4"])
@pytest.mark.parametrize("place", [0, "cpu"])
def test_quantised_weights(tmp_path, kind, place):
    pytest.importorskip("torchao")
    plain, x = nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 1024)).bfloat16(), torch.randn(4, 1024).bfloat16()
    save_model(plain, tmp_path / "model.safetensors")
    model = load_checkpoint_and_dispatch(copy.deepcopy(plain), tmp_path, {"0": 0, "1": place}, quantization=kind)
    with torch.no_grad():
        assert torch.cosine_similarity(model(x.cuda()).cpu(), plain(x)).min() > 0.98


def test_fp8_kernels_take_any_number_of_rows():
    def script(accelerator):
        torch.manual_seed(0)
        model = accelerator.prepare(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))))
        accelerator.backward(model(torch.ones(7, 64, device=accelerator.device)).square().mean())
        return model[1].weight.grad.flatten().cpu()

    pytest.importorskip("torchao")
    narrow, wide = (on(1, script, mixed_precision=name)[0] for name in ("fp8", "bf16"))
    assert torch.cosine_similarity(narrow, wide, 0) > 0.98 and not torch.equal(narrow, wide)


@PROCESSES
def test_powersgd_gives_the_cpus_result(processes):
    def script(accelerator):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Linear(32, 3)).double()
        return to_cpu(fit(accelerator, model, DataLoader(regression_data(48), 12)))

    options = {"gradient_compression": "powersgd", "powersgd_rank": 2}
    assert_all_close(on(processes, script, **options), on(1, script, cpu=True, **options)[0], 1e-7)
