"""What the back ends that run a recorded program need for a gradient or a whole step, besides the state."""

import functools
import math
from typing import Any

from handgrad.compiler.gpu.arena import aligned
from handgrad.compiler.gpu.casts import with_casts
from handgrad.compiler.gpu.outputs import with_outputs_apart
from handgrad.compiler.gpu.plan import Plan, Target
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.gpu.step import Tries, plan_step
from handgrad.compiler.lowering import step_program, with_checked_labels
from handgrad.compiler.optimizers import Optimizer, with_update
from handgrad.model import ITEMSIZES, Program
from handgrad.vram.feeding import unrolled_steps
from handgrad.vram.footprint import Footprint, Job


def parameter_bytes(job: Job, itemsize: int = 4) -> int:
    return sum(aligned(itemsize * math.prod(shape)) for shape in job.net.shapes.values())


def target_elements(job: Job) -> int:
    return job.batch * job.net.target_columns


def target_of(job: Job) -> Target[Any]:
    """Imported on demand, since the CUDA back ends load the driver's bindings."""
    if job.backend == "triton":
        from handgrad.backends.triton import TritonTarget

        return TritonTarget(job.limits, job.precision.name)
    from handgrad.backends.cublas import CublasTarget
    from handgrad.backends.cuda import CudaTarget

    return (CublasTarget if job.backend == "cublas" else CudaTarget)(job.limits)


@functools.lru_cache(256)
def script_call(job: Job) -> Footprint:
    """All the operands and results of the one call, beside which the update needs next to nothing.

    The kernels get the fp32 weights, and keep any 16-bit copies in their arena.
    """
    net, target, precision = job.net, target_of(job), job.precision

    def plan_try(step: Program, split: bool) -> Plan[Any]:
        return plan(
            with_checked_labels(step, net.outputs) if net.target == "labels" else step, precision, target, split
        )

    tries: Tries = "first" if job.backend == "cublas" else "both"
    planned = with_outputs_apart(plan_step(plan_try, net, job.batch, precision, tries=tries))
    types = dict.fromkeys(net.shapes, "fp32") | {"labels": {"y": "i32"}, "values": {"y": "fp32"}}.get(net.target, {})
    planned = with_casts(planned, types, target, lambda *_: False)
    return Footprint(
        gradients=parameter_bytes(job),
        activations=planned.arena_bytes,
        batch=aligned(ITEMSIZES[precision.operand] * job.batch * net.n) + aligned(4 * target_elements(job)),
        workspace=job.limits.cublas_workspace * (job.backend == "cublas"),
    )


def copies_bytes(job: Job) -> int:
    itemsize = ITEMSIZES[job.precision.operand]
    return parameter_bytes(job, itemsize) if itemsize < 4 else 0


@functools.lru_cache(1024)
def fused_call(job: Job, steps: int) -> Footprint:
    """A call whose kernels also update the weights. What is stored of a gradient lies in the arena."""
    step = with_update(step_program(job.net, job.batch, job.precision), Optimizer(job.optimizer), job.precision.operand)
    planned = with_outputs_apart(plan(step, job.precision, target_of(job), split=False))
    rows = sum(aligned(planned.inputs[name].nbytes) for name in ("x", "y") if name in planned.inputs)
    return Footprint(
        weights=copies_bytes(job),
        activations=planned.arena_bytes,
        batch=rows * (1 if job.backend == "cublas" else unrolled_steps(job.net, job.batch, steps)),
        workspace=job.limits.cublas_workspace * (job.backend == "cublas"),
    )
