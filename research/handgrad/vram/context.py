"""What the driver counts for a process beyond its allocator's memory.

The sizes were read on an H100 under CUDA 13. An older GPU needs less, which is not counted on.
"""

import functools
from collections.abc import Set

from handgrad.compiler.offload.passes import is_matrix
from handgrad.vram import xla_step
from handgrad.vram.amounts import MIB
from handgrad.vram.feeding import steps_at_once
from handgrad.vram.footprint import H100, MOMENTS, Job
from handgrad_native.blocks import Limits

_OF_PYTORCH = 742 * MIB  # with cuBLAS for its forward and its backward thread
_OF_JAX = 556 * MIB
_CUBLAS = 68 * MIB  # for each library that starts it
_SPARE = 16 * MIB  # for more kernels than a perceptron has, and for what the driver books to no process
_CUDNN = 32 * MIB  # for its kernels and those of attention; twelve models took up to 18 MiB
_LOOPS = 96 * MIB  # two GRUs under JAX took 76 MiB more than its other models may
_FOREIGN_CALLS = 176 * MIB  # cuDNN's LSTM under JAX took 156 MiB more
_STACKS = 2 * MIB  # on each multiprocessor: 1 KiB for each thread that it can hold
_PAGE_TABLES = 8 / 4096  # on the GPU, for each byte of pinned host memory


@functools.lru_cache(1024)
def context_bytes(job: Job) -> int:
    """It is the same under every plan, since XLA's pool is sized before the plan is settled."""
    if job.backend == "torch":
        return torch_context(job.limits, has_cudnn=False)
    stacks = _stacks(job.limits)
    most_pinned = 2 * 4 * (2 + MOMENTS[job.optimizer]) * job.net.parameter_count  # the host's pool grows by doubling
    cublas = _CUBLAS * (_xla_starts_cublas(job) + (job.backend == "cublas"))
    return _OF_JAX + cublas + _SPARE + stacks + round(_PAGE_TABLES * most_pinned)


def torch_context(limits: Limits, has_cudnn: bool) -> int:
    return _OF_PYTORCH + _stacks(limits) + _CUDNN * has_cudnn


def jax_context(limits: Limits, primitives: Set[str]) -> int:
    """Of a user's step, by the names of the primitives in its jaxpr."""
    libraries = _CUBLAS + _CUDNN * ("conv_general_dilated" in primitives) + _FOREIGN_CALLS * ("ffi_call" in primitives)
    return _OF_JAX + _SPARE + _stacks(limits) + libraries + _LOOPS * bool(primitives & {"scan", "while"})


def _stacks(limits: Limits) -> int:
    return _STACKS * max(0, limits.multiprocessors - H100.multiprocessors)


def _xla_starts_cublas(job: Job) -> bool:
    """Scoring goes through XLA with every back end, on as many rows as a call trains on."""
    if job.net.family != "mlp":  # only a perceptron's matmuls are followed closely enough to say no
        return True
    scores_rows = job.batch > 1 or steps_at_once(job.net, 1) > 1
    takes_vectors = job.backend in xla_step.FUSED_BY_XLA and job.precision.operand != "fp32"  # if they are large
    return (scores_rows or takes_vectors) and any(map(is_matrix, job.net.matrix_shapes.values()))
