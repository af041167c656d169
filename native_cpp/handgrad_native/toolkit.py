"""Finds the CUDA toolkit. The set-up script asks before any package is installed, so this imports none."""

import os
import shutil
import sys
from pathlib import Path


def locate_nvcc() -> str | None:
    """$NVCC; else the one in $CUDA_HOME, on the PATH, in the toolkit's usual folder, or in NVIDIA's Python package."""
    if chosen := os.environ.get("NVCC"):
        return chosen
    toolkits = [Path(os.environ[name]) / "bin" for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    wheels = [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/cu*/bin"))]
    folders = [*toolkits, os.environ.get("PATH", ""), "/usr/local/cuda/bin", *wheels]
    return shutil.which("nvcc", path=os.pathsep.join(map(str, folders)))
