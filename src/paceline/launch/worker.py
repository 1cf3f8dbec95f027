"""Runs a script as `python` would, but tells the launcher how it ended, in place of printing a traceback."""

import builtins
import faulthandler
import os
import pkgutil
import re
import signal
import socket
import sys
import threading
import traceback
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import Any

from paceline.config.errors import PacelineError, PeerLostError
from paceline.config.sites import describe_site
from paceline.launch import watch
from paceline.launch.program import Program
from paceline.runtime import lifeline
from paceline.runtime.links import Link

DUMP_SIGNAL = signal.SIGURG  # which a process that is not yet listening ignores
_LONGEST_TRACEBACK = 100_000
_LOST_PEER = re.compile(r"gloo.*(closed by peer|reset by peer|Broken pipe)|NCCL.*remote process exited", re.DOTALL)
LAUNCH_FOLDER = f"{Path(__file__).parent}{os.sep}"
_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def run(program: Program, connection: int, dump: int) -> None:
    """`dump` is a file for the stack of a process that crashes, or that no longer runs any Python."""
    for descriptor in (connection, dump):
        os.set_inheritable(descriptor, False)
    faulthandler.enable(dump, all_threads=False)
    faulthandler.register(DUMP_SIGNAL, dump, all_threads=False)
    os.register_at_fork(after_in_child=faulthandler.disable)  # a child's crash is not this process's
    watch.start(Link(socket.socket(fileno=connection)))
    reported: list[BaseException] = []
    usual_hook = sys.excepthook
    sys.excepthook = lambda kind, error, where: None if error in reported else usual_hook(kind, error, where)
    try:
        main, code = _load(program)
        sys.modules["__main__"] = sys.modules["__mp_main__"] = main  # the second is multiprocessing's name for it
        exec(code, vars(main))
    except SystemExit as leaving:
        site = describe_site(reversed(list(traceback.walk_tb(leaving.__traceback__))))
        if leaving.code is None or isinstance(leaving.code, int):
            _report_end(int(leaving.code or 0) % 256, site=site)
        elif lifeline.is_attached():
            _report_end(1, site=site, details=str(leaving.code))
            raise SystemExit(1) from None
        raise
    except BaseException as error:
        status = 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
        error.__traceback__ = _without_runner(error.__traceback__)
        if lifeline.is_attached() and sys.stderr is sys.__stderr__:  # a script's own log gets the traceback too
            reported.append(error)
        # The hook may be a debugger's.
        _report_end(status, details=_describe(error), has_lost_peer=_has_lost_peer(error), may_linger=True)
        sys.last_value = error  # by which exit handlers tell a crash
        sys.excepthook(type(error), error, error.__traceback__)  # the script's own, or an error tracker's
        reported.clear()  # or the script's objects would outlive the modules that they need to close
        _report_end(status)
        raise SystemExit(status) from None
    _report_end(0)


def _load(program: Program) -> tuple[ModuleType, CodeType]:
    sys.argv[:] = program.command
    sys.orig_argv[:] = [sys.executable, "-u", *(["-m"] if program.kind == "module" else []), *program.command]
    sys.path.insert(0, program.folder)
    main: Any = ModuleType("__main__")
    if program.kind == "script" and not program.is_archive:
        main.__file__ = str(Path(program.name).absolute())
        main.__loader__ = SourceFileLoader("__main__", main.__file__)
        with Path(program.name).open("rb") as file:
            code = pkgutil.read_code(file) if program.name.endswith(".pyc") else None
            code = code or compile(file.read(), main.__file__, "exec", dont_inherit=True)
    else:
        spec: Any = (
            PathFinder.find_spec("__main__", [program.folder]) if program.is_archive else find_spec(program.name)
        )
        if spec is not None and spec.submodule_search_locations is not None:
            spec = find_spec(f"{program.name}.__main__")
        if spec is None:
            sys.exit(f"{program.name} is neither a module nor a package with a __main__.py.")
        main, code = module_from_spec(spec), spec.loader.get_code(spec.name)
        main.__name__, sys.argv[0] = "__main__", program.name if program.is_archive else spec.origin
    main.__builtins__ = builtins
    for name, empty in (("__annotations__", {}), ("__cached__", None)):  # which newer Pythons leave out
        if name in vars(sys.modules["__main__"]):
            vars(main).setdefault(name, empty)
    return main, code


def _report_end(status: int, **fields: Any) -> None:
    is_saving = any(thread.name == "paceline-save" for thread in threading.enumerate())
    lifeline.tell("ended", status=status, **({"may_linger": is_saving} | fields))


def _has_lost_peer(error: BaseException) -> bool:
    return isinstance(error, PeerLostError) or (isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error))))


def _without_runner(frames: TracebackType | None) -> TracebackType | None:
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(LAUNCH_FOLDER):
        frames = frames.tb_next
    return frames


def _describe(error: BaseException) -> str:
    described = traceback.TracebackException.from_exception(error)
    if isinstance(error, PacelineError | KeyboardInterrupt):  # where in Paceline it was raised is of no help
        while len(described.stack) > 1 and described.stack[-1].filename.startswith(_PACKAGE):
            described.stack.pop()
    text = "".join(described.format()).rstrip()
    half = _LONGEST_TRACEBACK // 2
    return text if len(text) <= _LONGEST_TRACEBACK else f"{text[:half]}\n...\n{text[-half:]}"


if __name__ == "__main__":
    run(Program(sys.argv[3], sys.argv[4:]), int(sys.argv[1]), int(sys.argv[2]))  # type: ignore[arg-type]
