"""Measurements as values. A probe names a method and a cell, and a reading is a weighted sum of probes."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.backends.base import Backend, Inputs, Phases
from handgrad.bench.config import Cell
from handgrad.bench.timing.clock import RepeatedCall
from handgrad.bench.timing.measure import Workload, check_workload, kept_open
from handgrad.bench.timing.sampling import phase_sampler
from handgrad.errors import HandgradError

Sampler = Callable[[int], list[float]]
Method = Callable[..., Sampler]  # of a Fixture, and the probe's options
_DRAWN = 65_537  # random numbers, which a larger array repeats. It is prime, so that the rows differ


@dataclass(frozen=True)
class Probe:
    method: Method
    cell: Cell
    options: tuple[Any, ...] = ()
    in_new_process: bool = False  # with nothing compiled on the disk; it gives one sample


class ProbeError(HandgradError):
    def __init__(self, reason: str, probes: Sequence[Probe]) -> None:
        super().__init__(reason)
        self._probes = probes

    def spoils(self, needed: "Reading") -> bool:
        return any(probe in self._probes for _, probe in needed.terms)


@dataclass(frozen=True)
class Reading:
    terms: tuple[tuple[float, Probe], ...]

    def __rmul__(self, factor: float) -> "Reading":
        return Reading(tuple((factor * weight, probe) for weight, probe in self.terms))

    def __add__(self, other: "Reading") -> "Reading":
        return Reading(self.terms + other.terms)

    def __sub__(self, other: "Reading") -> "Reading":
        return self + -1 * other

    def samples(self, taken: Mapping[Probe, Sequence[float]]) -> list[float]:
        """The k-th samples of all probes are from the same round, so they are summed with each other."""
        return sum((weight * np.array(taken[probe]) for weight, probe in self.terms), np.zeros(1)).tolist()


def reading(method: Method, cell: Cell, *options: Any, in_new_process: bool = False) -> Reading:
    return Reading(((1.0, Probe(method, cell, options, in_new_process)),))


class Fixture:
    """A cell's back end and inputs."""

    def __init__(self, cell: Cell, workload: Workload) -> None:
        self.cell, self.workload, self.case = cell, workload, workload.timed

    @functools.cached_property
    def unchecked(self) -> Backend:
        return kept_open(self.cell, self.workload)

    def checked(self, phase: str = "step") -> Backend:
        """The passes are checked, and so compiled, only if one of them is to be timed."""
        check_workload(self.cell, self.unchecked, self.workload, passes=phase != "step")
        return self.unchecked

    def new_inputs(self) -> Inputs:
        """The arrays are copied first, since on a CPU a back end may use an array where it lies."""
        params = {name: values.copy() for name, values in self.case.params.items()}
        return self.unchecked.place(params, self.case.x.copy(), self.case.y)

    @functools.cached_property
    def phases(self) -> Phases:
        return self.unchecked.phases(self.new_inputs(), None)

    def random(self, *shape: int) -> Any:
        """Returns a random array on the device, in the cell's precision."""
        values = np.resize(np.random.default_rng(0).standard_normal(_DRAWN, np.float32), shape)
        return self.unchecked.convert(values, self.unchecked.precision.operand, None)

    def repeating(self, call: Callable[[], Any]) -> Sampler:
        """Times `call` by the same method as the records."""
        repeated = RepeatedCall(call, self.phases.wait)
        with self.phases.settings():
            self.phases.wait(call())

        def sample(count: int) -> list[float]:
            with self.phases.settings():
                return repeated.take_samples(count)[0]

        return sample

    def one_call(self, call: Callable[[], Any], waits: bool = True) -> float:
        with self.phases.settings():
            start = time.perf_counter()
            result = call()
            returned = time.perf_counter()
            self.phases.wait(result)
            return 1000 * ((time.perf_counter() if waits else returned) - start)


def as_recorded(fixture: Fixture, phase: str) -> Sampler:
    sample = phase_sampler(fixture.checked(phase), fixture.case, [phase])
    return lambda count: sample(count)[f"{phase}_ms"]


def timed(cell: Cell, phase: str = "step") -> Reading:
    return reading(as_recorded, cell, phase)
