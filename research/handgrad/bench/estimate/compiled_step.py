"""Compiles a program of `train` for an absent H100, to read its memory. Call it through `xla_absent.without_gpu`."""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np

from handgrad.backends import Backend
from handgrad.backends.baselines.jax_autodiff import JaxAutodiffBackend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.jax import JaxBackend
from handgrad.compiler.gpu.arena import aligned
from handgrad.compiler.gpu.plan import Plan
from handgrad.compiler.optimizers import Optimizer
from handgrad.training.feed import Chunk
from handgrad.training.fused import copies_of, fused_program
from handgrad.training.mesh import SAME_BITS
from handgrad.training.scaling import Scaling, scaling_shapes
from handgrad.training.settings import Settings
from handgrad.training.update import State, finish, optimizer_of, piece_program, score_program, steps_program, update_of
from handgrad.vram import xla_absent
from handgrad.vram.footprint import Job
from handgrad.vram.plan import MemoryPlan, fuses_update
from handgrad.vram.xla_compiled import target_of
from handgrad_native.script import Script

LOOPED_STEPS = 8
bytes_beyond_arguments = functools.partial(xla_absent.bytes_beyond_arguments, options=SAME_BITS)


class Unbuilt(CompiledBackend[Any]):
    """XLA sees only the sizes of a plan, so its kernels are left out."""

    unrolls = True

    def programs(self, plan: Plan[Any]) -> dict[str, Any]:
        return {"step": SimpleNamespace(script=lambda: Script([], on_gpu=True, owner=None))}


def engine_of(job: Job) -> Backend:
    if job.backend in ("triton", "wmma"):
        unbuilt = Unbuilt(job.net, job.precision, "gpu")
        unbuilt.target = target_of(job)
        return unbuilt
    engine = (JaxBackend if job.backend == "jax" else JaxAutodiffBackend)(job.net, job.precision, "cpu")
    engine.device = "gpu"
    return engine


def on_gpu(shape: tuple[int, ...] = (), dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def bytes_of(tree: Any) -> int:
    return sum(aligned(leaf.size * leaf.dtype.itemsize) for leaf in jax.tree.leaves(tree))


def compiled_bytes(job: Job, program: str) -> int:
    """Of the state, the results and the temporaries. `program` is "step", "steps", "piece" or "score"."""
    net, engine, steps = job.net, engine_of(job), LOOPED_STEPS if program == "steps" else 1
    settings = Settings("", optimizer=job.optimizer, lr=0.01, weight_decay=0.01 * (job.optimizer == "adamw"))
    optimizer, params = optimizer_of(settings), {name: on_gpu(shape) for name, shape in net.shapes.items()}
    state = State(params, jax.tree.map(lambda a: on_gpu(a.shape, a.dtype), jax.eval_shape(optimizer.init, params)))
    scaling = Scaling(**{name: on_gpu(shape) for name, shape in scaling_shapes(net).items()})
    rows, count, held = steps * job.batch, on_gpu((), np.uint32), bytes_of((state, scaling))
    y = {"values": on_gpu((rows, net.outputs)), "labels": on_gpu((rows, 1), np.int32), "input": None}[net.target]
    chunk = Chunk(on_gpu((rows, net.n)), y, on_gpu((steps, job.batch), np.int32))
    if program == "score":
        return held + bytes_beyond_arguments(score_program(engine), params, scaling, chunk, on_gpu((), np.int32))
    update, factor = update_of(settings, 1, job.precision.name == "fp16"), on_gpu(())
    if program == "piece":
        sums, add = (on_gpu(), params), piece_program(engine, 0, weight=1 / 3)
        piece = bytes_beyond_arguments(add, sums, params, scaling, chunk, count, count, donated=(0,))
        last = bytes_beyond_arguments(
            functools.partial(finish, update), *state[:2], sums, count, factor, donated=(0, 1, 2)
        )
        return held + bytes_of(sums) + max(piece, last)
    take_steps = steps_program(engine, update, 0)
    if isinstance(engine, Unbuilt) and fuses_update(job.backend, job.precision, 1, MemoryPlan()):
        copies = jax.eval_shape(functools.partial(copies_of, operand=job.precision.operand), params)
        state = state._replace(copies={name: on_gpu(copy.shape, copy.dtype) for name, copy in copies.items()})
        rule = Optimizer(job.optimizer, settings.weight_decay or 0)
        held, take_steps = held + bytes_of(copies), fused_program(engine, rule, lambda *_: 0.01, 0)
    return held + bytes_beyond_arguments(take_steps, state, scaling, chunk, count, factor, donated=(0,))
