"""How a sweep went, in words."""

import collections
from collections.abc import Sequence

from handgrad.bench.sweep.record import SweepRecord
from handgrad.report.timing_summary import timed
from handgrad.system.words import count


def failures(records: Sequence[SweepRecord]) -> list[str]:
    doubt = "that is over twice the rate of this device's large matmuls, so the timing is not to be trusted"
    return [f"{r}: {doubt if r.is_too_fast else r.reason}." for r in records if r.has_failed]


def skips(records: Sequence[SweepRecord]) -> list[str]:
    reasons = collections.Counter((record.backend, record.reason) for record in records if record.status == "skipped")
    return [f"{count(number, 'cell')} of {backend}: {reason}." for (backend, reason), number in reasons.items()]


def has_passed(records: Sequence[SweepRecord], backends_were_named: bool) -> bool:
    return bool(timed(records)) and not failures(records) and not (backends_were_named and skips(records))


def tally(records: Sequence[SweepRecord]) -> str:
    statuses = collections.Counter(record.status for record in records)
    return f"{count(len(records), 'cell')}: {', '.join(f'{number:,} {name}' for name, number in statuses.items())}."
