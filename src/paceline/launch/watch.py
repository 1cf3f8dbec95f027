"""A thread in each worker that notices a long wait for the others, and says where the script is when asked.

It looks at the main thread from time to time, so a collective pays nothing for it.
"""

import atexit
import sys
import threading
import traceback
from collections.abc import Iterable
from types import FrameType

from paceline.config.sites import is_ours
from paceline.runtime import lifeline
from paceline.runtime.links import Link, Message

_WAITING_MODULES = (
    "paceline.shm.",
    "paceline.runtime.store",
    "torch.distributed.distributed_c10d",
    "torch.distributed.rendezvous",
)
_LOOK_SECONDS = 0.5
_MOST_FRAMES = 30


def start(link: Link) -> None:
    lifeline.attach(link)
    link.listen(_answer)
    is_exiting = threading.Event()
    watcher = threading.Thread(target=_watch, args=(is_exiting,), name="paceline-watch", daemon=True)
    watcher.start()

    @atexit.register
    def stop() -> None:
        """A thread that frees a frame's torch objects while Python shuts down aborts the process."""
        if lifeline.is_attached():
            is_exiting.set()
            watcher.join()
            link.drain()


def describe_stack(frames: Iterable[tuple[FrameType, int]]) -> str:
    """The script's own frames, given innermost first. Those of Paceline and torch would only tell equal ones apart."""
    own = [(frame, line) for frame, line in frames if not is_ours(frame)][:_MOST_FRAMES]
    return "".join(traceback.StackSummary.extract(reversed(own)).format())


def _answer(link: Link, message: Message) -> None:
    if message["kind"] == "where":
        frames = _main_frames()
        link.send("stack", text=describe_stack(frames), is_waiting=_waiting_frame(frames) is not None)


def _watch(is_exiting: threading.Event) -> None:
    seconds = 0.0  # counted, not read from the clock, which also runs while the job is suspended
    while not is_exiting.wait(_LOOK_SECONDS):
        seconds = seconds + _LOOK_SECONDS if _is_still_waiting() else 0.0
        if seconds:
            lifeline.tell("waiting", seconds=seconds)


def _is_still_waiting() -> bool:
    """Whether the main thread is in the very call that it was in at the last look."""
    if (frame := _waiting_frame(_main_frames())) is None:
        return False
    # A flag that only tracers read serves as a mark. Keeping the frame would keep its tensors and groups alive.
    is_marked, frame.f_trace_lines = not frame.f_trace_lines, False
    return is_marked


def _main_frames() -> list[tuple[FrameType, int]]:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return list(traceback.walk_stack(frame)) if frame else []


def _waiting_frame(frames: list[tuple[FrameType, int]]) -> FrameType | None:
    """The outermost frame of the call, since those inside it come and go."""
    for frame, _ in reversed(frames):
        if str(frame.f_globals.get("__name__")).startswith(_WAITING_MODULES):
            return frame
    return None
