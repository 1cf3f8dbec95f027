"""Which layer goes on which device. Arithmetic only."""

from bisect import bisect_left
from collections.abc import Hashable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

from paceline.config.errors import PacelineError
from paceline.config.kinds import show_bytes

Device = int | str
"""An accelerator's number or name, "cpu" or "disk"."""

STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")
ON_HOST = ("cpu", "disk")
WINDOW = 2  # layers: the one that runs, and the next


class Layer(NamedTuple):
    """What must stay on one device."""

    path: str
    tensors: Mapping[Hashable, int]
    """The bytes of each, under a key that is equal for tied ones."""
    staying: int = 0
    """Of those, the bytes that are on the main device if the layer is offloaded."""

    @property
    def size(self) -> int:
        return sum(self.tensors.values())


class _Bundle(NamedTuple):
    """Layers that are tied to each other, in the place of the first."""

    layers: list[Layer]
    size: int


def plan(layers: Sequence[Layer], budgets: Mapping[Device, int], strategy: str, backfills: bool) -> dict[str, Device]:
    """Devices are filled in the order of `budgets`, and the rest goes to disk.

    With `backfills`, a layer that does not fit leaves its place to later ones.
    """
    bundles = _bundle(layers)
    computing = computing_devices(budgets)
    main, limits, window = computing[0], dict(budgets), 0
    if len(computing) > 1 and strategy != "sequential":
        limits |= _balance(bundles, {each: budgets[each] for each in computing}, strategy == "balanced_low_0")
    while True:
        places = _fill(bundles, limits | {main: limits.get(main, 0) - window}, backfills)
        streamed = [
            layer
            for bundle, place in zip(bundles, places, strict=True)
            if place not in computing
            for layer in bundle.layers
        ]
        largest = max(streamed, key=_streamed_size, default=Layer("", {}))
        staying = sum(layer.staying for layer in streamed)
        if (needed := WINDOW * _streamed_size(largest) + staying) <= window:
            break
        window = needed
    if _streamed_size(largest) + staying > (budget := max(budgets.get(main, 0), 0)):
        raise PacelineError(
            f"{largest.path or 'The model'} takes {show_bytes(_streamed_size(largest))}, and must run on {main!r} "
            f"beside {show_bytes(staying)} of buffers and small weights. Its budget leaves {show_bytes(budget)}. "
            f"Raise max_memory{', or pass offload_buffers=True' * (staying > _streamed_size(largest))}."
        )
    on_disk = sum(bundle.size for bundle, place in zip(bundles, places, strict=True) if place == "disk")
    if on_disk > budgets.get("disk", on_disk):
        raise PacelineError(f"{show_bytes(on_disk)} must go to disk, whose budget is {show_bytes(budgets['disk'])}.")
    return _by_path(layers, bundles, places)


def plan_as_accelerate(layers: Sequence[Layer], budgets: Mapping[Device, int], backfills: bool) -> dict[str, Device]:
    """The first GPU and the CPU each keep room for the largest of the layers that come after theirs."""
    bundles = _bundle(layers)
    largest = [max(layer.size for layer in bundle.layers) for bundle in bundles]
    rooms = list(accumulate(reversed([*largest[1:], 0]), max))[::-1]
    places = _fill(bundles, budgets, backfills, dict.fromkeys((computing_devices(budgets)[0], "cpu"), rooms))
    return _by_path(layers, bundles, places)


def balance(layers: Sequence[Layer], budgets: Mapping[Device, int], spares_first: bool) -> dict[Device, int]:
    """Budgets under which `plan_as_accelerate` spreads the layers evenly over the accelerators."""
    first, *others = computing = computing_devices(budgets)
    room = max(layer.size for layer in layers)
    limits = {each: max(budgets.get(each, 0) - room * (each == first), 0) for each in computing}
    if not others or "disk" in _fill(bundles := _bundle(layers), limits):
        return dict(budgets)
    limits = _balance(bundles, limits, spares_first)
    return dict(budgets) | limits | {first: limits[first] and limits[first] + room, others[-1]: budgets[others[-1]]}


def computing_devices(budgets: Mapping[Device, int]) -> list[Device]:
    """The first is the main one, which also runs the layers that are offloaded."""
    return [device for device, size in budgets.items() if device not in ON_HOST and size > 0] or ["cpu"]


def shorten(device_map: Mapping[str, Device]) -> dict[str, Device]:
    """Name a module in place of its parts, where they are all on one device."""
    inside: dict[str, set[Device]] = {}
    for path, device in device_map.items():
        for above in lineage(path):
            inside.setdefault(above, set()).add(device)
    return {next(each for each in lineage(path) if len(inside[each]) == 1): at for path, at in device_map.items()}


def lineage(path: str) -> list[str]:
    """The path of the model, and of each module down to this one."""
    names = path.split(".") if path else []
    return [".".join(names[:length]) for length in range(len(names) + 1)]


def _streamed_size(layer: Layer) -> int:
    return layer.size - layer.staying


def _by_path(layers: Sequence[Layer], bundles: Sequence[_Bundle], places: Sequence[Device]) -> dict[str, Device]:
    """In the order of the layers, which ties change among the bundles."""
    chosen = {layer.path: place for bundle, place in zip(bundles, places, strict=True) for layer in bundle.layers}
    return {layer.path: chosen[layer.path] for layer in layers}


def _bundle(layers: Sequence[Layer]) -> list[_Bundle]:
    leaders, first_use = list(range(len(layers))), dict[Hashable, int]()

    def leader(at: int) -> int:
        while leaders[at] != at:
            at = leaders[at]
        return at

    for at, layer in enumerate(layers):
        for key in layer.tensors:
            earlier, later = sorted((leader(first_use.setdefault(key, at)), leader(at)))
            leaders[later] = earlier
    groups: dict[int, list[Layer]] = {}
    for at, layer in enumerate(layers):
        groups.setdefault(leader(at), []).append(layer)
    sizes = ({key: size for layer in group for key, size in layer.tensors.items()} for group in groups.values())
    return [_Bundle(group, sum(each.values())) for group, each in zip(groups.values(), sizes, strict=True)]


def _fill(
    bundles: Sequence[_Bundle],
    limits: Mapping[Device, int],
    backfills: bool = False,
    kept_free: Mapping[Device, Sequence[int]] = {},
) -> list[Device]:
    places: list[Device] = ["disk"] * len(bundles)
    waiting = list(range(len(bundles)))
    for device, room in (each for each in limits.items() if each[0] != "disk"):
        for at in waiting:
            if bundles[at].size + (kept_free[device][at] if device in kept_free else 0) <= room:
                places[at], room = device, room - bundles[at].size
            elif not backfills:
                break
        waiting = [at for at in waiting if places[at] == "disk"]
    return places


def _balance(bundles: Sequence[_Bundle], budgets: dict[Device, int], spares_first: bool) -> dict[Device, int]:
    """The lowest limits under which all still fits on the accelerators."""

    def lower(limits: dict[Device, int], devices: list[Device]) -> dict[Device, int]:
        def capped(cap: int) -> dict[Device, int]:
            return limits | {device: min(limits[device], cap) for device in devices}

        caps = range(max(limits.values()))
        return capped(bisect_left(caps, True, key=lambda cap: "disk" not in _fill(bundles, capped(cap))))

    first, *others = budgets
    return lower(lower(budgets, [first]), others) if spares_first else lower(budgets, [first, *others])
