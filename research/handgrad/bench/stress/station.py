"""A worker's side of a trial. The first process imports this too, to name its functions, so it must not start JAX."""

from dataclasses import dataclass
from typing import Any

from handgrad.bench.stress.records import Device, Setup
from handgrad.bench.stress.request import Request
from handgrad.errors import HandgradError


class WrongResultError(HandgradError):
    """A check has failed."""


@dataclass(frozen=True)
class Assignment:
    request: Request
    workload: str
    device: Device
    has_triton: bool
    host_fill_bytes: int  # what a CPU worker fills


@dataclass(frozen=True)
class Stretch:
    """The fields of a `Sample` that the worker counts."""

    seconds: float
    samples: int
    waited: float
    cpu_seconds: float
    disk_bytes: int | None


_loads: list[Any] = []  # a process has one


def begin(assignment: Assignment) -> Setup:
    from handgrad.bench.stress.load import Load

    _loads.append(Load(assignment))
    return ask("warm_up")


def ask(method: str, *args: Any) -> Any:
    """Calls a method of the `Load`."""
    from handgrad.backends.base import out_of_memory_as_error

    (load,) = _loads
    with out_of_memory_as_error(load.start.problem.net, load.schedule.batch):
        return getattr(load, method)(*args)
