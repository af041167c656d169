"""A clock around the call alone shows far too little."""

from handgrad.bench.sweep.record import SweepRecord
from handgrad.report.language import Text
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading, timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record

_QUEUED = Cause(
    "queued",
    Text(
        "work that is still queued when the call returns", "работа, которая ещё стоит в очереди, когда вызов вернулся"
    ),
    Text("wait for the result before the clock stops", "дождаться результата до остановки часов"),
)


def single_calls(fixture: Fixture, waits: bool) -> Sampler:
    step = fixture.backend.phases(fixture.new_inputs(), None).step
    fixture.one_call(step)
    return lambda count: [fixture.one_call(step, waits) for _ in range(count)]


def detect(evidence: Evidence) -> Surprise | None:
    queueing = (record for record in evidence.records if record.backend.startswith("jax") or record.device == "gpu")
    if not (record := strongest_record(queueing, SweepRecord.median)):
        return None
    cell = record.cell
    control = Control(_QUEUED, timed(cell), reading(single_calls, cell, True))
    return evidence.probe(cell, timed(cell), reading(single_calls, cell, False), [control], times=2)


PARADOX = Paradox(
    "no-synchronise",
    Text("Timing without a synchronise shows too little", "Замер без синхронизации занижает время"),
    Text(
        "In {on}, a step takes {slow} ms, and a clock around one call shows {fast} ms.",
        "В {on} шаг занимает {slow} мс, а замер одного вызова без ожидания даёт {fast} мс.",
    ),
    (Text("step", "шаг"), Text("a clock around one call", "замер одного вызова")),
    [_QUEUED],
    detect,
)
