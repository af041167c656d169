"""Names what holds a trial back, from its readings and its controls. It never looks at the workload's name.

The questions go from the outside in, and the first that is answered with yes decides:

1. Does the device go without data? Then the disk, the link or the CPU, whichever is at its limit.
2. Is the GPU slowed by heat, or by less power than it was built for?
3. Is the GPU idle while the host has no core to spare?
4. Otherwise, which of arithmetic, memory traffic and launches would alone take the largest share of a step?

A GPU at its default power limit, with most of its clock, is doing what it was built to do: an H100 sits there under
any heavy 16-bit load. That goes into the evidence, and the verdict is what the power is spent on.
"""

from dataclasses import dataclass

from handgrad.bench.stress.log import Trial
from handgrad.system.hardware.sensors import HEAT, POWER_BRAKE, POWER_CAP, SLOWDOWN
from handgrad.system.words import figure

_STARVED = 0.2  # of the time, or of the rate on data that is already there
_SATURATED = 0.85  # of the link's rate, or of the cores
_FROM_DISK = 0.1  # of the bytes that are consumed
_OFTEN, _MOSTLY = 0.25, 0.5  # of the readings
_HOT_CELSIUS = 85
_LOWERED_LIMIT = 0.95  # of the default
_SLOWED_CLOCK, _CRAWLING_CLOCK = 0.9, 0.6  # of the most
_IDLE_BELOW = 0.8  # utilisation
_EXPLAINS, _TOO_LITTLE = 0.5, 0.1  # of a step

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


def verdict_of(trial: Trial) -> Verdict:
    if not trial.setup or not trial.rate:
        return Verdict("unknown", "unknown", ["No work was done."])
    if _is_starved(trial):
        name, evidence = _input_limit(trial), [*_starving(trial), *_of_input(trial), *_of_cores(trial)]
    elif throttle := _throttle(trial):
        name, evidence = throttle, [*_of_clock(trial), *_of_step(trial)]
    elif _lacks_cores(trial):
        name, evidence = "cpu", [*_of_cores(trial), *_of_utilisation(trial), *_of_step(trial)]
    else:
        shares = step_shares(trial)
        name = max(shares, key=shares.__getitem__) if max(shares.values(), default=0) >= _TOO_LITTLE else "unknown"
        evidence = [*_of_step(trial), *_of_utilisation(trial), *_starving(trial), *_of_clock(trial)]
        if shares and max(shares.values()) < _EXPLAINS:
            evidence.append("No single cause explains half of a step's time, so this verdict is weak.")
    if trial.controls is None:
        evidence.append("The control experiments did not run.")
    return Verdict(name, TITLES[name][not trial.device.is_card], evidence)


def wanted_controls(trial: Trial) -> list[str]:
    """The empty step has to be compiled, so it is wanted only if the controls so far do not explain the rate."""
    wanted = ["flops_per_second", "bytes_per_second"]
    if trial.setup and trial.setup.streams:
        wanted += ["fed_rate", "loader_rate", *["bus_bytes_per_second"] * trial.device.is_card]
    is_explained = _is_starved(trial) or max(step_shares(trial).values(), default=0) >= _EXPLAINS
    return wanted if is_explained else [*wanted, "empty_step_seconds"]


def _control(trial: Trial, name: str) -> float | None:
    return getattr(trial.controls, name, None)


def step_shares(trial: Trial) -> dict[str, float]:
    """The share of a step that each would take alone, at the rate of its control."""
    steps = trial.rate / trial.setup.batch if trial.setup else 0
    shares = {}
    if trial.setup and (flops := _control(trial, "flops_per_second")):
        shares["arithmetic"] = steps * trial.setup.step_flops / flops
    if trial.setup and (traffic := _control(trial, "bytes_per_second")):
        shares["memory"] = steps * trial.setup.step_bytes / traffic
    if empty := _control(trial, "empty_step_seconds"):
        shares["launches"] = steps * empty
    return shares


# The questions


def _is_starved(trial: Trial) -> bool:
    """A thread with no core is late to notice a wait. A short control alone may be faster just for being cooler."""
    fed, waited = _control(trial, "fed_rate"), trial.per_second("waited") or 0
    is_slowed = fed is not None and 1 - trial.rate / fed >= _STARVED
    return waited >= _STARVED or (is_slowed and (waited >= _STARVED / 10 or _has_no_core_to_spare(trial)))


def _consumed(trial: Trial) -> float:
    """Returns the bytes of data that training used in a second."""
    return trial.rate * trial.setup.row_bytes if trial.setup else 0


def _has_no_core_to_spare(trial: Trial) -> bool:
    return (trial.median("cores_busy") or 0) >= _SATURATED


def _input_limit(trial: Trial) -> str:
    bus, loader = _control(trial, "bus_bytes_per_second"), _control(trial, "loader_rate")
    bus_share = _consumed(trial) / bus if bus else 0
    if bus_share >= _SATURATED:
        return "pcie"
    if (trial.per_second("disk_bytes") or 0) >= _FROM_DISK * _consumed(trial) and not _has_no_core_to_spare(trial):
        return "disk"
    if loader and bus_share >= max(_EXPLAINS, trial.rate / loader):
        return "pcie"
    return "cpu" if loader or _has_no_core_to_spare(trial) else "unknown"


def _clock_share(trial: Trial) -> float | None:
    clock, most = trial.median("clock_mhz"), trial.device.settings.most_clock_mhz
    return clock / most if clock and most else None


def _has_lowered_limit(trial: Trial) -> bool:
    limit, default = trial.device.settings.power_limit_watts, trial.device.settings.default_power_limit_watts
    return bool(limit and default and limit < _LOWERED_LIMIT * default)


def _throttle(trial: Trial) -> str | None:
    often = {name for name, share in (trial.throttles or {}).items() if share >= _OFTEN}
    clock = _clock_share(trial)
    if clock is not None and clock >= _SLOWED_CLOCK:
        return None
    if HEAT in often or (
        SLOWDOWN in often and POWER_BRAKE not in often and (trial.median("celsius") or 0) >= _HOT_CELSIUS
    ):
        return "heat"
    is_capped = (trial.throttles or {}).get(POWER_CAP, 0) >= _MOSTLY
    if often & {POWER_BRAKE, SLOWDOWN} or (is_capped and (_has_lowered_limit(trial) or (clock or 1) < _CRAWLING_CLOCK)):
        return "power"
    return None


def _lacks_cores(trial: Trial) -> bool:
    """Busy cores alone prove nothing, since a thread may spin while it waits for the GPU."""
    shares, utilisation = step_shares(trial), trial.median("utilisation")
    is_explained = max(shares.get("arithmetic", 0), shares.get("memory", 0)) >= _EXPLAINS
    return utilisation is not None and utilisation < _IDLE_BELOW and _has_no_core_to_spare(trial) and not is_explained


# The evidence


def _starving(trial: Trial) -> list[str]:
    if not (trial.setup and trial.setup.streams):
        return []
    found = [f"The device waited for data {trial.per_second('waited') or 0:.0%} of the time."]
    if fed := _control(trial, "fed_rate"):
        found.append(f"With its data already on the device, training runs {figure(fed / trial.rate)} times as fast.")
    return found


def _of_input(trial: Trial) -> list[str]:
    consumed, found = _consumed(trial), []
    if bus := _control(trial, "bus_bytes_per_second"):
        bare = f"the {figure(bus / 1e9)} GB/s that a plain copy reaches"
        found.append(f"PCIe carried {figure(consumed / 1e9)} GB/s, which is {consumed / bus:.0%} of {bare}.")
    if loader := _control(trial, "loader_rate"):
        found.append(
            f"Training used {trial.rate / loader:.0%} of the {figure(loader)} samples/s that the loader can gather."
        )
    if (disk := trial.per_second("disk_bytes")) is not None:
        used, read = figure(consumed / 1e6), figure(disk / 1e6)
        found.append(f"Training used {used} MB/s of data, and {read} MB/s were read from the disk.")
    return found if (link := pcie_link(trial)) == "unknown" else [*found, f"The PCIe link is {link}."]


def pcie_link(trial: Trial) -> str:
    """The best that was seen under load, and the best that the slot allows if that is more."""
    seen = tuple(max(trial.readings(name), default=0) for name in ("pcie_generation", "pcie_lanes"))
    most = trial.device.settings.most_pcie_generation or 0, trial.device.settings.most_pcie_lanes or 0
    if not all(seen):
        return "unknown"
    is_below = all(most) and (seen[0] < most[0] or seen[1] < most[1])
    return "gen {} ×{}".format(*seen) + " of gen {} ×{}".format(*most) * is_below


def _of_cores(trial: Trial) -> list[str]:
    busy = trial.median("cores_busy")
    shared = "" if busy is None else f", and the workers' cores were {busy:.0%} busy"
    return [f"The worker used {trial.per_second('cpu_seconds') or 0:.1f} cores{shared}."]


def _of_step(trial: Trial) -> list[str]:
    assert trial.setup
    shares, step = step_shares(trial), trial.setup.batch / trial.rate
    flops, traffic = trial.flops_per_second / 1e12, trial.setup.step_bytes / step / 1e9
    words = {
        "arithmetic": f"It computes {figure(flops)} TFLOP/s, which is {{:.0%}} of the rate of a large matmul.",
        "memory": f"It moves at least {figure(traffic)} GB/s, which is {{:.0%}} of the rate of a large copy.",
        "launches": f"A step takes {figure(step * 1e6)} µs, and its launches alone take {{:.0%}} of that time.",
    }
    return [words[name].format(shares[name]) for name in sorted(shares, key=shares.__getitem__, reverse=True)]


def _of_utilisation(trial: Trial) -> list[str]:
    kernels, memory = trial.median("utilisation"), trial.median("memory_utilisation")
    if kernels is None or memory is None:
        return []
    return [f"Kernels ran {kernels:.0%} of the time, and the memory was in use {memory:.0%} of it."]


def _of_clock(trial: Trial) -> list[str]:
    settings, throttles = trial.device.settings, trial.throttles or {}
    found = [
        f"The driver gave “{name}” as a limit on the clock in {share:.0%} of the readings."
        for name, share in throttles.items()
    ]
    if found and (share := _clock_share(trial)):
        found.append(f"The clock was {trial.median('clock_mhz'):,.0f} MHz, {share:.0%} of its maximum.")
    if throttles.keys() & {HEAT, SLOWDOWN} and (celsius := trial.readings("celsius")):
        found.append(f"The GPU reached {max(celsius):.0f} °C.")
    if POWER_CAP in throttles and settings.power_limit_watts and settings.default_power_limit_watts:
        default = (
            f"below its default of {settings.default_power_limit_watts:,.0f} W"
            if _has_lowered_limit(trial)
            else "which has not been lowered"
        )
        found.append(f"Its power limit is {settings.power_limit_watts:,.0f} W, {default}.")
    return found
