"""Say where a run's time went and what to change, in the terminal and in one HTML page."""

import argparse
import sys

from paceline.config import kinds


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", nargs="?", default=".", metavar="DIR", help="the run's project_dir: a path or a URL (default: .)"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="where to write the page (default: DIR/report.html)")


def run(options: argparse.Namespace) -> int:
    # These take longer to import than the other commands take to start.
    from paceline.checkpoint.storage import folder_at
    from paceline.report.page import write_page
    from paceline.report.summary import summarise
    from paceline.report.terminal import render_text
    from paceline.report.wording import printable

    folder = folder_at(options.folder)
    output = f"{folder.location}/report.html" if options.output is None else options.output
    output = kinds.LOCATION.read(output, "The flag --output")
    summary = summarise(folder)
    _say(render_text(summary))
    _say(f"\nWrote {printable(write_page(summary, output), 5000)}")
    return 0


def _say(text: str) -> None:
    encoding = sys.stdout.encoding
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
