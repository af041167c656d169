"""Hand-written WMMA is slower than the same program with cuBLAS's matmuls."""

from dataclasses import replace

from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import timed
from handgrad.report.paradoxes.surprise import TWO_STEPS, Cause, Control, Evidence, Paradox, Surprise, between

_MATMULS = Cause(
    "products",
    Text("the matmuls themselves", "сами умножения матриц"),
    Text(
        "take away from each side its step on one bare layer, {layer}, which has the same arithmetic",
        "вычесть с каждой стороны её шаг на одном слое {layer} с тем же объёмом арифметики",
    ),
)


def detect(evidence: Evidence) -> Surprise | None:
    pair = evidence.slower_pair("backend", lambda slow, fast: (slow.backend, fast.backend) == ("wmma", "cublas"))
    if not pair:
        return None
    ours, theirs = pair[0].cell, pair[1].cell
    tests = [controls.without_call_cost(ours, theirs)]
    # A layer's step is two matmuls. Its width is kept round, or alignment would be a second change.
    if units := 16 * round((pair[0].step_flops or 0) / (4 * ours.batch * ours.n) / 16):
        layer = f"{ours.n}-{units}"
        slow, fast = (timed(cell) - timed(replace(cell, network=layer, m=None, sizes={})) for cell in (ours, theirs))
        tests.append(Control(_MATMULS, slow, fast, {"layer": layer}))
    return between(pair, tests)


PARADOX = Paradox(
    "wmma-loses",
    Text("Hand-written WMMA loses to cuBLAS", "Написанный вручную WMMA проигрывает cuBLAS"),
    TWO_STEPS,
    (Text("WMMA", "WMMA"), Text("cuBLAS", "cuBLAS")),
    [controls.CALL_COST, _MATMULS],
    detect,
)
