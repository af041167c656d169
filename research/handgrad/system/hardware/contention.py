"""What other programs take of our cores and of our GPU. Ours are this process and all that it has started."""

import contextlib
import math
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import psutil

from handgrad.system.hardware.host import throttled_seconds
from handgrad.system.hardware.sensors import Sensors

_TICK_SECONDS = 0.01  # the system counts each core's idle time in these
_HARMLESS_CORES = 0.15  # times √cores: 0.21 of 2 cores, and 0.6 of 16, where one busy core holds up every barrier
_HARMLESS_GPU = 0.1  # a desktop takes a few percent
_CORES_TO_LAUNCH = 2  # that work on a GPU needs
_NVML_SECONDS = 1.0  # the longest period over which NVML averages
_MOST_SPINNING_SECONDS = 0.3  # Intel's OpenMP spins for 0.2


@dataclass(frozen=True)
class Contention:
    """A stored format. The amounts are means over `seconds`, and None where the system does not tell."""

    seconds: float
    cores: int  # that were watched
    programs: float | None = None  # how many of them other programs kept busy
    stolen: float = 0.0  # how many a hypervisor gave to other virtual machines
    throttled: float = 0.0  # how many a CPU quota kept paused
    gpu: float | None = None  # the share of the time in which other programs ran on the GPU

    def disturbs(self, device: str) -> bool:
        """Whether it is enough to change the timing of work on the "cpu" or the "gpu"."""
        needed = self.cores if device == "cpu" else min(self.cores, _CORES_TO_LAUNCH)
        lost = max(0, (self.programs or 0) - (self.cores - needed)) + self.stolen + self.throttled
        rounding = math.sqrt(self.cores) * _TICK_SECONDS / self.seconds
        on_gpu = device == "gpu" and (self.gpu or 0) > _HARMLESS_GPU
        return on_gpu or lost > _HARMLESS_CORES * math.sqrt(needed) + rounding


def overall(laps: Sequence[Contention]) -> Contention:
    """The mean of one or more laps, each weighted by its length."""

    def mean(name: str) -> float | None:
        known = [(getattr(lap, name), lap.seconds) for lap in laps if getattr(lap, name) is not None]
        return statistics.fmean(*zip(*known, strict=True)) if known else None

    seconds, cores = sum(lap.seconds for lap in laps), max(lap.cores for lap in laps)
    return Contention(seconds, cores, mean("programs"), mean("stolen") or 0.0, mean("throttled") or 0.0, mean("gpu"))


class _Counters(NamedTuple):
    """In seconds."""

    wall: float
    ours: float
    throttled: float
    by_core: list[tuple[float, float, float]]  # all that was counted, the idle part and the stolen part


class ContentionMeter:
    """Make it before our own work starts on the GPU. Without `sensors`, it watches only the cores."""

    def __init__(self, sensors: Sensors | None = None) -> None:
        self._sensors = sensors or Sensors(None)
        self._earlier_on_gpu = self._sensors.processes()
        self._our_ids: set[int] = set()  # NVML still lists a process for a moment after it has ended
        self.look_at_idle_gpu()
        self._last = self._count()

    def lap(self, cores: Sequence[int]) -> Contention:
        """What was taken since the last lap. `cores` must include all on which our own processes were busy."""
        before, self._last = self._last, (now := self._count())
        seconds = now.wall - before.wall
        rows = [(before.by_core[core], now.by_core[core]) for core in cores if core < len(now.by_core)]
        counted, idle, stolen = (sum(new[k] - old[k] for old, new in rows) / seconds for k in range(3))
        programs = max(0, len(cores) - idle - stolen - (now.ours - before.ours) / seconds)
        is_known = len(rows) == len(cores) and counted > len(cores) / 2  # a sandbox may show counters that stand still
        throttled = (now.throttled - before.throttled) / seconds
        return Contention(seconds, len(cores), programs if is_known else None, stolen, throttled, self._gpu(seconds))

    def await_rest(self) -> None:
        """Waits until our own threads sleep. Those of BLAS and OpenMP spin for a while after their work."""
        deadline, used = time.monotonic() + _MOST_SPINNING_SECONDS, self._our_seconds()
        while time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
            earlier, used = used, self._our_seconds()
            if used - earlier < _TICK_SECONDS / 4:
                return

    def look_at_idle_gpu(self) -> None:
        """Call it while we leave the GPU idle. Under WSL, NVML tells only the whole GPU's use, and this reads that."""
        deadline, self._idle_share = time.monotonic() + 1.2 * _NVML_SECONDS, None
        while self._sensors.utilisation_by_process(_NVML_SECONDS) is None:
            self._idle_share = self._sensors.read().utilisation
            if (self._idle_share or 0) <= _HARMLESS_GPU or time.monotonic() > deadline:
                return
            time.sleep(0.1)  # the reading may still be of our own work

    def _gpu(self, seconds: float) -> float | None:
        """In a container, NVML's process ids are the host's. Then only those that were there before us are others."""
        if (shares := self._sensors.utilisation_by_process(max(seconds, _NVML_SECONDS))) is None:
            return self._idle_share
        running = self._sensors.processes()
        others = running - self._our_ids if running & self._our_ids else self._earlier_on_gpu
        return min(1, sum(shares.get(pid, 0) for pid in others))

    def _count(self) -> _Counters:
        self._tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        self._our_ids.update(process.pid for process in self._tree)
        by_core = [
            (sum(times), times.idle + getattr(times, "iowait", 0), getattr(times, "steal", 0))
            for times in psutil.cpu_times(percpu=True)
        ]
        return _Counters(time.perf_counter(), self._our_seconds(), throttled_seconds(), by_core)

    def _our_seconds(self) -> float:
        return sum(map(processor_seconds, self._tree))


def processor_seconds(process: psutil.Process) -> float:
    """With its children that have ended. One that has itself ended is counted in its parent."""
    try:
        times = process.cpu_times()
    except psutil.Error:
        return 0
    own = times.user + times.system
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            own = time.clock_gettime(~process.pid << 3 | 2)  # clock_getcpuclockid's clock, which is not in ticks
    return own + times.children_user + times.children_system
