"""Round figures for an H100, by which plans are ranked. They predict no time that is shown to anyone."""

from handgrad.vram.footprint import MOMENTS, Job

_FLOPS = {"fp32": 4e13, "tf32": 3e14, "fp16": 6e14, "bf16": 6e14}
_MEMORY = 2.5e12  # bytes a second
BUS = 3e10  # bytes a second, each way while both are in use
CALL_SECONDS = 3e-4  # for Python to start a program


def gpu_seconds(job: Job, flops: float, touched_bytes: float) -> float:
    return flops / _FLOPS[job.precision.name] + touched_bytes / _MEMORY


def update_seconds(job: Job) -> float:
    """A gradient is read twice, and a weight and its moments are read and written."""
    return gpu_seconds(job, 0, (16 + 8 * MOMENTS[job.optimizer]) * job.net.parameter_count)
