"""Yes or no for each back end: a launch on the GPU that runs use, and if that fails, one on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from handgrad.backends import BackendInfo
from handgrad.bench.doctor import remedies
from handgrad.bench.doctor.launch import LaunchResult, launch
from handgrad.bench.doctor.machine import Machine
from handgrad.bench.doctor.prospects import prospect
from handgrad.bench.pool import Pool
from handgrad.system.words import Note

_WORKER_BYTES = 2**30  # a framework and its context, on the host and on the GPU alike


@dataclass(frozen=True)
class Answer:
    """`reason` and `remedy` say why it does not run, or why it runs on the CPU when it could use a GPU."""

    available: bool
    device: str | None  # where it gave the right result
    precisions: list[str]  # that it has on that device; the launch was in the first
    error: float | None
    reason: str
    remedy: str
    wrong_numbers: bool


def answer(info: BackendInfo, machine: Machine, launch_on: Callable[[str], LaunchResult]) -> Answer:
    gpu, advice, is_wrong = machine.gpu_in_use, ("", ""), False
    if "gpu" in info.devices and gpu is None:
        advice = remedies.no_gpu_offered(info, machine)
    elif "gpu" in info.devices and gpu is not None:
        if (on_gpu := launch_on("gpu")).outcome == "right":
            precisions = prospect(info, gpu.capability or 0).precisions or [info.precisions[0]]
            return Answer(True, "gpu", precisions, on_gpu.error, "", "", wrong_numbers=False)
        advice, is_wrong = remedies.failed_on_gpu(info, on_gpu, machine), on_gpu.outcome == "wrong"
    if "cpu" not in info.devices or info.interpreted_on_cpu:
        return Answer(False, None, [], None, *advice, is_wrong)
    if (on_cpu := launch_on("cpu")).outcome == "right":
        return Answer(True, "cpu", list(info.precisions), on_cpu.error, *advice, is_wrong)
    advice = advice if is_wrong else remedies.failed_on_cpu(info, on_cpu)
    return Answer(False, None, [], None, *advice, is_wrong or on_cpu.outcome == "wrong")


def _at_once(machine: Machine) -> int:
    """Returns how many launches can run side by side without taking each other's memory."""
    room, gpu = machine.host.free_bytes, machine.gpu_in_use
    if gpu and gpu.is_exclusive:
        return 1
    if gpu:
        room = min(room, gpu.free_bytes or gpu.memory_bytes or room)
    return max(1, min(machine.host.cores, room // _WORKER_BYTES))


def answer_all(backends: Sequence[BackendInfo], machine: Machine, timeout: float, on_answer: Note) -> dict[str, Answer]:
    def answer_one(info: BackendInfo) -> Answer:
        found = answer(info, machine, partial(launch, pool, info))
        on_answer(info.name)
        return found

    with Pool(timeout, _at_once(machine)) as pool:  # the last back ends of the table take longest, so they start first
        pending = {info.name: pool.submit(answer_one, info) for info in reversed(backends)}
        return {info.name: pending[info.name].result() for info in backends}
