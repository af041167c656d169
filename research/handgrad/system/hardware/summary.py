"""The hardware and the versions, as every timing record states them."""

import contextlib
import platform
from importlib import metadata
from typing import Any

import psutil

from handgrad.system.hardware.architecture import dotted
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count, cpu_name
from handgrad_native import cxx, nvcc
from handgrad_native.cache import BuildError, run_tool


def host_summary() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": cpu_name(),
        "cores": cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
    }


def hardware() -> dict[str, Any]:
    gpu = find_gpu()
    return host_summary() | {
        "gpu": gpu and gpu.name,
        "capability": gpu and dotted(gpu.capability),
        "gpu_memory_bytes": gpu and gpu.memory_bytes,
    }


def _driver_version() -> str | None:
    import pynvml

    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        return pynvml.nvmlSystemGetDriverVersion()
    return None


def package_version(name: str) -> str | None:
    """Reads the installed metadata, so the package is not imported."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(name)
    return None


def compiler_version(name: str, capability: int | None = None) -> str | None:
    """`name` is "c++" or "nvcc". The GPU's capability chooses among several of the latter."""
    with contextlib.suppress(BuildError):
        if name == "nvcc":
            return nvcc.version(nvcc.find_nvcc(capability))
        return run_tool([*cxx.find_compiler()[0], "--version"]).partition("\n")[0]
    return None


def versions() -> dict[str, str | None]:
    """A version is None if that software is not installed."""
    packages = {name: package_version(name) for name in ("numpy", "jax", "torch", "triton")}
    capability = gpu.capability if (gpu := find_gpu()) else None
    compilers = {name: compiler_version(name, capability) for name in ("c++", "nvcc")}
    return {"python": platform.python_version(), **packages, **compilers, "driver": _driver_version()}
