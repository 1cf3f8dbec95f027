"""The scripts and the libraries on CUDA, beside the real Accelerate."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from environments import assert_agree, results

pytestmark = pytest.mark.gpu
PROCESSES = pytest.mark.parametrize("processes", [1, 2])


def on_both(script, processes, folder, *names):
    def on(library):
        return results(library, script, processes, folder / library, *names, on_cpu=False)

    with ThreadPoolExecutor() as threads:
        return list(threads.map(on, ("dropin", "accelerate")))


@PROCESSES
@pytest.mark.parametrize(
    "names", ["map_style streamed shuffles collectives files gpu_offloading", "training manual bf16 gpu_fp16"]
)
def test_scripts_give_what_they_give_on_accelerate(tmp_path, processes, names):
    assert_agree(*on_both("scripts.py", processes, tmp_path, *names.split()), 1e-6)


@PROCESSES
def test_trainer_reaches_the_losses_that_it_does_on_accelerate(tmp_path, processes):
    ours, theirs = on_both("libraries.py", processes, tmp_path, "trainer", "gpu_trainer")
    for name in theirs:
        assert_agree(ours[name], theirs[name], 3e-2 if "16" in name else 1e-4, name)


@pytest.mark.parametrize("sharded", ["fsdp", "deepspeed-"])
def test_sharded_trainer_trains_evaluates_and_resumes_as_the_plain_one(tmp_path, sharded):
    found = results("dropin", "libraries.py", 2, tmp_path, "trainer-", sharded, on_cpu=False)
    assert len(found) == 4
    for name, (result, _) in found.items():
        plain = found[f"trainer-lora={'lora=True' in name}"][0]["whole"]
        assert_agree([result["whole"], result["resumed"]], [plain] * 2, 1e-4, name)


def test_offloaded_model_generates_takes_an_adapter_and_is_saved(tmp_path):
    (result,) = results("dropin", "libraries.py", 1, tmp_path, "from_disk", on_cpu=False)["from_disk"]
    assert set(result["map"].values()) == {0, "cpu", "disk"}
    assert_agree([*result["offloaded"], result["again"]], [*result["in memory"], result["in memory"][0]], 1e-4)


def test_diffusers_offloads_in_each_way(tmp_path):
    ((places, *outputs, in_memory),) = results("dropin", "libraries.py", 1, tmp_path, "diff", on_cpu=False)["diffusion"]
    assert places == ["0", "disk"]
    torch.testing.assert_close(outputs, [in_memory] * 3, atol=1e-2, rtol=1e-2)  # convolutions are in TF32
