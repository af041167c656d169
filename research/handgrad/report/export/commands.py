"""The commands that build and run the exported programs on this machine."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from handgrad.system.hardware.gpu import find_gpu
from handgrad_native.nvcc import host_flags, locate_nvcc


def _short(program: str) -> str:
    """Returns the bare name if the PATH leads to the same file."""
    return name if shutil.which(name := Path(program).name) == program else program


def nvcc_command() -> list[str] | None:
    """Machine code for this GPU runs under an older driver too. The program needs no cuBLAS, which may be missing."""
    capability = gpu.capability if (gpu := find_gpu()) else None
    if not (nvcc := locate_nvcc(capability)):
        return None
    target = f"-arch=sm_{capability}" if capability else "-arch=native"
    command = [_short(nvcc), *host_flags(), "-O2", "-std=c++17", target, "nn_tensor.cu", "-o", "nn_tensor"]
    if (libraries := Path(nvcc).parent.parent / "lib").joinpath("libcudart_static.a").exists():
        command.append(f"-L{libraries}")  # the nvcc from pip looks for it in lib64
    return command


def commands(folder: Path) -> list[str]:
    compiler = os.environ.get("CXX") or next((name for name in ("g++", "clang++") if shutil.which(name)), "g++")
    cuda = nvcc_command()
    return [
        shlex.join(["cd", str(folder)]),
        shlex.join([_short(sys.executable), "nn.py"]),
        f"{compiler} -O3 -std=c++17 -march=native -pthread nn.cpp -o nn && ./nn",
        *([f"{shlex.join(cuda)} && ./nn_tensor"] if cuda else []),
    ]
