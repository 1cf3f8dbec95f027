"""Running a function from a notebook on several processes."""

import re
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from paceline.config import settings
from paceline.config.errors import PacelineError
from paceline.config.settings import Given
from paceline.launch import call, job
from paceline.launch.launcher import Launcher
from paceline.launch.program import Program

T = TypeVar("T")


def notebook_launcher(
    function: Callable[..., T],
    args: Sequence[Any] = (),
    num_processes: int | None = None,
    mixed_precision: str | None = None,
    use_port: int | str | None = None,
    master_addr: str | None = None,
    node_rank: int | None = None,
    num_nodes: int | str | None = None,
    **options: Any,
) -> T:
    """Call `function(*args)` on `num_processes` new processes of this machine, and return the first one's result.

    The function makes its own `Accelerator`, and works on copies of whatever it uses from the notebook. `options`
    are any other settings of `paceline launch`. A failure raises a `PacelineError` with the launcher's report.
    """
    if not callable(function):
        raise PacelineError(f"notebook_launcher needs a function, but got {type(function).__name__}. Do not call it.")
    renamed = {
        "processes_per_machine": Given(num_processes, "The argument num_processes"),
        "main_process_port": Given(use_port, "The argument use_port"),
        "main_process_ip": Given(master_addr, "The argument master_addr"),
        "machine_rank": Given(node_rank, "The argument node_rank"),
        "num_machines": Given(num_nodes or 1, "The argument num_nodes"),
    }
    options.setdefault("rdzv_id", "a notebook")
    config_file = options.pop("config_file", None)
    flags = {name: given for name, given in renamed.items() if given.value is not None}
    choices = job.choose(
        flags | dict(settings.from_arguments(options | {"mixed_precision": mixed_precision})), config_file
    )
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="paceline-")))
        call.write(folder, function, tuple(args))
        planned = job.plan(Program("module", [call.__name__, str(folder)]), choices)
        outcome = Launcher(planned, cleanup, relays_output=True).run()
        if outcome.status:
            raise PacelineError(re.sub("(?m)^paceline: ", "", outcome.report))
        result: T = call.read_result(folder)
        return result
