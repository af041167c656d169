"""What the report says, section by section."""

import itertools
from collections.abc import Iterator, Sequence

from handgrad.backends import BACKENDS
from handgrad.bench.check.run import CheckRecord
from handgrad.bench.timing.record import PHASES, TimingRecord
from handgrad.model.network import Network
from handgrad.report import check_summary
from handgrad.report import timing_summary as summary
from handgrad.report.assignment import plots, texts
from handgrad.report.description import describe, description_parts
from handgrad.report.document import Bullets, Paragraph, Part, Section, Table, sections_of
from handgrad.report.language import digits, title_in
from handgrad.report.paradoxes import page
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.style import backend_label
from handgrad.system.hardware.host import gibibytes


def _place(record: TimingRecord, language: str) -> str:
    return texts.PLACE(language, {"device": record.device.upper(), "precision": record.precision})


def compare(record: TimingRecord, other: TimingRecord, language: str = "en") -> str:
    """One step against another, naming every way in which they are not like for like."""
    ratio = other.median() / record.median()
    place = "" if record.setting == other.setting else _place(other, language)
    facts = {
        "ratio": max(ratio, 1 / ratio),
        "other": backend_label(other.backend, language) + place,
        "ms": other.median(),
    }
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
            facts = {"setting": setting, "backend": backend_label(ours.backend, language), "ms": ours.median()}
            yield texts.FASTEST(language, facts | {"comparison": compare(ours, baseline, language)})
    eager = [record for record in timed if record.backend == "torch"]
    for before, after in itertools.pairwise(eager):
        yield texts.EAGER(language, {"place": _place(after, language), "comparison": compare(after, before, language)})


def _summary(checks: Sequence[CheckRecord], timings: Sequence[TimingRecord], language: str) -> list[Part]:
    timed = summary.timed(timings)
    lines = [f"{texts.CHECK(language)}: {check_summary.verdict(checks, language)}", *_headlines(timed, language)]
    if missing := len(timings) - len(timed):
        lines.append(texts.NOT_TIMED(language, {"missing": missing, "rows": len(timings)}))
    overview: list[Part] = [plots.medians(timed, language), summary.overview_table(timed, language)] if timed else []
    return [Bullets(lines), *check_summary.diagnoses(checks, language), *overview]


def _check(checks: Sequence[CheckRecord], language: str) -> list[Part]:
    def size(record: CheckRecord) -> str:
        names = {"size": check_summary.name_in(language, record.size), "net": title_in(language, record.title)}
        return texts.SIZE(language, {**names, "batch": record.batch})

    return [
        Paragraph(texts.CHECK_METHOD(language, {"sizes": "; ".join(dict.fromkeys(map(size, checks)))})),
        *check_summary.error_tables(checks, language),
        Paragraph(texts.CHECK_BEFORE_TIMING(language)),
        Bullets(check_summary.failures(checks, language)),
    ]


def _timings(timed: Sequence[TimingRecord], language: str) -> list[Part]:
    method = texts.TIMING_METHOD(language)
    if replayed := [backend_label(record.backend, language) for record in timed if record.graph_replay]:
        method += texts.REPLAYED(language, {"backends": ", ".join(replayed)})
    tables = [summary.samples_table(timed, phase, language) for phase in PHASES]
    return [Paragraph(method), *tables, plots.samples(timed, language)]


def _rates(timed: Sequence[TimingRecord], language: str) -> list[Part]:
    return [Paragraph(texts.RATES_METHOD(language)), summary.rates_table(timed, language), plots.rates(timed, language)]


def _machine(record: TimingRecord, language: str) -> Table:
    machine = record.hardware
    part, found, system, none = texts.MACHINE_WORDS.split(language)
    facts = {
        system: machine["system"],
        "CPU": texts.CPU(language, machine | {"threads": record.threads, "size": gibibytes(machine["memory_bytes"])}),
        "GPU": machine["gpu"] and texts.GPU(language, machine | {"size": gibibytes(machine["gpu_memory_bytes"])}),
        "handgrad": record.handgrad_version,
        **record.versions,
    }
    return Table([part, found], [[name, value or none] for name, value in facts.items()], 2)


def sections(
    net: Network,
    checks: Sequence[CheckRecord],
    timings: Sequence[TimingRecord],
    seen: Sequence[ParadoxFinding],
    language: str,
) -> list[Section]:
    timed = summary.timed(timings)
    parts: dict[str, Sequence[Part]] = {
        texts.SUMMARY(language): _summary(checks, timings, language),
        texts.NETWORK(language): description_parts(describe(net, language), language),
        texts.CHECK(language): _check(checks, language),
        texts.TIMINGS(language): _timings(timed, language) if timed else [],
        texts.RATES(language): _rates(timed, language) if timed else [],
        **{section.title: section.parts for section in (page.sections(seen, language) if seen else [])},
        texts.MISSING(language): [Bullets(summary.missing_rows(timings, language))],
        texts.MACHINE(language): [_machine(timings[0], language)],
    }
    return sections_of(parts)
