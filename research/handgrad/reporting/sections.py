"""What the report says. Each section is a function of the findings, and `SECTIONS` gives their order."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from handgrad.backends import BACKENDS
from handgrad.checking import summary as check_summary
from handgrad.checking.run import CheckRecord
from handgrad.document import Bullets, Paragraph, Part, Section, Table
from handgrad.hardware.host import gibibytes
from handgrad.networks.base import Network
from handgrad.networks.description import describe, description_parts
from handgrad.reporting import plots
from handgrad.timing import summary
from handgrad.timing.record import PHASES, TimingRecord
from handgrad.timing.summary import figure


@dataclass(frozen=True)
class Findings:
    net: Network
    checks: Sequence[CheckRecord]
    timings: Sequence[TimingRecord]

    @property
    def timed(self) -> list[TimingRecord]:
        return summary.timed(self.timings)


def compare(record: TimingRecord, other: TimingRecord) -> str:
    """One step against another, naming every way in which they are not like for like."""
    ratio = other.median() / record.median()
    speed = f"{figure(ratio)} times as fast as" if ratio >= 1 else f"{figure(1 / ratio)} times slower than"
    caveats = []
    if record.precision != other.precision:
        caveats.append(f"the precisions differ ({record.precision} against {other.precision})")
    if share := summary.arithmetic_ratio(record, other):
        caveats.append(f"it does {share:.2f} times the arithmetic")
    place = "" if record.setting == other.setting else f" on the {other.device.upper()} in {other.precision}"
    return f"{speed} {other.backend}{place} ({figure(other.median())} ms)" + "".join(f"; {c}" for c in caveats)


def _headlines(timed: Sequence[TimingRecord]) -> list[str]:
    lines = []
    for setting in dict.fromkeys(record.setting for record in timed):
        rivals = sorted((record for record in timed if record.setting == setting), key=TimingRecord.median)
        ours = next((record for record in rivals if BACKENDS[record.backend].by_hand), None)
        peer = next((record for record in rivals if not BACKENDS[record.backend].by_hand), None)
        if ours and peer:
            lines.append(
                f"{setting}: the fastest hand-derived step is {ours.backend}, at {figure(ours.median())} ms. "
                f"Against the fastest autodiff, it is {compare(ours, peer)}."
            )
    eager = [record for record in timed if record.backend == "torch"]
    for before, after in itertools.pairwise(eager):
        lines.append(f"torch on the {after.device.upper()} in {after.precision} is {compare(after, before)}.")
    return lines


def _summary(findings: Findings) -> Section:
    missing = len(findings.timings) - len(findings.timed)
    lines = [f"Gradient check: {check_summary.verdict(findings.checks)}", *_headlines(findings.timed)]
    if missing:
        lines.append(f"{missing} of the {len(findings.timings)} rows could not be timed; “Missing rows” says why.")
    parts: list[Part] = [Bullets(lines)]
    if findings.timed:
        parts += [plots.medians(findings.timed), summary.overview_table(findings.timed)]
    return Section("Summary", parts)


def _network(findings: Findings) -> Section:
    return Section("The network", description_parts(describe(findings.net)))


def _check(findings: Findings) -> Section:
    sizes = dict.fromkeys(f"{r.size} is {r.title} at batch {r.batch}" for r in findings.checks)
    parts: list[Part] = [
        Paragraph(
            "Each figure is the largest ‖got − reference‖ / ‖reference‖ over the loss and the gradients, against "
            f"float64 on the same rounded inputs. The sizes: {'; '.join(sizes)}. Under “one tile”, only the first, the "
            "last or one random tile of 128 rows of the large batch carries any error, so a dropped tile cannot hide."
        ),
        *check_summary.error_tables(findings.checks),
        Paragraph(
            "Every timed row was also compared with jax.grad at the timed size before it was timed: that is the "
            "summary's error column. torch-compile is checked only there, since it compiles anew for every size."
        ),
    ]
    if failures := check_summary.failures(findings.checks):
        parts.append(Bullets(failures))
    return Section("Gradient check", parts)


def _timings(findings: Findings) -> Section | None:
    if not findings.timed:
        return None
    replayed = [record.backend for record in findings.timed if record.graph_replay]
    method = (
        "Forward ends with the loss. Backward turns what forward saved into every gradient. The step is both, and may "
        "be fused into less than their sum; each is timed itself. Inputs start on the device. A sample is the mean of "
        "“calls” calls on one batch (on a GPU, on two copies of it in turn), waited for, and the spread is the "
        "samples' standard deviation over their mean. Each back end ran alone, in its own process. The first call "
        "includes compiling, or loading what an earlier run compiled."
    )
    if replayed:
        method += f" On the GPU, these were timed as replays of a CUDA graph: {', '.join(replayed)}."
    tables = [summary.samples_table(findings.timed, phase) for phase in PHASES]
    return Section("Ten timings", [Paragraph(method), *tables, plots.samples(findings.timed)])


def _rates(findings: Findings) -> Section | None:
    if not findings.timed:
        return None
    method = (
        "Each row is credited with its own arithmetic: the hand derivation's, or that of autodiff following the "
        "formula. So a derivation that saves work can have the shorter step and the lower rate. A term of a product "
        "counts as two operations, and an element of anything else as one. The bytes are the least that a step must "
        "move, each input read once and each result written once; the real traffic is higher."
    )
    return Section(
        "Achieved rates", [Paragraph(method), summary.rates_table(findings.timed), plots.rates(findings.timed)]
    )


def _missing(findings: Findings) -> Section | None:
    rows = summary.missing_rows(findings.timings)
    return Section("Missing rows", [Bullets(rows)]) if rows else None


def _machine(findings: Findings) -> Section:
    record = findings.timings[0]
    machine = record.hardware
    gpu = (
        machine["gpu"]
        and f"{machine['gpu']}, capability {machine['capability']}, {gibibytes(machine['gpu_memory_bytes'])}"
    )
    facts = {
        "system": machine["system"],
        "CPU": f"{machine['cpu']}, {record.threads} threads, {gibibytes(machine['memory_bytes'])}",
        "GPU": gpu,
        "handgrad": record.handgrad_version,
        **record.versions,
    }
    return Section("Hardware and versions", [Table(["part", "found"], [[k, v or "none"] for k, v in facts.items()], 2)])


SECTIONS: list[Callable[[Findings], Section | None]] = [
    _summary,
    _network,
    _check,
    _timings,
    _rates,
    _missing,
    _machine,
]


def sections(findings: Findings) -> list[Section]:
    return [section for make in SECTIONS if (section := make(findings))]
