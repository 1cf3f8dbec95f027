"""Single files of a checkpoint. A whole one is saved and loaded by the Accelerator."""

from pathlib import Path
from typing import Any

import torch

from paceline.compat._lacking import lacking
from paceline.compat.utils.other import save

save_accelerator_state = lacking("save_accelerator_state", "a save that bypasses accelerator.save_state")
load_accelerator_state = lacking("load_accelerator_state", "a load that bypasses accelerator.load_state")


def save_custom_state(obj: Any, path: Any, index: int = 0, save_on_each_node: bool = False) -> None:
    save(obj.state_dict(), Path(path, f"custom_checkpoint_{index}.pkl"), save_on_each_node)


def load_custom_state(obj: Any, path: Any, index: int = 0) -> None:
    obj.load_state_dict(torch.load(Path(path, f"custom_checkpoint_{index}.pkl"), "cpu", weights_only=False))
