"""The long jobs, with their progress shown."""

from collections.abc import Sequence
from pathlib import Path

from handgrad.backends import BACKENDS, BackendInfo, backend_named, check_support, device_named
from handgrad.bench.check.run import CheckRecord, run_comparisons
from handgrad.bench.check.schedule import Comparison, Runner, Subject
from handgrad.bench.suite import run as suite
from handgrad.bench.suite.entries import Contender, contenders
from handgrad.bench.suite.run import SuiteRecord
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.bench import bench, require_timeable
from handgrad.bench.timing.record import TimingRecord
from handgrad.cli.output import note, progress, save
from handgrad.errors import HandgradError
from handgrad.model.networks.base import Network
from handgrad.model.precision import precision_named
from handgrad.report.paradoxes.finding import Finding
from handgrad.report.suite_summary import matches
from handgrad.system.hardware.gpu import find_gpu, require_gpu
from handgrad.system.hardware.host import keep_to_cores
from handgrad.system.storage import as_lines
from handgrad.system.words import figure


def chosen_backends(
    names: str | None, device: str | None, precision: str | None
) -> tuple[list[BackendInfo], str | None]:
    """The back ends, and the device in its usual spelling. A back end that is named must suit the other options."""
    device = None if device is None else device_named(device)
    if precision is not None:
        precision_named(precision)
    if names is None:
        return list(BACKENDS.values()), device
    backends = [backend_named(name) for name in dict.fromkeys(name.strip() for name in names.split(",")) if name]
    if not backends:
        raise HandgradError(f"--backends names no back end; choose from {', '.join(BACKENDS)}")
    for info in backends:
        check_support(info, precision, device)
    return backends, device


def use_threads(threads: int | None) -> None:
    if threads is not None:
        keep_to_cores(threads)


def run_check(comparisons: Sequence[Comparison], timeout: float) -> list[CheckRecord]:
    with progress("Checking", len(comparisons)) as advance:
        return run_comparisons(comparisons, timeout, lambda r: advance(f"{r.title}, {r.backend}, {r.precision}"))


def run_bench(net: Network, batch: int, runners: Sequence[Runner], timeout: float) -> list[TimingRecord]:
    records = []
    with progress("Timing", len(runners)) as advance:
        for record in bench(net, batch, runners, timeout):
            outcome = f"{figure(record.median())} ms a step" if record.status == "ok" else record.status
            advance(f"{record.backend}, {record.setting}: {outcome}")
            records.append(record)
    return records


def run_explain(records: Sequence[TimingRecord], timeout: float) -> list[Finding]:
    from handgrad.report.paradoxes.job import investigate_here
    from handgrad.report.paradoxes.known import PARADOXES

    with progress("Investigating", len(PARADOXES)) as advance:
        return investigate_here([SweepRecord(**vars(record)) for record in records], timeout, note, advance)


def suite_contenders(names: str | None, device: str | None, precision: str | None) -> list[Contender]:
    device = device_named(device or ("gpu" if find_gpu() else "cpu"))
    precision = precision or ("bf16" if device == "gpu" else "fp32")
    ours, _ = chosen_backends(names or ("triton" if device == "gpu" else "cpp"), device, precision)
    for info in ours:
        if not info.by_hand:
            raise HandgradError(f"{info.name} is a baseline, and those are always timed; name hand-derived back ends")
        require_timeable(Runner(info.name, device, precision))
    if device == "gpu":
        require_gpu()
    return contenders([info.name for info in ours], device, precision)


def run_suite(
    subjects: Sequence[Subject], entrants: Sequence[Contender], timeout: float, out: Path | None
) -> list[SuiteRecord]:
    """What has been timed is saved even if the run is interrupted."""
    records: list[SuiteRecord] = []
    try:
        with progress("Checking, then timing", 2 * len(subjects) * len(entrants)) as advance:
            for record in suite.run_suite(subjects, entrants, timeout, advance):
                records.append(record)
    finally:
        if out and records:
            _save_suite(records, out)
    return records


def _save_suite(records: Sequence[SuiteRecord], out: Path) -> None:
    from handgrad.report.suite_plot import speed_ups

    figures = {"speed-ups.png": speed_ups(records)} if matches(records) else {}
    save({"suite.jsonl": as_lines(records).encode(), **figures}, out)
