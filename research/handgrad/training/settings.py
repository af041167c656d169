"""All that decides a run. The fields are the options of `handgrad.train`, and the contents of run.json."""

import dataclasses
import functools
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool, StrictFloat, StrictInt, ValidationError

from handgrad.backends import backend_named, check_support, device_named
from handgrad.errors import HandgradError, one_of
from handgrad.model.precision import require_training_precision
from handgrad.system.validation import adapter_of, checked_by, message_of
from handgrad.vram.amounts import amount

DEFAULT_RATES = {"adam": 1e-3, "adamw": 1e-3, "momentum": 1e-2, "sgd": 1e-2}
FILES = ("data", "labels", "test", "test_labels")
DIALECT = ("header", "separator", "decimal", "encoding")  # how a table is written
COLUMNS = ("target", "ignore", "categorical", "numeric", "date", "key", "date_order", "missing", "spellings")


def _listed_widths(given: Any) -> list[Any]:
    """From 128, "128,64" or a sequence. The type then checks each width."""
    if isinstance(given, str):
        return [int(part) if re.fullmatch(r"\s*[0-9]{1,20}\s*", part) else part for part in given.split(",")]
    widths = given if isinstance(given, Iterable) else [given]
    return [width.item() if isinstance(width, np.generic) else width for width in widths]


_Size = Annotated[StrictInt, Field(ge=1, le=2**31 - 1)]
_Widths = Annotated[list[_Size], BeforeValidator(_listed_widths)]
_Number = Annotated[StrictFloat, Field(ge=0, allow_inf_nan=False)]
_Share = Annotated[_Number, Field(lt=1)]
_Text = Annotated[
    str, checked_by(lambda text: ",".join(map(str, text)) if isinstance(text, list | tuple) else str(text))
]
_Path = Annotated[str, checked_by(os.path.abspath)]
_Network = Annotated[str, checked_by(lambda name: name if isinstance(name, str) else str(name))]  # keeps a user's code
_Optimizer = Annotated[str, checked_by(lambda name: one_of("optimizer", str(name).lower(), DEFAULT_RATES))]
_Schedule = Annotated[
    str, checked_by(lambda name: one_of("schedule", str(name).lower(), ("constant", "cosine", "plateau")))
]
_Loss = Annotated[
    str, checked_by(lambda name: one_of("loss", str(name).replace("-", "_"), ("cross_entropy", "squared")))
]


@dataclass(frozen=True)
class Settings:
    """None leaves the choice to the data or the machine. A saved run holds what was chosen."""

    network: _Network
    n: _Size | None = None
    m: _Size | None = None
    dropout: _Share | None = None
    size: dict[str, StrictInt | StrictFloat] | None = None  # the network's other sizes, by name
    hidden: _Widths | None = None  # of `mlp`
    loss: _Loss | None = None

    data: _Path | None = None  # the four of FILES: a path, or None if there is none or it was an array
    labels: _Path | None = None
    test: _Path | None = None
    test_labels: _Path | None = None
    exclude: _Text | None = None
    target: _Text | None = None
    ignore: _Text | None = None
    categorical: _Text | None = None
    numeric: _Text | None = None
    date: _Text | None = None
    key: _Text | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    missing: _Text | None = None
    spellings: Literal["keep", "merge"] | None = None
    header: StrictBool | None = None
    separator: _Text | None = None
    decimal: _Text | None = None
    encoding: _Text | None = None
    samples: _Size | None = None  # rows of synthetic data
    held_out: _Share | None = None
    standardize: StrictBool | None = None

    epochs: _Size | None = None  # None in a saved run too, if it stops by itself
    max_epochs: _Size | None = None
    patience: _Size | None = None  # epochs
    batch: _Size | None = None
    optimizer: _Optimizer = "adam"
    lr: Annotated[StrictFloat, Field(gt=0, allow_inf_nan=False)] | None = None
    schedule: _Schedule | None = None
    warmup: Annotated[StrictInt, Field(ge=0)] | None = None  # steps
    weight_decay: _Number | None = None
    seed: Annotated[StrictInt, Field(ge=0, le=2**32 - 1)] = 0

    backend: _Text = "jax"
    precision: _Text | None = None
    device: Annotated[str, checked_by(device_named)] | None = None
    devices: _Size | None = None
    stream: StrictBool | None = None
    vram: Annotated[int, checked_by(functools.partial(amount, "vram"))] | None = None  # bytes
    micro_batch: _Size | None = None
    save_every: _Number | None = None

    @property
    def dialect(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in DIALECT}

    @property
    def keeps_best(self) -> bool:
        """Whether the run was started without --epochs. It still keeps its best weights if it is resumed with them."""
        return self.epochs is None or self.patience is not None

    @property
    def last_epoch(self) -> int:
        return self.epochs or self.max_epochs or 0


OPTIONS = [field.name for field in dataclasses.fields(Settings)]
# A resumed run with another of these would be another run. With another of ROUNDING, only its last bits differ.
FIXED = (
    *("network", "n", "m", "dropout", "loss", "samples", "held_out", "standardize"),
    *("batch", "optimizer", "lr", "schedule", "warmup", "patience", "weight_decay", "seed"),
)
ROUNDING = ("backend", "precision", "device", "devices")
FITTING = ("vram", "micro_batch")


def flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def checked_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are not None, in the types of Settings."""
    given = {
        one_of("option", name, OPTIONS): value.item() if isinstance(value, np.generic) else value
        for name, value in options.items()
    }
    given = {name: value for name, value in given.items() if value is not None}
    try:
        settings = adapter_of(Settings).validate_python({"network": "", **given})
    except ValidationError as error:
        raise HandgradError(message_of(error.errors()[0])) from None
    return {name: getattr(settings, name) for name in given}


def settled(options: Mapping[str, Any]) -> Settings:
    """Checks the options, as far as that needs no data."""
    settings = Settings(**checked_options(options))
    check_support(backend_named(settings.backend), settings.precision, settings.device)
    require_training_precision(settings.precision)
    return settings
