"""What the driver counts for a process beyond its allocator's memory.

The sizes were read on an H100 under CUDA 13. An older GPU needs less, which is not counted on.
"""

import functools

from handgrad.compiler.offload.passes import is_matrix
from handgrad.vram import xla_step
from handgrad.vram.amounts import MIB
from handgrad.vram.feeding import steps_at_once
from handgrad.vram.footprint import H100, MOMENTS, Job

_OF_PYTORCH = 742 * MIB  # with cuBLAS for its forward and its backward thread
_OF_JAX = 556 * MIB
_CUBLAS = 68 * MIB  # for each library that starts it
_SPARE = 16 * MIB  # for more kernels than a perceptron has, and for what the driver books to no process
_STACKS = 2 * MIB  # on each multiprocessor: 1 KiB for each thread that it can hold
_PAGE_TABLES = 8 / 4096  # on the GPU, for each byte of pinned host memory


@functools.lru_cache(1024)
def context_bytes(job: Job) -> int:
    """It is the same under every plan, since XLA's pool is sized before the plan is settled."""
    stacks = _STACKS * max(0, job.limits.multiprocessors - H100.multiprocessors)
    if job.backend == "torch":
        return _OF_PYTORCH + stacks
    most_pinned = 2 * 4 * (2 + MOMENTS[job.optimizer]) * job.net.parameter_count  # the host's pool grows by doubling
    cublas = _CUBLAS * (_xla_starts_cublas(job) + (job.backend == "cublas"))
    return _OF_JAX + cublas + _SPARE + stacks + round(_PAGE_TABLES * most_pinned)


def _xla_starts_cublas(job: Job) -> bool:
    """Scoring goes through XLA with every back end, on as many rows as a call trains on."""
    if job.net.family != "mlp":  # only a perceptron's matmuls are followed closely enough to say no
        return True
    scores_rows = job.batch > 1 or steps_at_once(job.net, 1) > 1
    return (scores_rows and any(map(is_matrix, job.net.matrix_shapes.values()))) or xla_step.calls_cublas(job)
