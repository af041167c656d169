"""What a million samples cost on a machine that is bought or rented, and when buying pays. Any one currency will do."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from handgrad.bench.stress.rates import Interval, exactly, over, times
from handgrad.bench.timing.noise import Ratio
from handgrad.errors import HandgradError
from handgrad.report.compare.machines import ComparedWorkload, MachineResult, StressedMachine

_MILLION_IN_AN_HOUR = 1e6 / 3600  # samples a second
_MOST = 1e15


@dataclass(frozen=True)
class RunPrice:
    workload: str
    network: str
    machine: str
    way: str  # "bought" or "rented"
    per_million_samples: float
    interval: Interval


@dataclass(frozen=True)
class BreakEven:
    workload: str
    bought: str
    rented: str
    hours: float | None  # of work on the bought machine; None if its electricity alone costs more than renting
    interval: Interval | None


class Prices:
    """The prices by machine, and what follows from them. A rent is for an hour, and includes the electricity.

    `electricity` is the price of a kWh. A purchase is spread over `hours` of work.
    """

    def __init__(
        self, machines: Sequence[StressedMachine], buy: list[str], rent: list[str], electricity: float, hours: float
    ) -> None:
        if not 0 <= electricity <= _MOST:
            raise HandgradError(f"--electricity must be a price of 0 or more, not {electricity:g}")
        if not 1 <= hours <= _MOST:
            raise HandgradError(f"--hours must be 1 or more, not {hours:g}")
        self.buy, self.rent = _by_machine("--buy", buy, machines), _by_machine("--rent", rent, machines)
        self.electricity, self.hours = electricity, hours

    def hourly_electricity(self, watts: float | None) -> float:
        return self.electricity * (watts or 0) / 1000

    def hourly(self, machine: str, watts: float | None) -> dict[str, float]:
        """What an hour costs if it is "bought", and if it is "rented"."""
        bought = (
            {"bought": self.buy[machine] / self.hours + self.hourly_electricity(watts)} if machine in self.buy else {}
        )
        return bought | ({"rented": self.rent[machine]} if machine in self.rent else {})

    def costs(self, workload: ComparedWorkload) -> Iterator[RunPrice]:
        for way, listed in (("bought", self.buy), ("rented", self.rent)):
            for entry in _priced(workload, listed):
                cost = times(entry.rate.inverse, self.hourly(entry.machine, entry.watts)[way] * _MILLION_IN_AN_HOUR)
                yield RunPrice(workload.name, workload.network, entry.machine, way, cost.value, (cost.low, cost.high))

    def _hours_to_pay(self, workload: ComparedWorkload) -> Iterator[tuple[str, str, Ratio]]:
        """hours = price ÷ (the rent for the work of one such hour − that hour's electricity), or ∞ if that is lost"""
        for bought, rented in itertools.product(_priced(workload, self.buy), _priced(workload, self.rent)):
            work = exactly(1) if bought is rented else over(bought.rate, rented.rate)
            rent, electricity = times(work, self.rent[rented.machine]), self.hourly_electricity(bought.watts)
            saved = Ratio(rent.value - electricity, rent.low - electricity, rent.high - electricity)
            yield bought.machine, rented.machine, times(saved.inverse, self.buy[bought.machine])

    def break_evens(self, workload: ComparedWorkload) -> Iterator[BreakEven]:
        for bought, rented, hours in self._hours_to_pay(workload):
            if hours.is_known:
                yield BreakEven(workload.name, bought, rented, hours.value, (hours.low, hours.high))
            elif hours.low == math.inf:
                yield BreakEven(workload.name, bought, rented, None, None)

    def without_power(self, machines: Iterable[str]) -> list[str]:
        names = dict.fromkeys(machines) if self.electricity else {}
        return [f"The power of {name} is unknown, so its cost leaves electricity out." for name in names]

    def warnings(self, workloads: Sequence[ComparedWorkload]) -> list[str]:
        unmetered = (entry.machine for each in workloads for entry in _priced(each, self.buy) if not entry.watts)
        return self.without_power(unmetered) + [
            f"In {each.name}: the rates are too uncertain to say when buying {bought} beats renting {rented}."
            for each in workloads
            for bought, rented, hours in self._hours_to_pay(each)
            if not hours.is_known and hours.low < math.inf
        ]


def _by_machine(flag: str, items: Sequence[str], machines: Sequence[StressedMachine]) -> dict[str, float]:
    prices = {}
    for item in items:
        name, _, text = item.rpartition("=")
        if not name or not re.fullmatch(r"[0-9]{0,15}\.?[0-9]{1,9}", text.strip()) or not 0 < float(text) <= _MOST:
            raise HandgradError(
                f"{flag} takes a machine and a price above 0, with no currency or comma, such as "
                f"{machines[0].name}=1499.50, not {item!r}"
            )
        named = [m.name for m in machines if m.name == name] or [m.name for m in machines if m.path == Path(name)]
        if not named:
            raise HandgradError(f"{flag} names {name!r}, and the machines are {', '.join(m.name for m in machines)}")
        if named[0] in prices:
            raise HandgradError(f"{flag} has two prices for {named[0]}")
        prices[named[0]] = float(text)
    return prices


def _priced(workload: ComparedWorkload, prices: dict[str, float]) -> list[MachineResult]:
    """The entries that have a price. A machine that failed its checks gets none, and nor does a noisy rate."""
    return [entry for entry in workload.entries if entry.passed and not entry.noisy and entry.machine in prices]
