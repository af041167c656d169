"""Finds nvcc, and builds CUDA kernels with it. The set-up script imports this before any package is installed."""

import functools
import os
import shutil
import sys
from pathlib import Path

from handgrad_native.cache import BuildError, build, run_tool

CUDA_TYPES = {
    "fp16": "__half",
    "bf16": "__nv_bfloat16",
    "fp32": "float",
    "fp64": "double",
    "i32": "int",
    "i64": "Index",
}


def locate_nvcc() -> str | None:
    """$NVCC; else the one in $CUDA_HOME, on the PATH, in the toolkit's usual folder, or in NVIDIA's Python package."""
    if chosen := os.environ.get("NVCC"):
        return chosen
    toolkits = [Path(os.environ[name]) / "bin" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/cu*/bin"))]
    folders = [*toolkits, os.environ.get("PATH", ""), "/usr/local/cuda/bin", *wheels]
    return shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))


def find_nvcc() -> str:
    if found := locate_nvcc():
        return found
    raise BuildError("nvcc was not found; install the CUDA toolkit, or run pip install '.[nvcc]' in handgrad's folder")


@functools.cache
def version(nvcc: str) -> str:
    lines = run_tool([nvcc, "--version"]).splitlines()
    return next((line for line in lines if "release" in line), " ".join(lines))


def build_cubin(source: str, operand: str, capability: int, features: int | None = None) -> Path:
    """Machine code for `capability`. It uses only what GPUs of capability `features` have, if that is given."""
    nvcc = find_nvcc()
    target = f"-gencode=arch=compute_{features or capability},code=sm_{capability}"
    command = [nvcc, "-cubin", "-std=c++17", "-O3", "-lineinfo", target, f"-DOPERAND={CUDA_TYPES[operand]}"]
    command += ["-ftz=true"] * (operand != "fp32")  # handling subnormal numbers doubles the cost of a sigmoid
    return build(command, version(nvcc), source, (".cu", ".cubin"))
