"""Fills the kernel templates, and imports the result. Triton reads a kernel's text from its file."""

import functools
import hashlib
import importlib.util
import os
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("handgrad_kernels"),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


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
    window: Window | None = None  # with one, a compiled kernel gets a descriptor of it in place of the pointer


@dataclass(frozen=True)
class Kernel:
    """One launch. Every size and stride is a constant in `source`, so the parameters are only pointers and keys."""

    name: str
    source: str
    parameters: tuple[Parameter, ...]
    blocks: int
    warps: int


def render(template: str, **gaps: Any) -> str:
    return _TEMPLATES.get_template(f"{template}.py.jinja").render(gaps)


@functools.cache
def import_kernel(kernel: Kernel, folder: Path) -> Any:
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
