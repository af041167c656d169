"""`memory`: what a job needs, as predicted and as measured, and what that means for each GPU."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from handgrad.backends import backend_named, check_support
from handgrad.backends.capabilities import require_capability
from handgrad.bench.doctor.prospects import prospect
from handgrad.bench.estimate.measuring import measure_on_gpu
from handgrad.bench.estimate.models import PERCEPTRONS, Request
from handgrad.errors import BackendUnavailableError, HandgradError, one_of
from handgrad.model.precision import precision_named, require_training_precision
from handgrad.system.hardware.architecture import TENSOR_TYPES, tensor_types
from handgrad.system.hardware.builds import CUDA_12, OLD_TORCH_BUILD, why_unserved
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.system.hardware.gpu import Gpu, require_gpu
from handgrad.system.workers import WorkerError
from handgrad.vram import xla_absent, xla_step
from handgrad.vram.amounts import GIB, amount
from handgrad.vram.footprint import MOMENTS, Footprint
from handgrad.vram.loop import BY_XLA, UPPER_BOUND, Loop, Model, OwnNetwork
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import MODELLED
from handgrad.vram.verdicts import FitVerdict, Question

CARD_SIZES = (2, 4, 6, 8, 12, 16, 24, 32, 48, 80)  # GB on the box
USABLE = 0.91  # of that, for a process: the driver keeps some, and ECC a sixteenth
CANNOT_RUN, NO_TENSOR_CORES = "cannot run", "no tensor cores"
_ROUGHLY = 0.01  # how far a usual size's largest batch may be too small
_CURVE = tuple(4**power for power in range(9))


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes are those under `plan`, if the budget needs one. Without `vram` or `card`, `fits` is None."""

    network: str
    parameters: int
    batch: int
    optimizer: str | None  # these two are None for a JAX step, which has its own
    precision: str | None
    backend: str
    loop: str  # who trains it, in words
    is_own: bool  # whether it is a handgrad network, which `train` can offload
    method: str
    why_bound: str | None  # if the method is an upper bound
    tensor_bytes: int
    reserved_bytes: int
    total_bytes: int
    breakdown: dict[str, int]
    plain_bytes: int  # the total with no plan
    smallest_card_gb: int | None  # the smallest usual size that holds those
    data_bytes: int | None  # of `samples` rows, which need not be on the GPU
    card: str | None  # of several, the first that it fits, or else the first
    budget_bytes: int | None
    fits: bool | None
    plan: dict[str, Any] | None
    verdict: str | None
    largest_batch: int | None  # that fits the budget with no plan; 0 if none does
    measured: dict[str, int] | None
    remedy_bytes: int | None  # the largest budget that is too small, or else that of the next smaller usual size
    remedies: list[dict[str, Any]] = field(repr=False)  # the changes that save memory, and whether each fits those
    named_cards: list[dict[str, Any]] = field(repr=False)  # the verdict for each `card`
    cards: list[dict[str, Any]] = field(repr=False)  # the verdict for each usual size
    curve: list[dict[str, int]] = field(repr=False)  # the bytes against the batch, with no plan


def memory(
    net: Any,
    *,
    input_shape: Any = None,
    input_dtype: Any = None,
    args: Sequence[Any] | None = None,
    loss: str | Callable[..., Any] | None = None,
    batch: int | None = None,
    optimizer: str | None = None,
    precision: str | None = None,
    backend: str | None = None,
    samples: int | None = None,
    vram: int | str | None = None,
    card: str | Sequence[str] | None = None,
    measure: bool = False,
) -> MemoryEstimate:
    """Predicts the GPU memory that training `net` needs. Only `measure` needs a GPU.

    `net` is a `torch.nn.Module` or a Keras model with the `input_shape` of one sample, a JAX step with its example
    `args`, a handgrad network, or any name that the command takes. For a handgrad network, `backend="torch"` stands for
    a plain PyTorch loop, and any other for `handgrad.train`. The defaults are a batch of 256, Adam and fp32, or what
    the model itself says. `vram`, in bytes or as "4GB", is a budget, and so is each `card` that is named.
    """
    named = [gpu_named(name) for name in (card if isinstance(card, list | tuple) else [card] * (card is not None))]
    vram_bytes = None if vram is None else amount("vram", vram)
    for gpu in named:
        if vram_bytes and vram_bytes > gpu.memory_bytes:
            raise HandgradError(f"--vram {vram} is more than the {gpu.name} has")
    net = os.fspath(net) if isinstance(net, os.PathLike) else net
    backend = backend and _modelled(backend, precision)
    request = Request(net, batch, backend, input_shape, input_dtype, args, loss, samples)
    rows, here = request.rows, require_gpu() if measure else None
    model = request.open(with_values=measure and request.example in PERCEPTRONS and backend != "torch")
    loop = loop_of(model, getattr(model, "batch", rows), optimizer, precision)
    if here or (len(named) == 1 and not why_unserved(named[0].capability, driver=None)):
        require_capability(model.backend, loop.precision.name, here or named[0])
    answers = [_on_card(model, loop, gpu, here, vram_bytes) for gpu in named]
    budget: int | None
    verdict: FitVerdict | None
    if answers:
        gpu, question, budget, verdict = next((answer for answer in answers if answer[3].fits), answers[0])
    else:
        question, budget = _question(model, loop, here) if here else Question(model, loop), vram_bytes
        verdict = question.verdict(budget) if budget else None
    plan = verdict.plan if verdict else None
    footprint, plain, measured = question.footprint(plan), question.footprint().total_bytes, None
    if isinstance(model, OwnNetwork):
        footprint = _explained(model, question.loop, plan, footprint)
    if measure and (verdict is None or verdict.fits):
        cap, is_autotuned = (None, False) if model.net else (footprint.reserved_bytes, model.backend == "jax")
        measured = measure_on_gpu(request, question.loop, plan, cap=cap, is_autotuned=is_autotuned)
    runnable = [(room, own) for _, own, room, said in answers if not said.words.startswith(CANNOT_RUN)]
    too_small = [(room, own) for room, own in (runnable if named else [(budget or plain, question)]) if room < plain]
    smaller = [(usable_bytes(size), question) for size in CARD_SIZES if usable_bytes(size) < plain]
    goal, asked = max(too_small or smaller, key=lambda pair: pair[0], default=(None, question))
    batches = sorted({*_CURVE, loop.batch}) if question.takes_any_batch else [loop.batch]
    return MemoryEstimate(
        network=model.name,
        parameters=model.parameters,
        batch=loop.batch,
        optimizer=None if model.has_own_step else loop.optimizer,
        precision=None if model.has_own_step else (not precision and model.own_type) or loop.precision.name,
        backend=model.backend,
        loop=model.way,
        is_own=model.net is not None,
        method=model.method,
        why_bound=model.why_bound,
        tensor_bytes=footprint.tensor_bytes,
        reserved_bytes=footprint.reserved_bytes,
        total_bytes=footprint.total_bytes,
        breakdown=asdict(footprint),
        plain_bytes=plain,
        smallest_card_gb=smallest_card(plain),
        data_bytes=model.data.stored_bytes if model.data else None,
        card=gpu.name if named else None,
        budget_bytes=budget,
        **(_described(verdict) if verdict else dict.fromkeys(("fits", "plan", "verdict", "largest_batch"))),
        measured=measured,
        remedy_bytes=goal,
        remedies=[
            asdict(remedy) | {"fits": remedy.total_bytes <= goal, "smallest_card_gb": smallest_card(remedy.total_bytes)}
            for remedy in asked.remedies(goal)
        ]
        if goal
        else [],
        named_cards=[
            {"card": gpu.name, "budget_bytes": room, "total_bytes": own.footprint(said.plan).total_bytes}
            | _described(said)
            for gpu, own, room, said in answers
        ],
        cards=[{"size_gb": size, **_described(question.verdict(usable_bytes(size), _ROUGHLY))} for size in CARD_SIZES],
        curve=[{"batch": rows, **question.at_batch(rows).sums()} for rows in batches],
    )


def usable_bytes(size_gb: int) -> int:
    return round(USABLE * size_gb * GIB)


def smallest_card(nbytes: int) -> int | None:
    return next((size for size in CARD_SIZES if nbytes <= usable_bytes(size)), None)


def _question(model: Model, loop: Loop, gpu: Gpu) -> Question:
    return Question(model, replace(loop, limits=gpu.limits), tensor_types(gpu.name, gpu.capability))


def _on_card(
    model: Model, loop: Loop, gpu: Gpu, here: Gpu | None, vram: int | None
) -> tuple[Gpu, Question, int, FitVerdict]:
    """A job that is measured is predicted for the GPU that is `here`."""
    budget = min(vram or gpu.memory_bytes, round(USABLE * gpu.memory_bytes))
    if reason := _why_not_run(model.backend, loop.precision.name, gpu, here):
        return gpu, Question(model, loop), budget, FitVerdict(False, None, f"{CANNOT_RUN}: {reason}", 0)
    verdict = (question := _question(model, loop, here or gpu)).verdict(budget)
    if model.backend == "torch" and gpu.capability < CUDA_12.least_for_torch:
        verdict = replace(verdict, words=f"{verdict.words}, and that GPU needs {OLD_TORCH_BUILD}")
    if (name := loop.precision.name) in TENSOR_TYPES and name not in tensor_types(gpu.name, gpu.capability):
        verdict = replace(
            verdict, words=f"{verdict.words}; that GPU has {NO_TENSOR_CORES} for {name}, so that gains no speed"
        )
    return gpu, question, budget, verdict


def _why_not_run(backend: str, precision: str, gpu: Gpu, here: Gpu | None) -> str | None:
    """As `doctor` judges it, except that a user's own loop may have any build of PyTorch."""
    if unserved := why_unserved(gpu.capability, driver=None):
        return "{}; {}".format(*unserved)
    try:
        used = require_capability(backend, precision, here or gpu)
    except BackendUnavailableError as error:
        return str(error)
    found = prospect(backend_named(backend), used.capability, used.name)
    return None if found.available or backend == "torch" else f"for {backend}, {found.reason}; {found.remedy}"


def _explained(model: OwnNetwork, loop: Loop, plan: MemoryPlan | None, footprint: Footprint) -> Footprint:
    """Sets the model's method. In place of a bound on the tensors, it gives XLA's own figure if it can."""
    job = model.run(loop).job
    if not xla_step.is_bounded(job):
        model.method = "closed form" if job.backend == "jax" else "arena"
        return footprint
    model.method, model.why_bound = UPPER_BOUND, xla_absent.NO_PLUGIN
    if xla_absent.has_plugin():
        model.why_bound = "handgrad train sizes its pool by that bound"
    if plan or not xla_absent.has_plugin():
        return footprint
    from handgrad.bench.estimate.compiled_step import compiled_bytes

    try:
        spare = xla_step.step_footprint(job).tensor_bytes - xla_absent.without_gpu(compiled_bytes, job, "step")
    except WorkerError as error:
        model.why_bound = f"XLA could not compile it without a GPU ({error})"
        return footprint
    model.method, model.why_bound = BY_XLA, f"The tensors are XLA's own figure, but {model.why_bound}"
    of_activations = min(spare, footprint.activations)
    of_gradients = min(spare - of_activations, footprint.gradients)
    of_batch = spare - of_activations - of_gradients
    return footprint + Footprint(activations=-of_activations, gradients=-of_gradients, batch=-of_batch, reserve=spare)


def _described(verdict: FitVerdict) -> dict[str, Any]:
    plan = verdict.plan and asdict(verdict.plan)
    return {"fits": verdict.fits, "plan": plan, "verdict": verdict.words, "largest_batch": verdict.largest_batch}


def _modelled(backend: str, precision: str | None) -> str:
    info = backend_named(backend)
    if info.name not in (*MODELLED, "torch"):
        fault = "has no model of its memory" if "gpu" in info.devices else "does not run on a GPU"
        raise HandgradError(f"{info.name} {fault}; choose from {', '.join(MODELLED)}, torch")
    check_support(info, precision, "gpu")
    return info.name


def loop_of(model: Model, batch: int, optimizer: object, precision: str | None) -> Loop:
    if model.has_own_step and (optimizer, precision) != (None, None):
        raise HandgradError("a JAX step has its own optimizer and precision, so it takes neither")
    usual = backend_named(model.backend).precisions
    chosen = precision_named(precision or (model.precision if model.precision in usual else usual[0]))
    require_training_precision(chosen.name)
    return Loop(
        batch, model.optimizer if optimizer is None else one_of("optimizer", str(optimizer).lower(), MOMENTS), chosen
    )
