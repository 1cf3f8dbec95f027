"""Keeping a client from changing what the training depends on."""

import random
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from paceline.config.signals import STOP_SIGNALS


@contextmanager
def shielded() -> Iterator[None]:
    """A run may open in mid-training, and on one process alone. Clients then draw names and catch signals."""
    python_state, numpy_state = random.getstate(), np.random.get_state(legacy=False)
    is_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS if is_main_thread}
    random.seed()  # or every seeded run would get the same name
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for number, handler in handlers.items():
            if callable(handler) and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
