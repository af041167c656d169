"""Paradoxes of which of two implementations is the faster."""

import functools
from dataclasses import replace

import numpy as np

from handgrad.backends import BACKENDS
from handgrad.backends.compiled import compiler_needed
from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import SweepRecord, grouped
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls, surprise
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading, timed
from handgrad.report.paradoxes.surprise import TWO_STEPS, Cause, Control, Evidence, Records, Surprise, between, paradox
from handgrad.report.timing_summary import arithmetic_ratio
from handgrad_native import multiply

_ARITHMETIC = Cause(
    "arithmetic",
    Text("arithmetic that the hand derivation saves", "меньшее число операций в выведенных вручную формулах"),
    Text(
        "take away autodiff's extra {extra} GFLOP, at its library's rate in a large matmul",
        "вычитаем время, за которое библиотека выполняет лишние {extra} GFLOP при умножении больших матриц",
    ),
)
_SLOWER_MATMUL = Cause(
    "slower-product",
    Text("a slower matmul in {library}", "более медленное умножение матриц в {library}"),
    Text(
        "take away from each side the derivation's arithmetic, at its library's rate in a large matmul",
        "вычитаем из обоих замеров время, за которое каждая библиотека выполняет столько же операций при умножении "
        "больших матриц",
    ),
)


def _without_call_cost(slow: Cell, fast: Cell) -> Control:
    return Control(controls.CALL_COST, controls.without_call_cost(slow), controls.without_call_cost(fast))


def _against_autodiff(autodiff: SweepRecord, by_hand: SweepRecord) -> list[Control]:
    """Returns the controls that apply where autodiff is slower than a hand derivation."""
    slow, fast, flops = autodiff.cell, by_hand.cell, by_hand.step_flops or 0
    dropout = Control(controls.DROPOUT, controls.without_dropout(slow), controls.without_dropout(fast))
    tests = [dropout] if slow.net.dropout_sites else []
    if (extra := (autodiff.step_flops or 0) - flops) > 0 and arithmetic_ratio(by_hand, autodiff):
        without_extra = timed(slow) - controls.matmul_time(slow, extra)
        tests.append(Control(_ARITHMETIC, without_extra, timed(fast), {"extra": extra / 1e9}))
    tests.append(_without_call_cost(slow, fast))
    if fast.backend in ("numpy", "jax") and (name := controls.library(slow).backend) != fast.backend:
        sides = (timed(cell) - controls.matmul_time(cell, flops) for cell in (slow, fast))
        tests.append(Control(_SLOWER_MATMUL, next(sides), next(sides), {"library": name}))
    return tests


@paradox(
    "numpy-wins",
    Text("NumPy beats PyTorch", "NumPy быстрее PyTorch"),
    TWO_STEPS,
    (Text("PyTorch", "PyTorch"), Text("NumPy", "NumPy")),
)
def numpy_wins(evidence: Evidence) -> Surprise:
    """Plain NumPy is faster than PyTorch on the CPU."""
    pair = evidence.slower_pair("backend", lambda slow, fast: (slow.backend, fast.backend) == ("torch", "numpy"))
    return between(*pair, _against_autodiff(*pair))


@paradox(
    "more-threads",
    Text("More threads are slower", "С ростом числа потоков программа замедляется"),
    Text(
        "In {on}, a step takes {slow} ms on {many} threads, and {fast} ms on {few}.",
        "В {on} итерация занимает {slow} мс, если потоков {many}, и {fast} мс, если их {few}.",
    ),
    (Text("threads: {many}", "{many:поток/потока/потоков}"), Text("threads: {few}", "{few:поток/потока/потоков}")),
)
def more_threads(evidence: Evidence) -> Surprise:
    """More threads take longer."""
    many, few = evidence.slower_pair("threads", lambda slow, fast: slow.threads > fast.threads)
    batches = controls.batches_to_merge(many)
    slow, fast = (controls.merged(record.cell, batches) for record in (many, few))
    tests = [Control(controls.FIXED_COST, slow, fast, {"merged": batches})] if batches > 1 else []
    return between(many, few, tests, many=many.threads, few=few.threads)


_MOST_ROWS, _MOST_K, _COLUMNS = 256, 1024, 128
_ORDER = Cause(
    "loop-order",
    Text(
        "the order of the loops, in which each sum waits for the last and b is read down its columns",
        "неудачный порядок циклов",
    ),
    Text("swap the two inner loops", "меняем местами два внутренних цикла"),
)
_BLOCKING = Cause(
    "blocking",
    Text("the lack of vectors and of blocks for registers and cache", "отсутствие векторизации и разбиения на блоки"),
    Text("use the matmul of the cpp back end", "берём блочное умножение матриц из реализации cpp"),
)


def matmul_by(fixture: Fixture, way: str, rows: int, size_k: int) -> Sampler:
    a, b, out = fixture.random(rows, size_k), fixture.random(size_k, _COLUMNS), np.zeros((rows, _COLUMNS), np.float32)
    call = {
        "numpy": functools.partial(np.matmul, a, b, out),
        "ijk": functools.partial(multiply.by_triple_loop, a, b, out, swapped=False),
        "ikj": functools.partial(multiply.by_triple_loop, a, b, out, swapped=True),
        "blocked": functools.partial(multiply.multiply, a, b, out, 1),
    }[way]
    with compiler_needed():
        call()
    np.testing.assert_allclose(out, a.astype(float) @ b, atol=1e-2)
    return fixture.repeating(call)


@paradox(
    "triple-loop",
    Text("A plain C++ loop loses to Python", "Наивное умножение матриц на C++ медленнее, чем на Python"),
    Text(
        "A matmul of {sizes} takes {slow} ms as three loops in C++, and {fast} ms as a @ b in NumPy.",
        "Умножение матриц {sizes} тремя вложенными циклами на C++ занимает {slow} мс, а выражение a @ b в NumPy — "
        "{fast} мс.",
    ),
    (Text("C++", "C++"), Text("NumPy", "NumPy")),
)
def triple_loop(evidence: Evidence) -> Surprise:
    """The textbook triple loop in C++ is slower than NumPy's matmul. All sides have one thread.

    A record of `cpp` shows that there is a compiler.
    """
    record = evidence.strongest(lambda r: r.backend == "cpp", lambda r: r.batch * r.n)
    cell, rows, size_k = replace(record.cell, threads=1), min(record.batch, _MOST_ROWS), min(record.n, _MOST_K)
    in_numpy = controls.library(cell, "numpy")
    by = {way: reading(matmul_by, in_numpy, way, rows, size_k) for way in ("numpy", "ijk", "ikj", "blocked")}
    tests = [Control(_ORDER, by["ikj"], by["numpy"]), Control(_BLOCKING, by["blocked"], by["numpy"])]
    return evidence.probe(cell, by["ijk"], by["numpy"], tests, sizes=f"{rows} × {size_k} × {_COLUMNS}")


_MATMULS = Cause(
    "products",
    Text("the matmuls themselves", "скорость самого умножения матриц"),
    Text(
        "take away from each side its step on one bare layer, {layer}, which has the same arithmetic",
        "вычитаем из обоих замеров время итерации для одного слоя {layer} с тем же числом операций",
    ),
)


@paradox(
    "wmma-loses",
    Text("Hand-written WMMA loses to cuBLAS", "Собственное ядро на WMMA медленнее, чем cuBLAS"),
    TWO_STEPS,
    (Text("WMMA", "WMMA"), Text("cuBLAS", "cuBLAS")),
)
def wmma_loses(evidence: Evidence) -> Surprise:
    """Hand-written WMMA is slower than the same program with cuBLAS's matmuls."""
    pair = evidence.slower_pair("backend", lambda slow, fast: (slow.backend, fast.backend) == ("wmma", "cublas"))
    ours, theirs = pair[0].cell, pair[1].cell
    tests = [_without_call_cost(ours, theirs)]
    # A layer's step is two matmuls. Its width is kept round, or alignment would be a second change.
    if units := 16 * round((pair[0].step_flops or 0) / (4 * ours.batch * ours.n) / 16):
        layer = f"{ours.n}-{units}"
        slow, fast = (timed(cell) - timed(replace(cell, network=layer, m=None, sizes={})) for cell in (ours, theirs))
        tests.append(Control(_MATMULS, slow, fast, {"layer": layer}))
    return between(*pair, tests)


_KERNELS = Cause(
    "kernels",
    Text("our own kernels", "специально написанные вычислительные ядра"),
    Text("run the same derivation under jax.jit", "выполняем те же формулы под jax.jit"),
)


def _fastest_of_each_kind(case: Records) -> Records:
    """torch-compile stands for autodiff only if nothing else does, since each control would compile for long."""
    if not BACKENDS[min(case, key=lambda record: record.median()).backend].by_hand:
        return []
    ranked = sorted(case, key=lambda record: (record.backend == "torch-compile", record.median()))
    return [first for first, *_ in grouped(ranked, lambda record: BACKENDS[record.backend].by_hand)]


@paradox(
    "hand-wins",
    Text("A hand-derived gradient beats autodiff", "Ручной градиент вычисляется быстрее автоматического"),
    TWO_STEPS,
    (Text("autodiff", "autograd"), Text("by hand", "вручную")),
)
def hand_wins(evidence: Evidence) -> Surprise:
    """A gradient derived by hand is faster than autodiff's."""
    rivals = map(_fastest_of_each_kind, surprise.alike(evidence.records, "backend"))
    pairs = surprise.slower_pairs(rivals, lambda _, fast: BACKENDS[fast.backend].by_hand)
    autodiff, by_hand = surprise.strongest(pairs, lambda slow, fast: slow.median() - fast.median())
    tests = _against_autodiff(autodiff, by_hand)
    if by_hand.backend in ("cpp", "triton", "wmma", "cublas"):
        tests.append(Control(_KERNELS, timed(autodiff.cell), timed(replace(by_hand.cell, backend="jax"))))
    return between(autodiff, by_hand, tests)
