"""Finds an exclusion that can match no cell, which is a mistake: the cells that it was meant for would be timed."""

import itertools
from collections.abc import Iterator
from typing import Any

from handgrad.backends import BACKENDS
from handgrad.bench.config import default_runner
from handgrad.bench.sweep.grid import Axes, SweepGrid
from handgrad.bench.sweep.training.grid import TrainingGrid
from handgrad.model.networks import size_defaults, takes_n

_MOST_LISTED = 8


def _parts(grid: SweepGrid | TrainingGrid, exclusion: Axes) -> Iterator[list[Axes]]:
    """A cell joins one option of each part. They cover every machine, and the combinations that are left out."""
    if isinstance(grid, TrainingGrid):
        yield [grid.axes_of(network) for network in grid.axes["network"]]
        return
    ways = itertools.product(grid._axis("backend"), grid._axis("device"), grid._axis("precision"), (True, False))
    runners = (default_runner(BACKENDS[name], device, precision, has_gpu) for name, device, precision, has_gpu in ways)
    yield [{key: [value] for key, value in vars(runner).items()} for runner in runners]
    yield [_sizes(grid, network) for network in grid._axis("network")]
    yield [{"batch": grid._axis("batch"), "threads": grid.axes.get("threads") or exclusion.get("threads", [])}]


def _sizes(grid: SweepGrid, network: str) -> Axes:
    own = {name: grid.axes.get(name) or [default] for name, default in size_defaults(network).items()}
    return {"network": [network], **own, **({"n": grid._axis("n")} if takes_n(network) else {})}


def mismatch(grid: SweepGrid | TrainingGrid, exclusion: Axes) -> tuple[str, str] | None:
    """If the exclusion matches no cell on any machine, returns the key at fault and the cause."""
    parts = list(_parts(grid, exclusion))
    for key, values in exclusion.items():
        offered = list(dict.fromkeys(value for part in parts for option in part for value in option.get(key, [])))
        if not offered:
            return key, f"no network of the grid takes its {key} from an axis"
        if set(offered).isdisjoint(values):
            return key, f"no cell has {key} {_listed(values, ' or ')}; the grid has {_listed(offered, ', ')}"
    for part in parts:
        keys = [key for key in exclusion if any(key in option for option in part)]
        if not any(all(set(option.get(key, [])) & set(exclusion[key]) for key in keys) for option in part):
            wanted = " together with ".join(f"{key} {_listed(exclusion[key], ' or ')}" for key in keys)
            return keys[0], f"no cell has {wanted}"
    return None


def _listed(values: Any, separator: str) -> str:
    return separator.join(map(str, values[:_MOST_LISTED])) + f"{separator}…" * (len(values) > _MOST_LISTED)
