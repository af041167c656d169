"""All that decides a run. The fields are the options of `handgrad.train`, and the contents of run.json."""

import dataclasses
import math
import numbers
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from handgrad.backends import backend_named, check_support, device_named
from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model.precision import require_training_precision
from handgrad.vram.amounts import amount

DEFAULT_RATES = {"adam": 1e-3, "adamw": 1e-3, "momentum": 1e-2, "sgd": 1e-2}
FILES = ("data", "labels", "test", "test_labels")
DIALECT = ("header", "separator", "decimal", "encoding")  # how a table is written


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the data or the machine. A saved run holds what was chosen."""

    network: str
    n: int | None = None
    m: int | None = None
    dropout: float | None = None
    loss: str | None = None

    data: str | None = None  # the four of FILES: a path, or None if there is none or it was an array
    labels: str | None = None
    test: str | None = None
    test_labels: str | None = None
    target: str | None = None
    ignore: str | None = None
    categorical: str | None = None
    header: bool | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    samples: int | None = None  # rows of synthetic data
    held_out: float | None = None
    standardize: bool | None = None

    epochs: int = 10
    batch: int | None = None
    optimizer: str = "adam"
    lr: float | None = None
    weight_decay: float | None = None
    seed: int = 0

    backend: str = "jax"
    precision: str | None = None
    device: str | None = None
    devices: int | None = None
    stream: bool | None = None
    vram: int | None = None  # bytes
    micro_batch: int | None = None
    save_every: float | None = None

    @property
    def dialect(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in DIALECT}


OPTIONS = [field.name for field in dataclasses.fields(Settings)]
# A resumed run with another of these would be another run. With another of ROUNDING, only its last bits differ.
FIXED = (
    *("network", "n", "m", "dropout", "loss", "samples", "held_out", "standardize"),
    *("batch", "optimizer", "lr", "weight_decay", "seed"),
)
ROUNDING = ("backend", "precision", "device", "devices")
FITTING = ("vram", "micro_batch")


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None, in the types of Settings."""
    given = {one_of("option", name, OPTIONS): value for name, value in options.items()}
    return {name: _checked(name, value) for name, value in given.items() if value is not None}


def _checked(name: str, value: Any) -> Any:
    if name in ("n", "m", "samples", "epochs", "batch", "devices", "micro_batch"):
        return whole_number(name, value)
    if name == "network" and isinstance(value, str):  # a user's carries its code
        return value
    if name == "vram":
        return amount(name, value)
    if name == "seed":
        return whole_number(name, value, least=0, most=2**32 - 1)
    if name in ("dropout", "held_out", "lr", "weight_decay", "save_every"):
        return _real(name, value)
    if name in ("header", "standardize", "stream"):
        if not isinstance(value, bool):
            raise HandgradError(f"{name} must be True or False, not {value!r}")
        return value
    if name in FILES:
        return os.path.abspath(value)
    if name == "optimizer":
        return one_of(name, str(value).lower(), DEFAULT_RATES)
    if name == "loss":
        return one_of(name, str(value).replace("-", "_"), ("cross_entropy", "squared"))
    if name == "device":
        return device_named(value)
    return ",".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _real(name: str, value: Any) -> float:
    limit = 1 if name in ("dropout", "held_out") else math.inf
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not is_number or not 0 <= value < limit or (name == "lr" and value == 0):
        rule = "from 0 up to but not including 1" if limit == 1 else "above 0" if name == "lr" else "of 0 or more"
        raise HandgradError(f"{name} must be a number {rule}, not {value!r}")
    return float(value)


def settled(options: Mapping[str, Any]) -> Settings:
    """With the choices that need no data."""
    settings = Settings(**checked_options(options))
    check_support(backend_named(settings.backend), settings.precision, settings.device)
    require_training_precision(settings.precision)
    decay = (0.01 if settings.optimizer == "adamw" else 0.0) if settings.weight_decay is None else settings.weight_decay
    return dataclasses.replace(settings, lr=settings.lr or DEFAULT_RATES[settings.optimizer], weight_decay=decay)
