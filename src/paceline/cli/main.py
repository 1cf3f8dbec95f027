"""The entry point."""

import argparse
import signal
import sys
from collections.abc import Sequence

from paceline.cli import config, env, estimate_memory, flags, launch, merge_weights, report, test
from paceline.config.errors import PacelineError, suggest


def main(arguments: Sequence[str] | None = None, program: str = "paceline") -> int:
    parser = argparse.ArgumentParser(prog=program, description="Run one PyTorch script on any number of processes.")
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (launch, config, env, test, estimate_memory, merge_weights, report):
        name, summary = command.__name__.rpartition(".")[2].replace("_", "-"), command.__doc__
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        own.set_defaults(run=command.run, parser=own)
        command.configure(own)
    options, unknown = parser.parse_known_args(arguments)
    try:
        if unknown:
            name = unknown[0].partition("=")[0]
            hint = suggest(name.lstrip("-").replace("-", "_").lower(), flags.names(options.parser), "--")
            raise PacelineError(f"{name} is not a flag of `{options.parser.prog}`.{hint}")
        return int(options.run(options))
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
