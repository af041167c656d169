"""Reads a run's data, and fits the network, the validation split and the batch to it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from handgrad.backends import arrays, backend_named
from handgrad.errors import HandgradError
from handgrad.model import Network
from handgrad.model.networks import DEFAULT_MLP, opened, parse_network, require_effect, source_named
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import require_memory
from handgrad.system.words import Note, count
from handgrad.training.data import Dataset, DataSource, Schema, Task, read
from handgrad.training.data.cells import listed
from handgrad.training.data.finding import paths_of, require_excluded
from handgrad.training.data.reading import synthetic
from handgrad.training.data.roles import IsTraining
from handgrad.training.data.source import is_frame
from handgrad.training.schedule import Split
from handgrad.training.settings import COLUMNS, DEFAULT_RATES, DIALECT, FILES, Settings, flag
from handgrad.training.stopping import with_schedule, with_synthetic_epochs
from handgrad.vram.footprint import MOMENTS

_OF_SOURCE = ("exclude", *COLUMNS, *DIALECT)
_OF_FILES = (*FILES[1:], *_OF_SOURCE)
_SAMPLES, _MOST_SAMPLES = 10_240, 2**31 - 1
_VALIDATION, _MOST_VALIDATION = 0.2, 10_000
_ADAMW_DECAY, _REGRESSION_RATE = 0.01, 3e-3
_BATCH, _LEAST_BATCH, _LEAST_STEPS = 256, 8, 32  # a small data set gets a smaller batch, for that many steps an epoch


@dataclass(frozen=True)
class Problem:
    settings: Settings  # with the choices that depend on the data
    net: Network
    data: Dataset
    split: Split

    @property
    def fingerprint(self) -> str:
        return " ".join(part.fingerprint for part in self.data.parts)


def options_of(net: Any) -> dict[str, Any]:
    if type(net) is Network and net.family == "mlp":
        loss = "cross_entropy" if net.target == "labels" else "squared"
        return {"network": net.name, "n": net.n, "loss": loss, "dropout": net.sizes.get("dropout")}
    if type(net) is Network:
        size = {name: size for name, size in net.named_sizes.items() if name != "dropout"} or None
        return {"network": net.name, **{name: net.sizes.get(name) for name in ("n", "m", "dropout")}, "size": size}
    return {"network": opened(net)}


def network_of(settings: Settings, schema: Schema | None = None) -> Network:
    """The sizes that `settings` leave open come from `schema`."""
    name, n = settings.network, settings.n
    if source := source_named(name):
        n = n or source.only_n or (schema.width if schema else None)
    elif name.strip().lower() == "mlp":
        first, hidden, last = DEFAULT_MLP.split("-")
        inputs, outputs = (schema.width, _outputs(schema)) if schema else (first, last)
        name = "-".join(map(str, [n or inputs, *([hidden] if settings.hidden is None else settings.hidden), outputs]))
    return parse_network(name, n, settings.m, settings.dropout, settings.loss, settings.size)


def task_of(settings: Settings) -> Task | None:
    """None if it follows from the target."""
    if (source := source_named(settings.network)) is None:
        task = parse_network(settings.network, loss=settings.loss).target
        return task if settings.loss or task == "values" else None
    if source.family == "variant" and settings.loss == "cross_entropy":
        raise HandgradError(f"variant {source} has the squared loss; for classes, use layer sizes or mlp")
    return source.target


def _require_used_sizes(settings: Settings) -> None:
    name, source = settings.network, source_named(settings.network)
    require_effect([name], settings.m, settings.dropout)
    if settings.hidden is None or name.strip().lower() == "mlp":
        return
    if source or settings.hidden != list(map(int, name.split("-")[1:-1])):
        remedy = "use --size hidden=N" if source and "hidden" in source.defaults else "it is for the network mlp"
        raise HandgradError(f"--hidden has no effect on {source.title() if source else name}; {remedy}")


def as_input(name: str, value: Any) -> Any:
    """Returns a path, a NumPy array, or a DataFrame or Series."""
    if isinstance(value, str | os.PathLike):
        return Path(value)
    if is_frame(value):
        return value
    if arrays.kind_of(value) is None:
        raise HandgradError(
            f"{name} must be a path, a pandas DataFrame or Series, or a NumPy, JAX or torch array, "
            f"not {type(value).__name__}; convert it with numpy.asarray"
        )
    array = value if isinstance(value, np.ndarray) else arrays.to_numpy(value)
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def pose(settings: Settings, inputs: Mapping[str, Any], note: Note, resumed: Schema | None = None) -> Problem:
    """`inputs` maps names in FILES to the paths or arrays that were given. Without any, the data is synthetic."""
    _require_used_sizes(settings)
    task = task_of(settings)
    if settings.standardize is None:
        settings = replace(settings, standardize="data" in inputs)
    if "data" in inputs:
        data = _read(settings, inputs, task, note, resumed)
        if task is None:
            settings = replace(settings, loss="cross_entropy" if data.schema.classes else "squared")
        net = network_of(settings, data.schema)
        require_fit(net, data.schema)
        require_room(settings, net, len(data.x))
    else:
        if stray := [name for name in _OF_FILES if name in inputs or getattr(settings, name) is not None]:
            raise HandgradError(f"{flag(stray[0])} needs --data")
        net, samples, settings = network_of(settings), synthetic_rows(settings), with_synthetic_epochs(settings)
        require_room(settings, net, samples)
        note(f"No --data was given, so the run uses {count(samples, 'row')} of a synthetic task.")
        settings = replace(settings, samples=samples)
        data = synthetic(*net.sample(samples, settings.seed), net.outputs if net.target == "labels" else None)
    split = Split(len(data.x), _validation_rows(settings, data), settings.seed)
    batch = settings.batch or _default_batch(split.training, settings.devices or 1)
    settings = with_schedule(_with_rate_and_decay(settings, net, split.training), -(-split.training // batch))
    chosen: dict[str, Any] = dict.fromkeys(("m", "dropout", "size", "loss")) | options_of(net)
    return Problem(replace(settings, **chosen, batch=batch), net, data, split)


def synthetic_rows(settings: Settings) -> int:
    return settings.samples or min(max(_SAMPLES, 5 * (settings.batch or 0)), _MOST_SAMPLES)


def least_host_bytes(settings: Settings, net: Network, rows: int) -> int:
    """No plan trains on `rows` in less of the CPU's memory. The data itself is not counted."""
    state = 4 * (1 + MOMENTS[settings.optimizer]) * net.parameter_count  # a run on a GPU needs it for a checkpoint
    state += 4 * net.parameter_count * settings.keeps_best
    if settings.device != "cpu" and "gpu" in backend_named(settings.backend).devices and find_gpu():
        return state
    if settings.vram:  # the plan may cut the batch and the layers
        return state
    at_once = min(settings.micro_batch or rows, settings.batch or _LEAST_BATCH, rows)
    # cpp takes the batch in blocks of rows, and refuses by itself what is too large.
    return state + 4 * net.parameter_count + 4 * at_once * net.widest_layer * (settings.backend != "cpp")


def require_room(settings: Settings, net: Network, rows: int) -> None:
    require_memory(least_host_bytes(settings, net, rows), f"training {net}")


def _read(
    settings: Settings, inputs: Mapping[str, Any], task: Task | None, note: Note, resumed: Schema | None
) -> Dataset:
    if settings.samples is not None:
        raise HandgradError("--samples is the size of the synthetic data, so it does not go with --data")
    if "test_labels" in inputs and "test" not in inputs:
        raise HandgradError("--test-labels needs --test")
    source = DataSource(inputs["data"], inputs.get("labels"), **{name: getattr(settings, name) for name in _OF_SOURCE})
    outputs = int(settings.network.rpartition("-")[2]) if task is None and "-" in settings.network else None

    def training(rows: int, has_test: bool) -> IsTraining:
        held_out = _held_out_rows(settings, rows, has_test or "test" in inputs)
        return Split(rows, min(held_out, rows - 1), settings.seed).is_training

    if settings.exclude:
        require_excluded(settings.exclude, paths_of([*inputs.values()]))
    data = read(source, task, note, training=training, outputs=outputs, resumed=resumed)
    roles = {feature.role for feature in data.schema.features}
    has_text = "category" in roles or data.schema.classes
    idle = {
        "date_order": "date" not in roles,
        "spellings": not has_text,
        "missing": not (has_text or data.keys is not None),
    }
    if names := [name for name, is_idle in idle.items() if is_idle and getattr(settings, name) is not None]:
        raise HandgradError(f"{flag(names[0])} has no effect on the columns of {data.origin}; leave it out")
    if "test" not in inputs:
        return data
    test = replace(source, data=inputs["test"], labels=inputs.get("test_labels"))
    return replace(data, test=read(test, task, note, like=data.schema))


def require_text_files(given: Mapping[str, Any], data: Dataset) -> None:
    """Refuses an option of DIALECT that none of the data's files has a use for."""
    formats = {kind for part in data.parts for kind in part.formats}
    besides_text = {"decimal": {"parquet", "frame"}, "encoding": {"cifar"}}
    for name in DIALECT:
        if given.get(name) is not None and not formats & {"text", *besides_text.get(name, ())}:
            raise HandgradError(f"{flag(name)} has no effect, because {data.origin} is not a text file; leave it out")


def _outputs(schema: Schema) -> int:
    return len(schema.classes or schema.targets)


def require_fit(net: Network, schema: Schema) -> None:
    outputs = net.outputs if net.target == "input" else _outputs(schema)
    if (net.n, net.outputs) == (schema.width, outputs):
        return
    encoded = " once its categories and dates are encoded" if schema.width != len(schema.features) else ""
    targets = f"{outputs:,} classes ({listed(schema.classes)})" if schema.classes else count(outputs, "target")
    faults = []
    if net.n != schema.width:
        faults.append(f"takes {count(net.n, 'input')}, but the data has {count(schema.width, 'feature')}{encoded}")
    if net.outputs != outputs:
        faults.append(f"gives {count(net.outputs, 'output')}, but the data has {targets}")
    if net.family == "variant":
        remedy = "leave out --n" if net.n != schema.width else "choose the targets with --target, or use layer sizes"
    elif net.family == "own":
        remedy = "change the sizes in that file" + ", or leave out --n" * (net.n != schema.width)
    else:
        remedy = "use " + "-".join([str(schema.width), *net.name.split("-")[1:-1], str(outputs)])
        if not schema.classes and outputs == 1 < net.outputs:
            remedy += " to predict its numbers, or give --loss cross-entropy if they are classes"
    raise HandgradError(f"{net} {', and '.join(faults)}; {remedy}")


def _validation_rows(settings: Settings, data: Dataset) -> int:
    rows, share = len(data.x), settings.held_out
    if data.validation and share is not None:
        raise HandgradError(
            f"the validation set, {data.validation.origin}, takes the place of --held-out; "
            "leave that out, or name the set in --exclude"
        )
    held_out = 0 if data.validation else _held_out_rows(settings, rows, bool(data.test))
    if held_out == rows:
        raise HandgradError(f"{data.origin} has one row, so none can be kept for validation; add --held-out 0")
    return held_out


def _held_out_rows(settings: Settings, rows: int, has_test: bool) -> int:
    # Beside a test set, validation rows are worth their cost only if they choose the epoch.
    if (share := settings.held_out) == 0 or (has_test and share is None and not settings.keeps_best):
        return 0
    wanted = round(share * rows) if share else min(round(_VALIDATION * rows), _MOST_VALIDATION)
    return max(min(wanted, rows - 1), 1)


def _with_rate_and_decay(settings: Settings, net: Network, rows: int) -> Settings:
    """A perceptron that stops by itself has time to overfit, and its rate falls when it must.

    So its weights decay by 1 / rows, which is a standard normal prior on each, and a regression starts faster.
    """
    rate, decay = DEFAULT_RATES[settings.optimizer], _ADAMW_DECAY * (settings.optimizer == "adamw")
    if net.family == "mlp" and settings.optimizer == "adam" and settings.standardize and not settings.epochs:
        rate, decay = rate if net.target == "labels" else _REGRESSION_RATE, 1 / rows
    given = settings.weight_decay
    return replace(settings, lr=settings.lr or rate, weight_decay=decay if given is None else given)


def _default_batch(rows: int, devices: int) -> int:
    batch = min(_BATCH, max(_LEAST_BATCH, 2 ** (rows // _LEAST_STEPS).bit_length() // 2))
    return -(-batch // devices) * devices
