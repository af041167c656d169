"""Check records as tables, for the terminal and the report alike."""

import math
from collections.abc import Sequence

from handgrad.bench.check.run import CheckRecord
from handgrad.report.diagnosis import sentences
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.language import Text, title_in, with_local_digits
from handgrad.report.style import backend_label

_NAMES = {
    "NumPy against autodiff": Text("NumPy against autodiff", "NumPy против автодифференцирования"),
    "The CPU against NumPy": Text("The CPU against NumPy", "Процессор против NumPy"),
    "The GPU against the CPU": Text("The GPU against the CPU", "GPU против процессора"),
    "One autodiff against the other": Text("One autodiff against the other", "Сравнение двух автодифференцирований"),
    "small": Text("small", "малый"),
    "awkward": Text("awkward", "неудобный"),
    "batch 1": Text("batch 1", "пакет 1"),
    "large": Text("large", "большой"),
    "one tile": Text("one tile", "один блок"),
    "all branches": Text("all branches", "все ветви"),
    "given": Text("your size", "ваш размер"),
}
_CAPTION = Text(
    "{step}: the largest relative error at each size / the bound for that tensor",
    "{step}: наибольшая относительная ошибка / допуск для этого тензора",
)
_HEADER = Text("network|back end|precision|against", "сеть|реализация|точность|эталон")
_FAILURE = Text(
    "{backend} on the {device} in {precision}, {title} at batch {batch}{probe}: {reason}",
    "{backend} на {device} в {precision}, {title}, пакет {batch}{probe}: {reason}",
)
_WRONG = Text("What is wrong in {title}:", "Что неверно в сети {title}:")
_PROBE = Text(" with errors only in the {probe} tile", ", ошибки только в одном блоке ({probe})")
_FAILED = Text("{failed} of {count} comparisons FAILED.", "НЕ ПРОЙДЕНО сравнений: {failed} из {count}.")
_AGREED = Text("All {count} comparisons agree.", "Все сравнения ({count}) пройдены.")


def name_in(language: str, name: str) -> str:
    """The name that readers see for a step of the check, or for a size."""
    return _NAMES[name](language) if name in _NAMES else name


def _column(record: CheckRecord) -> str:
    return "one tile" if record.probe else record.size


def _cell(records: list[CheckRecord], language: str) -> str:
    if not records:
        return "–"
    worst = max(records, key=lambda record: (record.status != "ok", record.error is None, record.error or 0))
    figures = "" if worst.error is None else f"{worst.error:.1e} / {worst.bound or math.inf:.1e}".replace("e-0", "e-")
    return figures if worst.status == "ok" else f"{figures} {Text('FAILED', 'НЕ ПРОЙДЕНО')(language)}".strip()


def error_tables(records: Sequence[CheckRecord], language: str = "en") -> list[Table]:
    """One table for each step: a row for each back end, and a column for each size."""
    ran = [record for record in records if record.status != "skipped"]
    tables = []
    for step in dict.fromkeys(record.step for record in ran):
        rows: dict[tuple[str, ...], list[CheckRecord]] = {}
        for r in (own := [record for record in ran if record.step == step]):
            rows.setdefault((r.network, backend_label(r.backend, language), r.precision, r.against), []).append(r)
        columns, body = list(dict.fromkeys(map(_column, own))), []
        for key, row in rows.items():
            cells = (_cell([r for r in row if _column(r) == column], language) for column in columns)
            body.append([*key, *cells])
        header = [*_HEADER.split(language), *(name_in(language, column) for column in columns)]
        caption = _CAPTION(language, {"step": name_in(language, step)})
        tables.append(with_local_digits(Table(header, body, 4, caption), language))
    return tables


def failures(records: Sequence[CheckRecord], language: str = "en") -> list[str]:
    def failure(record: CheckRecord) -> str:
        probe = _PROBE(language, {"probe": record.probe}) if record.probe else ""
        words = {"device": record.device.upper(), "title": title_in(language, record.title), "probe": probe}
        return _FAILURE(language, vars(record) | words)

    wrong = {record.network for record in records if record.finds_mistake}
    unexplained = (r for r in records if not (r.diagnosis or (r.network in wrong and r.tensor)))
    return [failure(record) for record in unexplained if record.status == "failed"]


def diagnoses(records: Sequence[CheckRecord], language: str = "en") -> list[Part]:
    """A diagnosis is shown in place of the failures that it explains."""
    parts: list[Part] = []
    for record in (record for record in records if record.diagnosis):
        heading = _WRONG(language, {"title": title_in(language, record.title)})
        parts += [Paragraph(heading), Bullets(sentences(record.diagnosis, language))]
    return parts


def has_failed(records: Sequence[CheckRecord]) -> bool:
    return any(record.status == "failed" for record in records)


def not_run(records: Sequence[CheckRecord]) -> list[str]:
    return list(dict.fromkeys(f"{record.reason}." for record in records if record.status == "skipped"))


def never_ran(records: Sequence[CheckRecord], backends: Sequence[str]) -> list[str]:
    """Those of `backends` that never ran, unless a wrong derivation was the reason."""
    wrong = {record.network for record in records if record.finds_mistake}
    ran = {record.backend for record in records if record.status != "skipped" or record.network in wrong}
    return [name for name in backends if name not in ran]


def verdict(records: Sequence[CheckRecord], language: str = "en") -> str:
    ok, failed = (sum(record.status == status for record in records) for status in ("ok", "failed"))
    return (_FAILED if failed else _AGREED)(language, {"failed": failed, "count": ok + failed})
