"""The axes of a training sweep, which are the options of `train`, and the runs that they give."""

import functools
import itertools
import os
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from handgrad.backends import backend_named
from handgrad.bench.config import default_runner
from handgrad.bench.sweep.axes import axis, consecutive, reals, single, sizes
from handgrad.bench.sweep.grid import Axes, require_few_cells
from handgrad.bench.sweep.training.record import Options, RunCell
from handgrad.errors import HandgradError
from handgrad.model import precision_named
from handgrad.model.networks import size_defaults, source_named, takes_n
from handgrad.system.validation import adapter_of
from handgrad.training.settings import FILES, OPTIONS, Settings, checked_options, settled

Reader = Callable[[Any, Path], list[Any]]
RENAMED = {"exclude": "exclude_files"}  # in a sweep, `exclude` drops cells
SIZE_AXES = ("n", "m", "dropout", "hidden")  # the options of `train` that only some networks have


class DataPath(str):
    """A path as the sweep spells it, which names the data in records. So the sweep resumes after its folder moves."""

    absolute: str

    @classmethod
    def of(cls, text: str, folder: Path) -> Self:
        path = cls(text)
        path.absolute = os.path.abspath(folder / os.path.expanduser(text))
        return path


def _paths(item: Any, folder: Path) -> list[DataPath]:
    return [DataPath.of(_texts(item, folder)[0], folder)]


def _texts(item: Any, _: Path) -> list[str]:
    """A list inside the axis's list is one value, such as several columns."""
    return [
        item.strip() if isinstance(item, str) else ",".join(map(single, item if isinstance(item, list) else [item]))
    ]


def _widths(item: Any, folder: Path) -> list[int | str]:
    """One hidden layer is a number, and several are text such as 128-64."""
    if isinstance(item, dict):
        return sizes(item, folder)
    widths = [width for part in re.split("[-,]", _texts(item, folder)[0]) for width in sizes(part, folder)]
    return widths if len(widths) == 1 else ["-".join(map(str, widths))]


_READERS: dict[Any, Reader] = {  # by an option's name, or else by its type
    **dict.fromkeys(FILES, _paths),
    "hidden": _widths,
    "seed": consecutive,
    "warmup": lambda item, folder: [0] if item == "0" else sizes(item, folder),
    "vram": _texts,
    "backend": lambda item, _: [backend_named(single(item).lower()).name],
    "precision": lambda item, _: [precision_named(single(item).lower()).name],
    bool: lambda item, _: [adapter_of(bool).validate_python(single(item))],
    int: sizes,
    float: reals,
}


def _reader(name: str, hint: Any) -> Reader:
    """It checks each value as `train` would, and spells it as `train` does."""
    read = next((_READERS[key] for key in (name, hint, *typing.get_args(hint)) if key in _READERS), _texts)
    if name in (*FILES, "hidden"):
        return read
    return lambda item, folder: [checked_options({name: value})[name] for value in read(item, folder)]


@functools.cache
def training_axes() -> dict[str, Any]:
    """The type of each axis, except the network's and those of its own sizes."""
    hints = typing.get_type_hints(Settings)
    names = (name for name in OPTIONS if name not in ("network", "size"))
    return {RENAMED.get(name, name): axis(_reader(name, hints[name])) for name in names}


def _has(network: str, key: str) -> bool:
    """A network ignores an axis of sizes that it does not have, so that one grid can hold any networks."""
    if key == "n":
        return network == "mlp" or takes_n(network)
    if key in ("network", *training_axes()) and key not in SIZE_AXES:
        return True
    if source_named(network):
        return key in size_defaults(network)
    return key == "dropout" or (key, network) == ("hidden", "mlp")


def train_arguments(options: Options) -> dict[str, Any]:
    """The keywords of `train`, and `network`."""
    network: Any = options["network"]
    own = size_defaults(network).keys() - (training_axes().keys() - {"hidden"})
    names = {axis_name: name for name, axis_name in RENAMED.items()}
    arguments: dict[str, Any] = {"size": {name: options[name] for name in options if name in own} or None}
    for name, value in options.items():
        if name not in own:
            plain = str(value).replace("-", ",") if name == "hidden" else value
            arguments[names.get(name, name)] = value.absolute if isinstance(value, DataPath) else plain
    return arguments


@dataclass(frozen=True)
class TrainingGrid:
    axes: Axes
    exclusions: Sequence[Axes]
    names_backends = True  # there is one by default, so a run that is skipped was asked for

    def __post_init__(self) -> None:
        require_few_cells(self.axes)

    def axes_of(self, network: str) -> Axes:
        return {"network": [network]} | {k: v for k, v in self.axes.items() if k != "network" and _has(network, k)}

    def _combinations(self) -> Iterator[Options]:
        """The seed changes last, so a sweep that is stopped early has tried every other combination."""
        for seed, network in itertools.product(self.axes.get("seed", [0]), self.axes["network"]):
            axes = {**self.axes_of(network), "seed": [seed]}
            yield from (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))

    def require_data(self) -> None:
        """For a sweep on this machine. The nodes of a cluster have their own copies."""
        for path in (path for name in FILES for path in self.axes.get(name, [])):
            if not os.path.exists(path.absolute):
                rule = "a path in a sweep's file starts from that file's folder, and one on the command line from yours"
                raise HandgradError(f"there is no {path.absolute}; {rule}")

    def cells(self, has_gpu: bool, cores: int) -> tuple[list[RunCell], list[str]]:
        """Returns the runs, and why other combinations cannot exist."""
        if idle := [key for key in self.axes if not any(_has(network, key) for network in self.axes["network"])]:
            raise HandgradError(f"{idle[0]} has no effect on {', '.join(self.axes['network'])}")
        cells, left_out = [], []
        for options in self._combinations():
            if any(all(options.get(key) in values for key, values in axes.items()) for axes in self.exclusions):
                continue
            try:
                settings = settled(train_arguments(options))
            except HandgradError as error:
                left_out.append(str(error))
            else:
                runner = default_runner(backend_named(settings.backend), settings.device, None, has_gpu)
                cells.append(RunCell(options, runner.device))
        if not cells:
            raise HandgradError(f"the grid has no run: {left_out[0]}" if left_out else "the exclusions leave no run")
        return cells, [f"{reason}." for reason in dict.fromkeys(left_out)]
