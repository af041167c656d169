"""Runs a job on the GPU, in a process of its own, and reads what it took."""

import contextlib
import os

from handgrad.system.hardware.gpu import nvml_handle
from handgrad.system.workers import Worker
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import Run
from handgrad.vram.verdicts import Question

_CALLS = 3  # the optimizer's state, and the allocator's cache, have settled by then


def measure_on_gpu(question: Question, plan: MemoryPlan | None, timeout: float | None = None) -> dict[str, int]:
    """Returns the three sums of a Footprint, in bytes."""
    with Worker() as worker:
        return worker.call(_measured, question, plan, timeout=timeout)


def _measured(question: Question, plan: MemoryPlan | None) -> dict[str, int]:
    """In a container the driver knows the process by another number, and the rise in the GPU's use stands in."""
    import pynvml

    from handgrad.backends.base import out_of_memory_as_error

    job, handle = question.job, nvml_handle()
    used_before = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    with out_of_memory_as_error(job.net, job.batch):
        if job.backend == "torch":
            import torch

            from handgrad.bench.estimate.torch_plain import run_plain_loop

            run_plain_loop(job, "cuda", _CALLS)
            tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        else:
            pool = take_steps(question, plan, "gpu")
            tensors, reserved = pool["peak_bytes_in_use"], pool["peak_pool_bytes"]
    own = [p.usedGpuMemory for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle) if p.pid == os.getpid()]
    total = own[0] if own and own[0] else pynvml.nvmlDeviceGetMemoryInfo(handle).used - used_before
    return {"tensor_bytes": tensors, "reserved_bytes": reserved, "total_bytes": total}


def take_steps(question: Question, plan: MemoryPlan | None, device: str) -> dict[str, int]:
    """Takes `train`'s steps on synthetic rows, with the predicted total as --vram. Returns the allocator's figures.

    One call that scores follows. It adds to the context and must fit in the pool, but is no part of those figures.
    """
    from handgrad.training.display import Display
    from handgrad.training.problem import options_of
    from handgrad.training.start import prepare
    from handgrad.training.trainer import trainer_of

    import jax  # isort: skip (after handgrad.training, which keeps it from taking the whole GPU)

    job, plan = question.job, plan or MemoryPlan()
    options = options_of(job.net) | {
        "samples": job.batch * Run(job, question.data).steps_per_call(plan),
        "held_out": 0,
        "epochs": _CALLS,
        "batch": job.batch,
        "optimizer": job.optimizer,
        "backend": job.backend,
        "precision": job.precision.name,
        "device": device,
        "stream": True,
        "vram": question.footprint(plan).total_bytes,
    }
    start = prepare(options, None, 1, Display(quiet=True), plan)
    trainer = trainer_of(start)
    state, schedule = trainer.first_state(), start.schedule
    orders = list(schedule.batches(range(_CALLS)))
    orders = [order for order in orders if order.trains] + orders[-1:]
    with contextlib.closing(start.deliveries(schedule, orders)) as deliveries:
        for order, delivery in deliveries:
            if order.trains:
                state, outcome = trainer.advance(state, delivery.result(), order)
            else:
                figures = start.mesh.local[0].memory_stats() or {}
                outcome = trainer.score(state, delivery.result(), order)
            jax.block_until_ready(outcome)
    return figures
