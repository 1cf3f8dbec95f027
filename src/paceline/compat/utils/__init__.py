"""Every utility, under one name. Each is loaded on first use, since they and the states import each other."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

from paceline.compat._lacking import lacking

_EXPORTS = {
    "constants": """MODEL_NAME OPTIMIZER_NAME PROFILE_PATTERN_NAME RNG_STATE_NAME SAFE_MODEL_NAME
        SAFE_WEIGHTS_INDEX_NAME SAFE_WEIGHTS_NAME SAFE_WEIGHTS_PATTERN_NAME SAMPLER_NAME SCALER_NAME SCHEDULER_NAME
        WEIGHTS_INDEX_NAME WEIGHTS_NAME WEIGHTS_PATTERN_NAME""",
    "dataclasses": """AORecipeKwargs AutocastKwargs BnbQuantizationConfig ComputeEnvironment CustomDtype
        DataLoaderConfiguration DDPCommunicationHookType DeepSpeedPlugin DeepSpeedSequenceParallelConfig
        DistributedDataParallelKwargs DistributedType DynamoBackend FullyShardedDataParallelPlugin
        GradientAccumulationPlugin GradScalerKwargs InitProcessGroupKwargs KwargsHandler LoggerType MegatronLMPlugin
        PrecisionType ProfileKwargs ProjectConfiguration RNGType SageMakerDistributedType TensorInformation
        TERecipeKwargs TorchContextParallelConfig TorchDynamoPlugin TorchTensorParallelConfig
        TorchTensorParallelPlugin""",
    "deepspeed": """DeepSpeedOptimizerWrapper DeepSpeedSchedulerWrapper DummyOptim DummyScheduler
        get_active_deepspeed_plugin HfDeepSpeedConfig""",
    "environment": """are_libraries_initialized check_cuda_fp8_capability clear_environment
        convert_dict_to_env_variables get_int_from_env parse_choice_from_env parse_flag_from_env patch_environment
        purge_accelerate_environment set_numa_affinity str_to_bool""",
    "fsdp_utils": """disable_fsdp_ram_efficient_loading enable_fsdp_ram_efficient_loading fsdp2_apply_ac
        fsdp2_load_full_state_dict fsdp2_prepare_model fsdp2_switch_optimizer_parameters load_fsdp_model
        load_fsdp_optimizer merge_fsdp_weights save_fsdp_model save_fsdp_optimizer""",
    "imports": "is_habana_gaudi1 "
    + " ".join(
        f"is_{name}_available"
        for name in """4bit_bnb 8bit_bnb aim amdsmi bf16 bnb boto3 clearml comet_ml cuda datasets deepspeed dvclive fp16
        fp8 hpu lomo matplotlib megatron_lm mlflow mlu mps musa neuron npu pandas peft pynvml pytest rich rocm sagemaker
        schedulefree sdaa swanlab tensorboard timm torch_xla torchao torchdata torchdata_stateful_dataloader torchvision
        trackio transformer_engine transformer_engine_mxfp8 transformers triton wandb xccl xpu""".split()  # noqa: SIM905
    ),
    "launch": "PrepareForLaunch",
    "memory": "find_executable_batch_size release_memory",
    "modeling": """align_module_device calculate_maximum_sizes check_device_map check_tied_parameters_in_config
        check_tied_parameters_on_same_device compute_module_sizes convert_file_size_to_int dtype_byte_size
        find_tied_parameters get_balanced_memory get_grad_scaler get_max_layer_size get_max_memory
        get_mixed_precision_context_manager has_offloaded_params id_tensor_storage infer_auto_device_map
        is_peft_model load_checkpoint_in_model load_offloaded_weights load_state_dict named_module_tensors
        retie_parameters set_module_tensor_to_device""",
    "offload": """extract_submodules_state_dict load_offloaded_weight offload_state_dict offload_weight
        OffloadedWeightsLoader PrefixedDataset save_offload_index""",
    "operations": """broadcast broadcast_object_list CannotPadNestedTensorWarning concatenate
        convert_outputs_to_fp32 convert_to_fp32 copy_tensor_to_devices find_batch_size find_device gather
        gather_object GatheredParameters get_data_structure honor_type ignorant_find_batch_size initialize_tensors
        is_namedtuple is_tensor_information is_torch_tensor listify pad_across_processes pad_input_tensors
        recursively_apply reduce send_to_device slice_tensors""",
    "other": """clean_state_dict_for_safetensors compile_regions convert_bytes extract_model_from_parallel
        get_module_children_bottom_up get_pretty_name has_compiled_regions is_compiled_module is_port_in_use load
        merge_dicts model_has_dtensor recursive_getattr save wait_for_everyone""",
    "random": "set_seed synchronize_rng_state synchronize_rng_states",
    "versions": "compare_versions is_torch_version",
    "..parallelism_config": "ParallelismConfig",
    "..commands.config": "write_basic_config",
}
_HOMES = {name: home for home, names in _EXPORTS.items() for name in names.split()}

_LACKING = {
    "Megatron-LM": """AbstractTrainStep BertTrainStep GPTTrainStep T5TrainStep MegatronLMDummyDataLoader
        MegatronLMDummyScheduler add_model_config_to_megatron_parser avg_losses_across_data_parallel_group""",
    "Transformer Engine": "apply_fp8_autowrap contextual_fp8_autocast convert_model has_transformer_engine_layers",
    "bitsandbytes loading of its own": "has_4bit_bnb_layers load_and_quantize_model",
    "a TPU": "install_xla prepare_tpu",
    "Amazon SageMaker": "prepare_sagemager_args_inputs",
    "Accelerate's own internals": """DeepSpeedEngineWrapper check_cuda_p2p_ib_support convert_model_to_fp8_ao
        compile_regions_deepspeed compile_regions_fsdp2 ensure_weights_retied filter_first_and_last_linear_layers
        fsdp2_canonicalize_names get_fsdp2_grad_scaler get_gpu_info has_ao_layers map_pytorch_optim_to_deepspeed
        prepare_deepspeed_cmd_env prepare_multi_gpu_env prepare_simple_launcher_cmd_env""",
}
globals().update({name: lacking(name, feature) for feature, names in _LACKING.items() for name in names.split()})

# The function, and not the module of the same name.
from paceline.compat.utils.tqdm import tqdm  # noqa: E402, F401

__all__ = sorted([*_HOMES, *" ".join(_LACKING.values()).split(), "tqdm"])


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name] if _HOMES[name][0] == "." else f".{_HOMES[name]}", __name__), name)
    if name.isidentifier() and not name.startswith("_") and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module 'accelerate.utils' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
