"""Finding a batch size that fits in memory."""

import functools
import gc
import inspect
from collections.abc import Callable
from typing import Any

import torch

from paceline.config import kinds
from paceline.config.errors import PacelineError

_SIGNS = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)


def empty_device_cache() -> None:
    if (kind := torch.accelerator.current_accelerator(check_available=True)) is not None:
        torch.get_device_module(kind).empty_cache()


def find_executable_batch_size(
    function: Callable[..., Any] | None = None,
    starting_batch_size: int = 128,
    reduce_batch_size_fn: Callable[[], int] | None = None,
) -> Callable[..., Any]:
    """A decorator that passes the batch size as the first argument, and a tenth less each time memory runs out."""
    size = kinds.COUNT.read(starting_batch_size, "starting_batch_size")
    if function is None:
        return lambda function: find_executable_batch_size(function, size, reduce_batch_size_fn)

    @functools.wraps(function)
    def attempt(*args: Any, **kwargs: Any) -> Any:
        nonlocal size
        try:
            inspect.signature(function).bind(size, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"The decorator passes the batch size, so the caller must not: {error}.") from None
        while size > 0:
            try:
                return function(size, *args, **kwargs)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
            gc.collect()
            empty_device_cache()
            size = reduce_batch_size_fn() if reduce_batch_size_fn else size * 9 // 10
        raise PacelineError("No executable batch size was found: memory runs out even at 1.")

    return attempt
