"""One run of the benchmark, from its options to its records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from handgrad.bench.check.schedule import Subject
from handgrad.bench.pool import ProgressBar
from handgrad.bench.suite.drawn import RANDOM
from handgrad.bench.suite.entries import (
    ALL_LAYERS,
    LAYERS,
    SHAPES,
    WAYS,
    Contender,
    cases,
    chosen_contenders,
    standard_layers,
    trained_cases,
)
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.suite.run import run_suite
from handgrad.bench.suite.training import run_training
from handgrad.errors import HandgradError
from handgrad.model import Layer, Sizes, opened_all
from handgrad.model.networks import is_layer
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
    standard = list(dict.fromkeys(name for name, _, _ in LAYERS))
    names = opened_all([each for name in names for each in (standard if name == ALL_LAYERS else [name])], layers=True)
    contenders = chosen_contenders(backends, device, precision, ways, is_whole, set(map(is_layer, names)) or {False})
    device, trains = contenders[0].runner.device, {contender.way == "train" for contender in contenders}
    listed = [*SHAPES[device], *[RANDOM] * is_whole] if shapes is None else list(map(str.strip, shapes.split(",")))
    listed = [] if is_whole and trains == {True} else listed
    if seed is not None and RANDOM not in listed:
        raise HandgradError("--seed has no effect without random shapes; add --shapes random")
    layers = standard_layers(names, device) if shapes is None and not sizes else []
    others = [name for name in names if all(name != subject.label for subject in layers)]
    subjects, left_out = cases(others, listed, device, sizes, seed or 0) if others or not names else ([], [])
    trained = trained_cases(device) if is_whole else [each for each in subjects if not isinstance(each.net, Layer)]
    subjects += layers
    return SuitePlan(contenders, trained * (True in trains), subjects * (False in trains), left_out, seed or 0)


def run_plan(plan: SuitePlan, timeout: float, note: Note, progress: ProgressBar) -> Iterator[SuiteRecord]:
    layers = [subject for subject in plan.subjects if isinstance(subject.net, Layer)]
    networks = [subject for subject in plan.subjects if subject not in layers]
    for run, subjects in ((run_training, plan.trained), (run_suite, networks), (run_suite, layers)):
        kind = run is run_training, subjects is layers
        contenders = [each for each in plan.contenders if (each.way == "train", WAYS[each.way].of_layers) == kind]
        if subjects and contenders:
            for record in run(subjects, contenders, timeout, note, progress):
                yield replace(record, seed=plan.seed) if record.shape == RANDOM else record
