"""How a sweep went, in words."""

import collections
from collections.abc import Sequence

from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.sweep.tasks import Record, task_of
from handgrad.system.words import count


def failures(records: Sequence[Record]) -> list[str]:
    doubt = "that is over twice the rate of this device's large matmuls, so the timing is not to be trusted"
    return [f"{r}: {doubt if r.status == 'ok' else r.reason}." for r in records if r.has_failed]


def _counted(number: int, record: Record) -> str:
    return count(number, task_of(record.cell).noun)


def skips(records: Sequence[Record]) -> list[str]:
    skipped = [record for record in records if record.status == "skipped"]
    reasons = collections.Counter((f" of {r.backend}" if isinstance(r, SweepRecord) else "", r.reason) for r in skipped)
    return [f"{_counted(number, skipped[0])}{whose}: {reason}." for (whose, reason), number in reasons.items()]


def has_passed(records: Sequence[Record], backends_were_named: bool) -> bool:
    is_any_ok = any(record.status == "ok" for record in records)
    return is_any_ok and not failures(records) and not (backends_were_named and skips(records))


def tally(records: Sequence[Record]) -> str:
    statuses = collections.Counter(record.status for record in records)
    each = ", ".join(f"{number:,} {name}" for name, number in statuses.items())
    return f"{_counted(len(records), records[0])}: {each}."
