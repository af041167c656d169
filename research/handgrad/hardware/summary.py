"""The hardware and the versions, as every timing record states them."""

import contextlib
import platform
from importlib import metadata
from typing import Any

import psutil

from handgrad.hardware.card import find_card
from handgrad.hardware.host import cpu_count, cpu_name
from handgrad_native import cpu, nvcc
from handgrad_native.cache import BuildError, run_tool


def hardware() -> dict[str, Any]:
    card = find_card()
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_name(),
        "cores": cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpu": card and card.name,
        "capability": card and card.capability_text,
        "gpu_memory_bytes": card and card.memory_bytes,
    }


def _driver_version() -> str | None:
    import pynvml

    try:
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError:
        return None


def versions() -> dict[str, str | None]:
    """None for what is not installed."""
    found: dict[str, str | None] = {"python": platform.python_version()}
    found |= dict.fromkeys(("numpy", "jax", "torch", "triton", "c++", "nvcc"))
    for package in ("numpy", "jax", "torch", "triton"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    with contextlib.suppress(BuildError):
        found["c++"] = run_tool([*cpu.find_compiler()[0], "--version"]).partition("\n")[0]
    with contextlib.suppress(BuildError):
        found["nvcc"] = nvcc.version(nvcc.find_nvcc())
    return found | {"driver": _driver_version()}
