"""Describe this machine and its settings for a bug report. No secret, address or user name is in it."""

import argparse
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from paceline.cli import flags
from paceline.config import environment, kinds, settings
from paceline.config.errors import PacelineError

_PACKAGES = ("paceline", "torch", "numpy", "safetensors", "fsspec", "transformers", "accelerate")
_RELEVANT = re.compile(r"(PACELINE|TORCH|PYTORCH|NCCL|GLOO|CUDA|OMP|MKL|ACCELERATE)_")
# A list of what may be shown is safer than one of what may not: of other variables, only the name is.
_SHOWN = re.compile(
    r"\w+_NUM_THREADS|CUDA_(VISIBLE_DEVICES|LAUNCH_BLOCKING)|\w+_SOCKET_IFNAME|NCCL_(DEBUG|\w+_DISABLE|ALGO|PROTO)"
    r"|PYTORCH(_CUDA)?_ALLOC_CONF|TORCH_(LOGS|DISTRIBUTED_DEBUG|NCCL_ASYNC_ERROR_HANDLING)"
)
_PRIVATE_KINDS = (kinds.HOST, kinds.PATH, kinds.LOCATION, kinds.NAME)


def configure(parser: argparse.ArgumentParser) -> None:
    flags.add_config_file(parser, "the config file to describe (default: the one that `paceline launch` would read)")


def run(options: argparse.Namespace) -> int:
    sections = {"Software": _software(), "Hardware": _hardware(), "Settings": _settings(options.config_file)}
    for title, rows in (sections | {"Variables": _variables()}).items():
        print(f"{title}:", *([f"- {name}: {value}" for name, value in rows] or ["- none"]), "", sep="\n", flush=True)
    return 0


def _software() -> Iterator[tuple[str, Any]]:
    from importlib import metadata

    yield "System", platform.platform()
    yield "Python", platform.python_version()
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            yield name, metadata.version(name)


def _hardware() -> Iterator[tuple[str, Any]]:
    import psutil
    import torch
    import torch.distributed as dist

    from paceline.config.placement import read_task
    from paceline.runtime.cores import usable_core_count
    from paceline.runtime.devices import accelerator_count

    yield "CPU", f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {usable_core_count()} usable cores"
    yield "Memory", f"{psutil.virtual_memory().total / 2**30:.1f} GiB"
    yield "GPUs", accelerator_count()
    if accelerator_count() and hasattr(module := torch.get_device_module(), "get_device_properties"):
        for index, card in enumerate(map(module.get_device_properties, range(accelerator_count()))):
            yield f"GPU {index}", f"{card.name}, {card.total_memory / 2**30:.1f} GiB"
    yield "torch is built for", f"CUDA {torch.version.cuda}, ROCm {torch.version.hip}"
    yield "Collective libraries", ", ".join(filter(dist.is_backend_available, ("gloo", "nccl", "xccl", "mpi")))
    with suppress(PacelineError):
        yield "Scheduler", task.scheduler if (task := read_task()) else "none"


def _settings(config_file: str | None) -> Iterator[tuple[str, Any]]:
    from paceline.launch.job import choose

    try:
        choices = choose({}, config_file)
    except PacelineError:  # whose message may quote a value
        yield "Problem", "a setting is refused; `paceline launch --dry-run` says which"
        return
    yield "Config file", choices.file.name if choices.file else "none"
    for group in (choices.options, choices.config):
        for name, source in group.sources.items():
            is_private = settings.kind_of(name) in _PRIVATE_KINDS
            place = source.removeprefix("The ").replace(f" of {choices.file}", "")
            yield name, f"{'set' if is_private else settings.show(getattr(group, name))} ({place})"


def _variables() -> Iterator[tuple[str, Any]]:
    for name, value in sorted(environment.read_all().items()):
        if _RELEVANT.match(name):
            yield name, value if _SHOWN.fullmatch(name) else "set"
