"""The degrees of parallelism, under Accelerate's names."""

import math
from dataclasses import dataclass
from typing import Any

from paceline.compat._variables import fill
from paceline.config import internals
from paceline.config.errors import InvalidValueError

_ORDER = ("dp_replicate", "dp_shard", "cp", "sp", "tp")


@dataclass
class ParallelismConfig:
    dp_replicate_size: Any = None
    dp_shard_size: Any = None
    tp_size: Any = None
    cp_size: Any = None
    cp_backend: str | None = None
    sp_size: Any = None
    sp_backend: str | None = None
    tp_handler: Any = None
    cp_handler: Any = None
    sp_handler: Any = None

    device_mesh = None

    def __post_init__(self) -> None:
        sizes = {f"{name}_size": 1 for name in _ORDER}
        fill(self, "PARALLELISM_CONFIG_", cp_backend="torch", sp_backend="deepspeed", **sizes)
        for name in sizes:
            if getattr(self, name) < 1:
                raise InvalidValueError(f"{name} is {getattr(self, name)}, but must be 1 or more.")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "device_mesh"}

    def to_json(self) -> dict[str, Any]:
        return {name: getattr(value, "__dict__", value) for name, value in self.__getstate__().items()}

    dp_replicate_enabled = property(lambda self: self.dp_replicate_size > 1)
    dp_shard_enabled = property(lambda self: self.dp_shard_size > 1)
    tp_enabled = property(lambda self: self.tp_size > 1)
    cp_enabled = property(lambda self: self.cp_size > 1)
    sp_enabled = property(lambda self: self.sp_size > 1)

    dp_dim_names = property(lambda self: self._active("dp_replicate", "dp_shard"))
    non_dp_dim_names = property(lambda self: self._active("tp", "cp", "sp"))
    dp_shard_cp_dim_names = property(lambda self: self._active("dp_shard", "cp"))
    dp_cp_dim_names = property(lambda self: self._active("dp_replicate", "dp_shard", "cp"))
    fsdp_dim_names = property(lambda self: [*self._active("dp_replicate"), "dp_shard_cp"])
    active_mesh_dims = property(lambda self: self.dp_dim_names + self.non_dp_dim_names)

    total_size = property(lambda self: math.prod(self._sizes(_ORDER)))
    data_parallel_size = property(lambda self: math.prod(self._sizes(self.dp_dim_names)))
    non_data_parallel_size = property(lambda self: math.prod(self._sizes(self.non_dp_dim_names)))

    def build_device_mesh(self, device_type: str) -> Any:
        """For the script's own use. All processes must ask together."""
        from torch.distributed.device_mesh import init_device_mesh

        if not (names := self._active(*_ORDER)):
            return None
        mesh = init_device_mesh(device_type, self._sizes(names), mesh_dim_names=tuple(names))
        for name in ("dp", "dp_shard_cp", "dp_cp"):
            if parts := getattr(self, f"{name}_dim_names"):
                internals.name_flat_mesh(mesh[tuple(parts)], name)
        return mesh

    def get_device_mesh(self, device_type: str | None = None) -> Any:
        if self.device_mesh is None:
            if device_type is None:
                raise InvalidValueError("There is no device mesh yet. Pass device_type.")
            self.device_mesh = self.build_device_mesh(device_type)
        return self.device_mesh

    def _active(self, *names: str) -> list[str]:
        return [name for name in names if getattr(self, f"{name}_size") > 1]

    def _sizes(self, names: Any) -> tuple[int, ...]:
        return tuple(getattr(self, f"{name}_size") for name in names)
