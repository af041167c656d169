"""Why a back end did not run, and what to do about it. Each function returns the reason and the remedy."""

import os

from handgrad.backends import BackendInfo
from handgrad.bench.doctor.launch import LaunchResult
from handgrad.bench.doctor.machine import Machine
from handgrad.bench.doctor.prospects import prospect, uses_torch
from handgrad.system.hardware.builds import ASK_DOCTOR, CUDA_13, NVCC_12, why_unserved
from handgrad.system.hardware.gpu import software_remedy
from handgrad.system.hardware.inventory import fault_in

_ON_NVCC = ("wmma", "cublas")
_NVCC_13 = "install the CUDA 13 toolkit, or run pip install '.[nvcc]' in handgrad's folder; NVCC chooses among several"


def no_gpu_offered(info: BackendInfo, machine: Machine) -> tuple[str, str]:
    """The first cause is the one that would remain if the others were put right."""
    gpus, problem = [gpu for gpu in machine.cards if not gpu.problem], machine.cuda.problem or "CUDA offers no GPU"
    if remedy := software_remedy(problem):
        return f"no GPU: {problem}", f"for a GPU, {remedy}"
    if not gpus:
        return f"no GPU: {problem}", "for a GPU, fit an NVIDIA GPU and install its driver, or repair the driver"
    newest = max(gpu.capability or 0 for gpu in gpus) or None
    if newest and not (expected := prospect(info, newest)).available:
        return expected.reason, expected.remedy
    if unserved := why_unserved(newest, machine.nvml.driver):
        return unserved
    if machine.visible_devices is not None and (fault := fault_in(machine.visible_devices, machine.cards)):
        return (
            f"{problem}; in CUDA_VISIBLE_DEVICES, {fault}",
            "unset CUDA_VISIBLE_DEVICES, or put a GPU's number in it",
        )
    return f"NVML sees a GPU, but {problem}", "reinstall cuda-bindings, or reinstall the NVIDIA driver and restart"


def failed_on_gpu(info: BackendInfo, failed: LaunchResult, machine: Machine) -> tuple[str, str]:
    gpu, driver, needed = machine.gpu_in_use, machine.nvml.driver, machine.needed
    assert gpu is not None
    assert gpu.capability is not None
    if failed.outcome == "wrong":
        return failed.reason, "return the GPU to its stock clocks, and then run handgrad check"
    if not (expected := prospect(info, gpu.capability)).available:
        return expected.reason, expected.remedy + _other_gpu(info, machine)
    if unserved := why_unserved(gpu.capability, driver):
        return unserved
    assert needed is not None
    reinstall = f"install the CUDA {needed.cuda} builds: {needed.remedy}"
    if info.name in _ON_NVCC:
        is_too_new = "release 13." in (machine.compilers["nvcc"] or "") and not CUDA_13.serves(gpu.capability, driver)
        if is_too_new or "nvcc" in failed.reason:
            return failed.reason, _NVCC_13 if needed.pip_has_nvcc else NVCC_12
    for builds in machine.installed:
        if not builds.serves(gpu.capability, driver):
            return (
                f"{failed.reason}; the installed builds are for CUDA {builds.cuda}, which needs {builds.needs}",
                reinstall,
            )
    platforms = os.environ.get("JAX_PLATFORMS", "")
    if info.name.startswith("jax") and platforms and not {"cuda", "gpu"} & set(platforms.split(",")):
        return f"{failed.reason}, since JAX_PLATFORMS is {platforms!r}", "unset JAX_PLATFORMS"
    if "memory" in failed.reason.lower() and failed.outcome == "broken":
        return failed.reason, "end the programs that hold the GPU's memory; nvidia-smi lists them"
    if needed in machine.installed and os.environ.get("LD_LIBRARY_PATH"):
        reinstall = f"try without LD_LIBRARY_PATH, whose CUDA libraries win over pip's; if that fails, {reinstall}"
    return _usual(failed, reinstall)


def failed_on_cpu(info: BackendInfo, failed: LaunchResult) -> tuple[str, str]:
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
        if gpu.uuid and gpu.capability and prospect(info, gpu.capability).available:
            return f"; or use the {gpu.name}, with CUDA_VISIBLE_DEVICES={gpu.uuid}"
    return ""
