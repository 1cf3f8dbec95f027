"""Config files, and the `config`, `env` and `test` commands."""

import json
import os
import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import PACELINE, launch, reads_stdout, write_script

from paceline import PacelineError
from paceline.config import spellings
from paceline.config.settings import Given
from paceline.launch.job import choose

# The keys that Accelerate's questionnaire leaves in a file for one machine.
USUAL = """\
compute_environment: LOCAL_MACHINE
debug: false
distributed_type: NO
downcast_bf16: 'no'
enable_cpu_affinity: false
gpu_ids: all
machine_rank: 0
main_process_ip: null
main_training_function: main
megatron_lm_config: {}
fsdp_config:
  fsdp_version: 2
dynamo_config:
  dynamo_backend: 'NO'
parallelism_config:
  parallelism_config_tp_size: 1
mixed_precision: bf16
num_machines: 1
num_processes: 3
rdzv_backend: static
same_network: true
tpu_env: []
tpu_use_cluster: false
tpu_use_sudo: false
use_cpu: false
"""
AS_JSON = {"distributed_type": "NO", "mixed_precision": "bf16", "num_processes": 3, "debug": False, "tpu_env": []}


def read(folder, content, **flags):
    path = folder / "config.yaml"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return choose({name: Given(value, f"The flag --{name}") for name, value in flags.items()}, str(path))


@pytest.mark.parametrize(
    "content",
    [
        USUAL,
        USUAL.upper().replace("NULL", "~"),
        USUAL.replace("\n", "\r\n"),
        USUAL.replace("\n", "\r"),
        USUAL.encode("utf-8-sig"),
        USUAL.replace("\n", "\r\n").encode("utf-16"),
        "---\n# é\n" + USUAL.replace("mixed_precision: bf16", 'Mixed-Precision : " BF16"  # why').rstrip(),
        USUAL.replace("num_processes: 3\n", "num_processes:\t3\t# tabs\n"),
        json.dumps(AS_JSON, separators=(",", ":")),
        json.dumps(AS_JSON, indent="\t").encode("utf-8-sig"),
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    choices = read(tmp_path, content)
    assert (choices.options.num_processes, choices.config.mixed_precision) == (3, "bf16")


@pytest.mark.parametrize(
    "content", ["", "\n# nothing\n", "{}", "mixed_precision: no", "mixed_precision:", "fp16: false", "gpu_ids: ''"]
)
def test_files_that_ask_for_nothing(tmp_path, content):
    assert read(tmp_path, content).config.mixed_precision == "no"


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        ("cpu: true\nnum_proceses: 2", r"Line 2 of .*config.yaml .* 'num_proceses'. Did you mean num_processes\?"),
        ("fsdp_config:\n  fsdp_verison: 2", r"Line 2 of .* under fsdp_config. Did you mean fsdp_version\?"),
        ("cpu: true\ntune: no\nCPU: false", "sets cpu twice, on lines 1 and 3"),
        ('{"cpu": true,\n "cpu": false}', "sets cpu twice, on lines 1 and 2"),
        ("fsdp_config:\n  version: 1\n  fsdp_version: 2", "line 3 .* is given twice.* line 2"),
        ("num_processes: two", "num_processes on line 1 of .* is 'two', but must be a whole number"),
        ("num_processes: {a: 1}", "needs a plain value"),
        ("log_dir: !!python/object/apply:os.getcwd []", "needs a plain value"),
        ("mixed_precision: bf16\nfp16: true", "fp16 on line 2 .* sets mixed_precision to one thing"),
        ("- cpu", "needs entries such as"),
        ("cpu:true", "needs entries such as"),
        ("cpu: true\n  tune: no", "Line 2 of .* is not valid YAML"),
        ("log_dir: caf\xe9".encode("latin-1"), "Save it as UTF-8"),
        pytest.param("[" * 5000, "not valid YAML", id="deep"),
        pytest.param("#" * 300_000, "larger than the 256 KiB", id="large"),
        ("distributed_type: XLA", "distributed_type on line 1 .* asks for a TPU"),
        ("tpu_use_cluster: true", "tpu_use_cluster on line 1 .* asks for a TPU"),
        ("compute_environment: AMAZON_SAGEMAKER", "asks for Amazon SageMaker"),
        ("distributed_type: MEGATRON_LM", "asks for Megatron-LM"),
        ("deepspeed_config:\n  deepspeed_hostfile: hosts", "asks for a part of DeepSpeed"),
        ("parallelism_config:\n  parallelism_config_sp_size: 2", "sequence parallelism"),
        ("dynamo_config:\n  mode: max-autotune", "call torch.compile"),
    ],
)
def test_bad_file_names_the_place_and_the_cause(tmp_path, content, pattern):
    with pytest.raises(PacelineError, match=pattern):
        read(tmp_path, content)


WORDS = st.sampled_from(
    [*spellings.FILE_KEYS[:45], ": ", "\n", "  ", "[", "]", "{", "}", "&a ", "*a", "1", "no", "!", "'"]
)


@given(st.binary() | st.lists(WORDS | st.text(max_size=3)).map("".join))
def test_any_file_gives_settings_or_a_paceline_error(tmp_path_factory, content):
    try:
        choices = read(tmp_path_factory.getbasetemp(), content)
    except PacelineError as error:
        assert "config.yaml" in str(error)
    else:
        assert choices.config.mixed_precision in ("no", "bf16", "fp16", "fp8")


@pytest.mark.parametrize(
    ("content", "flags", "expected"),
    [
        ("distributed_type: FSDP", {}, ("all", 1, (), False)),
        ("fsdp_config:\n  fsdp_offload_params: true", {}, (1, 1, (), False)),
        ("fsdp_config:\n  fsdp_offload_params: true", {"use_fsdp": True}, ("all", 1, (), True)),
        (
            "distributed_type: FSDP\nfsdp_config:\n  transformer_layer_cls_to_wrap: A, B",
            {},
            ("all", 1, ("A", "B"), False),
        ),
        ("distributed_type: FSDP", {"fsdp_sharding_strategy": "HYBRID_SHARD"}, ("machine", 1, (), False)),
        ("distributed_type: FSDP\nparallelism_config:\n  dp_shard_size: 4\n  tp_size: 2", {}, (4, 2, (), False)),
        ("shard: 2\nblocks: [A, layers.*]", {"tensor": "2"}, (2, 2, ("A", "layers.*"), False)),
    ],
)
def test_layouts(tmp_path, content, flags, expected):
    config = read(tmp_path, content, **flags).config
    assert (config.shard, config.tensor, config.blocks, config.cpu_offload) == expected


def test_flags_override_what_a_file_turns_on(tmp_path, monkeypatch):
    monkeypatch.delenv("PACELINE_CPU")
    assert not read(tmp_path, "distributed_type: MULTI_GPU", cpu=True).options.multi_gpu
    assert not read(tmp_path, "use_cpu: true", multi_gpu=True).config.cpu
    assert read(tmp_path, "distributed_type: MULTI_CPU\nuse_cpu: false").config.cpu
    assert read(tmp_path, "dynamo_config:\n  backend: INDUCTOR").config.compile == "inductor"
    assert read(tmp_path, "dynamo_backend: inductor", dynamo_backend="no").config.compile is False
    assert read(tmp_path, "processes_per_machine: 8", num_processes=2).options.processes_per_machine is None
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5")
    assert read(tmp_path, "gpu_ids: 0,1").options.gpu_ids == "all"


@pytest.fixture
def home(tmp_path, monkeypatch):
    for name in ("PACELINE_CONFIG_FILE", "HF_HOME", "XDG_CACHE_HOME", "XDG_CONFIG_HOME", "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path


def paceline(*arguments, **options):
    return subprocess.run([*PACELINE, *map(str, arguments)], capture_output=True, text=True, **options)


def dry_run(*flags):
    lines = launch("--dry-run", *flags, __file__, check=True).stdout.split("\n\n")[1].splitlines()
    return {name: (value, source) for name, value, source in (re.split("  +", line) for line in lines)}


@reads_stdout
def test_accelerates_usual_file_and_the_source_of_each_setting(home, monkeypatch):
    path = home / ".cache/huggingface/accelerate/default_config.yaml"
    path.parent.mkdir(parents=True)
    path.write_text(USUAL + "timeout: 1\nmax_restarts: 1\n")
    monkeypatch.setenv("PACELINE_TIMEOUT", "2")
    monkeypatch.setenv("PACELINE_MAX_RESTARTS", "2")
    shown = dry_run("--max_restarts", 3)
    assert shown["mixed_precision"] == ("bf16", f"key mixed_precision on line 17 of {path}")
    assert shown["timeout"] == ("2", "environment variable PACELINE_TIMEOUT")
    assert shown["max_restarts"] == ("3", "flag --max_restarts")
    assert (shown["processes_per_machine"], shown["tune"]) == (("3", "worked out"), ("true", "default"))
    assert dry_run("--cpu")["mixed_precision"] == ("no", "default")

    text = """
        from paceline import Accelerator
        accelerator = Accelerator()
        accelerator.print(accelerator.num_processes, accelerator.mixed_precision, accelerator.config.timeout)
    """
    job = launch("--no-quiet", write_script(home, text))
    assert (job.stdout, job.stderr) == ("3 bf16 2.0\n", f"paceline: settings from {path}\n")


def test_values_never_reach_a_shell(tmp_path):
    text = "$(touch a); `touch b` $HOME"
    config = write_script(tmp_path, json.dumps({"role": text, "log_dir": text}), "config.json")
    job = launch("--config_file", config, "--no_python", "printenv", "ROLE_NAME", cwd=tmp_path)
    assert job.stdout == text + "\n" and sorted(os.listdir(tmp_path)) == [text, "config.json"]  # noqa: PTH208


def test_questionnaire(home):
    answers = ["2:3", "node 1", "node1", "Y", "", "BF16"]
    assert "must be a host name" in paceline("config", input="\n".join(answers), check=True).stdout
    shown = {name: value for name, (value, _) in dry_run().items()}
    assert [shown[name] for name in ("num_machines", "main_process_ip", "mixed_precision")] == ["2:3", "node1", "bf16"]
    path = home / ".config/paceline/config.yaml"
    written = path.read_text()
    for arguments, typed in ((["default"], ""), ([], "n\n"), ([], "y\n1\n")):
        assert paceline("config", *arguments, input=typed).returncode == 2 and path.read_text() == written


@pytest.mark.parametrize("name", ["a.yaml", "a.json"])
def test_default_config(tmp_path, name):
    paceline("config", "default", "--config_file", tmp_path / name, "--mixed_precision", "fp16", input="", check=True)
    assert choose({}, str(tmp_path / name)).config.mixed_precision == "fp16"


def test_env_has_no_secrets(home):
    (home / ".config/paceline").mkdir(parents=True)
    text = "project_dir: s3://me:SECRET@bucket\nmain_process_ip: SECRET.example\naws_secret_access_key: SECRET\ntee: 2"
    (home / ".config/paceline/config.yaml").write_text(text)
    names = ("HF_TOKEN", "PACELINE_RDZV_ID", "NCCL_COMM_ID", "TORCH_HOME", "ACCELERATE_KEY")
    report = paceline(
        "env", env=os.environ | dict.fromkeys(names, "SECRET") | {"NCCL_DEBUG": "INFO"}, check=True
    ).stdout
    assert "SECRET" not in report and str(home) not in report
    assert all(line in report for line in ("- torch: 2.", "- NCCL_DEBUG: INFO\n", "- tee: 2 (key tee on line 4)\n"))


@reads_stdout
def test_the_test_command_passes_and_can_fail(tmp_path):
    job = paceline("test", "--mixed_precision", "bf16", check=True)
    assert re.fullmatch(
        r"2 processes .* shm\nCollectives.*\nTraining.*\nBandwidth.* GB/s\)\nAll checks passed.\n", job.stdout
    )
    fault = "from paceline.shm import algorithms; import torch; algorithms._COMBINE['sum'] = torch.maximum"
    write_script(tmp_path, f"import sys\nif 'paceline.launch.keeper' in sys.orig_argv: {fault}", "sitecustomize.py")
    job = paceline("test", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert job.returncode == 1 and "passed" not in job.stdout and "check_collectives" in job.stderr
