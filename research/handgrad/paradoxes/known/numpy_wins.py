"""Plain NumPy is faster than PyTorch on the CPU."""

from handgrad.paradoxes import controls
from handgrad.paradoxes.probes import timed
from handgrad.paradoxes.surprise import (
    TWO_STEPS,
    Cause,
    Control,
    Measure,
    Paradox,
    Records,
    Surprise,
    alike,
    between,
    slower_pairs,
    strongest,
)
from handgrad.sweeping.grid import Cell
from handgrad.words import Text

_PRODUCT = Cause(
    "slower-product",
    Text(
        "PyTorch's slower matrix product on this CPU", "более медленное умножение матриц в PyTorch на этом процессоре"
    ),
    Text(
        "take away from each side NumPy's arithmetic, at that side's rate in a large product",
        "вычесть с каждой стороны арифметику NumPy по скорости этой стороны на большом произведении",
    ),
)


def detect(records: Records, _: Measure) -> Surprise | None:
    pairs = slower_pairs(
        alike(records, "backend"), lambda slow, fast: (slow.backend, fast.backend) == ("torch", "numpy")
    )
    if not (pair := strongest(pairs)):
        return None
    cells = torch, numpy = Cell.of(pair[0]), Cell.of(pair[1])
    slow, fast = (timed(cell) - controls.product_time(cell, pair[1].step_flops or 0) for cell in cells)
    tests = [controls.without_call_cost(torch, numpy), *controls.without_extra_arithmetic(*pair)]
    return between(pair, [*tests, Control(_PRODUCT, slow, fast)])


PARADOX = Paradox(
    "numpy-wins",
    Text("NumPy beats PyTorch", "NumPy быстрее PyTorch"),
    TWO_STEPS,
    (Text("PyTorch", "PyTorch"), Text("NumPy", "NumPy")),
    [controls.CALL_COST, controls.ARITHMETIC, _PRODUCT],
    detect,
)
