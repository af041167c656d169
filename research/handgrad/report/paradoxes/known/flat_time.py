"""A larger batch takes no longer, until the throughput saturates."""

from dataclasses import replace

from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import clearly_exceeds
from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.probes import timed
from handgrad.report.paradoxes.surprise import Cause, Control, Evidence, Paradox, Surprise, alike, strongest

_INTERCEPT = Cause(
    "intercept",
    controls.FIXED_COST.words,
    Text(
        "draw a line through the times at batch {twice} and {eightfold}, and take away its value at no rows",
        "провести прямую через времена при пакетах {twice} и {eightfold} и вычесть её значение при нуле строк",
    ),
)


def _stays_flat(small: SweepRecord, large: SweepRecord) -> bool:
    """Four times the rows or more, in less than one and a half times as long."""
    limit = [1.5 * 1.25 * sample for sample in small.samples("step")]
    return large.batch >= 4 * small.batch and clearly_exceeds(limit, large.samples("step"))


def detect(evidence: Evidence) -> Surprise | None:
    candidates = []
    for series in alike(evidence.records, "batch"):
        first = min(series, key=lambda record: record.batch)
        best = min(series, key=lambda record: record.median() / record.batch)
        candidates += [
            (first, last, best) for last in series if _stays_flat(first, last) and best.batch >= 4 * last.batch
        ]
    candidates = [each for each in candidates if clearly_exceeds(each[1].samples("step"), _at_best_rate(*each[1:]))]
    if not (found := strongest(candidates, lambda first, last, _: last.batch / first.batch)):
        return None
    first, last, best = found
    cell, fast = last.cell, last.batch / best.batch * timed(best.cell)
    twice, eightfold = (replace(cell, batch=factor * cell.batch) for factor in (2, 8))
    at_no_rows = 4 / 3 * timed(twice) - 1 / 3 * timed(eightfold)
    tests = [
        Control(controls.CALL_COST, timed(cell) - timed(controls.smallest(cell)), fast),
        Control(_INTERCEPT, timed(cell) - at_no_rows, fast, {"twice": twice.batch, "eightfold": eightfold.batch}),
    ]
    facts = {"first": first.batch, "first_ms": first.median(), "last": last.batch, "best": best.batch}
    return Surprise(cell, (last.samples("step"), _at_best_rate(last, best)), timed(cell), fast, tests, facts)


def _at_best_rate(record: SweepRecord, best: SweepRecord) -> list[float]:
    return [sample * record.batch / best.batch for sample in best.samples("step")]


PARADOX = Paradox(
    "flat-time",
    Text("Time stays flat as the batch grows", "Время не растёт вместе с пакетом"),
    Text(
        "In {on}, a step takes {first_ms} ms at batch {first}, and {slow} ms at batch {last}. Throughput is highest at "
        "batch {best}, at whose rate {last} rows would take {fast} ms.",
        "В {on} шаг занимает {first_ms} мс при пакете {first} и {slow} мс при пакете {last}. Пропускная способность "
        "выше всего при пакете {best}: с такой скоростью пакет {last} занял бы {fast} мс.",
    ),
    (Text("batch {last}", "пакет {last}"), Text("at the rate of batch {best}", "со скоростью пакета {best}")),
    [controls.CALL_COST, _INTERCEPT],
    detect,
)
