"""Puts a compiled back end's program inside a JAX computation, through XLA's foreign function interface."""

import ctypes
import functools
import secrets
from collections.abc import Callable
from typing import Any

import jax
import jaxlib
import numpy as np

from handgrad.backends.compiled import compiler_needed
from handgrad_native import cxx
from handgrad_native.script import Script

_TARGET = "handgrad_script"
_scripts: list[Script] = []  # never freed, since XLA does not say when it drops an executable


@functools.cache
def _library() -> ctypes.CDLL:
    with compiler_needed():
        source = f'// For jaxlib {jaxlib.__version__}\n#include "xla_call.cpp"\n'
        library = cxx.load(source, "-O1", "-isystem", jax.ffi.include_dir())
    library.add_script.argtypes = [ctypes.c_uint64, ctypes.c_void_p]
    for handler, platform in ((library.host_handler, "cpu"), (library.gpu_handler, "CUDA")):
        jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform=platform)
    return library


def as_jax_function(script: Script, arena_bytes: int, results_bytes: int) -> Callable[..., Any]:
    """The function takes the inputs, and gives the results as one float32 vector. XLA allocates it and the arena."""
    name = secrets.randbits(63)  # so that an executable from a cache on disk cannot name another process's script
    _library().add_script(name, script.address)
    _scripts.append(script)
    outputs = [jax.ShapeDtypeStruct((max(1, nbytes // 4),), np.float32) for nbytes in (arena_bytes, results_bytes)]
    call = jax.ffi.ffi_call(_TARGET, outputs, vmap_method="sequential")
    return lambda *inputs: call(*inputs, script=np.uint64(name))[1]
