"""Write a checkpoint's model as plain safetensors, whatever layout saved it."""

import argparse

from paceline.cli import flags
from paceline.config import kinds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("checkpoint", help="a folder that save_state wrote")
    parser.add_argument("output", help="the folder to write")
    parser.add_argument("--model", default="0", metavar="N", help="which model, in the order of prepare (default: 0)")
    parser.add_argument(*flags.spelt("max_shard_size"), default="10GB", metavar="SIZE", help="(default: 10GB)")


def run(options: argparse.Namespace) -> int:
    number = kinds.INDEX.read(options.model, "The flag --model")
    most_bytes = kinds.BYTES.read(options.max_shard_size, "The flag --max_shard_size")

    from paceline.state.merging import merge_weights  # imports torch

    print(f"Wrote {merge_weights(options.checkpoint, options.output, number, most_bytes)} tensors to {options.output}.")
    return 0
