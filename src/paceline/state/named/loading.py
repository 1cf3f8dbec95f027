"""The drop-in's `load_state`. It reads Accelerate's own folders too, and Paceline's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from paceline.checkpoint import disk, foreign, manifest, publishing
from paceline.checkpoint.manifest import DamageError
from paceline.checkpoint.reading import on_all, opened, require_accelerates
from paceline.checkpoint.series import Series
from paceline.checkpoint.shards import as_parts
from paceline.checkpoint.storage import LocalFolder
from paceline.config.errors import PacelineError
from paceline.config.sites import warn
from paceline.state import modules
from paceline.state.named import own
from paceline.state.named.members import Members
from paceline.state.named.saving import ZERO_TAG
from paceline.state.restore import Restore
from paceline.tensors.weights import tie_key

_OWN = ["gradients", "loaders", "random"]


@dataclass(frozen=True)
class Options:
    hook: Callable[[str], list[Any]]
    """Gets the folder, and returns the models that are left to load."""
    strict: bool
    for_torch: Mapping[str, Any]


def load_newest(run: Members, series: Series, options: Options) -> LocalFolder:
    faults: list[str] = []
    for name in series.candidates():
        folder: Any = series.folder / name
        try:
            load(run, folder, options)
        except DamageError as error:
            series.damaged.add(name)
            faults.append(str(error))
            continue
        if faults:
            warn(f"{' '.join(faults)} The older {name} is loaded instead.")
        return folder  # type: ignore[no-any-return]
    raise PacelineError(" ".join([*faults, f"There is no checkpoint to load in {series.folder}."]))


@torch.inference_mode(False)
def load(run: Members, folder: LocalFolder, options: Options) -> None:
    with disk.locked(folder.path, is_exclusive=False):
        published = _verified(run, folder)
        if not published and manifest.NAME in folder.names():
            with opened(run.engine.world, folder, run.engine.layout.device, None) as saved:
                Restore(replace(run, models=options.hook(folder.location)), saved, _OWN).perform(str(folder))
            return
        entry = own.read(run, published.get("mark"), folder)
        run, skip = replace(run, models=options.hook(folder.location)), _OWN
        if (folder.path / ZERO_TAG).is_dir():
            run.own_format().load(folder.path / ZERO_TAG, _OWN)
            skip = [*skip, "models", "optimizers"]
        names = published and [*published["files"], *published["others"]]
        live = {name: each for model in run.models for name, each in modules.weights_of(model).items()}
        saved = foreign.AccelerateFolder(folder, folder.path, names, live, options.for_torch)
        _fit(saved.state("shared"), run, options.strict)
        Restore(run, saved, skip).perform(str(folder))
        own.restore(run, entry)
        for number, loader in enumerate([] if entry["loaders"] else run.loaders):
            path = folder.path / foreign.numbered("dl_state_dict", number, ".bin")
            if loader.resumes_itself and path.exists():
                loader.load_state_dict(foreign.read_file(folder, path))


def _verified(run: Members, folder: LocalFolder) -> dict[str, Any]:
    published: dict[str, Any] = {}

    def check() -> None:
        published.update(publishing.settle(folder))
        if manifest.NAME not in (names := folder.names()):
            require_accelerates(folder, names)
        files = published.get("files", {})
        publishing.verify(folder, files, list(files)[run.team.rank :: run.team.size])

    on_all(run.team, folder, check)
    return published


def _fit(shared: dict[str, Any], run: Members, strict: bool) -> None:
    """Accelerate loads as many of each kind as the run has, and casts weights. Unless `strict`, names may differ."""
    for key in ("models", "optimizers", "schedulers"):
        del shared["kinds"][key][len(getattr(run, key)) :]
    for model, saved in zip(run.models, shared["models"], strict=False):
        live = modules.weights_of(model)
        for name in list(saved):
            tensor, like = saved[name], live.get(modules.plain_name(name))
            if like is None and not strict:
                del saved[name]
            elif all(isinstance(each, Tensor) and each.is_floating_point() for each in (tensor, like)):
                saved[name] = tensor.to(like.dtype)  # type: ignore[union-attr]
        stored = {tie_key(each) for name, each in live.items() if name in saved and isinstance(each, Tensor)}
        for name, each in () if strict else live.items():
            if name not in saved and not (isinstance(each, Tensor) and tie_key(each) in stored):
                saved[name] = as_parts(each) if isinstance(each, Tensor) else each
