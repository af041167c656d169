"""What the user asks of a run, checked before anything starts."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from handgrad.backends import BACKENDS, backend_named, check_support
from handgrad.bench.stress.log import Device
from handgrad.bench.stress.presets import PRESETS
from handgrad.errors import HandgradError, one_of
from handgrad.model import opened
from handgrad.model.precision import require_training_precision
from handgrad.system.hardware.host import require_memory
from handgrad.system.words import Note, count
from handgrad.training.problem import as_input, least_host_bytes, pose, synthetic_rows
from handgrad.training.settings import FILES, flag, settled

OWN = "own"  # the workload of the user's network
_MOST_SECONDS, _MOST_FILL = 1e7, 0.95
_WORKER_BYTES = 2**27  # a process that has started JAX takes more than this


@dataclass(frozen=True)
class Request:
    seconds: float
    workloads: list[str]
    options: dict[str, Any] = field(default_factory=dict)  # of `train`; for presets, the back end and precision alone
    fill: float | None = None
    timeout: float = 600


@dataclass(frozen=True)
class Assignment:
    """What one worker is to run."""

    request: Request
    workload: str
    device: Device
    has_triton: bool
    host_fill_bytes: int  # what a CPU worker fills


def request_of(
    seconds: float,
    presets: str | None,
    fill: str | None,
    timeout: float,
    options: Mapping[str, Any],
    devices: Sequence[Device],
    note: Note,
) -> Request:
    """`options` are those of `train`, with None for what is not given."""
    given = {name: value for name, value in options.items() if value is not None}
    require_seconds(seconds)
    names = [] if presets is None else _presets(presets)
    share = None if fill is None else _share(fill)
    _require_own_back_end(given.get("backend"), given.get("precision"))
    require_memory(len(devices) * _WORKER_BYTES, f"starting {count(len(devices), 'worker')}")
    if "network" in given:
        given["network"] = opened(given["network"])
        _require_trainable(given, devices, note)
        names.append(OWN)
    elif stray := [name for name in given if name not in ("backend", "precision")]:
        raise HandgradError(f"{flag(stray[0])} goes with a network of your own, as in: handgrad stress 784-256-10")
    return Request(seconds, names or list(PRESETS), given, share, timeout)


def require_seconds(seconds: float) -> None:
    if not (math.isfinite(seconds) and 0.01 <= seconds <= _MOST_SECONDS):
        raise HandgradError(f"--seconds must be from 0.01 to {_MOST_SECONDS:,.0f}, not {seconds:g}")


def _presets(text: str) -> list[str]:
    names = [name.strip().lower() for name in text.split(",") if name.strip()]
    if not names:
        raise HandgradError(f"--presets names no preset; choose from {', '.join(PRESETS)}")
    return list(dict.fromkeys(one_of("preset", name, PRESETS) for name in names))


def _share(text: str) -> float:
    found = re.fullmatch(r"([0-9]{0,9}\.?[0-9]{1,9})\s*(%?)", text.strip())
    share = float(found[1]) / (100 if found[2] else 1) if found else 0
    if not 0 < share <= _MOST_FILL:
        raise HandgradError(f"--fill must be a share up to {_MOST_FILL:.0%}, such as 80% or 0.8, not {text!r}")
    return share


def _require_own_back_end(backend: str | None, precision: str | None) -> None:
    if backend is not None and not backend_named(backend).by_hand:
        ours = ", ".join(name for name, info in BACKENDS.items() if info.by_hand)
        raise HandgradError(f"{backend} is not known to repeat its bits, which the checks need; choose from {ours}")
    check_support(backend_named(backend or "jax"), precision, None)
    require_training_precision(precision)


def _require_trainable(options: Mapping[str, Any], devices: Sequence[Device], note: Note) -> None:
    """Reading the data here also converts it once, for all the workers."""
    inputs, has_data = {name: as_input(name, options[name]) for name in FILES if name in options}, "data" in options
    settings = settled({"held_out": 0, "epochs": 1, "device": None if devices[0].is_card else "cpu", **options})
    problem = pose(settings, inputs, note) if has_data else pose(replace(settings, samples=1), inputs, lambda _: None)
    if not (net := problem.net).traced.derivation:
        raise HandgradError(
            f"{net} has no forward and backward, and only a hand-derived back end repeats its bits, which the checks "
            "need; derive them, or give layer sizes"
        )
    rows = len(problem.data.x) if has_data else synthetic_rows(settings)
    each = max(least_host_bytes(settings, net, rows), 0 if has_data else net.sample_bytes(rows))
    require_memory(len(devices) * (_WORKER_BYTES + each), f"training {net} in {count(len(devices), 'worker')}")
