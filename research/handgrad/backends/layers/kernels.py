"""One pass of a layer, built for a number of rows. The caller owns all the memory."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from handgrad.backends.compiled import CompiledBackend, Executable, on_other_gpu
from handgrad.backends.layers.passes import Pass
from handgrad.backends.memory import HOST, Memory, TorchMemory
from handgrad.backends.numpy import NumpyOps
from handgrad.compiler.gpu.outputs import with_outputs_apart
from handgrad.compiler.gpu.plan import Plan
from handgrad.model import DTYPES, ArrayOps, Program, Routine
from handgrad.model.arrays import Arrays


class Kernels(NamedTuple):
    # Takes the inputs and the outputs by name: contiguous NumPy arrays on the CPU, or aligned tensors on the GPU.
    run: Callable[[Mapping[str, Any], Mapping[str, Any]], None]
    overwritten: Mapping[str, str]  # for each of these outputs, the caller must give the very array of that input


def on_arrays(program: Program, ops: ArrayOps) -> Callable[[Mapping[str, Any]], Arrays]:
    """Returns the program as a function in NumPy or JAX."""
    routine = Routine(program, program.outputs.values())

    def run(inputs: Mapping[str, Any]) -> Arrays:
        results = routine.run(ops, {name: inputs[name].astype(ops.dtype, copy=False) for name in program.inputs})
        pairs = zip(program.outputs, results, strict=True)
        return {name: result.astype(DTYPES[program.output_dtypes[name]], copy=False) for name, result in pairs}

    return run


@functools.lru_cache(1024)
def kernels(step: Pass, rows: int, donates: bool = False) -> Kernels:
    engine = step.engine
    if isinstance(engine, CompiledBackend):
        return _compiled(engine, with_outputs_apart(step.plan(rows, donates)))
    run = on_arrays(step.sized(rows), NumpyOps(None, DTYPES[engine.precision.sums]))

    @np.errstate(all="ignore")
    def in_numpy(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        for name, result in run(inputs).items():
            outputs[name][...] = result

    return Kernels(in_numpy, step.totals)


def _compiled(engine: CompiledBackend[Any], plan: Plan[Any]) -> Kernels:
    built, floats = engine.build(plan)["step"], plan.arena_bytes // 4
    names = {buffer.home: name for name, buffer in plan.results.items()}
    apart = [names[home] for home in plan.output_homes]

    @functools.cache
    def on_gpu(gpu: int) -> tuple[Executable, Memory]:
        return on_other_gpu(built.script(), gpu) if gpu else built, TorchMemory(gpu)

    def run(inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> None:
        held = [*map(outputs.__getitem__, apart), *map(inputs.__getitem__, plan.inputs)]
        executable, memory = on_gpu(held[-1].get_device()) if engine.device == "gpu" else (built, HOST)
        held.insert(0, memory.empty(floats))
        with engine.lock:
            executable.bind([engine.reference(memory, array) for array in held])
            executable.run(memory.stream())

    return Kernels(run, {name: buffer.home for name, buffer in plan.results.items() if buffer.home in plan.inputs})
