"""Runs every `wmma` kernel of every network, at sizes with ragged edges, for compute-sanitizer to watch."""

from concurrent.futures import ThreadPoolExecutor

from handgrad.backends import open_backend
from handgrad.backends.base import Backend
from handgrad.backends.cuda import CudaBackend
from handgrad.backends.step import step_on
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.check.schedule import Subject, subjects_named
from handgrad.compiler.codegen.cuda.launches import grouped
from handgrad.compiler.gpu.plan import Slots


def build(subject: Subject, precision: str) -> Backend:
    backend = open_backend("wmma", subject.net, precision)
    assert isinstance(backend, CudaBackend)
    planned = backend.plan(subject.batch, split=False)
    backend.launches(grouped(planned.phases["step"]), Slots(planned))
    return backend


def exercise(subject: Subject, backend: Backend) -> None:
    trial = draw_trial(subject.net, subject.batch, backend.precision)
    result = step_on(backend)(trial.case.params, trial.case.x, trial.case.y, trial.case.seed)
    trial.require_agreement(True, *result, f"in {subject.net} in {backend.precision.name}, ")


def all_jobs() -> list[tuple[Subject, str]]:
    unaligned = [subject for subject in subjects_named([]) if subject.size == "awkward"]
    aligned = subjects_named([], given=(600, 1184, 4))  # wide blocks, asynchronous copies and split sums
    largest = subjects_named(["2"], given=(300, 2048, None))  # the largest tiles, and TMA
    return [(subject, "fp16") for subject in unaligned] + [(subject, "bf16") for subject in aligned + largest]


if __name__ == "__main__":
    jobs = all_jobs()
    with ThreadPoolExecutor() as pool:  # only nvcc runs side by side: racecheck loses track of launches from threads
        backends = list(pool.map(lambda job: build(*job), jobs))
    for (subject, _), backend in zip(jobs, backends, strict=True):
        exercise(subject, backend)
    print(f"{len(jobs)} steps agree with float64")
