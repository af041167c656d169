"""Each way of calling us against its best baseline, and a gradient step against the roofline's floor."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from handgrad.backends import BACKENDS
from handgrad.bench.suite.drawn import RANDOM
from handgrad.bench.suite.entries import STANDARD, WAYS, baselines
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.timing.noise import Ratio, geometric_mean, least, ratio
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.noise_summary import NOISY, RATIO_KEY, ratio_cell
from handgrad.report.style import backend_label
from handgrad.report.timing_summary import marked, noise_notes
from handgrad.system.words import figure

_BLANK = "–"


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


@dataclass(frozen=True)
class Line:
    """A line of the summary: one back end, called in one way, on one case or on the cases of one shape."""

    way: str
    backend: str
    cases: str
    matches: Sequence[Match]

    @property
    def speed_up(self) -> Ratio:
        return geometric_mean(match.speed_up for match in self.matches)

    @property
    def noisy(self) -> bool:
        return any(match.noisy for match in self.matches)


def label(record: SuiteRecord) -> str:
    return record.backend + (" in a CUDA graph" if record.graph_replay and not BACKENDS[record.backend].by_hand else "")


def case_name(record: SuiteRecord) -> str:
    """The network, with the sizes that its table does not give."""
    if record.shape not in (RANDOM, STANDARD) and record.way != "train":
        return record.network
    sizes = {} if record.network.startswith(f"{record.n}-") else {"n": record.n, **record.sizes}
    named = (f"{name} {size:,}" for name, size in (sizes | {"batch": record.batch}).items())
    return ", ".join([record.network, *named])


def matches(records: Sequence[SuiteRecord], way: str = "step") -> dict[tuple[str, str], list[Match]]:
    """Grouped by our back end and the shape. A case needs every baseline timed, since any might have been best."""
    found: dict[tuple[str, str], list[Match]] = {}
    rivals = [r for r in records if r.way == WAYS[way].baseline_way and not BACKENDS[r.backend].by_hand]
    for ours in (record for record in records if record.way == way and BACKENDS[record.backend].by_hand):
        own = [record for record in rivals if (case_name(record), record.shape) == (case_name(ours), ours.shape)]
        whole = len(own) == len(baselines(way, ours.device, ours.precision))
        if whole and all(record.status == "ok" for record in (ours, *own)):
            found.setdefault((ours.backend, ours.shape), []).append(Match(ours, own))
    return found


def lines(records: Sequence[SuiteRecord]) -> list[Line]:
    """In the order of WAYS, so what users can call comes first. Each trained network has a line of its own."""
    found = []
    for way in WAYS:
        groups = matches(records, way)
        backends = list(dict.fromkeys(backend for backend, _ in groups))
        for (backend, shape), group in sorted(groups.items(), key=lambda item: backends.index(item[0][0])):
            if way == "train" and shape != RANDOM:
                found += [Line(way, backend, case_name(match.ours), [match]) for match in group]
            else:
                seed = group[0].ours.seed
                found.append(Line(way, backend, shape if seed is None else f"{shape}, seed {seed}", group))
    return found


def _mebibytes(record: SuiteRecord | None) -> str:
    return _BLANK if record is None or record.workspace_bytes is None else f"{record.workspace_bytes / 2**20:,.1f}"


def _over_floor(record: SuiteRecord) -> str:
    is_disturbed = record.is_disturbed or bool((record.ceilings or {}).get("noisy"))
    found = ratio(record.samples("step"), record.floor_ms or 1, is_disturbed)
    return f"{found.value:.2f}" if found.is_known else NOISY("en")


def _microseconds(records: Iterable[SuiteRecord], phase: str = "step") -> str:
    medians = [record.median(phase) for record in records if record.samples(phase)]
    return figure(1000 * statistics.geometric_mean(medians)) if medians else _BLANK


def _table(rows: Sequence[dict[str, str]], text_columns: int, caption: str) -> Table:
    """It leaves out the columns that are blank."""
    header = [name for name in (rows[0] if rows else ()) if any(row[name] != _BLANK for row in rows)]
    return Table(header, [[row[name] for name in header] for row in rows], text_columns, caption)


def _case_row(match: Match) -> dict[str, str]:
    ours, best = match.ours, match.best
    row = {"network": marked(case_name(ours), match.noisy)}
    if ours.way == "train":
        row |= {f"{label(record)}, µs": _microseconds([record]) for record in match.baselines}
    else:
        row |= {"best baseline": label(best), "its µs": _microseconds([best])}
    row |= {"our µs": _microseconds([ours]), "host µs": _microseconds([ours], "host")}
    row |= {"speed-up": ratio_cell(match.speed_up), "÷ floor": _over_floor(ours) if ours.floor_ms else _BLANK}
    if ours.losses:
        return row | {"our epochs' losses": ", ".join(f"{loss:.3g}" for loss in ours.losses)}
    compiled = next((r for r in match.baselines if r.backend == "torch-compile" and not r.graph_replay), None)
    row |= {"error": f"{ours.max_error:.1e}", "bound": f"{ours.error_bound:.1e}", "our MiB": _mebibytes(ours)}
    return row | {"compile's MiB": _mebibytes(compiled if ours.way in ("step", "module") else None)}


def _case_tables(found: Sequence[Line]) -> list[Table]:
    groups: dict[str, list[Match]] = {}
    for line in found:
        caption = f"{WAYS[line.way].title}: {backend_label(line.backend)}, {line.matches[0].ours.setting}"
        groups.setdefault(caption + f", {line.cases}" * (line.way != "train"), []).extend(line.matches)
    return [
        _table(list(map(_case_row, group)), 1 if group[0].ours.way == "train" else 2, caption)
        for caption, group in groups.items()
    ]


def _summary_row(line: Line) -> dict[str, str]:
    ours, worst = [match.ours for match in line.matches], least(match.speed_up for match in line.matches)
    return {
        "way": line.way,
        "back end": backend_label(line.backend),
        "on": marked(line.cases, line.noisy),
        "cases": str(len(ours)),
        "baseline µs": _microseconds(match.best for match in line.matches),
        "our µs": _microseconds(ours),
        "host µs": _microseconds(ours, "host"),
        "speed-up": ratio_cell(line.speed_up),
        "worst speed-up": ratio_cell(worst) if len(ours) > 1 else _BLANK,
    }


def _floor_note(records: Sequence[SuiteRecord]) -> list[Part]:
    if not (ceilings := next((record.ceilings for record in records if record.ceilings), None)):
        return []
    copy, matmul = (figure(ceilings[name] / 1e9) for name in ("bytes_per_second", "flops_per_second"))
    text = (
        f"A floor is the least time that this run's roofline allows: {copy} GB/s in a copy, and {matmul} GFLOP/s in a "
        "large matmul. It counts every multiplication, also those by zero."
    )
    return [Paragraph(text + " Other programs lowered these rates." * bool(ceilings.get("noisy")))]


def tables(records: Sequence[SuiteRecord]) -> list[Part]:
    """Every case, and then the summary, which stays in view in a terminal."""
    found = lines(records)
    public = [_summary_row(line) for line in found if line.way != "step"]
    private = [_summary_row(line) for line in found if line.way == "step"]
    return [
        *_case_tables(found),
        _table(public, 3, "What you can call, against the best baseline, as geometric means"),
        _table(private, 3, "The kernels alone, without the cost of a call"),
        Paragraph(RATIO_KEY("en")),
        *_floor_note(records),
        Bullets(noise_notes(records)),
    ]


def missing(records: Sequence[SuiteRecord]) -> list[str]:
    lacking = [record for record in records if record.status != "ok"]
    return [f"{r.backend}, {r.way}, network {r.network}, {r.shape}, {r.status}: {r.reason}." for r in lacking]
