"""Every private name of DeepSpeed's engine that Paceline uses, so that a new release is checked in one place."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn


def spare_deepspeed_its_shared_memory() -> None:
    """It would compile a transport that only its inference engine uses."""
    sys.modules["deepspeed.ops"].__compatible_ops__["deepspeed_shm_comm"] = False


def forget_deepspeed_job(linear: Any) -> None:
    """A later job in this process must not get its groups, its numbering, or its stand-in for `F.linear`."""
    nn.functional.linear = linear
    zero = sys.modules["deepspeed.runtime.zero"]
    zero.partition_parameters.Init.param_id = 0
    zero.parameter_offload.DeepSpeedZeRoOffload._register_deepspeed_module.__defaults__[0][0] = 0
    vars(sys.modules["deepspeed.utils.groups"]).update(_WORLD_GROUP=None, _ZERO_PARAM_INTRA_PARALLEL_GROUP=None)
    vars(sys.modules["deepspeed.comm.comm"])["cdb"] = None


@contextmanager
def deepspeed_backward(engine: Any) -> Iterator[None]:
    """What `engine.backward` does around autograd. It takes only one root, and one forward of the engine before it."""
    engine.optimizer.clear_backward_seen_flag()
    engine._running_engine_backward = True
    try:
        engine._backward_prologue()
        yield
        engine._backward_epilogue()
    finally:
        engine._running_engine_backward = False


@contextmanager
def deepspeed_stepping(engine: Any, max_norm: float, factor: float) -> Iterator[None]:
    """The step multiplies the gradients by `factor`, and then clips them."""
    zero = engine.optimizer
    zero.clip_grad, zero.external_loss_scale = max_norm, zero.loss_scale / factor
    zero.custom_loss_scaler = True
    try:
        yield
    finally:
        zero.custom_loss_scaler = False


def deepspeed_slices(engine: Any) -> tuple[list[list[Tensor]], dict[Tensor, Any]]:
    """For each parameter group, the flat tensors that this process steps; and the state of each of those."""
    zero = engine.optimizer
    if engine.zero_optimization_stage() < 3:
        return [[each] for each in zero.single_partition_of_fp32_groups], zero.optimizer.state
    flats: list[list[Tensor]] = [[] for _ in zero.optimizer.param_groups]
    for number, flat in enumerate(zero.fp32_partitioned_groups_flat):
        flats[zero.sub_group_to_group_id[number]].append(flat)
    return flats, zero.optimizer.state


def link_deepspeed_state(engine: Any) -> None:
    """Let its getters and setters find optimizer state that has been replaced."""
    if engine.zero_optimization_stage() < 3:
        engine.optimizer._hp_optimizer_states_linked = False
        if any(engine.optimizer.optimizer.state.values()):
            engine.optimizer._lazy_init_hp_params_optimizer_state()
