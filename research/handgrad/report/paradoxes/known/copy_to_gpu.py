"""Bringing the batch to the GPU takes longer than the step."""

from dataclasses import replace
from typing import Any

from handgrad.report.language import Text
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record

_COPY = Cause(
    "copy",
    Text("copying x from the host's memory", "копирование x из оперативной памяти"),
    Text("take away the time of that copy alone", "вычесть время одного только копирования"),
)


def feeding(fixture: Fixture, copies: bool, steps: bool) -> Sampler:
    backend, inputs = fixture.backend, fixture.new_inputs()

    def call() -> Any:
        x = backend.convert(fixture.case.x, backend.precision.operand, fixture.case.x) if copies else inputs.x
        return backend.step(replace(inputs, x=x), 0) if steps else x

    return fixture.repeating(call)


def detect(evidence: Evidence) -> Surprise | None:
    on_gpu = (record for record in evidence.records if record.device == "gpu")
    if not (record := strongest_record(on_gpu, lambda r: r.batch * r.n / r.median())):
        return None
    cell = record.cell
    fed, resident = (reading(feeding, cell, copies, True) for copies in (True, False))
    control = Control(_COPY, fed - reading(feeding, cell, True, False), resident)
    return evidence.probe(cell, fed, resident, [control], times=2)


PARADOX = Paradox(
    "copy-to-card",
    Text("Feeding the GPU outweighs the step", "Доставка данных на GPU дольше самого шага"),
    Text(
        "In {on}, a step takes {fast} ms when x is on the GPU, and {slow} ms when it starts in the host's memory.",
        "В {on} шаг занимает {fast} мс, когда x уже на GPU, и {slow} мс, когда он в оперативной памяти.",
    ),
    (Text("x from the host", "x из оперативной памяти"), Text("x on the GPU", "x на GPU")),
    [_COPY],
    detect,
)
