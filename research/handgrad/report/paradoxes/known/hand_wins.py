"""A gradient derived by hand is faster than autodiff's."""

from dataclasses import replace

from handgrad.backends import BACKENDS
from handgrad.bench.sweep.record import grouped
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import timed
from handgrad.report.paradoxes.surprise import (
    TWO_STEPS,
    Cause,
    Control,
    Evidence,
    Paradox,
    Records,
    Surprise,
    alike,
    between,
    slower_pairs,
    strongest,
)

_KERNELS = Cause(
    "kernels",
    Text("our own kernels", "наши собственные вычислительные ядра"),
    Text("run the same derivation under jax.jit", "выполнить тот же вывод под jax.jit"),
)


def _fastest_of_each_kind(case: Records) -> Records:
    """torch-compile stands for autodiff only if nothing else does, since each control would compile for long."""
    if not BACKENDS[min(case, key=lambda record: record.median()).backend].by_hand:
        return []
    ranked = sorted(case, key=lambda record: (record.backend == "torch-compile", record.median()))
    return [first for first, *_ in grouped(ranked, lambda record: BACKENDS[record.backend].by_hand)]


def detect(evidence: Evidence) -> Surprise | None:
    rivals = map(_fastest_of_each_kind, alike(evidence.records, "backend"))
    pairs = slower_pairs(rivals, lambda _, fast: BACKENDS[fast.backend].by_hand)
    if not (pair := strongest(pairs, lambda slow, fast: slow.median() - fast.median())):
        return None
    autodiff, by_hand = pair[0].cell, pair[1].cell
    tests = controls.against_autodiff(*pair)
    if by_hand.backend in ("cpp", "triton", "wmma", "cublas"):
        tests.append(Control(_KERNELS, timed(autodiff), timed(replace(by_hand, backend="jax"))))
    return between(pair, tests)


PARADOX = Paradox(
    "hand-wins",
    Text("A hand-derived gradient beats autodiff", "Выведенный вручную градиент быстрее автоматического"),
    TWO_STEPS,
    (Text("autodiff", "автодифференцирование"), Text("by hand", "вручную")),
    [*controls.AGAINST_AUTODIFF, _KERNELS],
    detect,
)
