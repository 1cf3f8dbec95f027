"""The `accelerate` command. It is `paceline`'s, under another name."""

import argparse
import sys
from collections.abc import Sequence

from paceline.cli import main as paceline
from paceline.compat._lacking import refuse
from paceline.config import files
from paceline.config.errors import PacelineError


def main(arguments: Sequence[str] | None = None) -> int:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or [""]
    try:
        if command == "tpu-config":
            refuse(command, "a TPU")
        if command == "to-fsdp2":
            raise PacelineError("FSDP1's settings run on FSDP2 as they are, so there is nothing to convert.")
        if command == "merge-weights":
            return _merge_weights(rest)
    except PacelineError as error:
        print(f"paceline: {error}", file=sys.stderr)
        return 2
    if command == "config" and not any(each.startswith(("--config_file", "--config-file")) for each in rest):
        rest += ["--config_file", str(files.accelerates_path())]
    return paceline.main([command, *rest] if command else [], "accelerate")


def config() -> int:
    return main(["config", *sys.argv[1:]])


def launch() -> int:
    return main(["launch", *sys.argv[1:]])


def estimate_memory() -> int:
    return main(["estimate-memory", *sys.argv[1:]])


def merge_weights() -> int:
    return main(["merge-weights", *sys.argv[1:]])


def _merge_weights(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("accelerate merge-weights", description="Join the shards of FSDP's folder.")
    parser.add_argument("checkpoint_directory")
    parser.add_argument("output_path")
    parser.add_argument("--unsafe_serialization", "--unsafe-serialization", action="store_true", help="write a .bin")
    parser.add_argument("--remove_checkpoint_dir", "--remove-checkpoint-dir", action="store_true")
    given = parser.parse_args(arguments)

    from paceline.compat.utils.fsdp_utils import merge_fsdp_weights  # imports torch

    is_safe = not given.unsafe_serialization
    merge_fsdp_weights(given.checkpoint_directory, given.output_path, is_safe, given.remove_checkpoint_dir)
    return 0


if __name__ == "__main__":
    sys.exit(main())
