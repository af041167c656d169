"""Each of our steps against the best baseline's and against the roofline's floor."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.backends import BACKENDS
from handgrad.bench.suite.entries import contenders
from handgrad.bench.suite.run import SuiteRecord
from handgrad.report.document import Paragraph, Part, Table
from handgrad.report.style import backend_label
from handgrad.system.words import figure


@dataclass(frozen=True)
class Match:
    ours: SuiteRecord
    baselines: Sequence[SuiteRecord]

    @property
    def best(self) -> SuiteRecord:
        return min(self.baselines, key=SuiteRecord.median)

    @property
    def speed_up(self) -> float:
        return self.best.median() / self.ours.median()


def label(record: SuiteRecord) -> str:
    return record.backend + (" in a CUDA graph" if record.graph_replay and not BACKENDS[record.backend].by_hand else "")


def matches(records: Sequence[SuiteRecord]) -> dict[tuple[str, str], list[Match]]:
    """Grouped by our back end and the shape. A case needs every baseline timed, since any might have been best."""
    found: dict[tuple[str, str], list[Match]] = {}
    for ours in (record for record in records if BACKENDS[record.backend].by_hand):
        case = [record for record in records if (record.network, record.shape) == (ours.network, ours.shape)]
        baselines = [record for record in case if not BACKENDS[record.backend].by_hand]
        whole = len(baselines) == len(contenders([], ours.device, ours.precision))
        if whole and all(record.status == "ok" for record in (ours, *baselines)):
            found.setdefault((ours.backend, ours.shape), []).append(Match(ours, baselines))
    return found


def _mebibytes(record: SuiteRecord | None) -> str:
    return "–" if record is None or record.workspace_bytes is None else f"{record.workspace_bytes / 2**20:,.1f}"


def _row(match: Match) -> list[str]:
    ours, best = match.ours, match.best
    compiled = next((r for r in match.baselines if r.backend == "torch-compile" and not r.graph_replay), None)
    return [
        ours.network,
        label(best),
        figure(1000 * best.median()),
        figure(1000 * ours.median()),
        figure(1000 * statistics.median(ours.call_ms)) if ours.call_ms else "–",
        f"{match.speed_up:.2f}",
        f"{ours.median() / (ours.floor_ms or 1):.2f}",
        f"{ours.max_error:.1e}",
        _mebibytes(ours),
        _mebibytes(compiled),
    ]


def tables(records: Sequence[SuiteRecord]) -> list[Part]:
    header = ["network", "best baseline", "its µs", "our µs", "µs as called", "speed-up", "÷ floor", "error"]
    header += ["our MiB", "compile's MiB"]
    parts: list[Part] = []
    means = []
    for (backend, shape), group in matches(records).items():
        caption = f"{backend_label(backend)}, {group[0].ours.setting}, {shape}"
        parts.append(Table(header, [_row(match) for match in group], 2, caption))
        speed_ups = [match.speed_up for match in group]
        microseconds = 1000 * statistics.geometric_mean(match.ours.median() for match in group)
        figures = [figure(microseconds), f"{statistics.geometric_mean(speed_ups):.2f}", f"{min(speed_ups):.2f}"]
        means.append([backend_label(backend), shape, str(len(group)), *figures])
    ceilings = records[0].ceilings or {}
    return [
        *parts,
        Table(["back end", "shape", "cases", "our µs", "speed-up", "worst speed-up"], means, 2, "Geometric means"),
        Paragraph(
            f"A floor is the least time that this run's roofline allows: {figure(ceilings['bytes_per_second'] / 1e9)} "
            f"GB/s in a copy, and {figure(ceilings['flops_per_second'] / 1e9)} GFLOP/s in a large matmul."
        ),
    ]


def missing(records: Sequence[SuiteRecord]) -> list[str]:
    lacking = [record for record in records if record.status != "ok"]
    return [f"{r.backend}, network {r.network}, {r.shape}, {r.status}: {r.reason}." for r in lacking]
