"""Accelerate's default config file."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import yaml

from paceline.config import files, kinds

default_config_file = str(files.accelerates_path())


class ClusterConfig(SimpleNamespace):
    """A file's entries, as they are written."""

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))


def load_config_from_file(config_file: Any) -> ClusterConfig:
    files.read(path := Path(config_file or default_config_file))  # which refuses what the launcher would
    entries = yaml.safe_load(files.read_text(path).replace("\t", " ")) or {}
    return ClusterConfig(**entries | ({"mixed_precision": "no"} if entries.get("mixed_precision") is False else {}))


def write_basic_config(mixed_precision: str = "no", save_location: Any = default_config_file) -> Path | bool:
    """A file for every device of this machine. False if there is one already."""
    from paceline.runtime.devices import accelerator_count  # imports torch

    precision = kinds.one_of("no", "bf16", "fp16", "fp8").read(mixed_precision, "mixed_precision")
    if (path := Path(save_location)).exists():
        return False
    count = accelerator_count()
    entries = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU" if count > 1 else "NO"}
    entries |= {"mixed_precision": precision, "num_machines": 1, "num_processes": max(count, 1), "use_cpu": not count}  # type: ignore[dict-item]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(entries, indent=2) + "\n", encoding="utf-8")
    return path
