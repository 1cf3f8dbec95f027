"""The flags that stand for settings."""

import argparse
from dataclasses import Field
from typing import Any

from paceline.config import kinds, settings, spellings
from paceline.config.settings import Given, Layer

_SHORT = {"num_processes": ["-n"], "quiet": ["-q"], "tee": ["-t"]}
_METAVARS = {
    kinds.SECONDS: "SECONDS",
    kinds.PAUSE: "SECONDS",
    kinds.PATH: "PATH",
    kinds.LOCATION: "PATH",
    kinds.HOST: "HOST",
    kinds.DEVICES: "IDS",
    kinds.NAME: "NAME",
    kinds.BACKEND: "BACKEND",
    kinds.NAMES: "NAMES",
    kinds.SPAN: "N[:M]",
}


def spelt(name: str) -> list[str]:
    """Underscores and hyphens are alike."""
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))


def add_config_file(parser: argparse.ArgumentParser, summary: str) -> None:
    parser.add_argument(*spelt("config_file"), metavar="PATH", help=summary)


def add_settings(parser: argparse.ArgumentParser) -> None:
    add_config_file(parser, "a YAML or JSON file of settings (default: that of `paceline config`, or Accelerate's)")
    for title, group in (("processes and machines", settings.Launch), ("settings of Accelerator", settings.Config)):
        section = parser.add_argument_group(title)
        for name, setting in settings.table(group).items():
            _add(section, name, setting)
    for name in spellings.FLAGS:
        form: dict[str, Any] = {"action": "store_const", "const": True} if name in spellings.BARE_FLAGS else {}
        parser.add_argument(*spelt(name), help=argparse.SUPPRESS, **form)
    parser.epilog = (
        "Hyphens work in place of underscores, and each switch has a --no- form. Accelerate's flags work too."
    )


def given(options: argparse.Namespace) -> Layer:
    values = {name: getattr(options, name) for name in (*settings.EVERY_SETTING, *spellings.FLAGS)}
    return {name: Given(value, f"The flag --{name}") for name, value in values.items() if value is not None}


def names(parser: argparse.ArgumentParser) -> list[str]:
    return [name for name in vars(parser.parse_args([])) if name not in ("run", "parser", "command")]


def _add(section: Any, name: str, setting: Field[Any]) -> None:
    kind, summary = setting.metadata["kind"], setting.metadata["summary"]
    shown, *hidden = spelt(name)
    form: dict[str, Any]
    if kind is kinds.SWITCH:
        form = {"action": "store_const", "const": True}
        summary += f" (on; --no-{name} turns it off)" if setting.default else ""
        negative = dict.fromkeys([f"--no-{name}", *spelt(f"no_{name}")])
        section.add_argument(*negative, dest=name, action="store_const", const=False, help=argparse.SUPPRESS)
    else:
        form = {"metavar": "|".join(kind.choices) or _METAVARS.get(kind, "N")}
        summary += "" if setting.default in (None, ()) else f" (default: {settings.show(setting.default)})"
    section.add_argument(*_SHORT.get(name, []), shown, dest=name, help=summary, **form)
    for spelling in hidden:
        section.add_argument(spelling, dest=name, help=argparse.SUPPRESS, **form)
