"""Watches what other programs take of the workers' cores and GPUs, stretch by stretch."""

import time
from collections.abc import Sequence
from dataclasses import replace

from handgrad.bench.stress.devices import Place
from handgrad.bench.stress.verdict import SATURATED
from handgrad.system.hardware.contention import Contention, ContentionMeter, overall


class Watch:
    """Make it before the workers start. Each GPU has a meter, and the CPU's workers share one."""

    def __init__(self, places: Sequence[Place]) -> None:
        self._cores = sorted({core for place in places for core in place.cores})
        self._meters = {key: ContentionMeter(place.sensors) for key, place in {_key(p): p for p in places}.items()}
        self._laps: dict[str, list[tuple[float, Contention]]] = {}  # each with the time of its end

    def restart(self) -> None:
        """Call it just before work that is timed."""
        for meter in self._meters.values():
            meter.lap(self._cores)
        self._laps = {key: [] for key in self._meters}

    def during(self, place: Place, seconds: float) -> Contention:
        """What was taken in the last `seconds`. Workers that report together share a lap: a short one is rough."""
        laps, now = self._laps[_key(place)], time.monotonic()
        if not laps or now - laps[-1][0] > seconds / 4:
            laps.append((now, self._meters[_key(place)].lap(self._cores)))
        return overall([lap for end, lap in laps if end > now - seconds * 3 / 4])


def _key(place: Place) -> str:
    return place.device.name if place.device.is_card else "CPU"


def disturbs(contention: Contention, is_card: bool, cores_busy: float | None) -> bool:
    """A CPU quota is the machine's own limit, and no noise. A GPU's loader may need every core, if none is idle."""
    others = replace(contention, throttled=0)
    has_spare_cores = is_card and (cores_busy or 0) < SATURATED
    return (is_card and others.disturbs("gpu")) or (not has_spare_cores and others.disturbs("cpu"))
