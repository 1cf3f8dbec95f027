"""Naming the place in the user's code that led to a call."""

import os
import sys
import sysconfig
import warnings
from collections.abc import Iterable
from itertools import islice, takewhile
from traceback import walk_stack
from types import FrameType

_LIBRARIES = {"paceline", "torch", "contextlib", "threading", "concurrent", "importlib", "runpy"}
_MOST_FRAMES = 3  # a helper that wraps a collective says little without its callers
_INSTALLED = sysconfig.get_path("purelib") + os.sep


def is_ours(frame: FrameType) -> bool:
    """Whether the frame is of Paceline, torch, or the standard library's glue between them and the script."""
    module = frame.f_globals.get("__package__") or frame.f_globals.get("__name__")
    return str(module).partition(".")[0] in _LIBRARIES


def describe_site(frames: Iterable[tuple[FrameType, int]]) -> str:
    """`frames` are innermost first, with their lines."""
    places = (f"{_shorten(frame.f_code.co_filename)}:{line}" for frame, line in frames if not is_ours(frame))
    return ", from ".join(islice(places, _MOST_FRAMES)) or "an unknown place"


def call_site() -> str:
    return describe_site(walk_stack(sys._getframe()))


def warn(message: str) -> None:
    """At the user's line, however deep the call."""
    own = sum(1 for _ in takewhile(lambda pair: is_ours(pair[0]), walk_stack(sys._getframe())))
    warnings.warn(message, stacklevel=own + 1)


def _shorten(path: str) -> str:
    return path.removeprefix(_INSTALLED).removeprefix(sys.path[0] + os.sep if sys.path and sys.path[0] else "")
