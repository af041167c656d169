"""A back end's passes, and its matmul alone, as functions that JAX can trace."""

import ctypes
import functools
import secrets
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from handgrad.backends import arrays, retries
from handgrad.backends.base import Backend
from handgrad.backends.compiled import CompiledBackend, compiler_needed, cut_result
from handgrad.backends.jax import JaxBackend, JaxOps, JittedBackend, matmul
from handgrad.compiler.gpu.plan import Plan
from handgrad.compiler.gpu.step import Tries
from handgrad.compiler.offload.windows import Factor, matmul_program
from handgrad.model import DTYPES, Array, Precision
from handgrad_native import cxx
from handgrad_native.script import Script

Pass = Callable[[dict[str, Any], Any, Any, Any], Any]  # of (params, x, y, dropout keys), in any types
Operand = tuple[Any, bool]  # a matrix in the type of operands, and whether to transpose it
Multiply = Callable[[Operand, Operand], Any]
_TARGET = "handgrad_script"  # in XLA's foreign function interface
_scripts: list[Script] = []  # never freed, since XLA does not say when it drops an executable


def runs_inside_jax(backend: str, device: str) -> bool:
    return backend in ("jax", "jax-autodiff", "cpp", "wmma", "cublas") or (backend, device) == ("triton", "gpu")


def passes(engine: Backend) -> tuple[Pass, Pass]:
    """Returns a pass that gives the loss alone, and one that gives the loss with its gradients."""
    if not isinstance(engine, JittedBackend):
        forward, step = _compiled(engine, "forward"), _compiled(engine, "step")
        return lambda *arguments: forward(*arguments)[0], step
    forward = _jitted(engine, lambda *arguments: (engine.pure_forward(*arguments)[0], {}))
    return lambda *arguments: forward(*arguments)[0], _jitted(engine, engine.pure_step)


def training_pass(engine: Backend) -> Pass:
    """Returns the second of `passes`. On a GPU it makes the choices that XLA would make by its estimates of time, so
    that `vram` can predict the memory."""
    if not isinstance(engine, JittedBackend) or engine.device != "gpu":
        return passes(engine)[1]

    def run(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        if isinstance(engine, JaxBackend):
            loss, grads = engine.step_with(_MaskingOps, params, x, y, keys)
        else:
            loss, grads = engine.pure_step(params, x, y, keys)
        return loss, jax.tree.map(_stored_if_vector, grads)

    return _jitted(engine, run)


class _MaskingOps(JaxOps):
    """Keeps one byte for each slope of a ReLU. Left to itself, XLA mostly keeps the four of its input."""

    def __init__(self, precision: Precision, device: str, keys: Any) -> None:
        super().__init__(precision, device, keys)
        self._relus: list[Array] = []

    def function(self, name: str, z: Array) -> Array:
        result = super().function(name, z)
        self._relus += [result] * (name == "relu")
        return result

    def if_positive(self, test: Array, then: Array, otherwise: Array) -> Array:
        if not any(test is relu for relu in self._relus):
            return super().if_positive(test, then, otherwise)
        return jnp.where(jax.lax.optimization_barrier(test > 0), then, otherwise)


def _stored_if_vector(grad: Any) -> Any:
    """Without this, XLA sums dz again to test a bias's gradient, and so it stores all of dz in fp32."""
    return jax.lax.optimization_barrier(grad) if grad.size in grad.shape else grad


def _casting(engine: Backend, run: Pass) -> Pass:
    operand, target = DTYPES[engine.precision.operand], arrays.numpy_dtype(engine.y_type)

    def cast(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        narrow = {name: params[name].astype(operand) for name in engine.net.shapes}
        return run(narrow, x.astype(operand), None if y is None else y.astype(target), keys)

    return cast


def _jitted(engine: JittedBackend, run: Pass) -> Pass:
    def unscaled(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        loss, grads = run(params, x, y, keys)
        return engine.read(loss, grads, x.shape[0])

    return _casting(engine, unscaled)


def _compiled(engine: Backend, phase: str) -> Pass:
    assert isinstance(engine, CompiledBackend)

    @functools.cache
    def built(batch: int, tries: Tries) -> tuple[Plan[Any], Callable[..., Any]]:
        return (planned := engine.plan(batch, phase != "step", tries)), _kernel_call(engine, planned, phase)

    loops = engine.precision.name == "fp16" and phase == "step" and engine.queued_tries != "both"

    def run(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        def attempt(scales: Any) -> Any:
            planned, call = built(x.shape[0], engine.queued_tries if scales is None else "later")
            given = (array for array in (x, y, *params.values(), scales, keys) if array is not None)
            return engine.read(planned, call(*given), with_scales=loops)

        return retries.inside_jax(attempt) if loops else attempt(None)

    return _casting(engine, run)


def _kernel_call(engine: CompiledBackend[Any], planned: Plan[Any], phase: str) -> Callable[..., Any]:
    """Builds an executable of its own for one phase, which takes its dropout keys from memory."""
    executable = engine.build(replace(planned, phases={phase: planned.phases[phase]}, keys_in_memory=True))[phase]
    with compiler_needed():
        return as_jax_function(executable.script(), planned.arena_bytes, planned.results_bytes)


def multiplier(engine: Backend) -> Multiply:
    """Returns the back end's matmul, whose results are in fp32."""

    def by_xla(*operands: Operand) -> Any:
        a, b = (matrix.T if is_transposed else matrix for matrix, is_transposed in operands)
        return matmul(a, b, engine.precision, engine.device, jnp.float32)

    @functools.cache
    def built(left: Factor, right: Factor) -> Callable[[Any, Any], Any]:
        assert isinstance(engine, CompiledBackend)
        planned = engine.plan_program(program := matmul_program(left, right))
        call = _kernel_call(engine, planned, "step")
        return lambda a, b: cut_result(call(a, b), planned.results["out"], program.outputs["out"].shape)

    def by_kernels(*operands: Operand) -> Any:
        call = built(*(Factor(matrix.shape, is_transposed) for matrix, is_transposed in operands))
        return call(*(matrix for matrix, _ in operands))

    return by_kernels if isinstance(engine, CompiledBackend) else by_xla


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
