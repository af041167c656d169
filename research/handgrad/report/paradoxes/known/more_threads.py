"""More threads take longer."""

from handgrad.report.language import Text
from handgrad.report.paradoxes import controls
from handgrad.report.paradoxes.surprise import Control, Evidence, Paradox, Surprise, between


def detect(evidence: Evidence) -> Surprise | None:
    if not (pair := evidence.slower_pair("threads", lambda slow, fast: slow.threads > fast.threads)):
        return None
    batches = controls.batches_to_merge(pair[0])
    many, few = (controls.merged(record.cell, batches) for record in pair)
    tests = [Control(controls.FIXED_COST, many, few, {"merged": batches})] if batches > 1 else []
    return between(pair, tests, many=pair[0].threads, few=pair[1].threads)


PARADOX = Paradox(
    "more-threads",
    Text("More threads are slower", "Больше потоков — медленнее"),
    Text(
        "In {on}, a step takes {slow} ms on {many} threads, and {fast} ms on {few}.",
        "В {on} шаг занимает {slow} мс при числе потоков {many} и {fast} мс при {few}.",
    ),
    (Text("threads: {many}", "потоков: {many}"), Text("threads: {few}", "потоков: {few}")),
    [controls.FIXED_COST],
    detect,
)
