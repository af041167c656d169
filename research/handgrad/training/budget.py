"""A run's budget on the GPU: XLA's pool is sized to it, and the plan is chosen for it."""

import contextlib
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace

from handgrad.backends import BACKENDS
from handgrad.model import PRECISIONS
from handgrad.system.hardware.gpu import find_gpu, free_gpu_memory, most_pinned_bytes
from handgrad.system.hardware.host import free_memory
from handgrad.training import feed
from handgrad.training.display import Display
from handgrad.training.mesh import DeviceMesh
from handgrad.training.problem import Problem
from handgrad.training.settings import Settings
from handgrad.vram.amounts import GIB, MIB, in_gib
from handgrad.vram.choosing import Wishes, cheapest, choose
from handgrad.vram.context import context_bytes
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, Job
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import LEAST_POOL, MODELLED, Run

_LATE_CONTEXT = 368 * MIB  # what libraries add to a context that is already there, at most
# On a CPU, a copy of the data spares the loader, which takes a core from the steps. It costs a few compilations.
_LEAST_COPIED, _MOST_COPIED = 16 * MIB, 256 * MIB
_GROWTH = 3  # a pool that grows by doubling may reach this many times its tensors
_FRACTIONS = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
_HOST_POOL = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"  # otherwise 64
_PREALLOCATE, _ALLOCATOR = "XLA_PYTHON_CLIENT_PREALLOCATE", "XLA_PYTHON_CLIENT_ALLOCATOR"


@dataclass(frozen=True)
class Fit:
    plan: MemoryPlan
    most_scored: int | None = None
    budget: int | None = None  # in bytes, as is `predicted`; both are None where nothing is predicted
    predicted: int | None = None


def run_of(problem: Problem, settings: Settings) -> Run:
    """The run as the memory model sees it. PyTorch's back ends are not modelled, so JAX's autodiff stands in."""
    data, gpu = problem.data, find_gpu()
    job = Job(
        problem.net,
        min(settings.batch or 0, problem.split.training),
        settings.optimizer,
        PRECISIONS[settings.precision or BACKENDS[settings.backend].precisions[0]],
        settings.backend if settings.backend in MODELLED else "jax-autodiff",
        gpu.limits if gpu else H100,
    )
    size = DataSize(feed.row_bytes(data), feed.stored_bytes(data), problem.split.training)
    return Run(job, size, settings.devices or 1, settings.keeps_best)


@contextlib.contextmanager
def pool_sized(problem: Problem, settings: Settings, processes: int) -> Iterator[None]:
    """Sizes XLA's pool, if JAX starts inside this context. A pool that may fill is preallocated, as one region."""
    gpu, has_own_pool = find_gpu(), any(name in os.environ for name in (*_FRACTIONS, _ALLOCATOR))
    is_planned = settings.backend in MODELLED and settings.device != "cpu"
    if not gpu or not is_planned or (not settings.vram and (has_own_pool or processes > 1)):
        yield
        return
    run = run_of(problem, settings)
    room, context = free_gpu_memory() - _LATE_CONTEXT, context_bytes(run.job)
    room = max(LEAST_POOL, min(room, settings.vram - context) if settings.vram else room)
    plan = cheapest(run, room + context, Wishes(settings.stream, settings.micro_batch))
    wanted = {_FRACTIONS[0]: repr(room / gpu.memory_bytes)}
    if plan and plan.on_host and _HOST_POOL not in os.environ:
        wanted[_HOST_POOL] = str(math.ceil(free_memory() / GIB))
    if plan and _GROWTH * run.footprint(plan).reserved_bytes > room:
        wanted |= {_PREALLOCATE: "true", _ALLOCATOR: "bfc"}
    before = {name: os.environ.pop(name) for name in (*_FRACTIONS, *wanted) if name in os.environ}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name in wanted:
            del os.environ[name]
        os.environ.update(before)


def unusable_options(settings: Settings, mesh: DeviceMesh) -> dict[str, str]:
    """The options that do not suit these devices or this back end, with the reason for each."""
    faults = {}
    if settings.vram and settings.backend not in (MODELLED if mesh.device == "gpu" else ("jax", "jax-autodiff")):
        faults["vram"] = (
            f"--vram cannot plan for {settings.backend} on the {mesh.device.upper()}; use jax, or on a GPU also "
            "triton, wmma, cublas or jax-autodiff. --micro-batch works with every back end"
        )
    if settings.micro_batch and settings.micro_batch % mesh.size:
        faults["micro_batch"] = f"{mesh.size} devices cannot share a --micro-batch of {settings.micro_batch}"
    return faults


def fitted(problem: Problem, settings: Settings, mesh: DeviceMesh, earlier: MemoryPlan | None, display: Display) -> Fit:
    """`earlier` is the plan of a resumed run. It is kept if it fits, so that resuming does not change any bit."""
    run = run_of(problem, settings)
    on_gpu = mesh.device == "gpu" and (mesh.processes == 1 or bool(settings.vram))
    streams = settings.stream
    if streams is None and (not on_gpu or mesh.processes > 1):  # several processes must all choose alike
        is_worth_a_copy = _LEAST_COPIED <= feed.stored_bytes(problem.data) <= min(_MOST_COPIED, free_memory() // 8)
        streams = not (is_worth_a_copy and mesh.size == 1 and not settings.vram)
    micro_batch = settings.micro_batch if (settings.micro_batch or 0) < run.job.batch else None
    budget = _gpu_budget(settings, mesh, context_bytes(run.job), display) if on_gpu else settings.vram
    if budget is None:
        return Fit(MemoryPlan(bool(streams), micro_batch))
    if settings.backend not in MODELLED:
        resident = MemoryPlan(False, micro_batch)
        is_tight = 2 * run.footprint(resident).total_bytes > budget  # each library has its own copies
        return Fit(replace(resident, streams=is_tight if streams is None else streams))
    plan = choose(run, budget, Wishes(streams, settings.micro_batch), free_memory())
    if earlier and (run.may_use_blocks or not earlier.block_columns):
        kept = replace(earlier, streams=plan.streams or (earlier.streams and streams is None))
        plan = kept if run.footprint(kept).total_bytes <= budget else plan
    if on_gpu and (allowed := most_pinned_bytes(run.pinned_bytes(plan))) < run.pinned_bytes(plan):
        plan = choose(run, budget, Wishes(streams, settings.micro_batch, allowed), free_memory())
    return Fit(plan, run.most_scored(plan, budget), budget, run.footprint(plan).total_bytes)


def _gpu_budget(settings: Settings, mesh: DeviceMesh, context: int, display: Display) -> int:
    """The bytes that the run may use, as the driver would count them if nothing else were in this process."""
    pool = mesh.local[0].memory_stats() or {}
    reachable = pool.get("pool_bytes", 0) + free_gpu_memory()
    room = min(pool.get("bytes_limit") or reachable, reachable) - pool.get("bytes_in_use", 0)
    if settings.vram and pool.get("bytes_limit", 0) + context > max(settings.vram, context) + LEAST_POOL:
        display.note(
            f"JAX was already running, with a pool that may reach {in_gib(pool['bytes_limit'])}. The run's arrays stay "
            "within --vram. To limit the whole process, call train before any other use of JAX."
        )
    budget = room + context
    if not settings.vram:
        return budget
    if settings.vram <= budget + 4 * MIB:  # XLA rounds its pool down a little, which every plan's reserve allows for
        return settings.vram
    limit = "the GPU's free memory" if room >= reachable - _LATE_CONTEXT - 4 * MIB else "the pool that JAX started with"
    display.note(f"The budget is {in_gib(budget)}, less than --vram, because of {limit}.")
    return budget
