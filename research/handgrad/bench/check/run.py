"""Runs comparisons side by side in worker processes. A back end that crashes or hangs costs its own row."""

import contextlib
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from handgrad.backends import BACKENDS, arrays
from handgrad.backends.layers.steps import LayerStep, open_step, results_of
from handgrad.backends.step import value_and_grad
from handgrad.bench.check import agreement
from handgrad.bench.check.bounds import Trial, Verdict, draw_trial
from handgrad.bench.check.cases import PROBES
from handgrad.bench.check.gradcheck.finding import FLAWS, Finding
from handgrad.bench.check.schedule import GRADCHECK, STEPS, Comparison
from handgrad.bench.pool import Fields, Pool, ProgressBar, no_progress, outcome
from handgrad.errors import HandgradError, InconclusiveError
from handgrad.model import PRECISIONS, Layer, Network
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count, free_memory
from handgrad.system.workers import Worker, job_environment

_WORKER_BYTES = 2 * 2**30  # JAX, PyTorch and their contexts, on the host and on the GPU alike


@dataclass(frozen=True)
class CheckRecord:
    step: str
    network: str
    title: str
    size: str
    batch: int
    probe: str | None
    backend: str
    device: str
    precision: str
    against: str
    status: str  # ok, failed or skipped
    reason: str = ""
    error: float | None = None  # the largest over the loss and the gradients; None unless it is finite
    tensor: str = ""  # where it is largest, or if any is past its bound, where it is furthest past it
    bound: float | None = None  # that tensor's
    diagnosis: list[Finding] = field(default_factory=list)  # what is wrong with the derivation

    @property
    def finds_mistake(self) -> bool:
        return any(finding.kind not in FLAWS for finding in self.diagnosis)


_trial = functools.lru_cache(2 + len(PROBES))(draw_trial)


@functools.lru_cache(1)
def _opened(net: Network, backend: str, precision: str, device: str) -> Any:
    """A network's step, or a layer's back end."""
    if isinstance(net, Layer):
        return open_step(backend, net, precision, device)
    return value_and_grad(net, backend, precision, device)


def _of_layer(step: LayerStep, trial: Trial) -> Verdict:
    case = trial.case
    loss, grads = results_of(step, case.params, case.x, case.y, case.seed)
    verdict = trial.judge(step.by_hand, loss, grads)
    if verdict.share > 1 or not step.by_hand:
        return verdict
    out = arrays.to_numpy(step.inference(step.place(case.params, case.x, case.y)), "fp64")
    alone = trial.judge(True, *((out, grads) if step.net.is_loss else (None, {**grads, "out": out / len(out)})))
    return alone._replace(tensor=f"{alone.tensor} in inference") if alone.share > 1 else verdict


def measure(comparison: Comparison) -> Verdict:
    subject, runner = comparison.subject, comparison.runner
    step, by_hand = (
        _opened(subject.net, runner.backend, runner.precision, runner.device),
        BACKENDS[runner.backend].by_hand,
    )
    precision = PRECISIONS[runner.precision]
    trial = _trial(subject.net, subject.batch, precision, (by_hand,), comparison.probe, comparison.against)
    if isinstance(step, LayerStep):
        return _of_layer(step, trial)
    return trial.judge(by_hand, *step(trial.case.params, trial.case.x, trial.case.y, trial.case.seed))


def gradcheck(net: Network) -> Fields:
    from handgrad.bench.check.gradcheck.diagnosis import TOLERANCE, diagnose

    error, findings = diagnose(net)
    if not findings:
        return {"error": error, "bound": TOLERANCE}
    fields = {"status": "failed", "reason": "see the diagnosis", "diagnosis": findings}
    return fields | {"error": error if TOLERANCE < error < math.inf else None, "bound": TOLERANCE}


def compare(worker: Worker, comparison: Comparison) -> Fields:
    """The job of `check` and `doctor`. Its fields name a `tensor` whenever the back end gave a result."""
    if comparison.subject.size == GRADCHECK:
        return worker.call(gradcheck, comparison.subject.net)
    try:
        verdict = worker.call(measure, comparison)
    except InconclusiveError as error:
        subject, runner = comparison.subject, comparison.runner
        if comparison.step == STEPS[0]:  # without this step, nothing shows that the derivation is right
            return {"status": "failed", "reason": str(error)}
        place = f"{runner.backend} in {runner.precision}, {subject.net} at batch {subject.batch:,}"
        return {"status": "skipped", "reason": f"{place}: {error}"}
    fields = {name: value for name, value in verdict._asdict().items() if value != math.inf}
    return fields if verdict.share <= 1 else fields | {"status": "failed", "reason": str(verdict)}


def _record(comparison: Comparison, status: str, **fields: Any) -> CheckRecord:
    subject = comparison.subject
    return CheckRecord(
        step=comparison.step,
        network=subject.label,
        title=str(subject.net),
        size=subject.size,
        batch=subject.batch,
        probe=comparison.probe,
        **vars(comparison.runner),
        against=agreement.REFERENCES[comparison.against],
        status=status if status in ("ok", "skipped") else "failed",
        **fields,
    )


def _worker_count(comparisons: Sequence[Comparison]) -> int:
    subjects = {comparison.subject for comparison in comparisons}
    for subject in subjects:
        agreement.require_room_for_reference(subject.net, subject.batch)
    each = _WORKER_BYTES + 2 * max(agreement.reference_bytes(subject.net, subject.batch) for subject in subjects)
    gpu = find_gpu() if any(comparison.runner.device == "gpu" for comparison in comparisons) else None
    return max(1, min(cpu_count(), 16, free_memory() // each, gpu.memory_bytes // _WORKER_BYTES if gpu else 16))


def _batches(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    """Comparisons that share their inputs and their reference go to one worker."""
    batches: dict[object, list[Comparison]] = {}
    for comparison in comparisons:
        batches.setdefault((comparison.subject, comparison.runner.precision), []).append(comparison)
    return list(batches.values())


def run_comparisons(
    comparisons: Sequence[Comparison], timeout: float, progress: ProgressBar = no_progress
) -> list[CheckRecord]:
    """Returns one record for each comparison, in the order of STEPS. `timeout` is for each one, in seconds.

    A derivation that disagrees with autodiff is diagnosed, and its later steps are skipped: they would agree with it.
    """
    count = min(len(_batches(comparisons)), _worker_count(comparisons))
    environment = job_environment(threads=max(1, cpu_count() // count))
    records: dict[Comparison, CheckRecord] = {}

    def run_batch(batch: list[Comparison]) -> None:
        for each in batch:
            records[each] = record = _record(each, **outcome(compare, pool.worker(environment), each))
            advance(f"{record.title}, {record.backend}, {record.precision}")

    def explain(failed: Comparison) -> None:
        with contextlib.suppress(HandgradError):  # then the failures stand unexplained
            found = pool.worker(environment).call(gradcheck, failed.subject.net)
            records[failed] = replace(records[failed], diagnosis=found.get("diagnosis", []))

    def wrong_networks() -> set[str]:
        return {record.network for record in records.values() if record.finds_mistake}

    with progress("Checking", len(comparisons)) as advance, Pool(timeout, count) as pool:
        first = [comparison for comparison in comparisons if comparison.step == STEPS[0]]
        list(pool.map(run_batch, _batches(first)))
        # A mistake may show only at another size, such as an odd one.
        failed = {c.subject.label: c for c in reversed(first) if records[c].status == "failed" and records[c].tensor}
        list(pool.map(explain, [failed[label] for label in failed.keys() - wrong_networks()]))
        wrong = wrong_networks()
        for each in (c for c in comparisons if c.subject.label in wrong and c not in records):
            reason = f"The other back ends, until {each.subject.label} is put right"
            records[each] = _record(each, "skipped", reason=reason)
        list(pool.map(run_batch, _batches([comparison for comparison in comparisons if comparison not in records])))
    return sorted((records[comparison] for comparison in comparisons), key=lambda record: STEPS.index(record.step))
