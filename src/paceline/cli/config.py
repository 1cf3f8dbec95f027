"""Write a config file, from a few questions or from none."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from paceline.cli import flags
from paceline.config import kinds, settings
from paceline.config.errors import PacelineError
from paceline.config.settings import kind_of

_DEFAULTS = {"num_machines": 1, "cpu": False, "mixed_precision": "no"}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("mode", nargs="?", choices=["default"], help="ask nothing, and use every GPU of one machine")
    flags.add_config_file(parser, "where to write (default: where `paceline launch` looks first)")
    parser.add_argument(*flags.spelt("mixed_precision"), metavar="no|bf16|fp16", help="in place of the question")


def run(options: argparse.Namespace) -> int:
    from paceline.config import files

    path = files.named_path(options.config_file) or files.own_path()
    chosen = {}
    if options.mixed_precision is not None:
        chosen["mixed_precision"] = kind_of("mixed_precision").read(
            options.mixed_precision, "The flag --mixed_precision"
        )
    if path.exists() and (options.mode or not _ask(f"Replace {path}?", kinds.SWITCH, False)):
        raise PacelineError(f"{path} exists, and is left as it is. Remove it, or name another with --config_file.")
    _write(path, _DEFAULTS | chosen if options.mode else _interview(chosen))
    print(f"Wrote {path}. `paceline test{f' --config_file {path}' if options.config_file else ''}` tries it out.")
    return 0


def _interview(chosen: dict[str, Any]) -> dict[str, Any]:
    answers: dict[str, Any] = {}

    def ask(name: str, question: str, default: Any) -> Any:
        answers[name] = chosen[name] if name in chosen else _ask(question, kind_of(name), default)
        return answers[name]

    fewest, most = ask("num_machines", "How many machines? For a number that may change, a range such as 2:4.", (1, 1))
    answers["num_machines"] = most if fewest == most else f"{fewest}:{most}"
    if most > 1:
        ask("main_process_ip", "The address of the main machine? Under SLURM or MPI, none.", None)
    cpu = ask("cpu", "Use the CPU even where there is a GPU?", False)
    ask("processes_per_machine", "Processes on each machine?" + ("" if cpu else " None means one for each GPU."), None)
    ask("mixed_precision", "Mixed precision: no, bf16 or fp16?", "no")
    return {name: answer for name, answer in answers.items() if answer is not None}


def _ask(question: str, kind: kinds.Kind, default: Any) -> Any:
    shown = {True: "yes", False: "no"}[default] if kind is kinds.SWITCH else settings.show(default)
    while True:
        try:
            answer = input(f"{question} [{shown}] ").strip()
        except EOFError:
            raise PacelineError("The answers ran out, so nothing is written. Try `paceline config default`.") from None
        if kinds.word(answer) in ("", shown):
            return default
        try:
            return kind.read({"y": "yes", "n": "no"}.get(answer.lower(), answer), "The answer")
        except PacelineError as error:
            print(error)


def _write(path: Path, entries: dict[str, Any]) -> None:
    import yaml

    text = (
        f"{json.dumps(entries, indent=2)}\n"
        if path.suffix.lower() == ".json"
        else yaml.safe_dump(entries, sort_keys=False)
    )
    target = path.resolve()
    try:
        if target.exists() and not target.is_file():
            raise PacelineError(f"{path} is not a file.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:  # a full disk leaves the old file whole
            Path(folder, "new").write_text(text, encoding="utf-8")
            Path(folder, "new").replace(target)
    except OSError as error:
        raise PacelineError(f"Cannot write {path}: {error.strerror}.") from None
