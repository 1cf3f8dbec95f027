"""Run a script on several processes of this machine."""

import argparse
from pathlib import Path

from paceline.config import settings
from paceline.config.errors import PacelineError


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        *_spellings("num_processes"),
        metavar="N",
        help="how many processes (default: one for each GPU, or 1)",
    )
    for name, setting in settings.SETTINGS.items():
        kind, summary = setting.metadata["kind"], setting.metadata["summary"]
        if kind is settings.SWITCH:
            summary += f" (default: {'on' if setting.default else 'off'})"
            parser.add_argument(*_spellings(name), action=argparse.BooleanOptionalAction, help=summary)
        else:
            summary += f": {kind.expected}" + ("" if setting.default is None else f" (default: {setting.default})")
            parser.add_argument(*_spellings(name), metavar="VALUE", help=summary)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="script ...", help="the script and its arguments")
    parser.set_defaults(run=run)


def run(options: argparse.Namespace) -> int:
    flags = {name: value for name in settings.SETTINGS if (value := getattr(options, name)) is not None}
    config = settings.resolve({}, flags)
    count = options.num_processes
    processes = None if count is None else settings.COUNT.read(count, "The flag --num_processes")
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise PacelineError("Name a script to run, as in: paceline launch -n 2 train.py")
    if not Path(command[0]).exists():
        raise PacelineError(f"There is no script {command[0]!r} in {Path.cwd()}.")

    from paceline.launch.local import launch  # imports torch, which takes seconds

    return launch(command, processes, config, flags)


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))
