"""A run of a sweep, and its record. The record is a stored format: add to its fields, and never rename one."""

import hashlib
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from handgrad.bench.pool import Fields
from handgrad.bench.timing.record import machine_fields
from handgrad.system.storage import as_json
from handgrad.system.validation import Amount, PositiveCount

Options = dict[str, bool | int | float | str]  # by the names of the axes
METRIC_NAMES = {"accuracy": "accuracy", "rmse": "RMS error"}
_IN_NAME = ("batch", "lr", "seed")


def in_words(options: Options) -> str:
    return ", ".join(
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}" for name, value in options.items()
    )


@dataclass(frozen=True)
class RunCell:
    """A run is known by the options that the sweep gives it, in any order."""

    options: Options = field(compare=False)
    device: str = field(default="cpu", compare=False)  # that it reserves
    sweep_folder: Path = field(default=Path(), compare=False)

    def _identity(self) -> tuple[tuple[str, str], ...]:
        return tuple(sorted((name, str(value)) for name, value in self.options.items()))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunCell) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    @property
    def network(self) -> Any:
        return self.options["network"]

    @property
    def folder(self) -> str:
        """Within the sweep's folder. It stays the same when the grid changes."""
        digest = hashlib.sha256(ascii(self._identity()).encode()).hexdigest()[:10]
        named = [f"{name}{self.options[name]}" for name in _IN_NAME if name in self.options]
        return "runs/" + "-".join([re.sub(r"[^\w-]", "_", self.network.removesuffix(".py"))[:40], *named, digest])

    def __str__(self) -> str:
        return in_words(self.options)


@dataclass(frozen=True)
class Epoch:
    """A row of the run's curve.csv."""

    training_loss: float
    loss: float
    accuracy: Amount | None
    rmse: Amount | None
    seconds: Amount


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The scores are those of `TrainingResult`. They are filled in when the status is ok."""

    task: Literal["train"] = "train"
    options: Options  # as the sweep gave them
    status: str  # ok, diverged, skipped, failed, oom or timeout
    reason: str = ""
    loss: float | None = None
    accuracy: Amount | None = None
    rmse: Amount | None = None
    r2: float | None = None
    seconds: Amount | None = None  # of all its steps, including their compilation
    noisy: bool | None = None  # other programs took the cores or the GPU, which lengthens its seconds
    scored_on: str | None = None
    epochs_scored_on: str | None = None  # the rows of the history's scores: validation or training
    kept_epoch: Annotated[int, Field(ge=1)] | None = None
    steps_per_epoch: PositiveCount | None = None
    folder: str = ""  # within the sweep's folder, on `host`
    chosen: Options = field(default_factory=dict)  # by `train`: options that were not given, and a batch that it cut
    history: list[Epoch] = field(default_factory=list)  # of a diverged run too, as far as it came
    fingerprint: str | None = None  # of the data
    network_digest: str | None = None
    network_sizes: dict[str, int | float] | None = None  # at which that digest was taken
    host: str | None = None
    node: str | None = None
    card: str | None = None
    started: float | None = None
    finished: float | None = None
    hardware: dict[str, Any]
    versions: dict[str, str | None]
    handgrad_version: str

    def __post_init__(self) -> None:
        is_whole = self.steps_per_epoch and self.kept_epoch and self.kept_epoch <= len(self.history)
        scores: tuple[Any, ...] = (self, *self.history)
        is_scored = all(each.loss is not None and getattr(each, self.metric) is not None for each in scores)
        if "network" not in self.options or (self.status == "ok" and not (is_whole and is_scored)):
            raise ValueError("a run needs its network, and if it is ok, its scores and its history")

    @classmethod
    def of(cls, cell: RunCell, outcome: Fields) -> Self:
        options = {name: str(value) if isinstance(value, str) else value for name, value in cell.options.items()}
        return cls(options=options, folder=cell.folder, **machine_fields() | outcome)

    @property
    def cell(self) -> RunCell:
        return RunCell(self.options)

    @property
    def metric(self) -> str:
        return "rmse" if self.accuracy is None else "accuracy"

    @property
    def has_failed(self) -> bool:
        """To diverge is a result. A sweep of learning rates is expected to find where that begins."""
        return self.status not in ("ok", "diverged", "skipped")

    def row(self) -> dict[str, Any]:
        """The options come first, and a field that is a mapping becomes columns such as `hardware.gpu`."""
        fields = as_json(self)
        options = fields.pop("options") | fields.pop("chosen")
        renamed = {name: f"sizes.{name}" for name in fields} | {"loss": "loss_function"}
        row = {renamed.get(name, name): value for name, value in options.items()}
        last = {name: fields.pop(name) for name in ("format_version", "task")}
        del fields["network_sizes"]
        for name, value in (fields | {"epochs_run": len(self.history)} | last).items():
            row |= {f"{name}.{key}": each for key, each in value.items()} if isinstance(value, dict) else {name: value}
        return row

    def __str__(self) -> str:
        outcome = score_text(self.metric, getattr(self, self.metric)) if self.status == "ok" else self.status
        return f"{self.cell}: {outcome}"


def score_figure(metric: str, score: float) -> str:
    return f"{score:.2%}" if metric == "accuracy" else f"{score:.4g}"


def score_text(metric: str, score: float) -> str:
    return f"{METRIC_NAMES[metric]} {score_figure(metric, score)}"
