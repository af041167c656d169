"""`memory`: what a job needs, and what that means for each GPU."""

import os
from dataclasses import asdict, dataclass, field
from typing import Any

from handgrad.backends import backend_named, check_support
from handgrad.backends.capabilities import require_capability
from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model.network import Network
from handgrad.model.networks import open_network
from handgrad.model.precision import precision_named, require_training_precision
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.system.hardware.gpu import Gpu, require_gpu
from handgrad.vram.amounts import GIB, amount
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, MOMENTS, Job
from handgrad.vram.run import MODELLED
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
    network = net if isinstance(net, Network) else open_network(net)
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
    plan = verdict.plan if verdict else None
    footprint, measured = question.footprint(plan), None
    if measure and (verdict is None or verdict.fits):
        from handgrad.bench.estimate.measuring import measure_on_gpu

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
