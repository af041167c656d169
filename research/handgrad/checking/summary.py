"""Check records as tables, for the terminal and the report alike."""

from collections.abc import Sequence

from handgrad.checking.run import CheckRecord
from handgrad.document import Table


def _column(record: CheckRecord) -> str:
    return "one tile" if record.probe else record.size


def _cell(records: list[CheckRecord]) -> str:
    if not records:
        return "–"
    errors = [record.error for record in records if record.error is not None]
    worst = f"{max(errors):.1e}" if len(errors) == len(records) else ""
    return worst if all(record.status == "ok" for record in records) else f"{worst} FAILED".strip()


def error_tables(records: Sequence[CheckRecord]) -> list[Table]:
    """One table for each step: a row a back end, and a column a size."""
    ran = [record for record in records if record.status != "skipped"]
    tables = []
    for step in dict.fromkeys(record.step for record in ran):
        rows: dict[tuple[str, ...], list[CheckRecord]] = {}
        for record in (record for record in ran if record.step == step):
            rows.setdefault((record.network, record.backend, record.precision, record.against), []).append(record)
        columns = list(dict.fromkeys(_column(record) for record in ran if record.step == step))
        body = [
            [*key, *(_cell([r for r in row if _column(r) == column]) for column in columns), f"{row[0].bound:.0e}"]
            for key, row in rows.items()
        ]
        tables.append(Table(["network", "back end", "precision", "against", *columns, "bound"], body, 4, step))
    return tables


def failures(records: Sequence[CheckRecord]) -> list[str]:
    return [
        f"{r.backend} on the {r.device.upper()} in {r.precision}, {r.title} at batch {r.batch}"
        + (f" with errors only in the {r.probe} tile" if r.probe else "")
        + f": {r.reason}"
        for r in records
        if r.status == "failed"
    ]


def not_run(records: Sequence[CheckRecord]) -> list[str]:
    return list(dict.fromkeys(f"{record.reason}." for record in records if record.status == "skipped"))


def never_ran(records: Sequence[CheckRecord], backends: Sequence[str]) -> list[str]:
    ran = {record.backend for record in records if record.status != "skipped"}
    return [name for name in backends if name not in ran]


def verdict(records: Sequence[CheckRecord]) -> str:
    ok, failed = (sum(record.status == status for record in records) for status in ("ok", "failed"))
    return f"{failed} of {ok + failed} comparisons FAILED." if failed else f"All {ok} comparisons agree."
