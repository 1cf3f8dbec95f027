"""Finding a batch size that fits in memory."""

import functools
import gc
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from paceline.config import kinds
from paceline.config.errors import PacelineError, PeerOutOfMemoryError
from paceline.config.placement import read_placement
from paceline.runtime import world

_SIGNS = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_ALLOC_FAILED")
_CALL = "find_executable_batch_size"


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
    """A decorator that passes the batch size as the first argument, and a tenth less each time memory runs out.

    All processes must call the function. If one runs out of memory, all start again with the smaller size.
    """
    return searching(_attempt_together, function, starting_batch_size, reduce_batch_size_fn)


def searching(
    attempt: Callable[[Callable[[], Any], int], list[Any]],
    function: Callable[..., Any] | None,
    size: int,
    smaller: Callable[[], int] | None,
) -> Callable[..., Any]:
    """`attempt` gives the result in a list, or nothing if memory ran out."""
    size = kinds.COUNT.read(size, "starting_batch_size")
    if function is None:
        return lambda function: searching(attempt, function, size, smaller)

    @functools.wraps(function)
    def search(*args: Any, **kwargs: Any) -> Any:
        nonlocal size
        try:
            inspect.signature(function).bind(size, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"The decorator passes the batch size, so the caller must not: {error}.") from None
        while size > 0:
            for result in attempt(functools.partial(function, size, *args, **kwargs), size):
                return result
            gc.collect()
            empty_device_cache()
            size = smaller() if smaller else size * 9 // 10
        raise PacelineError("No executable batch size was found: memory runs out even at 1.")

    return search


def attempt_alone(function: Callable[[], Any], _: int) -> list[Any]:
    try:
        return [function()]
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return []


def _attempt_together(function: Callable[[], Any], size: int) -> list[Any]:
    try:
        result = function()
        if job := world.current():
            job.exchange(f"the end of {_CALL}", None)
        return [result]
    except Exception as error:
        if not isinstance(error, PeerOutOfMemoryError):
            if not is_out_of_memory(error):
                raise
            _tell_the_others(error, size)
        # While the traceback still holds an Accelerator that the function has made.
        if not (job := world.current()):
            return []
        alive = dict(job.retriers)
        retriers = [alive[number] for number in sorted(set.intersection(*job.exchange(_CALL, set(alive))))]
    for retrier in retriers:
        retrier.abandon_step()
        retrier.release(job)
    return []


def _tell_the_others(error: Exception, size: int) -> None:
    if job := world.current():
        print(f"paceline: Process {job.rank} ran out of memory with a batch size of {size}.", file=sys.stderr)
        with suppress(PeerOutOfMemoryError):
            job.call_off()
    elif read_placement().size > 1:
        raise PacelineError(
            "Memory ran out before there was an Accelerator to tell the other processes. Make that first."
        ) from error
