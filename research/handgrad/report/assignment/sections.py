"""What the report says. Each function makes sections from the findings, and `SECTIONS` gives their order."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from handgrad.backends import BACKENDS
from handgrad.bench.check.run import CheckRecord
from handgrad.bench.timing.record import PHASES, TimingRecord
from handgrad.model.networks.base import Network
from handgrad.report import check_summary
from handgrad.report import timing_summary as summary
from handgrad.report.assignment import plots, texts
from handgrad.report.description import describe, description_parts
from handgrad.report.document import Bullets, Paragraph, Part, Section, Table
from handgrad.report.language import digits, title_in
from handgrad.report.paradoxes import page
from handgrad.report.paradoxes.finding import Finding
from handgrad.system.hardware.host import gibibytes


@dataclass(frozen=True)
class Findings:
    net: Network
    checks: Sequence[CheckRecord]
    timings: Sequence[TimingRecord]
    paradoxes: Sequence[Finding]
    language: str

    @property
    def timed(self) -> list[TimingRecord]:
        return summary.timed(self.timings)


def _place(record: TimingRecord, language: str) -> str:
    return texts.PLACE(language, {"device": record.device.upper(), "precision": record.precision})


def compare(record: TimingRecord, other: TimingRecord, language: str = "en") -> str:
    """One step against another, naming every way in which they are not like for like."""
    ratio = other.median() / record.median()
    place = "" if record.setting == other.setting else _place(other, language)
    facts = {"ratio": max(ratio, 1 / ratio), "other": other.backend + place, "ms": other.median()}
    clauses = [(texts.FASTER if ratio >= 1 else texts.SLOWER)(language, facts)]
    if record.precision != other.precision:
        clauses.append(texts.PRECISIONS_DIFFER(language, {"ours": record.precision, "theirs": other.precision}))
    if share := summary.arithmetic_ratio(record, other):
        clauses.append(texts.ARITHMETIC_DIFFERS(language, {"share": digits(f"{share:.2f}", language)}))
    return "; ".join(clauses)


def _headlines(timed: Sequence[TimingRecord], language: str) -> Iterator[str]:
    for setting in dict.fromkeys(record.setting for record in timed):
        rivals = sorted((record for record in timed if record.setting == setting), key=TimingRecord.median)
        ours = next((record for record in rivals if BACKENDS[record.backend].by_hand), None)
        baseline = next((record for record in rivals if not BACKENDS[record.backend].by_hand), None)
        if ours and baseline:
            facts = {"setting": setting, "backend": ours.backend, "ms": ours.median()}
            yield texts.FASTEST(language, facts | {"comparison": compare(ours, baseline, language)})
    eager = [record for record in timed if record.backend == "torch"]
    for before, after in itertools.pairwise(eager):
        yield texts.EAGER(language, {"place": _place(after, language), "comparison": compare(after, before, language)})


def _summary(findings: Findings) -> list[Section]:
    language, timed, rows = findings.language, findings.timed, len(findings.timings)
    verdict = check_summary.verdict(findings.checks, language)
    lines = [f"{texts.CHECK(language)}: {verdict}", *_headlines(timed, language)]
    if missing := rows - len(timed):
        lines.append(texts.NOT_TIMED(language, {"missing": missing, "rows": rows}))
    parts: list[Part] = [Bullets(lines), *check_summary.diagnoses(findings.checks, language)]
    if timed:
        parts += [plots.medians(timed, language), summary.overview_table(timed, language)]
    return [Section(texts.SUMMARY(language), parts)]


def _network(findings: Findings) -> list[Section]:
    language = findings.language
    return [Section(texts.NETWORK(language), description_parts(describe(findings.net, language), language))]


def _check(findings: Findings) -> list[Section]:
    language = findings.language
    sizes = dict.fromkeys(
        texts.SIZE(
            language,
            {"size": check_summary.name_in(language, r.size), "net": title_in(language, r.title), "batch": r.batch},
        )
        for r in findings.checks
    )
    parts: list[Part] = [
        Paragraph(texts.CHECK_METHOD(language, {"sizes": "; ".join(sizes)})),
        *check_summary.error_tables(findings.checks, language),
        Paragraph(texts.CHECK_BEFORE_TIMING(language)),
    ]
    if failures := check_summary.failures(findings.checks, language):
        parts.append(Bullets(failures))
    return [Section(texts.CHECK(language), parts)]


def _timings(findings: Findings) -> list[Section]:
    language, timed = findings.language, findings.timed
    if not timed:
        return []
    method = texts.TIMING_METHOD(language)
    if replayed := [record.backend for record in timed if record.graph_replay]:
        method += texts.REPLAYED(language, {"backends": ", ".join(replayed)})
    tables = [summary.samples_table(timed, phase, language) for phase in PHASES]
    return [Section(texts.TIMINGS(language), [Paragraph(method), *tables, plots.samples(timed, language)])]


def _rates(findings: Findings) -> list[Section]:
    language, timed = findings.language, findings.timed
    if not timed:
        return []
    method = Paragraph(texts.RATES_METHOD(language))
    return [
        Section(texts.RATES(language), [method, summary.rates_table(timed, language), plots.rates(timed, language)])
    ]


def _paradoxes(findings: Findings) -> list[Section]:
    return page.sections(findings.paradoxes, findings.language) if findings.paradoxes else []


def _missing(findings: Findings) -> list[Section]:
    rows = summary.missing_rows(findings.timings, findings.language)
    return [Section(texts.MISSING(findings.language), [Bullets(rows)])] if rows else []


def _machine(findings: Findings) -> list[Section]:
    language, record = findings.language, findings.timings[0]
    machine = record.hardware
    part, found, system, none = texts.MACHINE_WORDS.split(language)
    facts = {
        system: machine["system"],
        "CPU": texts.CPU(language, machine | {"threads": record.threads, "size": gibibytes(machine["memory_bytes"])}),
        "GPU": machine["gpu"] and texts.GPU(language, machine | {"size": gibibytes(machine["gpu_memory_bytes"])}),
        "handgrad": record.handgrad_version,
        **record.versions,
    }
    return [Section(texts.MACHINE(language), [Table([part, found], [[k, v or none] for k, v in facts.items()], 2)])]


SECTIONS: list[Callable[[Findings], list[Section]]] = [
    _summary,
    _network,
    _check,
    _timings,
    _rates,
    _paradoxes,
    _missing,
    _machine,
]


def sections(findings: Findings) -> list[Section]:
    return [section for make in SECTIONS for section in make(findings)]
