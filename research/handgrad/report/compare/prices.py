"""What a million samples cost on a machine that is bought or rented, and when buying pays. Any one currency will do."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from handgrad.errors import HandgradError
from handgrad.report.compare.machines import ComparedWorkload, MachineResult, StressedMachine

_MILLION_IN_AN_HOUR = 1e6 / 3600  # samples a second
_MOST = 1e15


@dataclass(frozen=True)
class Prices:
    buy: dict[str, float]  # by machine
    rent: dict[str, float]  # for an hour
    electricity: float  # for a kWh; a rent includes it
    hours: float  # of work, over which a purchase is spread


@dataclass(frozen=True)
class RunPrice:
    workload: str
    network: str
    machine: str
    way: str  # "bought" or "rented"
    per_million_samples: float


@dataclass(frozen=True)
class BreakEven:
    workload: str
    bought: str
    rented: str
    hours: float | None  # of work on the bought machine; None if its electricity alone costs more than renting


def prices_of(
    machines: Sequence[StressedMachine], buy: Sequence[str], rent: Sequence[str], electricity: float, hours: float
) -> Prices:
    if not 0 <= electricity <= _MOST:
        raise HandgradError(f"--electricity must be a price of 0 or more, not {electricity:g}")
    if not 1 <= hours <= _MOST:
        raise HandgradError(f"--hours must be 1 or more, not {hours:g}")
    return Prices(_by_machine("--buy", buy, machines), _by_machine("--rent", rent, machines), electricity, hours)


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


def _hourly_electricity(entry: MachineResult, prices: Prices) -> float:
    return prices.electricity * (entry.watts or 0) / 1000


def _priced(workload: ComparedWorkload, prices: dict[str, float]) -> list[MachineResult]:
    """The entries that have a price. A machine that failed its checks gets none."""
    return [entry for entry in workload.entries if entry.passed and entry.machine in prices]


def costs(workloads: Sequence[ComparedWorkload], prices: Prices) -> list[RunPrice]:
    found = []
    for workload in workloads:
        for way, listed in (("bought", prices.buy), ("rented", prices.rent)):
            for entry in _priced(workload, listed):
                price = listed[entry.machine]
                hourly = price / prices.hours + _hourly_electricity(entry, prices) if way == "bought" else price
                cost = hourly * _MILLION_IN_AN_HOUR / entry.samples_per_second
                found.append(RunPrice(workload.name, workload.network, entry.machine, way, cost))
    return found


def break_evens(workloads: Sequence[ComparedWorkload], prices: Prices) -> list[BreakEven]:
    """hours = price ÷ (the rent for the work of one such hour − that hour's electricity)"""
    found = []
    for workload in workloads:
        for bought in _priced(workload, prices.buy):
            for rented in _priced(workload, prices.rent):
                rent = prices.rent[rented.machine] * bought.samples_per_second / rented.samples_per_second
                saved = rent - _hourly_electricity(bought, prices)
                hours = prices.buy[bought.machine] / saved if saved > 0 else None
                found.append(BreakEven(workload.name, bought.machine, rented.machine, hours))
    return found


def price_warnings(workloads: Sequence[ComparedWorkload], prices: Prices) -> list[str]:
    unmetered = (entry.machine for workload in workloads for entry in _priced(workload, prices.buy) if not entry.watts)
    names = dict.fromkeys(unmetered) if prices.electricity else {}
    return [f"The power of {name} is unknown, so its cost leaves electricity out." for name in names]
