"""Freeing memory."""

import gc
from collections.abc import Callable
from typing import Any

from paceline.training.batch_size import attempt_alone, empty_device_cache, is_out_of_memory, searching


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """Each process searches for itself, and so one may call the function alone."""
    return searching(attempt_alone, function, starting_batch_size, reduce_batch_size_fn)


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
