"""The entry point."""

import argparse
import sys
from collections.abc import Sequence

from paceline.cli import launch
from paceline.config.errors import PacelineError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="paceline", description="Run one PyTorch script on any number of processes.")
    commands = parser.add_subparsers(required=True, metavar="command")
    launch.configure(commands.add_parser("launch", help=launch.__doc__, description=launch.__doc__, allow_abbrev=False))
    options = parser.parse_args(arguments)
    try:
        return int(options.run(options))
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr)
        return 2
