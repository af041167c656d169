"""Check records as tables, for the terminal and the report alike."""

import math
import re
from collections.abc import Sequence

from handgrad.bench.check.run import CheckRecord
from handgrad.bench.check.schedule import is_program
from handgrad.report.diagnosis import program_sentences, sentences
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.language import Text, scientific, title_in, with_local_digits
from handgrad.report.reasons import reason_in
from handgrad.report.style import backend_label

_NAMES = {
    "NumPy against autodiff": Text(
        "NumPy against autodiff", "Python (NumPy) в сравнении с автоматическим дифференцированием"
    ),
    "The CPU against NumPy": Text("The CPU against NumPy", "CPU в сравнении с Python"),
    "The GPU against the CPU": Text("The GPU against the CPU", "GPU в сравнении с CPU"),
    "One autodiff against the other": Text("One autodiff against the other", "PyTorch и JAX в сравнении друг с другом"),
    "A program of your own": Text("A program of your own", "Собственная программа"),
    "small": Text("small", "малый"),
    "awkward": Text("awkward", "не кратный тайлу"),
    "batch 1": Text("batch 1", "батч 1"),
    "large": Text("large", "большой"),
    "one tile": Text("one tile", "один тайл"),
    "all branches": Text("all branches", "все ветви"),
    "given": Text("your size", "заданный"),
}
_CAPTION = Text(
    "{step}: the largest relative error at each size / the bound for that tensor",
    "{step}: наибольшая относительная погрешность / допуск",
)
_HEADER = Text("network|back end|precision|against", "сеть|реализация|формат|эталон")
_FAILURE = Text(
    "{backend} on the {device} in {precision}, {title} at batch {batch}{probe}: {reason}",
    "{backend} на {device} в {precision}, {title}, батч {batch}{probe}: {reason}",
)
_WRONG = Text("What is wrong in {title}:", "Найденные ошибки ({title}):")
_WRONG_PROGRAM = Text(
    "What is wrong in {backend}, for {title} at batch {batch}:", "В чём ошибается {backend}; {title}, батч {batch}:"
)
_PROGRAM_FAILURE = Text("{backend}, {title} at batch {batch}: {reason}.", "{backend}, {title}, батч {batch}: {reason}.")
_PROBE = Text(" with errors only in the {probe} tile", ", невязка только в одном тайле")
_FAILED = Text(
    "{failed} of {count} comparisons FAILED.", "Обнаружены РАСХОЖДЕНИЯ: не пройдено проверок — {failed} из {count}."
)
_AGREED = Text("All {count} comparisons agree.", "Расхождений нет: все проверки пройдены ({count} из {count}).")


def name_in(language: str, name: str) -> str:
    """The name that readers see for a step of the check, or for a size."""
    return _NAMES[name](language) if name in _NAMES else name


def _column(record: CheckRecord) -> str:
    return "one tile" if record.probe else record.size


def _cell(records: list[CheckRecord], language: str) -> str:
    if not records:
        return "–"
    worst = max(records, key=lambda record: (record.status != "ok", record.error is None, record.error or 0))
    figures = "" if worst.error is None else f"{scientific(worst.error)} / {scientific(worst.bound or math.inf)}"
    return figures if worst.status == "ok" else f"{figures} {Text('FAILED', 'ОШИБКА')(language)}".strip()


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
    """A program's fault is told at the first size that shows it. The table has the others."""

    def failure(record: CheckRecord) -> str:
        probe = _PROBE(language, {"probe": record.probe}) if record.probe else ""
        words = {"device": record.device.upper(), "title": title_in(language, record.title), "probe": probe}
        words |= {"backend": backend_label(record.backend, language), "reason": reason_in(language, record.reason)}
        return (_PROGRAM_FAILURE if is_program(record.backend) else _FAILURE)(language, vars(record) | words)

    wrong = {_author(record) for record in records if record.finds_mistake}
    unexplained = [
        r for r in records if r.status == "failed" and not (r.diagnosis or (_author(r) in wrong and r.tensor))
    ]
    of_programs = {(r.backend, re.sub(r"[\d ×]+", "", r.reason)): r for r in unexplained[::-1] if is_program(r.backend)}
    firsts = [r for r in unexplained if not is_program(r.backend) or r in of_programs.values()]
    return list(map(failure, firsts))


def _author(record: CheckRecord) -> str:
    """What a mistake is in: a user's program, or the derivation, which all the back ends share."""
    return record.backend if is_program(record.backend) else record.network


def diagnoses(records: Sequence[CheckRecord], language: str = "en") -> list[Part]:
    """A diagnosis is shown in place of the failures that it explains."""
    parts: list[Part] = []
    for record in (record for record in records if record.diagnosis):
        names = {"title": title_in(language, record.title), "backend": backend_label(record.backend, language)}
        if is_program(record.backend):
            right = [r for r in records if (r.backend, r.status) == (record.backend, "ok")]
            lines = program_sentences(record, right, language)
            parts += [Paragraph(_WRONG_PROGRAM(language, vars(record) | names)), Bullets(lines)]
        else:
            parts += [Paragraph(_WRONG(language, names)), Bullets(sentences(record.diagnosis, language))]
    return parts


def has_failed(records: Sequence[CheckRecord]) -> bool:
    return any(record.status == "failed" for record in records)


def not_run(records: Sequence[CheckRecord]) -> list[str]:
    return list(dict.fromkeys(f"{record.reason}." for record in records if record.status == "skipped"))


def never_ran(records: Sequence[CheckRecord], backends: Sequence[str]) -> list[str]:
    """Those of `backends` that never ran, unless a wrong derivation was the reason."""
    wrong = {_author(record) for record in records if record.finds_mistake}
    ran = {record.backend for record in records if record.status != "skipped" or record.network in wrong}
    return [name for name in backends if name not in ran]


def verdict(records: Sequence[CheckRecord], language: str = "en") -> str:
    ok, failed = (sum(record.status == status for record in records) for status in ("ok", "failed"))
    return (_FAILED if failed else _AGREED)(language, {"failed": failed, "count": ok + failed})
