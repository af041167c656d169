"""Each of our steps against the best baseline's and against the roofline's floor."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.backends import BACKENDS
from handgrad.bench.suite.entries import contenders
from handgrad.bench.suite.run import SuiteRecord
from handgrad.bench.timing.noise import Ratio, geometric_mean, least, ratio
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.noise_summary import NOISY, RATIO_KEY, ratio_cell
from handgrad.report.style import backend_label
from handgrad.report.timing_summary import marked, noise_notes
from handgrad.system.words import figure


@dataclass(frozen=True)
class Match:
    ours: SuiteRecord
    baselines: Sequence[SuiteRecord]

    @property
    def best(self) -> SuiteRecord:
        return min(self.baselines, key=SuiteRecord.median)

    @property
    def speed_up(self) -> Ratio:
        """Its interval allows for any baseline's being the best."""
        return least(map(self.ours.speed_up_over, self.baselines))

    @property
    def noisy(self) -> bool:
        return any(record.noisy for record in (self.ours, *self.baselines))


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


def _over_floor(record: SuiteRecord) -> str:
    is_disturbed = record.is_disturbed or bool((record.ceilings or {}).get("noisy"))
    found = ratio(record.samples("step"), record.floor_ms or 1, is_disturbed)
    return f"{found.value:.2f}" if found.is_known else NOISY("en")


def _row(match: Match) -> list[str]:
    ours, best = match.ours, match.best
    compiled = next((r for r in match.baselines if r.backend == "torch-compile" and not r.graph_replay), None)
    return [
        marked(ours.network, match.noisy),
        label(best),
        figure(1000 * best.median()),
        figure(1000 * ours.median()),
        figure(1000 * statistics.median(ours.call_ms)) if ours.call_ms else "–",
        ratio_cell(match.speed_up),
        _over_floor(ours),
        f"{ours.max_error:.1e}",
        f"{ours.error_bound:.1e}",
        _mebibytes(ours),
        _mebibytes(compiled),
    ]


def tables(records: Sequence[SuiteRecord]) -> list[Part]:
    header = ["network", "best baseline", "its µs", "our µs", "µs as called", "speed-up", "÷ floor", "error"]
    header += ["bound", "our MiB", "compile's MiB"]
    parts: list[Part] = []
    means = []
    for (backend, shape), group in matches(records).items():
        caption = f"{backend_label(backend)}, {group[0].ours.setting}, {shape}"
        parts.append(Table(header, [_row(match) for match in group], 2, caption))
        speed_ups = [match.speed_up for match in group]
        microseconds = 1000 * statistics.geometric_mean(match.ours.median() for match in group)
        figures = [figure(microseconds), ratio_cell(geometric_mean(speed_ups)), ratio_cell(least(speed_ups))]
        means.append(
            [backend_label(backend), marked(shape, any(match.noisy for match in group)), str(len(group)), *figures]
        )
    ceilings = records[0].ceilings or {}
    return [
        *parts,
        Table(["back end", "shape", "cases", "our µs", "speed-up", "worst speed-up"], means, 2, "Geometric means"),
        Paragraph(RATIO_KEY("en")),
        Paragraph(
            f"A floor is the least time that this run's roofline allows: {figure(ceilings['bytes_per_second'] / 1e9)} "
            f"GB/s in a copy, and {figure(ceilings['flops_per_second'] / 1e9)} GFLOP/s in a large matmul."
            + " Other programs lowered these rates."
            * bool(ceilings.get("noisy"))
        ),
        Bullets(noise_notes(records)),
    ]


def missing(records: Sequence[SuiteRecord]) -> list[str]:
    lacking = [record for record in records if record.status != "ok"]
    return [f"{r.backend}, network {r.network}, {r.shape}, {r.status}: {r.reason}." for r in lacking]
