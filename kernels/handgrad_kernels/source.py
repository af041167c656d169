"""Describes a generated kernel, and imports it. Triton reads a kernel's text from its file."""

import functools
import hashlib
import importlib.util
import os
import re
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Read as text, since generating code must not import Triton.
DEVICE_FUNCTIONS = re.findall(r"^def ([a-z]\w*)", Path(__file__).with_name("device.py").read_text("utf-8"), re.M)


@dataclass(frozen=True)
class Window:
    """A matrix that TMA loads in tiles of shape `box`, with zeros outside it."""

    shape: tuple[int, int]
    pitch: int
    box: tuple[int, int]


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: str  # Triton's name of its type, such as "*bf16"
    window: Window | None = None  # with one, the kernel gets a TMA descriptor of it in place of the pointer


@dataclass(frozen=True)
class TritonKernel:
    """This is one launch. Sizes and strides are constants in `source`, so its parameters are only pointers and keys."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    ctas: int
    warps: int
    uses_fma: bool = True  # whether the compiler may contract a product and a sum into one instruction
    in_gluon: bool = False


@functools.cache
def import_kernel(kernel: TritonKernel, folder: Path) -> Any:
    name = f"handgrad_kernel_{hashlib.sha256(kernel.source.encode()).hexdigest()[:32]}"
    path = folder / f"{name}.py"
    if not path.exists():
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=folder, delete=False) as unfinished:
            unfinished.write(kernel.source)
        os.replace(unfinished.name, path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return getattr(module, kernel.name)
