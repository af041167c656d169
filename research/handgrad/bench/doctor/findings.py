"""The doctor's two reports, as the plain data that `--json` prints. None is unknown, or not installed."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from handgrad import __version__
from handgrad.backends import BACKENDS, BackendInfo
from handgrad.bench.doctor.answers import Answer
from handgrad.bench.doctor.machine import Machine
from handgrad.bench.doctor.prospects import prospect
from handgrad.system.hardware.architecture import dotted, generation, tensor_types
from handgrad.system.hardware.builds import CUDA_12, NVCC_12, Builds, choose_builds, why_unserved
from handgrad.system.hardware.catalogue import datasheet_of, gpu_named
from handgrad.system.hardware.inventory import ListedGpu, fault_in

Findings = dict[str, Any]


def of_machine(machine: Machine, answers: Mapping[str, Answer]) -> Findings:
    setting, gpus = machine.visible_devices, machine.nvml.cards
    return {
        "version": __version__,
        "host": machine.host,
        "driver": {
            "version": machine.nvml.driver,
            "cuda_version": machine.nvml.cuda_version,
            "nvml_problem": machine.nvml.problem,
            "cuda_problem": machine.cuda.problem,
        },
        "visible_devices": setting,
        "visible_devices_fault": fault_in(setting, gpus) if setting is not None and gpus else None,
        "device_order": machine.device_order,
        "cards": [_listed(gpu, machine) for gpu in machine.cards],
        "compilers": machine.compilers,
        "libraries": machine.libraries,
        "builds": _builds(machine.needed),
        "backends": {name: asdict(answer) for name, answer in answers.items()},
    }


def of_card(name: str, backends: Sequence[BackendInfo]) -> Findings:
    gpu = gpu_named(name)
    builds = choose_builds([gpu.capability])
    return {
        "version": __version__,
        "card": {
            "name": gpu.name,
            **_design(gpu.name, gpu.capability),
            "memory_bytes": gpu.memory_bytes,
            "multiprocessors": gpu.multiprocessors,
            **datasheet_of(gpu),
            "figures": "datasheet",
        },
        "builds": _builds(builds),
        "builds_for_older_driver": _builds(CUDA_12) if builds not in (None, CUDA_12) else None,
        "backends": {info.name: asdict(prospect(info, gpu.capability, gpu.name)) for info in backends},
    }


def is_failure(found: Findings, by_name: bool) -> bool:
    """Wrong numbers are always a failure. A back end that cannot run is one only if it was asked for by name."""
    answers = found["backends"].values()
    return any(answer.get("wrong_numbers") or (by_name and not answer["available"]) for answer in answers)


def _design(name: str | None, capability: int | None) -> Findings:
    if capability is None:
        return dict.fromkeys(("capability", "generation", "tensor_cores"))
    types = tensor_types(name or "", capability)
    return {"capability": dotted(capability), "generation": generation(capability), "tensor_cores": types}


def _listed(gpu: ListedGpu, machine: Machine) -> Findings:
    prospects = {name: prospect(info, gpu.capability or 0, gpu.name) for name, info in BACKENDS.items()}
    could_run = gpu.capability and {name: p.precisions for name, p in prospects.items() if p.device == "gpu"}
    problem = gpu.problem or "; ".join(why_unserved(gpu.capability, machine.nvml.driver) or ()) or None
    return asdict(gpu) | _design(gpu.name, gpu.capability) | {"could_run": could_run, "problem": problem}


def _builds(builds: Builds | None) -> Findings | None:
    if builds is None:
        return None
    nvcc = None if builds.pip_has_nvcc else NVCC_12
    return {"cuda": builds.cuda, "least_driver": builds.least_driver, "command": builds.command, "nvcc": nvcc}
