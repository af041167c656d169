"""The places where workers run: the chosen GPUs, or shares of the CPU."""

import itertools
import os
import re
from dataclasses import dataclass

from handgrad.backends import backend_named, check_support, device_named
from handgrad.bench.stress.log import Device
from handgrad.errors import BackendUnavailableError, HandgradError, whole_number
from handgrad.system.hardware.gpu import bus_address, cuda_devices, describe_device, find_gpu, require_gpu
from handgrad.system.hardware.host import allowed_cores, cpu_name
from handgrad.system.hardware.sensors import Sensors, gpu_count
from handgrad.system.workers import job_environment

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_MOST_CPU_WORKERS = 256


@dataclass(frozen=True)
class Place:
    device: Device
    environment: dict[str, str]
    cores: list[int]
    sensors: Sensors


@dataclass(frozen=True)
class OfferedGpu:
    model: str
    address: str  # on the PCI bus
    selector: str  # the value of CUDA_VISIBLE_DEVICES that leaves it alone


def offered_gpus() -> list[OfferedGpu]:
    """They are in CUDA's order, which need not be nvidia-smi's."""
    devices = cuda_devices() if find_gpu() else []
    selectors = os.environ[_VISIBLE].split(",") if _VISIBLE in os.environ else map(str, itertools.count())
    return [
        OfferedGpu(describe_device(device).name, bus_address(device), selector)
        for device, selector in zip(devices, selectors, strict=False)
    ]


def choose_places(
    device: str | None, cards: str | None, workers: int | None, cores: int | None, backend: str | None
) -> list[Place]:
    """`cores` is how many all the workers have together."""
    allowed = allowed_cores()
    if cores is not None:
        if not hasattr(os, "sched_setaffinity"):
            raise HandgradError("--cores sets the CPU affinity, which this system does not have")
        allowed = allowed[: whole_number("--cores", cores, most=len(allowed))]
    info = backend_named(backend or "jax")
    wishes = {device and device_named(device), None if cards is None else "gpu", None if workers is None else "cpu"}
    if {"cpu", "gpu"} <= wishes:
        raise HandgradError("--cards chooses GPUs and --workers shares out the CPU, so they and --device must agree")
    only = info.devices[-1] if len(info.devices) == 1 or info.interpreted_on_cpu else None
    wish = "cpu" if "cpu" in wishes else "gpu" if "gpu" in wishes else only
    check_support(info, None, wish)
    if wish == "cpu" and info.interpreted_on_cpu:
        raise HandgradError(f"on the CPU, {info.name} is only interpreted, which is no load; use jax or cpp")
    if wish == "cpu" or (wish is None and not offered_gpus() and not _expected_gpus()):
        return _cpu_places(
            whole_number("--workers", 1 if workers is None else workers, most=_MOST_CPU_WORKERS), allowed
        )
    return _gpu_places(None if cards in (None, "all") else _numbers(cards or ""), allowed)


def _expected_gpus() -> int:
    """Counts the GPUs that nvidia-smi lists, unless the user has hidden some."""
    return 0 if _VISIBLE in os.environ else gpu_count() or 0


def _numbers(text: str) -> list[int]:
    if not re.fullmatch(r"\s*[0-9]{1,4}\s*(,\s*[0-9]{1,4}\s*)*", text):
        raise HandgradError(
            f"--cards takes nvidia-smi's numbers with commas between them, such as 0,2, or all, not {text!r}"
        )
    return sorted(set(map(int, text.split(","))))


def _gpu_places(chosen: list[int] | None, cores: list[int]) -> list[Place]:
    if not (gpus := offered_gpus()):
        require_gpu()
    places = {}
    gpus.sort(key=lambda gpu: gpu.address)  # NVML numbers them in this order, which matters if it does not answer
    for rank, gpu in enumerate(gpus):
        sensors = Sensors(gpu.address)
        number = rank if (known := sensors.number()) is None else known
        environment = job_environment(len(cores)) | {_VISIBLE: gpu.selector}
        places[number] = Place(
            Device(f"card {number}", gpu.model, True, sensors.settings()), environment, cores, sensors
        )
    offered = ", ".join(map(str, sorted(places)))
    if chosen is None and (lost := [number for number in range(_expected_gpus()) if number not in places]):
        raise BackendUnavailableError(
            f"the driver lists GPU {lost[0]}, and CUDA does not offer it; to load the rest, add "
            f"--cards {offered.replace(' ', '')}"
        )
    if absent := [number for number in chosen or [] if number not in places]:
        hidden = f", under {_VISIBLE}={os.environ[_VISIBLE]}" if _VISIBLE in os.environ else ""
        raise HandgradError(f"there is no GPU {absent[0]} to load; CUDA offers {offered}{hidden}")
    return [places[number] for number in chosen or sorted(places)]


def _cpu_places(workers: int, cores: list[int]) -> list[Place]:
    """Each worker has cores of its own, if there are enough."""
    places = []
    for number in range(workers):
        first, last = (len(cores) * k // workers for k in (number, number + 1))
        own = cores[first:last] if workers <= len(cores) else [cores[number % len(cores)]]
        device = Device(f"CPU worker {number}", cpu_name(), False)
        places.append(Place(device, job_environment(len(own), "cpu") | {_VISIBLE: ""}, own, Sensors(None)))
    return places
