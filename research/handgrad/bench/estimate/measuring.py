"""Runs a job on the GPU, in a process of its own, and reads what it took."""

import contextlib
import os
import pickle
import tempfile
from typing import Any

from handgrad.bench.estimate.models import Request
from handgrad.errors import HandgradError
from handgrad.system.hardware.gpu import bus_address, cuda_devices, require_gpu
from handgrad.system.workers import Worker
from handgrad.vram.loop import Loop, OwnNetwork
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import Run

_CALLS = 3  # the optimizer's state, and the allocator's cache, have settled by then
_MEASURE_SECONDS = 600


def measure_on_gpu(
    request: Request,
    loop: Loop,
    plan: MemoryPlan | None,
    timeout: float = _MEASURE_SECONDS,
    cap: int | None = None,
    is_autotuned: bool = False,
) -> dict[str, int]:
    """Returns the three sums of a Footprint, in bytes. `cap` is the most that a user's model may have reserved.

    XLA's autotuner takes what memory it finds, and the allocator's peak cannot be reset. So a job that `is_autotuned`
    runs twice, and is measured the second time, when its programs come from a cache.
    """
    try:
        is_portable = b"__main__" not in pickle.dumps(request)
    except Exception:
        is_portable = False
    if not is_portable and request.open().net is None:
        raise HandgradError("a model is measured in a new process, so give it by its file, as in model.py:build")
    environment = {}
    if cap:
        share = str(cap / require_gpu().memory_bytes)
        environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_PYTHON_CLIENT_MEM_FRACTION": share}
    with tempfile.TemporaryDirectory() as cache:
        if is_autotuned:
            environment |= {"JAX_COMPILATION_CACHE_DIR": cache, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        for _ in range(1 + is_autotuned):
            with Worker(environment) as worker:
                figures = worker.call(_measured, request, loop, plan, cap, timeout=timeout)
    return figures


def _measured(request: Request, loop: Loop, plan: MemoryPlan | None, cap: int | None) -> dict[str, int]:
    """In a container the driver knows the process by another number, and the rise in the GPU's use stands in.

    Under WSL or MIG, NVML may tell neither, and then the total is left out.
    """
    from handgrad.backends import out_of_memory_as_error
    from handgrad.system.hardware.sensors import Sensors

    require_gpu()
    sensors = Sensors(bus_address(cuda_devices()[0]))
    used_before = sensors.read().used_bytes
    model: Any = request.open(with_values=True)
    with out_of_memory_as_error(model.net or model.name, loop.batch):
        tensors, reserved = run_model(model, loop, plan, "gpu", cap)
    total, used = sensors.memory_by_process().get(os.getpid()), sensors.read().used_bytes
    if not total and used is not None and used_before is not None:
        total = used - used_before
    return {"tensor_bytes": tensors, "reserved_bytes": reserved} | ({"total_bytes": total} if total else {})


def run_model(model: Any, loop: Loop, plan: MemoryPlan | None, device: str, cap: int | None) -> tuple[int, int]:
    """Returns the peaks of the tensors and of the allocator. A CPU counts neither, and gives zeros."""
    if isinstance(model, OwnNetwork):
        pool = take_steps(model.run(loop), plan, device)
    elif model.backend == "jax":
        import jax

        model.train(loop, _CALLS)
        pool = jax.local_devices()[0].memory_stats() or {}
    else:
        import torch

        from handgrad.bench.estimate.torch_plain import run_plain_loop

        if cap and device == "gpu":
            torch.cuda.set_per_process_memory_fraction(min(1, cap / torch.cuda.get_device_properties(0).total_memory))
        run_plain_loop(model, loop, "cuda" if device == "gpu" else device, _CALLS)
        return torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    return pool.get("peak_bytes_in_use", 0), pool.get("peak_pool_bytes", 0)


def take_steps(run: Run, plan: MemoryPlan | None, device: str) -> dict[str, int]:
    """Takes `train`'s steps on synthetic rows, with the predicted total as --vram. Returns the allocator's figures.

    One call that scores follows. It adds to the context and must fit in the pool, but is no part of those figures.
    """
    from handgrad.training.display import Display
    from handgrad.training.problem import options_of
    from handgrad.training.start import prepare
    from handgrad.training.trainer import trainer_of

    import jax  # isort: skip (after handgrad.training, which keeps it from taking the whole GPU)

    job, plan = run.job, plan or MemoryPlan()
    options = options_of(job.net) | {
        "samples": job.batch * run.steps_per_call(plan),
        "held_out": 0,
        "epochs": _CALLS,
        "batch": job.batch,
        "optimizer": job.optimizer,
        "backend": job.backend,
        "precision": job.precision.name,
        "device": device,
        "stream": True,
        "vram": run.footprint(plan).total_bytes,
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
