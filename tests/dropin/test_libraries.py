"""transformers, PEFT, TRL and diffusers, with only the drop-in installed."""

import json

import pytest
import torch
from environments import FOLDERS, assert_agree, call, program, results
from support import write_script

pytestmark = pytest.mark.integration
ON_BOTH = ("trainer", "trl")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return results("accelerate", "libraries.py", 2, tmp_path_factory.mktemp("accelerate"), *ON_BOTH)


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    names = (*ON_BOTH, "fsdp", "deepspeed", "parallelism", "split_by_transformers")
    return results("dropin", "libraries.py", 2, tmp_path_factory.mktemp("dropin"), *names)


@pytest.fixture(scope="module")
def offloaded(tmp_path_factory):
    found = results("dropin", "libraries.py", 1, tmp_path_factory.mktemp("dropin"), "from_disk", "diffusion")
    return {name: result for name, (result,) in found.items()}


@pytest.mark.parametrize(
    "name", ["trainer-lora=False", "trainer-lora=True", "trainer_with_dropout", "trl-method=SFT", "trl-method=DPO"]
)
def test_trainer_reaches_the_losses_that_it_does_on_accelerate(ours, theirs, name):
    assert_agree(ours[name], theirs[name], 1e-4)


@pytest.mark.parametrize(
    "name", ["fsdp-lora=False-files=FULL", "fsdp-lora=True-files=SHARDED", "deepspeed-stage=2", "deepspeed-stage=3"]
)
def test_sharded_trainer_trains_evaluates_and_resumes_as_the_plain_one(ours, theirs, name):
    for result, plain in zip(ours[name], theirs[f"trainer-lora={'lora=True' in name}"], strict=True):
        assert_agree([result["whole"], result["resumed"]], [plain["whole"]] * 2, 1e-4)


@pytest.mark.parametrize("degree", ["tp_size", "cp_size"])
def test_trainer_with_a_parallelism_config(ours, theirs, degree):
    losses, evaluation, *_ = theirs["trainer-lora=False"][0]["whole"]
    for run in ("whole", "resumed"):
        assert_agree(ours[f"parallelism-degree={degree}"][0][run][0], losses, 1e-4)
        assert_agree(ours[f"parallelism-degree={degree}"][0][run][1], evaluation, 1e-3)  # a mean of other batches


def test_trainer_with_a_model_that_transformers_has_split(ours, theirs):
    losses = theirs["trainer-lora=False"][0]["whole"][0]
    assert_agree(ours["deepspeed_from_pretrained"], [(True, losses)] * 2, 1e-4)
    assert_agree(ours["split_by_transformers"], [losses] * 2, 1e-4)


def test_model_on_disk_generates_takes_an_adapter_and_is_saved(offloaded):
    result = offloaded["from_disk"]
    assert set(result["map"].values()) == {"cpu", "disk"}
    assert_agree([*result["offloaded"], result["again"]], [*result["in memory"], result["in memory"][0]], 1e-5)


def test_diffusers_offloads_in_each_way(offloaded):
    places, *outputs, in_memory = offloaded["diffusion"]
    assert places == ["cpu", "disk"]
    torch.testing.assert_close(outputs, [in_memory] * 3)


def test_the_two_names_have_the_same_objects_and_peft_and_trl_left_the_drop_in_alone():
    script = """
import importlib, importlib.metadata, pkgutil, accelerate, paceline.compat as compat
from accelerate.utils.tqdm import tqdm
for found in pkgutil.walk_packages(compat.__path__, "accelerate."):
    real = found.name.replace("accelerate", compat.__name__, 1)
    assert importlib.import_module(found.name) is importlib.import_module(real)
assert accelerate is compat and accelerate.utils.tqdm is tqdm and accelerate.hooks.ModelHook is compat.hooks.ModelHook
print(*map(importlib.metadata.version, ("accelerate", "peft", "trl")))
"""
    done = call(program("dropin"), "-c", script)
    assert done.stdout.startswith("1.16.0+paceline 0."), done.stderr


def test_trls_config_files_are_accepted_or_lack_only_gpus(tmp_path):
    command, script = program("dropin", "accelerate"), write_script(tmp_path, "")
    files = sorted(FOLDERS["dropin"].glob("lib/*/site-packages/trl/accelerate_configs/*.yaml"))
    assert len(files) == 7
    for file in files:
        done = call(command, "launch", "--config_file", file, "--dry-run", script, PACELINE_CPU="")
        lacks_gpus = file.stem == "multi_gpu" and "asks for GPUs, but none can be seen" in done.stderr
        assert done.returncode == 0 or lacks_gpus, done.stderr


def test_launcher_tells_the_libraries_and_shards_on_the_cpu(tmp_path):
    script = """
        import json, os, torch
        from accelerate import Accelerator

        accelerator = Accelerator()
        model = accelerator.prepare(torch.nn.Linear(4, 6))
        seen = [accelerator.distributed_type.value, accelerator.mixed_precision, len(model.weight.to_local())]
        seen += [accelerator.gradient_accumulation_steps, accelerator.state.fsdp_plugin.state_dict_type.name]
        accelerator.print(json.dumps([*seen, os.environ["ACCELERATE_MIXED_PRECISION"]]))
    """
    flags = "--cpu --num_processes 2 --use_fsdp --fsdp_version 2 --mixed_precision bf16 --gradient_accumulation_steps 3"
    command = program("dropin"), "-m", "accelerate.commands.launch", *flags.split(), write_script(tmp_path, script)
    done = call(*command)
    assert json.loads(done.stdout) == ["FSDP", "bf16", 3, 3, "SHARDED_STATE_DICT", "bf16"], done.stderr
