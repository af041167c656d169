"""One run of the benchmark, from its options to its records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from handgrad.bench.check.schedule import Subject
from handgrad.bench.pool import ProgressBar
from handgrad.bench.suite.drawn import RANDOM
from handgrad.bench.suite.entries import SHAPES, Contender, cases, chosen_contenders, trained_cases
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.suite.run import run_suite
from handgrad.bench.suite.training import run_training
from handgrad.errors import HandgradError
from handgrad.model import Sizes
from handgrad.system.words import Note


@dataclass(frozen=True)
class SuitePlan:
    contenders: list[Contender]
    trained: list[Subject]  # the cases of the way `train`
    subjects: list[Subject]  # and of the other ways
    left_out: list[str]
    seed: int


def plan_suite(
    names: Sequence[str],
    shapes: str | None = None,
    ways: str | None = None,
    seed: int | None = None,
    sizes: Sizes | None = None,
    backends: str | None = None,
    device: str | None = None,
    precision: str | None = None,
) -> SuitePlan:
    """With no networks, shapes or sizes it is the whole benchmark, which trains its own perceptrons."""
    is_whole = not names and shapes is None and not sizes
    contenders = chosen_contenders(backends, device, precision, ways, is_whole)
    device, trains = contenders[0].runner.device, {contender.way == "train" for contender in contenders}
    listed = [*SHAPES[device], *[RANDOM] * is_whole] if shapes is None else list(map(str.strip, shapes.split(",")))
    listed = [] if is_whole and trains == {True} else listed
    if seed is not None and RANDOM not in listed:
        raise HandgradError("--seed has no effect without random shapes; add --shapes random")
    subjects, left_out = cases(names, listed, device, sizes, seed or 0)
    trained = trained_cases(device) if is_whole else subjects
    return SuitePlan(contenders, trained * (True in trains), subjects * (False in trains), left_out, seed or 0)


def run_plan(plan: SuitePlan, timeout: float, note: Note, progress: ProgressBar) -> Iterator[SuiteRecord]:
    for run, subjects, trains in ((run_training, plan.trained, True), (run_suite, plan.subjects, False)):
        if subjects:
            contenders = [each for each in plan.contenders if (each.way == "train") == trains]
            for record in run(subjects, contenders, timeout, note, progress):
                yield replace(record, seed=plan.seed) if record.shape == RANDOM else record
