"""The first call is far slower than the rest."""

from handgrad.report.language import Text
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading, timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record

_SET_UP = Cause(
    "set-up",
    Text(
        "work that a process does once, such as compiling or loading code",
        "работа, которую процесс делает один раз, например компиляция или загрузка кода",
    ),
    Text(
        "step on other arrays of the same shapes first, and then time the first call on these",
        "сделать шаг на других массивах тех же размеров и затем замерить первый вызов на этих",
    ),
)


def first_on_new_inputs(fixture: Fixture, is_warm: bool) -> Sampler:
    backend = fixture.backend if is_warm else fixture.unchecked

    def first_call() -> float:
        inputs = fixture.new_inputs()
        fixture.phases.wait(inputs.x)
        return fixture.one_call(lambda: backend.step(inputs, 0))

    if is_warm:
        first_call()
    return lambda count: [first_call() for _ in range(count)]


def detect(evidence: Evidence) -> Surprise | None:
    slow_starters = (r for r in evidence.records if (r.first_call_ms or 0) >= max(10, 10 * max(r.samples("step"))))
    if not (record := strongest_record(slow_starters, lambda r: (r.first_call_ms or 0) / r.median())):
        return None
    cell = record.cell
    control = Control(_SET_UP, reading(first_on_new_inputs, cell, True), timed(cell))
    cold = reading(first_on_new_inputs, cell, False, in_new_process=True)
    return Surprise(cell, ([record.first_call_ms or 0.0], record.samples("step")), cold, timed(cell), [control])


PARADOX = Paradox(
    "first-call",
    Text("The first call is far slower", "Первый вызов гораздо медленнее"),
    Text(
        "In {on}, the first step took {slow} ms, and a later one takes {fast} ms.",
        "В {on} первый шаг занял {slow} мс, а последующие занимают {fast} мс.",
    ),
    (Text("first call", "первый вызов"), Text("later calls", "последующие вызовы")),
    [_SET_UP],
    detect,
)
