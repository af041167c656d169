"""A log as tables and sentences, and as the document of --json."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from handgrad.bench.stress.log import Log, Trial
from handgrad.bench.stress.scaling import capacity_of, stages_of
from handgrad.bench.stress.verdict import pcie_link, verdict_of
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.language import number
from handgrad.system.words import count, figure
from handgrad.vram.amounts import in_gib

UNKNOWN = "unknown"
_MEDIANS = ("utilisation", "memory_utilisation", "watts", "clock_mhz", "memory_clock_mhz", "cores_busy")


def shown(value: float | None, form: str = "", scale: float = 1) -> str:
    return UNKNOWN if value is None else format(scale * value, form) if form else number(scale * value, "en")


def span(low: float, high: float) -> str:
    return f"{figure(low)}–{figure(high)}"


def worked(log: Log) -> list[Trial]:
    return [trial for trial in log.trials if trial.rate]


def outcome(log: Log) -> str:
    if failures := log.failures():
        return f"FAILED: {count(len(failures), 'fault')}." if log.is_whole or failures[1:] else "NOT FINISHED."
    steps = sum(trial.checks.steps for trial in log.trials if trial.checks)
    places = count(len(log.header.devices), "GPU" if log.header.devices[0].is_card else "CPU worker")
    return f"Passed: {count(steps, 'step')} on {places}, each checked bit for bit."


def live_table(trials: Sequence[Trial]) -> Table:
    """Each device's latest readings, in 80 columns."""
    on_gpus, rows = any(trial.device.is_card for trial in trials), []
    header = ["", "samples/s", "wait", "cores", *["busy", "°C", "W", "MHz", "throttling"] * on_gpus]
    for trial in trials:
        row = [trial.device.name, "FAILED" if trial.failures else ""]
        if trial.stages and not trial.failures:
            last = trial.stages[min(trial.stages)][-1]
            row[1:] = figure(last.rate), f"{last.waited / last.seconds:.0%}", f"{last.cpu_seconds / last.seconds:.1f}"
            now = last.reading
            row += [shown(now.utilisation, ".0%"), *(shown(v, ",.0f") for v in (now.celsius, now.watts, now.clock_mhz))]
            row.append(UNKNOWN if now.throttles is None else ", ".join(now.throttles) or "none")
        rows.append([*row, *[""] * len(header)][: len(header)])
    return Table(header, rows, 1)


def verdict_table(log: Log) -> Table:
    rows = [
        [
            *(trial.workload, trial.device.name, "FAILED" if log.faults(trial) else verdict_of(trial).title),
            *(figure(trial.rate), span(*trial.spread), figure(trial.flops_per_second / 1e12)),
            shown(trial.per_second("waited"), ".0%"),
        ]
        for trial in worked(log)
    ]
    return Table(["workload", "device", "bottleneck", "samples/s", "spread", "TFLOP/s", "data wait"], rows, 3)


def evidence(log: Log) -> list[Part]:
    """Where several devices share a workload's verdict, the evidence is that of the slowest."""
    alike: dict[tuple[str, str], list[Trial]] = {}
    for trial in worked(log):
        if not log.faults(trial):
            alike.setdefault((trial.workload, verdict_of(trial).title), []).append(trial)
    parts: list[Part] = []
    for (workload, title), trials in alike.items():
        slowest = min(trials, key=lambda trial: trial.rate)
        whose = f" The slowest is {slowest.device.name}:" if trials[1:] else ""
        heading = f"{workload} on {', '.join(trial.device.name for trial in trials)}: {title}.{whose}"
        parts += [Paragraph(heading), Bullets(verdict_of(slowest).evidence)]
    return parts


def sensor_table(log: Log) -> Table:
    rows = []
    for trial in worked(log):
        throttles = trial.throttles
        limits = UNKNOWN if throttles is None else ", ".join(f"{name} {share:.0%}" for name, share in throttles.items())
        rows.append(
            [
                *(trial.workload, trial.device.name, limits or "none", pcie_link(trial)),
                shown(trial.median("utilisation"), ".0%"),
                shown(max(trial.readings("celsius"), default=None), ".0f"),
                shown(trial.median("watts"), ",.0f"),
                shown(trial.joules_per_sample, scale=1000),
                *(shown(trial.median(name), ",.0f") for name in ("clock_mhz", "memory_clock_mhz")),
                shown(max(trial.readings("used_bytes"), default=None), ".1f", 2**-30),
                shown(trial.per_second("cpu_seconds"), ".1f"),
            ]
        )
    header = "workload|device|throttling|PCIe|busy|peak °C|W|mJ/sample|MHz|memory MHz|GiB used|cores"
    return Table(header.split("|"), rows, 4)


def check_table(log: Log) -> Table:
    rows = [
        [
            *(trial.workload, trial.device.name, checks.reference_network, f"{checks.reference_error:.1e}"),
            *(f"{checks.reference_bound:.0e}", f"{checks.steps:,}", f"{checks.repeats:,}"),
            *(in_gib(trial.setup.filled_bytes), in_gib(checks.checked_bytes)),
        ]
        for trial in log.trials
        if (checks := trial.checks) and trial.setup
    ]
    header = "workload|device|checked against float64|error|bound|steps|rounds repeated|memory filled|read back"
    return Table(header.split("|"), rows, 3)


def scaling(log: Log) -> list[Part]:
    rows, estimates = [], []
    for name, trials in log.workloads.items():
        stages = stages_of(trials)
        alone = stages[0].samples_per_second if stages and stages[0].workers == 1 else 0
        for stage in stages:
            speed_up = shown(stage.samples_per_second / alone if alone else None, ".2f")
            rate, kept = figure(stage.samples_per_second), shown(stage.kept, ".0%")
            rows.append([name, str(stage.workers), rate, speed_up, kept])
        if capacity := capacity_of(trials, log.header.cores, log.header.cpu_quota):
            estimates.append(f"{name}: about {capacity.cards:,.{int(capacity.cards < 10)}f}, since {capacity.reason}.")
    table = Table(["workload", "workers", "samples/s", "speed-up", "first worker's rate ÷ alone"], rows, 1)
    heading = Paragraph("How many such GPUs this host could supply with data, if it had the slots and the power:")
    return [table, heading, Bullets(estimates)] if estimates else [table]


def _trial_document(log: Log, trial: Trial) -> dict[str, Any]:
    records = {"setup": trial.setup, "checks": trial.checks, "controls": trial.controls}
    return {
        "workload": trial.workload,
        "device": trial.device.name,
        "passed": not log.faults(trial) and bool(trial.checks),
        **asdict(verdict_of(trial)),
        "samples_per_second": trial.rate,
        "spread": trial.spread,
        "flops_per_second": trial.flops_per_second,
        "wait_share": trial.per_second("waited"),
        "cpu_cores": trial.per_second("cpu_seconds"),
        "joules_per_sample": trial.joules_per_sample,
        "most_celsius": max(trial.readings("celsius"), default=None),
        **{name: trial.median(name) for name in _MEDIANS},
        "throttles": trial.throttles,
        "pcie_link": pcie_link(trial),
        **{name: record and asdict(record) for name, record in records.items()},
    }


def document(log: Log) -> dict[str, Any]:
    header = log.header
    capacities = {name: capacity_of(trials, header.cores, header.cpu_quota) for name, trials in log.workloads.items()}
    return {
        "passed": not log.failures(),
        "failures": log.failures(),
        "results": [_trial_document(log, trial) for trial in log.trials],
        "scaling": {name: list(map(asdict, stages_of(trials))) for name, trials in log.workloads.items()},
        "host_can_feed": {name: capacity and asdict(capacity) for name, capacity in capacities.items()},
        "run": asdict(header),
    }
