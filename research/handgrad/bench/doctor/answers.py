"""Yes or no for each back end, with the reason and the remedy for a no.

An answer goes by a launch on the GPU that runs use, and if that fails, by one on the CPU. A launch is one tiny step in
a process of its own, checked against float64.
"""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from handgrad.backends import BackendInfo
from handgrad.bench.check.run import compare
from handgrad.bench.check.schedule import SIZES, Comparison, Runner, Subject
from handgrad.bench.doctor.machine import Machine
from handgrad.bench.doctor.prospects import Prospect, prospect, uses_torch
from handgrad.bench.pool import Pool, outcome
from handgrad.model.networks import network
from handgrad.system.hardware.builds import ASK_DOCTOR, CUDA_13, NVCC_12, why_unserved
from handgrad.system.hardware.gpu import software_remedy
from handgrad.system.hardware.inventory import fault_in
from handgrad.system.words import Note
from handgrad.system.workers import job_environment

_VARIANT = 7  # it has matmuls both ways, and an activation
_WORKER_BYTES = 2**30  # a framework and its context, on the host and on the GPU alike
_ON_NVCC = ("wmma", "cublas")
_NVCC_13 = "install the CUDA 13 toolkit, or run pip install '.[nvcc]' in handgrad's folder; NVCC chooses among several"


@dataclass(frozen=True)
class LaunchResult:
    outcome: Literal["right", "wrong", "refused", "broken", "hung"]
    reason: str = ""
    advice: str = ""  # the back end's own, if it refused
    error: float | None = None


def _launch(pool: Pool, info: BackendInfo, device: str) -> LaunchResult:
    batch, n, m = SIZES["small"]
    subject = Subject(str(_VARIANT), "small", network(_VARIANT, n, m), batch)
    comparison = Comparison(subject, Runner(info.name, device, info.precisions[0]), against="numpy")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}  # a CUDA build may start the GPU unasked
    environment = job_environment(threads=1, device=device) | hidden
    with pool.worker(environment) as worker:
        fields = outcome(compare, worker, comparison)
    reason, error = fields.get("reason", ""), fields.get("error")
    if fields["status"] == "ok":
        return LaunchResult("right", error=error)
    if "tensor" in fields:
        return LaunchResult("wrong", f"it gave wrong numbers: {reason}", error=error)
    if fields["status"] == "skipped":  # by custom, the message is "cause; remedy"
        cause, _, advice = re.sub(r"^\S+ cannot run[^:]*: ", "", reason).rpartition("; ")
        return LaunchResult("refused", cause, advice) if cause else LaunchResult("refused", advice)
    return LaunchResult("hung" if fields["status"] == "timeout" else "broken", reason)


@dataclass(frozen=True)
class Answer(Prospect):
    """`device` is where it gave the right result, in the first of its `precisions` there.

    `reason` and `remedy` say why it does not run, or why it runs on the CPU when it could use a GPU.
    """

    error: float | None = None
    wrong_numbers: bool = False


def answer(info: BackendInfo, machine: Machine, launch_on: Callable[[str], LaunchResult]) -> Answer:
    gpu, advice, is_wrong = machine.gpu_in_use, ("", ""), False
    if "gpu" in info.devices and gpu is None:
        advice = _no_gpu_offered(info, machine)
    elif "gpu" in info.devices and gpu is not None:
        if (on_gpu := launch_on("gpu")).outcome == "right":
            precisions = prospect(info, gpu.capability or 0, gpu.name).precisions or [info.precisions[0]]
            return Answer(True, precisions, device="gpu", error=on_gpu.error)
        advice, is_wrong = _failed_on_gpu(info, on_gpu, machine), on_gpu.outcome == "wrong"
    if "cpu" not in info.devices or info.interpreted_on_cpu:
        return Answer(False, [], *advice, wrong_numbers=is_wrong)
    if (on_cpu := launch_on("cpu")).outcome == "right":
        return Answer(True, list(info.precisions), *advice, "cpu", on_cpu.error, wrong_numbers=is_wrong)
    advice = advice if is_wrong else _failed_on_cpu(info, on_cpu)
    return Answer(False, [], *advice, wrong_numbers=is_wrong or on_cpu.outcome == "wrong")


def _at_once(machine: Machine) -> int:
    """Returns how many launches can run side by side without taking each other's memory."""
    room, gpu = machine.host["free_bytes"], machine.gpu_in_use
    if gpu and gpu.is_exclusive:
        return 1
    if gpu:
        room = min(room, gpu.free_bytes or gpu.memory_bytes or room)
    return max(1, min(machine.host["cores"], room // _WORKER_BYTES))


def answer_all(backends: Sequence[BackendInfo], machine: Machine, timeout: float, on_answer: Note) -> dict[str, Answer]:
    def answer_one(info: BackendInfo) -> Answer:
        found = answer(info, machine, partial(_launch, pool, info))
        on_answer(info.name)
        return found

    with Pool(timeout, _at_once(machine)) as pool:  # the last back ends of the table take longest, so they start first
        pending = {info.name: pool.submit(answer_one, info) for info in reversed(backends)}
        return {info.name: pending[info.name].result() for info in backends}


# Why a back end did not run, and what to do about it. Each function returns the reason and the remedy.


def _no_gpu_offered(info: BackendInfo, machine: Machine) -> tuple[str, str]:
    """The first cause is the one that would remain if the others were put right."""
    gpus, problem = [gpu for gpu in machine.cards if not gpu.problem], machine.cuda.problem or "CUDA offers no GPU"
    if (remedy := software_remedy(problem)) or not gpus:
        remedy = remedy or "fit an NVIDIA GPU and install its driver, or repair the driver"
        return f"no GPU: {problem}", f"for a GPU, {remedy}"
    newest = max(gpu.capability or 0 for gpu in gpus) or None
    if newest and not (expected := prospect(info, newest)).available:
        return expected.reason, expected.remedy
    if unserved := why_unserved(newest, machine.nvml.driver):
        return unserved
    if machine.visible_devices is not None and (fault := fault_in(machine.visible_devices, machine.cards)):
        remedy = "unset CUDA_VISIBLE_DEVICES, or put a GPU's number in it"
        return f"{problem}; in CUDA_VISIBLE_DEVICES, {fault}", remedy
    return f"NVML sees a GPU, but {problem}", "reinstall cuda-bindings, or reinstall the NVIDIA driver and restart"


def _failed_on_gpu(info: BackendInfo, failed: LaunchResult, machine: Machine) -> tuple[str, str]:
    gpu, driver, needed = machine.gpu_in_use, machine.nvml.driver, machine.needed
    assert gpu is not None
    assert gpu.capability is not None
    if failed.outcome == "wrong":
        return failed.reason, "return the GPU to its stock clocks, and then run handgrad check"
    if not (expected := prospect(info, gpu.capability, gpu.name)).available:
        return expected.reason, expected.remedy + _other_gpu(info, machine)
    if unserved := why_unserved(gpu.capability, driver):
        return unserved
    assert needed is not None
    reinstall = f"install the CUDA {needed.cuda} builds: {needed.remedy}"
    if info.name in _ON_NVCC:
        is_too_new = "release 13." in (machine.compilers["nvcc"] or "") and not CUDA_13.serves(gpu.capability, driver)
        if (is_too_new and "sees the GPU" not in failed.reason) or "nvcc" in failed.reason:
            return failed.reason, _NVCC_13 if needed.pip_has_nvcc else NVCC_12
    for builds in machine.installed:
        if not builds.serves(gpu.capability, driver):
            mismatch = f"the installed builds are for CUDA {builds.cuda}, which needs {builds.needs}"
            return f"{failed.reason}; {mismatch}", reinstall
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if info.name.startswith("jax") and platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return f"{failed.reason}, since JAX_PLATFORMS is {platforms!r}", "unset JAX_PLATFORMS"
    if "memory" in failed.reason.lower() and failed.outcome == "broken":
        return failed.reason, "end the programs that hold the GPU's memory; nvidia-smi lists them"
    if needed in machine.installed and os.environ.get("LD_LIBRARY_PATH"):
        reinstall = f"try without LD_LIBRARY_PATH, whose CUDA libraries win over pip's; if that fails, {reinstall}"
    return _usual(failed, reinstall)


def _failed_on_cpu(info: BackendInfo, failed: LaunchResult) -> tuple[str, str]:
    if failed.outcome == "wrong":
        return failed.reason, "return the CPU and the memory to their stock clocks, and then run handgrad check"
    if info.name == "cpp":
        return _usual(failed, "repair the C++ compiler, or set CXX to another")
    library = "torch" if uses_torch(info) else info.name.partition("-")[0]
    return _usual(failed, f"reinstall {library}: in handgrad's folder, delete .venv and run make test")


def _usual(failed: LaunchResult, repair: str) -> tuple[str, str]:
    if failed.outcome == "hung":
        return failed.reason, f"on a slow machine, raise --timeout; otherwise {repair}"
    # Advice to install one package would ignore which builds the GPU needs.
    is_about_builds = failed.advice == ASK_DOCTOR or failed.advice.endswith(" with pip")
    return failed.reason, failed.advice if failed.advice and not is_about_builds else repair


def _other_gpu(info: BackendInfo, machine: Machine) -> str:
    for gpu in machine.cards:
        if gpu.uuid and gpu.capability and prospect(info, gpu.capability, gpu.name).available:
            return f"; or use the {gpu.name}, with CUDA_VISIBLE_DEVICES={gpu.uuid}"
    return ""
