"""Builds the CUDA kernels for one GPU and one operand type."""

import functools
from pathlib import Path

from handgrad_native.cache import BuildError, build, run_tool
from handgrad_native.toolkit import locate_nvcc

_OPERANDS = {"fp16": "__half", "bf16": "__nv_bfloat16", "fp32": "float"}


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
    command = [nvcc, "-cubin", "-std=c++17", "-O3", "-lineinfo", target, f"-DOPERAND={_OPERANDS[operand]}"]
    command += ["-ftz=true"] * (operand != "fp32")  # handling subnormal numbers doubles the cost of a sigmoid
    return build(command, version(nvcc), source, (".cu", ".cubin"))
