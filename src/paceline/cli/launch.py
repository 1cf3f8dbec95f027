"""Run a script on several processes, of this machine or of many."""

import argparse
import shlex
import sys
from typing import TYPE_CHECKING, Any

from paceline.cli import flags
from paceline.config import settings
from paceline.config.errors import PacelineError

if TYPE_CHECKING:
    from paceline.launch.job import Job


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] script [its arguments ...]"
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument(*flags.spelt("no_python"), action="store_true", help="run a program that is not Python's")
    parser.add_argument(*flags.spelt("dry_run"), action="store_true", help="show each setting and its source, and end")
    flags.add_settings(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(options: argparse.Namespace) -> int:
    # Imported here so that --help stays quick.
    from paceline.launch import job, launcher
    from paceline.launch.program import Program

    if options.module and options.no_python:
        raise PacelineError("-m runs a Python module, and --no_python a program. Give one of them.")
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    program = Program("module" if options.module else "executable" if options.no_python else "script", command)
    planned = job.plan(program, job.choose(flags.given(options), options.config_file))
    if options.dry_run:
        print(_describe(planned))
        return 0
    if planned.file and planned.is_file_implicit and not planned.config.quiet:
        print(f"paceline: settings from {planned.file}", file=sys.stderr)
    return launcher.launch(planned)


def _describe(job: "Job") -> str:
    python: Any = {"script": [sys.executable], "module": [sys.executable, "-m"], "executable": []}
    start = "import torch once, then fork" if job.prologue.statements else f"new processes: {job.prologue.obstacle}"
    rows = [
        (name, settings.show(value), _source(group.sources.get(name), value != setting.default))
        for group in (job.options, job.config)
        for name, setting in settings.table(type(group)).items()
        for value in [getattr(group, name)]
    ]
    names, values = (max(len(row[column]) for row in rows) for column in (0, 1))
    return "\n".join(
        [
            f"Command: {shlex.join([*python[job.program.kind], *job.program.command])}",
            f"Start: {start}",
            f"Config file: {job.file or 'none'}",
            "",
            *(f"{name:{names}}  {value:{values}}  {source}" for name, value, source in rows),
        ]
    )


def _source(source: str | None, is_worked_out: bool) -> str:
    return source.removeprefix("The ") if source else "worked out" if is_worked_out else "default"
