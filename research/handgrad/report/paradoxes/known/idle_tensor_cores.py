"""Tensor cores do nothing for the networks that have no large matmul. TF32 against fp32 changes only them."""

import statistics
from dataclasses import replace

from handgrad.backends import BACKENDS
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import clearly_exceeds
from handgrad.compiler.cost import step_cost
from handgrad.model.precision import PRECISIONS
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record

_THIN_UNITS = 8
_MEMORY = Cause(
    "memory",
    Text("reading the inputs from memory", "чтение входных данных из памяти"),
    Text("take away the time of one such read", "вычесть время одного такого чтения"),
)


def _is_thin(record: SweepRecord) -> bool:
    """Its matmuls come to less than those of a layer of so many units, forward and backward."""
    precision = PRECISIONS["fp32"]
    cost = step_cost(record.cell.net, record.batch, precision)
    return cost.matmul_flops < 4 * record.batch * record.n * _THIN_UNITS


def detect(evidence: Evidence) -> Surprise | None:
    thin = (
        r for r in evidence.records if controls.has_tf32(r) and "tf32" in BACKENDS[r.backend].precisions and _is_thin(r)
    )
    if not (record := strongest_record(thin, lambda r: r.batch * r.n / r.median())):
        return None
    plain, cell = (replace(record.cell, precision=name) for name in ("fp32", "tf32"))
    rates = [controls.matmul_time(each, 1, "torch") for each in (plain, cell)]
    matmul, on_tensor_cores, step, step_in_tf32 = evidence.measure([*rates, timed(plain), timed(cell)])
    if not clearly_exceeds(matmul, on_tensor_cores) or clearly_exceeds(step, step_in_tf32):
        return None
    gain = statistics.median(matmul) / statistics.median(on_tensor_cores)
    hoped = 1 / gain * timed(plain)
    tests = [
        Control(_MEMORY, timed(cell) - controls.memory_time(cell, 4 * cell.batch * cell.n), hoped),
        Control(controls.CALL_COST, timed(cell) - timed(controls.smallest(cell)), hoped),
    ]
    facts = {"gain": gain, "plain": statistics.median(step)}
    return Surprise(cell, (step_in_tf32, [ms / gain for ms in step]), timed(cell), hoped, tests, facts)


PARADOX = Paradox(
    "idle-tensor-cores",
    Text("Tensor cores do not speed up the step", "Тензорные ядра не ускоряют шаг"),
    Text(
        "TF32 makes a large matmul {gain} times as fast as fp32, which would take this step from {plain} ms to "
        "{fast} ms. In {on} it takes {slow} ms.",
        "TF32 ускоряет большое произведение относительно fp32 ({gain}×), что сократило бы этот шаг с {plain} мс до "
        "{fast} мс. В {on} он занимает {slow} мс.",
    ),
    (Text("step in TF32", "шаг в TF32"), Text("at the matmul's gain", "с ускорением произведения")),
    [_MEMORY, controls.CALL_COST],
    detect,
)
