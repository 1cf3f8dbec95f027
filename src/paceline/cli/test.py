"""Check that processes started with the current settings communicate, and train what one process would."""

import argparse

from paceline.cli import flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [the flags of paceline launch]"
    flags.add_settings(parser)


def run(options: argparse.Namespace) -> int:
    from paceline.launch import job, launcher
    from paceline.launch.program import Program

    choices = job.choose(flags.given(options), options.config_file)
    return launcher.launch(
        job.plan(Program("module", ["paceline.testing.selfcheck"]), choices, processes_without_gpus=2)
    )
