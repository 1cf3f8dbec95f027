"""Keeping a client from changing what the training depends on."""

import ctypes
import random
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np

from paceline.config.signals import STOP_SIGNALS
from paceline.config.system import IS_WINDOWS

# A Python handler for a fault never runs, so the process would hang where it should crash.
_KEPT_SIGNALS = [*STOP_SIGNALS, signal.SIGSEGV, signal.SIGABRT, signal.SIGILL, signal.SIGFPE]
if not IS_WINDOWS:
    _KEPT_SIGNALS.append(signal.SIGQUIT)
_SIGACTION_BYTES = 256  # more than any system's struct


@contextmanager
def shielded() -> Iterator[None]:
    """A run may open or end in mid-training, and on one process alone. Clients then draw names and catch signals."""
    with keeping_draws(), ExitStack() as stack:
        random.seed()  # or every seeded run would get the same name
        if threading.current_thread() is threading.main_thread():
            for number in _KEPT_SIGNALS:
                stack.enter_context(_keeping_handler(number))
        yield


@contextmanager
def keeping_draws() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def _keeping_handler(number: int) -> Iterator[None]:
    """Python does not know of handlers in C, such as faulthandler's, so the system's record is kept too."""
    handler, action = signal.getsignal(number), ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction = (lambda *_: None) if IS_WINDOWS else ctypes.CDLL(None).sigaction
    sigaction(number, None, action)
    try:
        yield
    finally:
        if handler is not None and signal.getsignal(number) != handler:
            signal.signal(number, handler)
        sigaction(number, action, None)
