"""`memory`: what a job needs, as predicted and as measured, and what that means for each GPU."""

import contextlib
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from handgrad.backends import backend_named, check_support
from handgrad.backends.capabilities import require_capability
from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model import Network, open_network
from handgrad.model.precision import precision_named, require_training_precision
from handgrad.system.hardware.builds import why_unserved
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.system.hardware.gpu import Gpu, bus_address, cuda_devices, require_gpu
from handgrad.system.workers import Worker
from handgrad.vram.amounts import GIB, amount
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, MOMENTS, Job
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import MODELLED, Run
from handgrad.vram.verdicts import FitVerdict, Question

CARD_SIZES = (2, 4, 6, 8, 12, 16, 24, 32, 48, 80)  # GB on the box
USABLE = 0.91  # of that, for a process: the driver keeps some, and ECC a sixteenth
EXAMPLES = {"mnist": ("784-256-10", 70_000), "cifar10": ("3072-1024-256-10", 60_000)}  # a pixel is one byte
_ROUGHLY = 0.01  # how far a usual size's largest batch may be too small
_CURVE = tuple(4**power for power in range(9))


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes are those under `plan`, if the budget needs one. Without `vram` or `card`, `fits` is None."""

    network: str
    parameters: int
    batch: int
    optimizer: str
    precision: str
    backend: str
    tensor_bytes: int
    reserved_bytes: int
    total_bytes: int
    breakdown: dict[str, int]
    data_bytes: int | None  # of `samples` rows, which need not be on the GPU
    card: str | None
    budget_bytes: int | None
    fits: bool | None
    plan: dict[str, Any] | None
    verdict: str | None
    largest_batch: int | None  # that fits the budget with no plan; 0 if none does
    measured: dict[str, int] | None
    cards: list[dict[str, Any]] = field(repr=False)  # the verdict for each usual size
    curve: list[dict[str, int]] = field(repr=False)  # the bytes against the batch, with no plan


def memory(
    net: Network | str | int | os.PathLike[str],
    *,
    batch: int = 256,
    optimizer: str = "adam",
    precision: str | None = None,
    backend: str = "jax",
    samples: int | None = None,
    vram: int | str | None = None,
    card: str | None = None,
    measure: bool = False,
) -> MemoryEstimate:
    """Predicts the GPU memory that training `net` needs. Only `measure` needs a GPU.

    `net` is a network, its name on the command line, "mnist" or "cifar10". `backend="torch"` stands for a plain
    PyTorch loop, and any other for `handgrad.train`. `vram`, in bytes or as "4GB", or a `card` by name, is a budget.
    """
    is_example = isinstance(net, str) and net.strip().lower() in EXAMPLES
    samples = None if samples is None else whole_number("samples", samples, most=2**48)
    if is_example:
        net, usual_samples = EXAMPLES[str(net).strip().lower()]
        samples = samples or usual_samples
    network = net if type(net) is Network else open_network(net)
    named = None if card is None else gpu_named(card)
    budget = None if vram is None else amount("vram", vram)
    if named:
        if budget and budget > named.memory_bytes:
            raise HandgradError(f"--vram {vram} is more than the {named.name} has")
        budget = min(budget or named.memory_bytes, round(USABLE * named.memory_bytes))
    batch = min(whole_number("batch", batch), samples or batch)
    job = _job(network, batch, optimizer, precision, backend, require_gpu() if measure else named)
    question = Question(job, DataSize.of(network, samples, itemsize=1 if is_example and not measure else 4))
    verdict = question.verdict(budget) if budget else None
    if named and (unserved := why_unserved(named.capability, driver=None)):
        verdict = FitVerdict(False, None, "cannot run: {}; {}".format(*unserved), 0)
    plan = verdict.plan if verdict else None
    footprint, measured = question.footprint(plan), None
    if measure and (verdict is None or verdict.fits):
        measured = measure_on_gpu(question, plan)
    return MemoryEstimate(
        network=str(network),
        parameters=network.parameter_count,
        batch=batch,
        optimizer=job.optimizer,
        precision=job.precision.name,
        backend=job.backend,
        tensor_bytes=footprint.tensor_bytes,
        reserved_bytes=footprint.reserved_bytes,
        total_bytes=footprint.total_bytes,
        breakdown=asdict(footprint),
        data_bytes=question.data.stored_bytes,
        card=named.name if named else None,
        budget_bytes=budget,
        **(_described(verdict) if verdict else dict.fromkeys(("fits", "plan", "verdict", "largest_batch"))),
        measured=measured,
        cards=[
            {"size_gb": size, **_described(question.verdict(round(USABLE * size * GIB), _ROUGHLY))}
            for size in CARD_SIZES
        ],
        curve=[{"batch": rows, **question.at_batch(rows).footprint().sums()} for rows in sorted({*_CURVE, batch})],
    )


def _described(verdict: FitVerdict) -> dict[str, Any]:
    plan = verdict.plan and asdict(verdict.plan)
    return {"fits": verdict.fits, "plan": plan, "verdict": verdict.words, "largest_batch": verdict.largest_batch}


def _job(net: Network, batch: int, optimizer: object, precision: str | None, backend: str, card: Gpu | None) -> Job:
    info = backend_named(backend)
    if info.name not in (*MODELLED, "torch"):
        fault = "has no model of its memory" if "gpu" in info.devices else "does not run on a GPU"
        raise HandgradError(f"{info.name} {fault}; choose from {', '.join(MODELLED)}, torch")
    check_support(info, precision, "gpu")
    chosen = precision_named(precision or info.precisions[0])
    require_training_precision(chosen.name)
    limits = require_capability(info.name, chosen.name, card).limits if card else H100
    return Job(net, batch, one_of("optimizer", str(optimizer).lower(), MOMENTS), chosen, info.name, limits)


_CALLS = 3  # the optimizer's state, and the allocator's cache, have settled by then
_MEASURE_SECONDS = 600


def measure_on_gpu(question: Question, plan: MemoryPlan | None, timeout: float = _MEASURE_SECONDS) -> dict[str, int]:
    """Runs the job in a process of its own, and returns the three sums of a Footprint, in bytes."""
    with Worker() as worker:
        return worker.call(_measured, question, plan, timeout=timeout)


def _measured(question: Question, plan: MemoryPlan | None) -> dict[str, int]:
    """In a container the driver knows the process by another number, and the rise in the GPU's use stands in.

    Under WSL or MIG, NVML may tell neither, and then the total is left out.
    """
    from handgrad.backends import out_of_memory_as_error
    from handgrad.system.hardware.sensors import Sensors

    require_gpu()
    job, sensors = question.job, Sensors(bus_address(cuda_devices()[0]))
    used_before = sensors.read().used_bytes
    with out_of_memory_as_error(job.net, job.batch):
        if job.backend == "torch":
            import torch

            from handgrad.bench.estimate.torch_plain import run_plain_loop

            run_plain_loop(job, "cuda", _CALLS)
            tensors, reserved = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
        else:
            pool = take_steps(question, plan, "gpu")
            tensors, reserved = pool["peak_bytes_in_use"], pool["peak_pool_bytes"]
    total, used = sensors.memory_by_process().get(os.getpid()), sensors.read().used_bytes
    if not total and used is not None and used_before is not None:
        total = used - used_before
    return {"tensor_bytes": tensors, "reserved_bytes": reserved} | ({"total_bytes": total} if total else {})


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
