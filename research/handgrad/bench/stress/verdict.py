"""Names what holds a trial back, from its readings and its controls. It never looks at the workload's name.

The questions go from the outside in, and the first that is answered with yes decides:

1. Does the device go without data? Then the disk, the link or the CPU, whichever is at its limit.
2. Is the GPU slowed by heat, or by less power than it was built for?
3. Is the GPU idle while the host has no core to spare?
4. Otherwise, which of arithmetic, memory traffic and launches would alone take the largest share of a step?

No verdict is given on a rate or a control that other programs disturbed, or that has no narrow interval.

A GPU at its default power limit, with most of its clock, is doing what it was built to do: an H100 sits there under
any heavy 16-bit load. That goes into the evidence, and the verdict is what the power is spent on.
"""

from dataclasses import dataclass

from handgrad.bench.stress.log import CONTROLS, Controls, Trial
from handgrad.bench.stress.rates import exactly, over, times
from handgrad.bench.timing.noise import Ratio
from handgrad.system.hardware.sensors import HEAT, POWER_BRAKE, POWER_CAP, SLOWDOWN
from handgrad.system.words import figure

_STARVED = 0.2  # of the time, or of the rate on data that is already there
SATURATED = 0.85  # of the link's rate, or of the cores
_FROM_DISK = 0.1  # of the bytes that are consumed
_OFTEN, _MOSTLY = 0.25, 0.5  # of the readings
_HOT_CELSIUS = 85
_LOWERED_LIMIT = 0.95  # of the default
_SLOWED_CLOCK, _CRAWLING_CLOCK = 0.9, 0.6  # of the most
IDLE_BELOW = 0.8  # utilisation
_EXPLAINS, _TOO_LITTLE = 0.5, 0.1  # of a step
_NEED_NO_CONTROL = ("disk", "heat", "power")  # the counters and the sensors show these

TITLES = {  # on a GPU, and on the CPU
    "arithmetic": ("GPU arithmetic", "CPU arithmetic"),
    "memory": ("GPU memory", "main memory"),
    "launches": ("launches", "launches"),
    "pcie": ("PCIe", "PCIe"),
    "cpu": ("the CPU", "the CPU, in the loader"),
    "disk": ("the disk", "the disk"),
    "heat": ("heat", "heat"),
    "power": ("the power limit", "the power limit"),
    "unknown": ("unknown", "unknown"),
}


@dataclass(frozen=True)
class Verdict:
    bottleneck: str  # a key of TITLES
    title: str
    evidence: list[str]
    noisy: bool = False  # then the bottleneck is unknown, and the trial's samples and controls say why


def verdict_of(trial: Trial) -> Verdict:
    if not trial.setup or not trial.rate:
        return Verdict("unknown", "unknown", ["No work was done."])
    name, evidence = _Diagnosis(trial).bottleneck()
    if not trial.estimate.is_known or (noisy_controls(trial) and name not in _NEED_NO_CONTROL):
        return Verdict("unknown", "no verdict", [], noisy=True)
    if trial.controls is None:
        evidence.append("The control experiments did not run.")
    return Verdict(name, TITLES[name][not trial.device.is_card], evidence)


def noisy_controls(trial: Trial) -> list[str]:
    estimates = {name: trial.controls.estimate(name) for name in CONTROLS} if trial.controls else {}
    return [name for name, found in estimates.items() if found and not found.is_known]


def wanted_controls(trial: Trial) -> list[str]:
    """The empty step has to be compiled, so it is wanted only if the controls so far do not explain the rate."""
    found, wanted = _Diagnosis(trial), ["flops_per_second", "bytes_per_second"]
    if found.setup.streams:
        wanted += ["fed_rate", "loader_rate", *["bus_bytes_per_second"] * trial.device.is_card]
    return wanted if found.is_starved() or found.largest_share >= _EXPLAINS else [*wanted, "empty_step_seconds"]


def pcie_link(trial: Trial) -> str:
    """The best that was seen under load, and the best that the slot allows if that is more."""
    seen = tuple(max(trial.readings(name), default=0) for name in ("pcie_generation", "pcie_lanes"))
    most = trial.device.settings.most_pcie_generation or 0, trial.device.settings.most_pcie_lanes or 0
    if not all(seen):
        return "unknown"
    is_below = all(most) and (seen[0] < most[0] or seen[1] < most[1])
    return "gen {} ×{}".format(*seen) + " of gen {} ×{}".format(*most) * is_below


def _share(words: str, share: Ratio) -> list[str]:
    """The sentence with the share in its gap and the interval at its end, or none if the noise swallows the share."""
    value, low, high = (f"{each:.0%}" for each in (share.value, share.low, share.high))
    return [words.format(value) + f" ({low[:-1]}–{high})" * (low != high) + "."] * share.is_known


class Clock:
    """How fast a GPU ran in a trial, and what the driver says slowed it."""

    def __init__(self, trial: Trial) -> None:
        self.trial, self.throttles = trial, trial.throttles or {}
        settings, clock = trial.device.settings, trial.median("clock_mhz")
        self.share = clock / settings.most_clock_mhz if clock and settings.most_clock_mhz else None
        limit, default = settings.power_limit_watts, settings.default_power_limit_watts
        self.has_lowered_limit = bool(limit and default and limit < _LOWERED_LIMIT * default)

    def throttle(self) -> str | None:
        """Returns "heat" or "power", if that held the GPU back."""
        often = {name for name, share in self.throttles.items() if share >= _OFTEN}
        if (self.share or 0) >= _SLOWED_CLOCK:
            return None
        is_hot = (self.trial.median("celsius") or 0) >= _HOT_CELSIUS
        if HEAT in often or (SLOWDOWN in often and POWER_BRAKE not in often and is_hot):
            return "heat"
        is_capped = self.throttles.get(POWER_CAP, 0) >= _MOSTLY
        is_short_of_power = is_capped and (self.has_lowered_limit or (self.share or 1) < _CRAWLING_CLOCK)
        return "power" if is_short_of_power or often & {POWER_BRAKE, SLOWDOWN} else None

    def evidence(self) -> list[str]:
        settings, throttles = self.trial.device.settings, self.throttles
        found = [
            f"The driver gave “{name}” as a limit on the clock in {share:.0%} of the readings."
            for name, share in throttles.items()
        ]
        if found and self.share:
            found.append(f"The clock was {self.trial.median('clock_mhz'):,.0f} MHz, {self.share:.0%} of its maximum.")
        if throttles.keys() & {HEAT, SLOWDOWN} and (celsius := self.trial.peak("celsius")):
            found.append(f"The GPU reached {celsius:.0f} °C.")
        if POWER_CAP in throttles and settings.power_limit_watts and settings.default_power_limit_watts:
            lowered = f"below its default of {settings.default_power_limit_watts:,.0f} W"
            remark = lowered if self.has_lowered_limit else "which has not been lowered"
            found.append(f"Its power limit is {settings.power_limit_watts:,.0f} W, {remark}.")
        return found


class _Diagnosis:
    """The figures of a trial that was set up, the questions that are asked of them, and the evidence."""

    def __init__(self, trial: Trial) -> None:
        assert trial.setup
        self.trial, self.setup, self.rate = trial, trial.setup, trial.rate
        self.estimate, controls = trial.estimate, trial.controls or Controls(trial.workload, trial.device.name)
        estimates = {name: controls.estimate(name) for name in CONTROLS}
        self.controls = {name: found for name, found in estimates.items() if found and found.is_known}
        self.consumed = self.rate * self.setup.row_bytes  # the bytes of data that training used in a second
        self.waited = trial.per_second("waited") or 0
        self.has_no_spare_core = (trial.median("cores_busy") or 0) >= SATURATED
        self.clock = Clock(trial)

        self.alone: dict[str, Ratio] = {}  # the seconds of a step that each would take at the rate of its control
        if flops := self.controls.get("flops_per_second"):
            self.alone["arithmetic"] = over(exactly(self.setup.step_flops), flops)
        if traffic := self.controls.get("bytes_per_second"):
            self.alone["memory"] = over(exactly(self.setup.step_bytes), traffic)
        if empty := self.controls.get("empty_step_seconds"):
            self.alone["launches"] = empty
        self.shares = {name: seconds.value * self.rate / self.setup.batch for name, seconds in self.alone.items()}
        self.largest_share = max(self.shares.values(), default=0)

    def bottleneck(self) -> tuple[str, list[str]]:
        """Returns a key of TITLES, and the evidence."""
        if self.is_starved():
            return self._input_limit(), [*self._starving(), *self._of_input(), *self._of_cores()]
        if throttle := self.clock.throttle():
            return throttle, [*self.clock.evidence(), *self._of_step()]
        if self._lacks_cores():
            return "cpu", [*self._of_cores(), *self._of_utilisation(), *self._of_step()]
        evidence = [*self._of_step(), *self._of_utilisation(), *self._starving(), *self.clock.evidence()]
        if self.shares and self.largest_share < _EXPLAINS:
            evidence.append("No single cause explains half of a step's time, so this verdict is weak.")
        if self.largest_share < _TOO_LITTLE:
            return "unknown", evidence
        name = max(self.shares, key=self.shares.__getitem__)
        if tied := [other for other in self.alone if other != name and self.alone[other].high > self.alone[name].low]:
            return "unknown", [*evidence, f"The shares of {name} and {tied[0]} cannot be told apart."]
        return name, evidence

    def _figure(self, control: str) -> float | None:
        return found.value if (found := self.controls.get(control)) else None

    # The questions

    def is_starved(self) -> bool:
        """A thread with no core is late to notice a wait. A short control alone may be faster just for being cooler."""
        is_slowed = (fed := self.controls.get("fed_rate")) is not None and self.estimate.high <= (
            1 - _STARVED
        ) * fed.low
        return self.waited >= _STARVED or (is_slowed and (self.waited >= _STARVED / 10 or self.has_no_spare_core))

    def _input_limit(self) -> str:
        bus, loader = self._figure("bus_bytes_per_second"), self._figure("loader_rate")
        bus_share = self.consumed / bus if bus else 0
        if bus_share >= SATURATED:
            return "pcie"
        if (self.trial.per_second("disk_bytes") or 0) >= _FROM_DISK * self.consumed and not self.has_no_spare_core:
            return "disk"
        if loader and bus_share >= max(_EXPLAINS, self.rate / loader):
            return "pcie"
        return "cpu" if loader or self.has_no_spare_core else "unknown"

    def _lacks_cores(self) -> bool:
        """Busy cores alone prove nothing, since a thread may spin while it waits for the GPU."""
        shares, utilisation = self.shares, self.trial.median("utilisation")
        is_explained = max(shares.get("arithmetic", 0), shares.get("memory", 0)) >= _EXPLAINS
        return utilisation is not None and utilisation < IDLE_BELOW and self.has_no_spare_core and not is_explained

    # The evidence

    def _starving(self) -> list[str]:
        if not self.setup.streams:
            return []
        found = [f"The device waited for data {self.waited:.0%} of the time."]
        if (fed := self.controls.get("fed_rate")) and (gain := over(fed, self.estimate)).is_known:
            pace = f"{figure(gain.value)} times as fast" if gain.has_winner else "about as fast"
            found.append(
                f"With its data already on the device, training runs {pace} ({figure(gain.low)}–{figure(gain.high)})."
            )
        return found

    def _of_input(self) -> list[str]:
        consumed, found = self.consumed, []
        if bus := self.controls.get("bus_bytes_per_second"):
            bare = f"the {figure(bus.value / 1e9)} GB/s that a plain copy reaches"
            carried = over(times(self.estimate, self.setup.row_bytes), bus)
            found += _share(f"PCIe carried {figure(consumed / 1e9)} GB/s, which is {{}} of {bare}", carried)
        if loader := self.controls.get("loader_rate"):
            words = f"Training used {{}} of the {figure(loader.value)} samples/s that the loader can gather"
            found += _share(words, over(self.estimate, loader))
        if (disk := self.trial.per_second("disk_bytes")) is not None:
            used, read = figure(consumed / 1e6), figure(disk / 1e6)
            found.append(f"Training used {used} MB/s of data, and {read} MB/s were read from the disk.")
        return found if (link := pcie_link(self.trial)) == "unknown" else [*found, f"The PCIe link is {link}."]

    def _of_cores(self) -> list[str]:
        busy = self.trial.median("cores_busy")
        shared = "" if busy is None else f", and the workers' cores were {busy:.0%} busy"
        return [f"The worker used {self.trial.per_second('cpu_seconds') or 0:.1f} cores{shared}."]

    def _of_step(self) -> list[str]:
        shares, step = self.shares, self.setup.batch / self.rate
        flops, traffic = self.trial.flops_per_second / 1e12, self.setup.step_bytes / step / 1e9
        words = {
            "arithmetic": f"It computes {figure(flops)} TFLOP/s, which is {{}} of the rate of a large matmul",
            "memory": f"It moves at least {figure(traffic)} GB/s, which is {{}} of the rate of a large copy",
            "launches": f"A step takes {figure(step * 1e6)} µs, and its launches alone take {{}} of that time",
        }
        seconds = times(self.estimate.inverse, self.setup.batch)
        names = sorted(shares, key=shares.__getitem__, reverse=True)
        return [sentence for name in names for sentence in _share(words[name], over(self.alone[name], seconds))]

    def _of_utilisation(self) -> list[str]:
        kernels, memory = self.trial.median("utilisation"), self.trial.median("memory_utilisation")
        if kernels is None or memory is None:
            return []
        return [f"Kernels ran {kernels:.0%} of the time, and the memory was in use {memory:.0%} of it."]
