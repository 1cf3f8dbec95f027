"""Freeing memory."""

import gc
from typing import Any

from paceline.training.batch_size import empty_device_cache, find_executable_batch_size, is_out_of_memory


def clear_device_cache(garbage_collection: bool = False) -> None:
    if garbage_collection:
        gc.collect()
    empty_device_cache()


def release_memory(*objects: Any) -> list[None]:
    """Returns a None for each, to assign to their names."""
    count, objects = len(objects), ()
    clear_device_cache(garbage_collection=True)
    return [None] * count


def should_reduce_batch_size(exception: Exception) -> bool:
    return is_out_of_memory(exception)
