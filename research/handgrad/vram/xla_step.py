"""The peak of XLA's allocator while `train` runs on one GPU, without the buffers that the rows arrive in.

A program needs its arguments, which the donated results overwrite, and one allocation for its temporaries.

xla_compiled    that allocation for the back ends that run a recorded program
xla_perceptron  the same for a perceptron in `jax`, by a closed form
xla_bound       an upper bound for all else that XLA fuses, and for scoring
"""

import functools
from dataclasses import replace

from handgrad.compiler.gpu.arena import ALIGNMENT, aligned
from handgrad.compiler.lowering import scoring_program, step_program
from handgrad.compiler.small_matmuls import split_k
from handgrad.model import ITEMSIZES
from handgrad.vram.footprint import MOMENTS, Footprint, Job
from handgrad.vram.xla_bound import stored_bytes
from handgrad.vram.xla_compiled import fused_call, parameter_bytes, script_call, target_elements
from handgrad.vram.xla_perceptron import perceptron_temporaries

FUSED_BY_XLA = ("jax", "jax-autodiff")
_SCALARS = 8 * ALIGNMENT  # counts of steps, losses, and XLA's tables of tuples


def is_bounded(job: Job) -> bool:
    """Whether only an upper bound is known of its temporaries."""
    has_closed_form = job.backend == "jax" and job.net.family == "mlp" and not job.net.dropout_sites
    return job.backend in FUSED_BY_XLA and not (has_closed_form and job.precision.name != "fp16")


@functools.lru_cache(4096)
def step_footprint(job: Job, is_shared: bool = False) -> Footprint:
    """It serves a call of several steps too, whose other order of kernels the reserve allows for.

    Devices that share a step average its gradients in fp32.
    """
    return held_footprint(job) + _passes(job, accumulates=False, is_shared=is_shared)


def fused_footprint(job: Job, steps: int) -> Footprint:
    return held_footprint(job) + fused_call(job, steps)


@functools.lru_cache(4096)
def piece_footprint(job: Job, rows: int, is_shared: bool = False) -> Footprint:
    """The update that ends a step works in place. Devices that share a piece first average each gradient."""
    sums = Footprint(gradients=parameter_bytes(job))
    return held_footprint(job) + sums + _passes(replace(job, batch=rows), accumulates=True, is_shared=is_shared)


@functools.lru_cache(4096)
def scoring_footprint(job: Job, rows: int) -> Footprint:
    temporaries = stored_bytes(scoring_program(job.net, rows), 4, job.limits)
    return held_footprint(job) + Footprint(activations=temporaries, batch=_batch_bytes(replace(job, batch=rows), 4))


def held_footprint(job: Job) -> Footprint:
    weights = parameter_bytes(job)
    scaling = 3 * aligned(4 * job.net.n) + 2 * aligned(4 * job.net.outputs)
    return Footprint(weights=weights, optimizer=MOMENTS[job.optimizer] * weights, batch=scaling, workspace=_SCALARS)


def _batch_bytes(job: Job, itemsize: int) -> int:
    return aligned(itemsize * job.batch * job.net.n) + aligned(4 * target_elements(job))


def _passes(job: Job, accumulates: bool, is_shared: bool) -> Footprint:
    if job.backend not in FUSED_BY_XLA:
        return script_call(job)
    if not is_bounded(job):
        return perceptron_temporaries(job, accumulates, is_shared)
    size, gradients = ITEMSIZES[job.precision.operand], parameter_bytes(job)
    if job.backend == "jax":
        program = step_program(job.net, job.batch, job.precision)
        matmuls = [(*value.shape, value.args[0].shape[1]) for value in program.values if value.op == "matmul"]
        temporaries = stored_bytes(program, size, job.limits)
        temporaries += sum(4 * m * n * (split_k(m, n, k, job.precision) - 1) for m, n, k in matmuls)
    else:
        temporaries = stored_bytes(scoring_program(job.net, job.batch), size, job.limits, is_differentiated=True)
    if (job.backend, job.precision.name) == ("jax", "fp16"):  # the loop of later tries keeps the first try's gradients
        temporaries += gradients
    return Footprint(gradients=gradients, activations=max(0, temporaries - gradients), batch=_batch_bytes(job, size))
