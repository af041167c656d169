"""Finds nvcc, and builds CUDA kernels with it. The set-up script imports this before any package is installed."""

import contextlib
import ctypes
import functools
import os
import platform
import re
import shlex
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


def locate_nvcc(capability: int | None = None) -> str | None:
    """$NVCC; else one in $CUDA_HOME, on the PATH, in a toolkit's usual folder, or in NVIDIA's Python package.

    With a GPU's `capability`, it is the first of those whose code that GPU and its driver can run, if there is one.
    """
    if chosen := os.environ.get("NVCC"):
        return chosen
    toolkits = [Path(os.environ[name]) / "bin" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/cu*/bin"))]
    folders = [*toolkits, *os.get_exec_path(), *sorted(Path("/usr/local").glob("cuda*/bin")), *wheels]
    found = list(filter(None, (shutil.which("nvcc", path=str(folder)) for folder in folders)))
    return next((nvcc for nvcc in found if capability and _serves(nvcc, capability)), found[0] if found else None)


@functools.cache
def _serves(nvcc: str, capability: int) -> bool:
    """A driver loads the machine code of any nvcc up to its own major version."""
    try:
        targets, release = run_tool([nvcc, "--list-gpu-code"]).split(), re.search(r"release (\d+)", version(nvcc))
    except BuildError:
        return False
    return f"sm_{capability}" in targets and not (release and 0 < driver_version() // 1000 < int(release[1]))


@functools.cache
def driver_version() -> int:
    """The newest CUDA that the driver supports, such as 12020 for 12.2, or 0 if there is no driver."""
    number = ctypes.c_int(0)
    with contextlib.suppress(OSError, AttributeError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    return number.value


def host_flags() -> list[str]:
    """What nvcc needs to work with this machine's C++ compiler and C library.

    From 2.41 on, glibc declares sinpi, and then rsqrt, for GNU programs, in a way that clashes with CUDA's own headers.
    """
    named = os.environ.get("CXX", "")
    words = [named] if shutil.which(named) else [word for word in shlex.split(named) if "++" in Path(word).name]
    compiler = words and shutil.which(words[0])
    library, release = platform.libc_ver()
    is_new = library == "glibc" and tuple(map(int, re.findall(r"\d+", release))) >= (2, 41)
    return [*(["-ccbin", compiler] if compiler else []), *["-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"] * is_new]


def find_nvcc(capability: int | None = None) -> str:
    if found := locate_nvcc(capability):
        return found
    raise BuildError("nvcc was not found; install the CUDA toolkit, or run pip install '.[nvcc]' in handgrad's folder")


@functools.cache
def version(nvcc: str) -> str:
    lines = run_tool([nvcc, "--version"]).splitlines()
    return next((line for line in lines if "release" in line), " ".join(lines))


def build_cubin(source: str, operand: str, capability: int, features: int | None = None) -> Path:
    """Machine code for `capability`. It uses only what GPUs of capability `features` have, if that is given."""
    nvcc = find_nvcc(capability)
    target = f"-gencode=arch=compute_{features or capability},code=sm_{capability}"
    command = [
        nvcc,
        *host_flags(),
        "-cubin",
        "-std=c++17",
        "-O3",
        "-lineinfo",
        target,
        f"-DOPERAND={CUDA_TYPES[operand]}",
    ]
    command += ["-ftz=true"] * (operand != "fp32")  # handling subnormal numbers doubles the cost of a sigmoid
    return build(command, version(nvcc), source, (".cu", ".cubin"))
