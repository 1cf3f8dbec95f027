"""Say how much memory a model needs, from the headers of its files. None of its code is run."""

import argparse

from paceline.bigmodel import estimating, headers
from paceline.bigmodel.planning import WINDOW
from paceline.config import kinds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a Hub id, a folder or a file of weights")
    dtypes = ["float32", "bfloat16", "int8", "int4"]
    parser.add_argument(
        "--dtypes",
        nargs="+",
        choices=estimating.BYTES,
        default=dtypes,
        metavar="DTYPE",
        help=f"(default: {' '.join(dtypes)})",
    )
    parser.add_argument(
        "--shards", nargs="+", default=["1", "2", "4", "8"], metavar="N", help="for training (default: 1 2 4 8)"
    )


def run(options: argparse.Namespace) -> int:
    shards = [kinds.COUNT.read(each, "The flag --shards") for each in options.shards]
    entries = (headers.read_hub_headers if headers.is_hub_id(options.model) else headers.read_entries)(options.model)
    rows = [["dtype", "Inference", "Offloaded", *(f"Training / {count}" for count in shards)]]
    for dtype in options.dtypes:
        found = estimating.estimate(entries, dtype)
        training = [kinds.show_bytes(found.training(count)) if "float" in dtype else "-" for count in shards]
        rows.append(
            [
                dtype,
                *map(kinds.show_bytes, (found.weights, min(WINDOW * found.largest_layer, found.weights))),
                *training,
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print(f"{options.model}: {sum(each.numel for each in estimating.distinct(entries).values()):,} parameters\n")
    for first, *others in rows:
        print(first.ljust(widths[0]), *map(str.rjust, others, widths[1:]), sep="   ")
    print(
        "\nOffloaded: two layers at a time, with the rest on disk. Training / N: each of N shards, with Adam; mixed\n"
        "precision needs what float32 does. Activations and caches come on top."
    )
    return 0
