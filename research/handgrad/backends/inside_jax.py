"""A back end's passes, its matmul alone, and any other program, as functions that JAX can trace."""

import ctypes
import functools
import secrets
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np

from handgrad.backends import arrays, retries
from handgrad.backends.base import Backend
from handgrad.backends.compiled import CompiledBackend, compiler_needed, on_other_gpu
from handgrad.backends.jax import JaxBackend, JittedBackend, matmul
from handgrad.backends.jax_training import training_step
from handgrad.compiler.gpu.casts import FLOATS, LABELS
from handgrad.compiler.gpu.outputs import with_outputs_apart
from handgrad.compiler.gpu.plan import Plan
from handgrad.compiler.gpu.step import Tries
from handgrad.compiler.loss_scaling import SCALES
from handgrad.compiler.offload.windows import Factor, matmul_program
from handgrad.errors import HandgradError
from handgrad.model import DTYPES, Program
from handgrad_native import cxx
from handgrad_native.script import Script

Pass = Callable[[dict[str, Any], Any, Any, Any], Any]  # of (params, x, y, dropout keys), in any types
Operand = tuple[Any, bool]  # a matrix in the type of operands, and whether to transpose it
Multiply = Callable[[Operand, Operand], Any]
ProgramCall = Callable[..., dict[str, Any]]
Shapes = Mapping[str, tuple[int, ...]]
_TARGET, _CAPTURABLE = "handgrad_script", "handgrad_capturable_script"  # in XLA's foreign function interface
_scripts: dict[int, Script] = {}  # never freed, since XLA does not say when it drops an executable


def runs_inside_jax(backend: str, device: str) -> bool:
    return backend in ("jax", "jax-autodiff", "cpp", "wmma", "cublas") or (backend, device) == ("triton", "gpu")


def passes(engine: Backend) -> tuple[Pass, Pass]:
    """Returns a pass that gives the loss alone, and one that gives the loss with its gradients."""
    if not isinstance(engine, JittedBackend):
        forward, step = _compiled(engine, "forward"), _compiled(engine, "step")
        return lambda *arguments: forward(*arguments)[0], step
    forward = _jitted(engine, lambda *arguments: (engine.pure_forward(*arguments)[0], {}))
    return lambda *arguments: forward(*arguments)[0], _jitted(engine, engine.pure_step)


def training_pass(engine: Backend, is_summed: bool = False) -> Pass:
    """Returns the second of `passes`, as `jax_training.py` changes it for a GPU."""
    if not isinstance(engine, JittedBackend) or engine.device != "gpu":
        return passes(engine)[1]

    def run(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        if isinstance(engine, JaxBackend):
            loss, grads = training_step(engine, is_summed, params, x, y, keys)
        else:
            loss, grads = engine.pure_step(params, x, y, keys)
        return loss, jax.tree.map(_stored_if_vector, grads)

    return _jitted(engine, run)


def _stored_if_vector(grad: Any) -> Any:
    """Without this, XLA sums dz again to test a bias's gradient, and so it stores all of dz in fp32."""
    return jax.lax.optimization_barrier(grad) if grad.size in grad.shape else grad


def _jitted(engine: JittedBackend, run: Pass) -> Pass:
    operand, target = DTYPES[engine.precision.operand], arrays.numpy_dtype(engine.y_type)

    def cast(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        narrow = {name: params[name].astype(operand) for name in engine.net.shapes}
        loss, grads = run(narrow, x.astype(operand), None if y is None else y.astype(target), keys)
        return engine.read(loss, grads, x.shape[0])

    return cast


def _compiled(engine: Backend, phase: str) -> Pass:
    """The kernels cast the parameters and y. XLA casts x, since that can join the kernel that gathers its rows."""
    assert isinstance(engine, CompiledBackend)
    shapes = {"loss": (), **engine.net.gradient_shapes(), SCALES: (1, -1)}
    names = {DTYPES[name]: name for name in (*FLOATS, *LABELS)}

    @functools.cache
    def built(batch: int, tries: Tries, types: tuple[tuple[str, str], ...]) -> ProgramCall:
        return plan_call(engine, engine.plan(batch, phase != "step", tries), shapes, phase, dict(types))

    loops = engine.precision.name == "fp16" and phase == "step" and engine.queued_tries != "both"

    def run(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
        given = {name: params[name] for name in engine.net.shapes} | ({} if y is None else {"y": y})
        types = tuple((name, names[array.dtype]) for name, array in given.items() if array.dtype in names)

        def attempt(scales: Any) -> Any:
            call = built(x.shape[0], engine.queued_tries if scales is None else "later", types)
            outputs = call({**given, "x": x, SCALES: scales}, keys)
            return outputs["loss"], {name: outputs[name] for name in (*engine.net.differentiable, *[SCALES] * loops)}

        return retries.inside_jax(attempt) if loops else attempt(None)

    return run


def program_call(engine: CompiledBackend[Any], program: Program) -> ProgramCall:
    """Returns `call(inputs, keys=None)`, which runs a lowered program inside JAX. `script_call` describes it."""
    shapes = {name: value.shape for name, value in program.outputs.items()}
    return plan_call(engine, engine.plan_program(program), shapes)


def plan_call(
    engine: CompiledBackend[Any],
    planned: Plan[Any],
    shapes: Shapes,
    phase: str = "step",
    types: Mapping[str, str] | None = None,
) -> ProgramCall:
    """Returns `script_call` for one phase of a new plan, which it uses up. The kernels take inputs of `types`."""
    executable = engine.build(planned := engine.taking(for_xla(planned, phase), types or {}))[phase]
    return script_call(executable.script(), planned, shapes, engine.joins_command_buffers)


def for_xla(planned: Plan[Any], phase: str = "step") -> Plan[Any]:
    """Returns the plan with a buffer for each output, and with its dropout keys in memory. The old plan is spoilt."""
    return with_outputs_apart(replace(planned, phases={phase: planned.phases[phase]}, keys_in_memory=True))


def script_call(script: Script, planned: Plan[Any], shapes: Shapes, joins_command_buffers: bool = False) -> ProgramCall:
    """Returns `call(inputs, keys=None)` for a script that takes the values of a plan from `for_xla`.

    It takes and gives arrays by name. An input is cast to its buffer's type, and may have any shape of the right size.
    `keys` is uint32 [sites, 2]. An output that the plan writes over an input has that input's shape, and XLA updates
    it in place if nothing else needs the old value. Any other has its shape from `shapes`, or else is a vector.
    With `joins_command_buffers`, XLA may capture the launches into a CUDA graph of its own, and captures them again
    whenever an address changes.
    """
    name = secrets.randbits(63)  # so that an executable from a cache on disk cannot name another process's script
    _add_script(name, script)
    made = {"arena": jax.ShapeDtypeStruct((max(1, planned.arena_bytes // 4),), np.float32)}
    for buffer in planned.results.values():
        if buffer.home in planned.output_homes:
            made[buffer.home] = jax.ShapeDtypeStruct((buffer.elements,), DTYPES[buffer.dtype])
    overwritten = [home for home in planned.inputs if any(home == buffer.home for buffer in planned.results.values())]
    aliases = {list(planned.inputs).index(home): len(made) + place for place, home in enumerate(overwritten)}

    def call(inputs: Mapping[str, Any], keys: Any = None) -> dict[str, Any]:
        given = {name: jnp.asarray(inputs[name], DTYPES[buffer.dtype]) for name, buffer in planned.inputs.items()}
        for home, array in given.items():
            if array.size != (size := planned.inputs[home].elements):
                raise HandgradError(f"{home} has shape {list(array.shape)}, and must have {size:,} elements")
        types = made | {home: jax.ShapeDtypeStruct(given[home].shape, given[home].dtype) for home in overwritten}
        target = _CAPTURABLE if joins_command_buffers else _TARGET
        run = jax.ffi.ffi_call(target, list(types.values()), vmap_method="sequential", input_output_aliases=aliases)
        operands = [*given.values(), *[keys] * (keys is not None)]
        held = dict(zip(types, run(*operands, script=np.uint64(name), aliased=np.uint64(len(aliases))), strict=True))
        return {
            output: held[buffer.home] if buffer.home in given else held[buffer.home].reshape(shapes.get(output, -1))
            for output, buffer in planned.results.items()
        }

    return call


def multiplier(engine: Backend) -> Multiply:
    """Returns the back end's matmul, whose results are in fp32."""

    def by_xla(*operands: Operand) -> Any:
        a, b = (matrix.T if is_transposed else matrix for matrix, is_transposed in operands)
        return matmul(a, b, engine.precision, engine.device, jnp.float32)

    @functools.cache
    def built(left: Factor, right: Factor) -> Callable[[Any, Any], Any]:
        assert isinstance(engine, CompiledBackend)
        call = program_call(engine, program := matmul_program(left, right))
        return lambda *matrices: call(dict(zip(program.inputs, matrices, strict=True)))["out"]

    def by_kernels(*operands: Operand) -> Any:
        call = built(*(Factor(matrix.shape, is_transposed) for matrix, is_transposed in operands))
        return call(*(matrix for matrix, _ in operands))

    return by_kernels if isinstance(engine, CompiledBackend) else by_xla


def _add_script(name: int, script: Script) -> None:
    _library().add_script(name, _scripts.setdefault(name, script).address)


@ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
def _load_on_gpu(name: int, gpu: int, why: int, room: int) -> None:
    """The `Loader` of xla_call.cpp."""
    try:
        _add_script(name + gpu, on_other_gpu(_scripts[name], gpu).script())
    except Exception as error:  # none can pass through C++
        (ctypes.c_char * room).from_address(why).value = str(error).encode()[: room - 1]


@functools.cache
def _library() -> ctypes.CDLL:
    with compiler_needed():
        source = f'// For jaxlib {jaxlib.__version__}\n#include "xla_call.cpp"\n'
        library = cxx.load(source, "-O1", "-isystem", jax.ffi.include_dir())
    library.add_script.argtypes = [ctypes.c_uint64, ctypes.c_void_p]
    library.set_loader(_load_on_gpu)
    for target, on_gpu in ((_TARGET, library.gpu_handler), (_CAPTURABLE, library.capturable_handler)):
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(library.host_handler), platform="cpu")
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(on_gpu), platform="CUDA")
    return library
