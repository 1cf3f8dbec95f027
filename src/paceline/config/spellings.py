"""Accelerate's flags and config keys, and what each means here."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from paceline.config.errors import PacelineError, suggest
from paceline.config.kinds import SWITCH, one_of, word
from paceline.config.settings import EVERY_SETTING, Config, Given, Layer


class _Feature(NamedTuple):
    """Something that Paceline lacks. Its `details` mean nothing until one of its `switches` is on."""

    title: str
    switches: list[str]
    details: list[str]
    advice: str = "Turn it off or remove it."


def _names(text: str, prefix: str = "") -> list[str]:
    return [prefix + name for name in text.split()]


# Those that are not in `_fsdp_settings` choose how FSDP works, not what it computes, and Paceline has one way.
_FSDP = _names(
    """version offload_params min_num_params sharding_strategy reshard_after_forward auto_wrap_policy
    transformer_layer_cls_to_wrap backward_prefetch backward_prefetch_policy state_dict_type forward_prefetch
    use_orig_params cpu_ram_efficient_loading sync_module_states activation_checkpointing""",
    "fsdp_",
)
_FSDP_EXTRAS = _Feature("a part of FSDP", _names("activation_checkpointing_offload ignored_modules", "fsdp_"), [])
_DEGREES = {
    "parallelism_config_dp_replicate_size": "replicate",
    "parallelism_config_dp_shard_size": "shard",
    "parallelism_config_cp_size": "context",
    "parallelism_config_tp_size": "tensor",
}
# In a file's section these mean nothing until DeepSpeed is on.
_ZERO = {
    f"deepspeed_config.{name}": name
    for name in _names(
        """zero_stage offload_optimizer_device offload_param_device gradient_clipping deepspeed_config_file
        gradient_accumulation_steps"""
    )
}
_ZERO_METHODS = _names("zero3_init_flag zero3_save_16bit_model deepspeed_multinode_launcher")
_DEEPSPEED = _Feature(
    "a part of DeepSpeed",
    _names("hostfile exclusion_filter inclusion_filter moe_layer_cls_names", "deepspeed_"),
    _names("offload_optimizer_nvme_path offload_param_nvme_path"),
)
_SEQUENCES = _Feature(
    "DeepSpeed's sequence parallelism",
    ["parallelism_config_sp_size"],
    _names(
        "cp_backend cp_comm_strategy sp_backend sp_seq_length sp_seq_length_is_variable sp_attn_implementation",
        "parallelism_config_",
    ),
)
_DYNAMO = _Feature(
    "an option of torch.compile",
    _names("mode use_fullgraph use_dynamic", "dynamo_"),
    [],
    "Remove it, or call torch.compile in the script.",
)
_FP8 = _Feature(
    "an fp8 recipe of its own",
    [],
    _names(
        """backend use_autocast_during_eval margin interval format amax_history_len amax_history_length
        amax_compute_algo amax_compute_algorithm override_linear_precision enable_fsdp_float8_all_gather
        pad_inner_dim opt_level""",
        "fp8_",
    ),
)
_MEGATRON = _Feature(
    "Megatron-LM",
    ["use_megatron_lm"],
    _names(
        """tp_degree use_custom_fsdp no_load_optim eod_mask_loss overlap_cpu_optimizer_d2h_h2d no_save_optim
        optimizer_cpu_offload use_precision_aware_optimizer decoder_last_pipeline_num_layers pp_degree
        num_micro_batches sequence_parallelism recompute_activations use_distributed_optimizer gradient_clipping
        recompute_granularity recompute_method recompute_num_layers attention_backend expert_model_parallel_size
        context_parallel_size attention_dropout hidden_dropout attention_softmax_in_fp32
        expert_tensor_parallel_size calculate_per_token_loss use_rotary_position_embeddings""",
        "megatron_lm_",
    ),
)
_TPU = _Feature(
    "a TPU",
    _names("tpu tpu_cluster tpu_use_cluster"),
    _names("tpu_use_sudo downcast_bf16 vm env tpu_name tpu_zone tpu_vm tpu_env command_file commands"),
)
_SAGEMAKER = _Feature(
    "Amazon SageMaker",
    ["use_sagemaker"],
    _names(
        """aws_access_key_id aws_secret_access_key base_job_name ec2_instance_type iam_role_name image_uri profile
        py_version pytorch_version region sagemaker_inputs_file sagemaker_metrics_file transformers_version"""
    ),
)
_MPIRUN = _Feature(
    "starting mpirun from the launcher",
    ["mpirun_hostfile"],
    ["mpirun_ccl"],
    "Remove it, and run `mpirun --hostfile FILE python SCRIPT`.",
)
_FEATURES = [_FSDP_EXTRAS, _DEEPSPEED, _SEQUENCES, _DYNAMO, _FP8, _MEGATRON, _TPU, _SAGEMAKER, _MPIRUN]
_FEATURE_OF = {name: feature for feature in _FEATURES for name in feature.switches + feature.details}

# What Paceline always does, or has no need to be told.
_NEEDLESS = _names("debug same_network monitor_interval main_training_function no_tpu_cluster use_parallelism_config")
_NEEDLESS += ["dynamo_use_regional_compilation"]
_OFF = {"", "[]", "0", "default", "false", "no", "none", "off"}

_DISTRIBUTED_TYPES: dict[str, dict[str, Any]] = {
    "no": {},
    "multi_cpu": {"cpu": True},
    **{name: {"multi_gpu": True} for name in _names("gpu npu mlu sdaa musa xpu hpu neuron", "multi_")},
    "deepspeed": {"use_deepspeed": True},
    "fsdp": {"use_fsdp": True},
    "xla": {"tpu": True},
    "tpu": {"tpu": True},
    "megatron_lm": {"use_megatron_lm": True},
    "data_parallel": {"use_sagemaker": True},
    "model_parallel": {"use_sagemaker": True},
}
_STRATEGIES = {
    **dict.fromkeys(_names("full_shard shard_grad_op 1 2 true false")),
    **dict.fromkeys(_names("no_shard 3"), "1"),
    **dict.fromkeys(_names("hybrid_shard hybrid_shard_zero2 4 5"), "machine"),
}
_RENDEZVOUS_KEYS = {"timeout": "join_timeout", "join_timeout": "join_timeout", "last_call_timeout": "last_call_timeout"}


def _rendezvous(value: Any, source: str) -> dict[str, Any]:
    text = ",".join(f"{key}={each}" for key, each in value.items()) if isinstance(value, dict) else word(value)
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    for key, _, _ in pairs:
        if key.strip() not in _RENDEZVOUS_KEYS:
            raise PacelineError(f"{source} has {key!r}, but may only have {', '.join(_RENDEZVOUS_KEYS)}.")
    return {_RENDEZVOUS_KEYS[key.strip()]: number for key, _, number in pairs}


_TRANSLATIONS: dict[str, Callable[[Any, str], dict[str, Any]]] = {
    "distributed_type": lambda *given: _DISTRIBUTED_TYPES[one_of(*_DISTRIBUTED_TYPES).read(*given)],
    "compute_environment": lambda *given: (
        {} if one_of("local_machine", "amazon_sagemaker").read(*given) == "local_machine" else {"use_sagemaker": True}
    ),
    "use_cpu": lambda *given: {"cpu": True} if SWITCH.read(*given) else {},
    "fp16": lambda *given: {"mixed_precision": "fp16"} if SWITCH.read(*given) else {},
    "dynamo_backend": lambda value, _: {"compile": value},
    "rdzv_conf": _rendezvous,
}


def _section(feature: _Feature, prefix: str = "", others: Iterable[str] = ()) -> dict[str, str]:
    names = [*others, *feature.switches, *feature.details]
    return {name.removeprefix(prefix): name for name in names} | {name: name for name in names}


SECTIONS = {
    "fsdp_config": _section(_FSDP_EXTRAS, "fsdp_", _FSDP),
    "deepspeed_config": _section(_DEEPSPEED, "", _ZERO_METHODS) | {key: name for name, key in _ZERO.items()},
    "parallelism_config": _section(_SEQUENCES, "parallelism_config_", _DEGREES),
    "dynamo_config": _section(_DYNAMO, "dynamo_", ["dynamo_backend", "dynamo_use_regional_compilation"]),
    "fp8_config": _section(_FP8, "fp8_"),
    "megatron_lm_config": _section(_MEGATRON),
    "mpirun_config": _section(_MPIRUN),
    "ipex_config": {"ipex": "ipex", "use_xpu": "use_xpu"},
}
"""For each section of a file, its keys and the flags that they stand for."""

_SECTIONED = {name for section in SECTIONS.values() for name in section.values()} - {"dynamo_backend"}
FILE_KEYS = [
    *EVERY_SETTING,
    *_TRANSLATIONS,
    *SECTIONS,
    *_NEEDLESS,
    "use_deepspeed",
    *sorted(_FEATURE_OF.keys() - _SECTIONED),
]
FLAGS = ["rdzv_conf", "dynamo_backend", "use_fsdp", "use_deepspeed", *_FSDP, *_ZERO_METHODS, *_DEGREES]
FLAGS += [*_NEEDLESS, *_FEATURE_OF]
"""The flags that are Accelerate's alone."""

BARE_FLAGS = _names(
    """debug same_network use_deepspeed use_fsdp use_parallelism_config use_megatron_lm tpu tpu_cluster no_tpu_cluster
    tpu_use_sudo downcast_bf16 dynamo_use_fullgraph dynamo_use_dynamic dynamo_use_regional_compilation"""
)
"""Those of them that take no value."""


def from_file(entries: Layer) -> Layer:
    """A file's entries as Paceline's settings. Accelerate leaves the details of what is off in its files."""
    return _translated({name: given for name, given in entries.items() if given.value != ""})


def from_flags(flags: Layer) -> Layer:
    """Flags as Paceline's settings. Whoever types a detail expects it to have an effect."""
    for name, given in flags.items():
        if name not in EVERY_SETTING and name not in FLAGS:
            raise PacelineError(f"{given.source} is unknown.{suggest(name, [*EVERY_SETTING, *FLAGS])}")
        if name in _FEATURE_OF and _is_on(name, given):
            raise _refusal(name, given)
    return _translated(flags)


def refuse_what_is_lacking(*layers: Layer) -> None:
    """A later layer can turn off what an earlier one turned on."""
    for name, given in {name: given for layer in layers for name, given in layer.items()}.items():
        if name in _FEATURE_OF and name in _FEATURE_OF[name].switches and _is_on(name, given):
            raise _refusal(name, given)


def with_layouts(file: Layer, flags: Layer) -> tuple[Layer, Layer]:
    """Add what FSDP's settings and the degrees mean. Either layer may turn on what the other has details for."""
    switch = {**file, **flags}.get("use_fsdp")
    uses_fsdp = switch is not None and SWITCH.read(*switch)
    for name in flags.keys() & _FSDP:
        if not uses_fsdp and _is_on(name, flags[name]):
            raise PacelineError(f"{flags[name].source} has no effect without --use_fsdp.")

    def extended(layer: Layer) -> Layer:
        degrees = {_DEGREES[name]: layer[name] for name in layer.keys() & _DEGREES}
        if (
            "replicate" in degrees and word(degrees["replicate"].value) == "1"
        ):  # which is written when none is asked for
            del degrees["replicate"]
        return {**(dict(_fsdp_settings(layer)) if uses_fsdp else {}), **degrees, **layer}

    return extended(file), extended(flags)


def with_deepspeed(file: Layer, flags: Layer) -> Layer:
    """The file, with what its DeepSpeed section means if either layer turns that on."""
    switch = {**file, **flags}.get("use_deepspeed")
    if switch is None or not SWITCH.read(*switch):
        return file
    settings = {_ZERO[name]: file[name] for name in file.keys() & _ZERO if word(file[name].value) != "auto"} | dict(
        file
    )
    if not {"zero_stage", "deepspeed_config_file"} & {*settings, *flags}:
        settings["zero_stage"] = Given(2, switch.source)
    return settings


def shard_of(strategy: Any, source: str) -> str | None:
    """None for a strategy that shards over whatever there is."""
    return _STRATEGIES[one_of(*_STRATEGIES).read(strategy, source)]


def for_libraries(config: Config, *layers: Layer) -> dict[str, str]:
    """Accelerate's variables, which transformers, PEFT and the drop-in read."""
    given = {name: each.value for layer in layers for name, each in layer.items()}
    variables = {"ACCELERATE_USE_CPU": "true"} if config.cpu else {}
    if "mixed_precision" in config.sources:
        variables["ACCELERATE_MIXED_PRECISION"] = config.mixed_precision
    if config.zero_stage or config.deepspeed_config_file:
        variables["ACCELERATE_USE_DEEPSPEED"] = "true"
    if SWITCH.read(given.get("use_fsdp", False), "use_fsdp"):
        variables["ACCELERATE_USE_FSDP"] = "true"
        variables |= {
            name.upper(): str(given[name]) for name in given.keys() & ("fsdp_version", "fsdp_state_dict_type")
        }
        variables |= {"FSDP_TRANSFORMER_CLS_TO_WRAP": ",".join(config.blocks)} if config.blocks else {}
    if "zero3_init_flag" in given:
        variables["ACCELERATE_DEEPSPEED_ZERO3_INIT"] = str(given["zero3_init_flag"])
    return variables


def _fsdp_settings(layer: Layer) -> Iterator[tuple[str, Given]]:
    if "use_fsdp" in layer:
        yield "shard", Given("all", layer["use_fsdp"].source)
    for name in ("fsdp_sharding_strategy", "fsdp_reshard_after_forward"):
        if name in layer and (shard := shard_of(*layer[name])):
            yield "shard", Given(shard, layer[name].source)
    for theirs, ours in (
        ("transformer_layer_cls_to_wrap", "blocks"),
        ("offload_params", "cpu_offload"),
        ("activation_checkpointing", "activation_checkpointing"),
    ):
        if f"fsdp_{theirs}" in layer:
            yield ours, layer[f"fsdp_{theirs}"]


def _translated(entries: Layer) -> Layer:
    settings: dict[str, Given] = {}
    for name, (value, source) in entries.items():
        for key, meaning in (_TRANSLATIONS[name](value, source) if name in _TRANSLATIONS else {name: value}).items():
            if key in settings and word(settings[key].value) != word(meaning):
                raise PacelineError(f"{source} sets {key} to one thing. {settings[key].source} sets it to another.")
            settings[key] = Given(meaning, source)
    return settings


def _is_on(name: str, given: Given) -> bool:
    is_one_part = name.endswith(("_size", "_degree")) and word(given.value) == "1"
    return word(given.value) not in _OFF and not is_one_part


def _refusal(name: str, given: Given) -> PacelineError:
    feature = _FEATURE_OF[name]
    return PacelineError(f"{given.source} asks for {feature.title}, which Paceline does not have. {feature.advice}")
