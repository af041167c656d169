"""A GPU's sensors and settings, through NVML. It only reads, and gives None for what a GPU or a driver does not tell.

Any call may fail: as not supported (power on many older GeForce GPUs, utilisation under MIG), as not found (a driver
older than the call), or because the GPU has fallen off the bus.
"""

import contextlib
import statistics
import time
from dataclasses import dataclass
from typing import Annotated, Any

import pynvml
from pydantic import Field

from handgrad.system.validation import Amount, Count

POWER_CAP, POWER_BRAKE, HEAT, SLOWDOWN = "power cap", "power brake", "heat", "hardware slowdown"
# The bits of nvmlClocksEventReasons. Bit 0 says that the GPU is idle, which holds nothing back.
_THROTTLES = {
    0x002: "clock setting",
    0x004: POWER_CAP,
    0x008: SLOWDOWN,  # by heat or by the power supply; newer drivers also set the bit that says which
    0x010: "sync boost",
    0x020: HEAT,
    0x040: HEAT,
    0x080: POWER_BRAKE,
    0x100: "display clock",
    0x200: "board limit",
    0x400: "reliability",
}


@dataclass(frozen=True)
class SensorReading:
    """A stored format. Utilisation is over the last 1/6 to 1 s, and from Ampere on, power is mostly a mean over 1 s."""

    utilisation: Amount | None = None  # the share of the time in which any kernel ran
    memory_utilisation: Amount | None = None  # and in which the memory was read or written
    used_bytes: Count | None = None
    celsius: Annotated[float, Field(ge=-1e30, le=1e30)] | None = None
    watts: Amount | None = None
    clock_mhz: Amount | None = None
    memory_clock_mhz: Amount | None = None
    throttles: list[str] | None = None
    pcie_generation: Count | None = None  # an idle GPU lowers its link
    pcie_lanes: Count | None = None


@dataclass(frozen=True)
class GpuSettings:
    """A stored format."""

    power_limit_watts: Amount | None = None
    default_power_limit_watts: Amount | None = None
    most_clock_mhz: Amount | None = None
    most_pcie_generation: Count | None = None  # that the GPU and its slot allow together
    most_pcie_lanes: Count | None = None


def _ask(names: str, *args: Any) -> Any:
    """The answer of the first of these calls that gives one. CUDA 14 drops old names, and old drivers lack new ones."""
    for name in names.split():
        if function := getattr(pynvml, f"nvmlDevice{name}", None):
            with contextlib.suppress(pynvml.NVMLError):
                return function(*args)
    return None


def _throttles(bits: int | None) -> list[str] | None:
    return None if bits is None else list(dict.fromkeys(name for bit, name in _THROTTLES.items() if bits & bit))


def gpu_count() -> int | None:
    """The number of GPUs that nvidia-smi lists, whatever CUDA_VISIBLE_DEVICES says."""
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
    return _ask("GetCount")


class Sensors:
    """The sensors of the GPU at a PCI address. With no address, as for a CPU, every reading is unknown."""

    def __init__(self, address: str | None) -> None:
        self._handle = _ask("GetHandleByPciBusId", address.encode()) if address and gpu_count() else None

    def _get(self, names: str, *args: Any) -> Any:
        return None if self._handle is None else _ask(names, self._handle, *args)

    def _watts(self, name: str) -> float | None:
        return (milliwatts := self._get(name)) and milliwatts / 1000

    def number(self) -> int | None:
        """The GPU's index in nvidia-smi."""
        return self._get("GetIndex")

    def _running(self) -> list[Any]:
        lists = (self._get(f"Get{kind}RunningProcesses_v3") or [] for kind in ("Compute", "Graphics"))
        return [process for processes in lists for process in processes]

    def processes(self) -> set[int]:
        """The ids of the processes that compute or draw on the GPU."""
        return {process.pid for process in self._running()}

    def memory_by_process(self) -> dict[int, int]:
        """Bytes, by process id. Under WSL, the driver does not tell them."""
        return {each.pid: each.usedGpuMemory for each in self._running() if each.usedGpuMemory is not None}

    def utilisation_by_process(self, seconds: float) -> dict[int, float] | None:
        """By process id, the share of the last `seconds` in which its kernels ran. An idle process is left out."""
        if self._handle is None:
            return None
        try:
            samples = pynvml.nvmlDeviceGetProcessUtilization(self._handle, int(1e6 * (time.time() - seconds)))
        except pynvml.NVMLError as error:
            return {} if error.value in (pynvml.NVML_SUCCESS, pynvml.NVML_ERROR_NOT_FOUND) else None
        pids = {sample.pid for sample in samples}
        return {pid: statistics.fmean(each.smUtil for each in samples if each.pid == pid) / 100 for pid in pids}

    def settings(self) -> GpuSettings:
        return GpuSettings(
            power_limit_watts=self._watts("GetEnforcedPowerLimit"),
            default_power_limit_watts=self._watts("GetPowerManagementDefaultLimit"),
            most_clock_mhz=self._get("GetMaxClockInfo", pynvml.NVML_CLOCK_SM),
            most_pcie_generation=self._get("GetMaxPcieLinkGeneration"),
            most_pcie_lanes=self._get("GetMaxPcieLinkWidth"),
        )

    def read(self) -> SensorReading:
        percents, memory = self._get("GetUtilizationRates"), self._get("GetMemoryInfo")
        return SensorReading(
            utilisation=percents and percents.gpu / 100,
            memory_utilisation=percents and percents.memory / 100,
            used_bytes=memory and memory.used,
            celsius=self._get("GetTemperatureV GetTemperature", pynvml.NVML_TEMPERATURE_GPU),
            watts=self._watts("GetPowerUsage"),
            clock_mhz=self._get("GetClockInfo", pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=self._get("GetClockInfo", pynvml.NVML_CLOCK_MEM),
            throttles=_throttles(self._get("GetCurrentClocksEventReasons GetCurrentClocksThrottleReasons")),
            pcie_generation=self._get("GetCurrPcieLinkGeneration"),
            pcie_lanes=self._get("GetCurrPcieLinkWidth"),
        )
