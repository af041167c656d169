"""A step ends sooner than its inputs could be read from memory."""

import math

from handgrad.bench.timing.measure import in_turn
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import Fixture, Sampler, reading, timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, strongest_record

_MOST_COPIES = 256
_CACHE = Cause(
    "cache",
    Text(
        "inputs and buffers that stay in cache from one call to the next",
        "входные данные и буферы, остающиеся в кэше между вызовами",
    ),
    Text("take turns on {copies} copies of them", "чередовать их копии, всего {copies}"),
)


def on_many_copies(fixture: Fixture, copies: int) -> Sampler:
    steps = [fixture.backend.phases(fixture.new_inputs(), None).step for _ in range(copies)]
    for step in steps:
        fixture.one_call(step)
    return fixture.repeating(in_turn(steps))


def detect(evidence: Evidence) -> Surprise | None:
    sized = (
        r
        for r in evidence.records
        if controls.PAST_ANY_CACHE / _MOST_COPIES <= (r.step_bytes or 0) < controls.PAST_ANY_CACHE
    )
    if not (record := strongest_record(sized, lambda r: (r.step_bytes or 0) / r.median())):
        return None
    cell, nbytes = record.cell, record.step_bytes or 1
    read, copies = controls.memory_time(cell, nbytes), math.ceil(controls.PAST_ANY_CACHE / nbytes)
    control = Control(_CACHE, read, reading(on_many_copies, cell, copies), {"copies": copies})
    return evidence.probe(cell, read, timed(cell), [control], megabytes=nbytes / 1e6)


PARADOX = Paradox(
    "cached-input",
    Text("A step outruns the memory", "Шаг обгоняет память"),
    Text(
        "In {on}, a step takes {fast} ms. It must move {megabytes} MB, which takes {slow} ms at the rate of a sum over "
        "a large array.",
        "В {on} шаг занимает {fast} мс. Ему нужно передать {megabytes} МБ, а со скоростью суммирования большого "
        "массива это занимает {slow} мс.",
    ),
    (Text("its bytes from memory", "его байты из памяти"), Text("step", "шаг")),
    [_CACHE],
    detect,
)
