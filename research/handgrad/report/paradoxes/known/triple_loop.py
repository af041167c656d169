"""The textbook triple loop in C++ is slower than NumPy's matmul. All sides have one thread."""

import functools
from dataclasses import replace

import numpy as np

from handgrad.backends.compiled import compiler_needed
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record
from handgrad_native import multiply

_MOST_ROWS, _MOST_K, _COLUMNS = 256, 1024, 128
_ORDER = Cause(
    "loop-order",
    Text(
        "the order of the loops, in which each sum waits for the last and b is read down its columns",
        "порядок циклов, при котором каждое сложение ждёт предыдущего, а b читается по столбцам",
    ),
    Text("swap the two inner loops", "поменять местами два внутренних цикла"),
)
_BLOCKING = Cause(
    "blocking",
    Text(
        "the lack of vectors and of blocks for registers and cache", "отсутствие векторов и блоков для регистров и кэша"
    ),
    Text("use the matmul of the cpp back end", "взять умножение из реализации cpp"),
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


def detect(evidence: Evidence) -> Surprise | None:
    """A record of `cpp` shows that there is a compiler."""
    if not (record := strongest_record((r for r in evidence.records if r.backend == "cpp"), lambda r: r.batch * r.n)):
        return None
    cell, rows, size_k = replace(record.cell, threads=1), min(record.batch, _MOST_ROWS), min(record.n, _MOST_K)
    by = {
        way: reading(matmul_by, controls.library(cell, "numpy"), way, rows, size_k)
        for way in ("numpy", "ijk", "ikj", "blocked")
    }
    tests = [Control(_ORDER, by["ikj"], by["numpy"]), Control(_BLOCKING, by["blocked"], by["numpy"])]
    return evidence.probe(cell, by["ijk"], by["numpy"], tests, sizes=f"{rows} × {size_k} × {_COLUMNS}")


PARADOX = Paradox(
    "triple-loop",
    Text("A plain C++ loop loses to Python", "Простой цикл на C++ проигрывает Python"),
    Text(
        "A matmul of {sizes} takes {slow} ms as three loops in C++, and {fast} ms as a @ b in NumPy.",
        "Произведение {sizes} занимает {slow} мс в виде трёх циклов на C++ и {fast} мс в виде a @ b в NumPy.",
    ),
    (Text("C++", "C++"), Text("NumPy", "NumPy")),
    [_ORDER, _BLOCKING],
    detect,
)
