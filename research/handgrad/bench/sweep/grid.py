"""The cells of a sweep: every combination of its axes that can exist, less its exclusions."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from handgrad.backends import BACKENDS
from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, NetworkSpec, default_runner, require_timeable, spec_of
from handgrad.errors import HandgradError
from handgrad.model import DEFAULT_N
from handgrad.model.networks import parse_network, size_defaults, takes_n

Axes = Mapping[str, Sequence[Any]]
MOST_CELLS = 100_000
_DEFAULTS: Axes = {"n": [DEFAULT_N], "batch": [256], "backend": list(BACKENDS)}


def require_few_cells(axes: Axes) -> None:
    lengths = {key: len(values) for key, values in axes.items() if len(values) > 1}
    if (total := math.prod(lengths.values())) > MOST_CELLS:
        factors = " × ".join(f"{length} of {key}" for key, length in lengths.items())
        raise HandgradError(f"the grid has {total:,} cells ({factors}), and the limit is {MOST_CELLS:,}")


@dataclass(frozen=True)
class SweepGrid:
    axes: Axes  # those that were given
    exclusions: Sequence[Axes]  # a cell is excluded if, for any one of these, it has a listed value on every axis

    def __post_init__(self) -> None:
        require_few_cells({**_DEFAULTS, **self.axes})

    @property
    def names_backends(self) -> bool:
        return len(self._axis("backend")) < len(BACKENDS)

    def cells(self, has_gpu: bool, cores: int) -> tuple[list[Cell], list[str]]:
        """Returns the cells, and why other combinations cannot exist."""
        left_out: list[str] = []
        ways = dict.fromkeys(self._ways(has_gpu, cores, left_out))
        sizes = dict.fromkeys(self._sizes(left_out))
        if not (ways and sizes):
            raise HandgradError(f"the grid has no cell: {left_out[-1 if ways else 0]}")
        exclusions = [[(key, set(values)) for key, values in axes.items()] for axes in self.exclusions]
        combinations = (
            Cell(**vars(spec), batch=batch, **vars(runner), threads=threads)
            for (runner, threads), spec, batch in itertools.product(ways, sizes, self._axis("batch"))
        )
        cells = [
            cell
            for cell in combinations
            if not any(all(_on_axis(cell, key) in values for key, values in axes) for axes in exclusions)
        ]
        if not cells:
            raise HandgradError("the exclusions leave no cell")
        return cells, [f"{reason}." for reason in dict.fromkeys(left_out)]

    def _axis(self, key: str) -> Sequence[Any]:
        return self.axes.get(key) or _DEFAULTS.get(key, [None])

    def _ways(self, has_gpu: bool, cores: int, left_out: list[str]) -> Iterator[tuple[Runner, int]]:
        for name, device, threads, precision in itertools.product(
            *map(self._axis, ("backend", "device", "threads", "precision"))
        ):
            runner = default_runner(BACKENDS[name], device, precision, has_gpu)
            try:
                require_timeable(runner)
                if threads and threads > cores:
                    raise HandgradError(f"{threads} threads need as many cores, and a cell has {cores}")
            except HandgradError as error:
                left_out.append(str(error))
            else:
                yield runner, threads or cores

    def _sizes(self, left_out: list[str]) -> Iterator[NetworkSpec]:
        """A network ignores an axis that it does not have, so that one grid can hold any networks."""
        for name in self._axis("network"):
            free = [*["n"] * takes_n(name), *size_defaults(name)]
            for values in itertools.product(*map(self._axis, free)):
                try:
                    sizes = {key: size for key, size in zip(free, values, strict=True) if size is not None}
                    yield spec_of(parse_network(name, sizes=sizes))
                except HandgradError as error:
                    left_out.append(str(error))


def _on_axis(cell: Cell, key: str) -> Any:
    """A perceptron's n comes from its name, and not from the axis."""
    if key not in vars(cell):
        return cell.net.sizes.get(key)
    return None if key == "n" and not takes_n(cell.network) else getattr(cell, key)
