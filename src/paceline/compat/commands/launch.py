"""`accelerate launch`, for programs that call it."""

import argparse
import sys
from typing import Any

from paceline.cli import launch
from paceline.compat.commands import accelerate_cli


def launch_command_parser(subparsers: Any = None) -> argparse.ArgumentParser:
    make = subparsers.add_parser if subparsers else argparse.ArgumentParser
    parser: argparse.ArgumentParser = make("launch", description=launch.__doc__, allow_abbrev=False)
    launch.configure(parser)
    parser.set_defaults(func=launch_command)
    return parser


def launch_command(args: argparse.Namespace) -> None:
    if status := launch.run(args):
        sys.exit(status)


def main() -> None:
    sys.exit(accelerate_cli.launch())


if __name__ == "__main__":
    main()
