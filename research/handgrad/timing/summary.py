"""Timing records as tables, for the terminal and the report alike."""

import math
import statistics
from collections.abc import Sequence

from handgrad.backends import BACKENDS
from handgrad.document import Table
from handgrad.timing.record import PHASES, TimingRecord

_SAME_ARITHMETIC = 1.1  # counts within this ratio differ only in how the elementwise work is spelled


def figure(value: float) -> str:
    """Three significant digits, and no exponent."""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}" if value > 0 else "0"


def timed(records: Sequence[TimingRecord]) -> list[TimingRecord]:
    return [record for record in records if record.status == "ok"]


def _label(record: TimingRecord) -> list[str]:
    return [record.backend, record.setting]


def eager_peer(record: TimingRecord, records: Sequence[TimingRecord]) -> TimingRecord | None:
    """PyTorch eager on the same device at the same precision."""
    return next((r for r in timed(records) if r.backend == "torch" and r.setting == record.setting), None)


def arithmetic_ratio(record: TimingRecord, other: TimingRecord) -> float | None:
    """`record`'s arithmetic as a share of `other`'s, or None if they do much the same."""
    ratio = (record.step_flops or 1) / (other.step_flops or 1)
    return None if 1 / _SAME_ARITHMETIC <= ratio <= _SAME_ARITHMETIC else ratio


def _against_eager(record: TimingRecord, records: Sequence[TimingRecord]) -> list[str]:
    if (peer := eager_peer(record, records)) is None:
        return ["–", "–"]
    ratio = arithmetic_ratio(record, peer)
    return [f"{figure(peer.median() / record.median())}×", f"{ratio:.2f}×" if ratio else "same"]


def overview_table(records: Sequence[TimingRecord]) -> Table:
    rows = [
        [
            *_label(record),
            *(figure(record.median(phase)) for phase in PHASES),
            *_against_eager(record, records),
            figure(record.first_call_ms or 0),
            f"{record.max_error:.1e}",
            f"{record.error_bound:.0e}",
        ]
        for record in timed(records)
    ]
    header = ["back end", "on", *PHASES, "speed-up", "arithmetic", "first call", "error", "bound"]
    return Table(
        header,
        rows,
        2,
        "Median times in ms. Speed-up and arithmetic are against torch on the same device and precision",
    )


def samples_table(records: Sequence[TimingRecord], phase: str) -> Table:
    rows = []
    for record in timed(records):
        samples = record.samples(phase)
        mean, spread = statistics.mean(samples), statistics.stdev(samples)
        statistic = [figure(mean), figure(record.median(phase)), f"{spread / mean:.1%}"]
        rows.append([*_label(record), *statistic, *map(figure, samples), str(record.calls_per_sample[phase])])
    count = max((len(record.samples(phase)) for record in timed(records)), default=0)
    header = ["back end", "on", "mean", "median", "spread", *(str(i + 1) for i in range(count)), "calls"]
    return Table(header, rows, 2, f"{phase.capitalize()}, in ms")


def rates_table(records: Sequence[TimingRecord]) -> Table:
    rows = []
    for record in timed(records):
        flops, nbytes, seconds = record.step_flops or 0, record.step_bytes or 0, record.median() / 1000
        gradient = "by hand" if BACKENDS[record.backend].by_hand else "autodiff"
        rates = (flops / 1e9, flops / 1e9 / seconds, nbytes / 1e6, nbytes / 1e9 / seconds)
        rows.append([*_label(record), gradient, *map(figure, rates)])
    return Table(["back end", "on", "gradient", "GFLOP", "GFLOP/s", "MB", "GB/s"], rows, 3, "One step")


def missing_rows(records: Sequence[TimingRecord]) -> list[str]:
    return [f"{r.backend} ({r.setting}), {r.status}: {r.reason}." for r in records if r.status != "ok"]
