"""The peak of XLA's allocator while `train` runs on one GPU, without the buffers that the rows arrive in.

A program needs its arguments, which the donated results overwrite, and one allocation for its temporaries.

xla_compiled    that allocation for the back ends that run a recorded program
xla_derivation  `jax` as XLA's ops, which are in xla_graph
xla_autodiff    the same for `jax-autodiff` and for scoring
xla_fusion      which of those ops get a buffer
xla_schedule    the order in which they run
xla_heap        the size of the allocation
"""

import functools
import math
from collections import Counter
from dataclasses import replace

from handgrad.compiler.gpu.arena import ALIGNMENT, aligned
from handgrad.model import ITEMSIZES
from handgrad.vram.footprint import MOMENTS, Footprint, Job
from handgrad.vram.xla_autodiff import autodiff_step, plain_loss
from handgrad.vram.xla_compiled import fused_call, parameter_bytes, script_call, target_elements
from handgrad.vram.xla_derivation import derived_step
from handgrad.vram.xla_graph import Matmuls, Op, post_order, row_sum, stored
from handgrad.vram.xla_heap import temporaries

FUSED_BY_XLA = ("jax", "jax-autodiff")
_SCALARS = 8 * ALIGNMENT  # counts of steps, losses, and XLA's tables of tuples


@functools.lru_cache(4096)
def step_footprint(job: Job) -> Footprint:
    """A call of several steps needs no more."""
    return _held(job) + _passes(job, accumulates=False)


def fused_footprint(job: Job, steps: int) -> Footprint:
    return _held(job) + fused_call(job, steps)


@functools.lru_cache(4096)
def piece_footprint(job: Job, rows: int, is_shared: bool = False) -> Footprint:
    """The update that ends a step works in place. Devices that share a piece first average each gradient."""
    sums = Footprint(gradients=parameter_bytes(job))
    return _held(job) + sums + _passes(replace(job, batch=rows), accumulates=True, in_place=not is_shared)


@functools.lru_cache(4096)
def scoring_footprint(job: Job, rows: int) -> Footprint:
    loss = plain_loss(job.net, rows, _inputs(replace(job, batch=rows), 4), Matmuls(4, job.limits))
    return _held(job) + temporaries([loss], job.limits, in_worst_order=True)


def calls_cublas(job: Job) -> bool:
    """Whether XLA does, in a step."""
    step = _updates(job, accumulates=False, in_place=False) if job.backend in FUSED_BY_XLA else []
    return any(op.scratch for op in post_order(step, lambda op: op.args))


def _held(job: Job) -> Footprint:
    weights = parameter_bytes(job)
    scaling = 3 * aligned(4 * job.net.n) + 2 * aligned(4 * job.net.outputs)
    return Footprint(weights=weights, optimizer=MOMENTS[job.optimizer] * weights, batch=scaling, workspace=_SCALARS)


def _inputs(job: Job, itemsize: int) -> dict[str, Op]:
    """x and y pass one barrier, so x waits for y."""
    inputs = {name: Op("held", (), math.prod(shape), 4, "weights") for name, shape in job.net.shapes.items()}
    if targets := target_elements(job):
        inputs["y"] = Op("stored", (), targets, 4, "batch")
    inputs["x"] = Op("stored", (inputs["y"],) if targets else (), job.batch * job.net.n, itemsize, "batch")
    return inputs


def _passes(job: Job, accumulates: bool, in_place: bool = False) -> Footprint:
    if job.backend not in FUSED_BY_XLA:
        return script_call(job)
    one_try = _fused_passes(job, accumulates, in_place)
    if (job.backend, job.precision.name) != ("jax", "fp16"):
        return one_try
    # The loop of later tries keeps the batch and the first try's gradients beside its own temporaries.
    return one_try + Footprint(reserve=one_try.tensor_bytes)


def _fused_passes(job: Job, accumulates: bool, in_place: bool) -> Footprint:
    updates = _updates(job, accumulates, in_place)
    if job.net.family != "mlp" or job.net.dropout_sites:
        # Where branches meet, or a mask meets its layer, small choices of fusion that are not modelled decide which
        # order XLA keeps.
        return temporaries(updates, job.limits, in_worst_order=True)
    # Padding matters where a weight's gradient is itself a column sum.
    with_padding = job.net.outputs == 1 and any(op.is_padded for op in post_order(updates, lambda op: op.args))
    return temporaries(updates, job.limits, in_worst_order=False, with_padding=with_padding)


def _updates(job: Job, accumulates: bool, in_place: bool) -> list[Op]:
    """A step's updates all wait for the test that every gradient is finite. Adding to the sums need not."""
    itemsize = ITEMSIZES[job.precision.operand]
    inputs, matmuls = _inputs(job, itemsize), Matmuls(itemsize, job.limits)
    if job.backend == "jax":
        loss, grads = derived_step(job, inputs, matmuls)
    else:
        loss, grads = autodiff_step(job.net, job.batch, inputs, matmuls)
    for op in post_order(grads.values(), lambda op: op.args if op.kind == "loop" else ()):
        if op.kind == "call" or op in grads.values():
            op.role = "gradients"
    results = [loss]
    for name, shape in sorted(job.net.shapes.items()):
        results.append(stored(grads[name]) if math.prod(shape) in shape else grads[name])
    if in_place:
        readers = Counter(arg for op in post_order(results, lambda op: op.args) for arg in op.args)
        for name, shape in job.net.shapes.items():
            grad = grads[name]
            if (grad.kind, grad.itemsize, readers[grad]) == ("call", 4, 0) and math.prod(shape) not in shape:
                grad.elements = 0  # cuBLAS adds it to its sum in place
    if accumulates:
        return [Op("update", (result,), result.elements, 4) for result in results]
    is_finite = Op("stored", tuple(row_sum(result, 1, 4) for result in reversed(results)), 1, 1)
    itemsize = 4 * (1 + MOMENTS[job.optimizer])
    return [Op("update", (is_finite, result), result.elements, itemsize) for result in results]
