"""A log as tables and sentences, and as the document of --json."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from handgrad.bench.stress.log import Log, Sample, Trial, contention_in, counted, estimate_of
from handgrad.bench.stress.rates import Interval, are_enough, known_interval, known_value
from handgrad.bench.stress.scaling import ScalingStage, capacity_of, stages_of
from handgrad.bench.stress.verdict import noisy_controls, pcie_link, verdict_of
from handgrad.bench.timing.noise import Ratio
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.language import number
from handgrad.report.noise_summary import NOISY, RATIO_KEY, contention_clause, ratio_cell
from handgrad.system.hardware.contention import Contention
from handgrad.system.words import count, figure
from handgrad.vram.amounts import in_gib

UNKNOWN = "unknown"
_MEDIANS = ("utilisation", "memory_utilisation", "watts", "clock_mhz", "memory_clock_mhz", "cores_busy")
_CONTROL_NAMES = {
    "fed_rate": "training on data that is already on the device",
    "loader_rate": "the loader alone",
    "bus_bytes_per_second": "the copy to the GPU",
    "flops_per_second": "the large matmul",
    "bytes_per_second": "the large copy",
    "empty_step_seconds": "the empty step",
}


def shown(value: float | None, form: str = "", scale: float = 1) -> str:
    return UNKNOWN if value is None else format(scale * value, form) if form else number(scale * value, "en")


def span(interval: Interval | None) -> str:
    return UNKNOWN if interval is None else "–".join(map(figure, interval))


def others_share(contention: Contention | None) -> float | None:
    """The larger of the shares that other programs took of the cores and of the GPU."""
    if contention is None or (contention.programs is None and contention.gpu is None):
        return None
    return min(1, max(((contention.programs or 0) + contention.stolen) / contention.cores, contention.gpu or 0))


def taken_by_others(contention: Contention | None) -> str:
    return (contention and contention_clause(replace(contention, throttled=0))) or "other programs were running"


def noise_cause(samples: Sequence[Sample]) -> str | None:
    """Says why a stage's rate is not known, with the remedy, or returns None if it is."""
    found, kept = estimate_of(samples), counted(samples)
    if found.is_known:
        return None
    if found.is_disturbed:
        return f"{taken_by_others(contention_in([s for s in kept if s.noisy]))}; close them, and run it again"
    if not are_enough([sample.rate for sample in kept]):
        return f"it was timed only {count(len(kept), 'time')}; give it more --seconds"
    return f"its rate did not settle, and lies between {figure(found.low)} and {figure(found.high)} samples/s"


def noise_evidence(trial: Trial) -> list[str]:
    """What other programs or unsteady timings have cost the trial."""
    if cause := noise_cause(trial.full_load):
        return [f"No verdict is given, because {cause}."]
    found = []
    if spoilt := [sample for sample in trial.full_load if sample.noisy]:
        taken, share = (
            taken_by_others(contention_in(spoilt)),
            f"{len(spoilt):,} of the {len(trial.full_load):,} timings",
        )
        found.append(f"In {share}, {taken}, so those are left out.")
    for name in noisy_controls(trial):
        disturbance = trial.controls.disturbed.get(name) if trial.controls else None
        cause = taken_by_others(disturbance) if disturbance else "its timings did not settle"
        found.append(f"The control experiment on {_CONTROL_NAMES[name]} cannot be used, because {cause}.")
    return found


def evidence_of(trial: Trial) -> list[str]:
    return [*verdict_of(trial).evidence, *noise_evidence(trial)] if trial.rate else verdict_of(trial).evidence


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
            *(figure(trial.rate), span(trial.spread), figure(trial.flops_per_second / 1e12)),
            *(shown(trial.per_second("waited"), ".0%"), shown(others_share(contention_in(trial.samples)), ".0%")),
        ]
        for trial in worked(log)
    ]
    header = "workload|device|bottleneck|samples/s|spread|TFLOP/s|data wait|other programs"
    return Table(header.split("|"), rows, 3)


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
        parts += [Paragraph(heading), Bullets(evidence_of(slowest))]
    return parts


def sensor_table(log: Log) -> Table:
    rows, has_samples = [], not log.header.command
    for trial in worked(log) if has_samples else [t for t in log.trials if t.stages and t.device.is_card]:
        throttles = trial.throttles
        limits = UNKNOWN if throttles is None else ", ".join(f"{name} {share:.0%}" for name, share in throttles.items())
        rows.append(
            [
                *(trial.workload, trial.device.name, limits or "none", pcie_link(trial)),
                shown(trial.median("utilisation"), ".0%"),
                shown(trial.peak("celsius"), ".0f"),
                shown(trial.median("watts"), ",.0f"),
                *[shown(trial.joules_per_sample, scale=1000)] * has_samples,
                *(shown(trial.median(name), ",.0f") for name in ("clock_mhz", "memory_clock_mhz")),
                shown(trial.peak("used_bytes"), ".1f", 2**-30),
                shown(trial.per_second("cpu_seconds"), ".1f"),
            ]
        )
    header = f"workload|device|throttling|PCIe|busy|peak °C|W|{'mJ/sample|' * has_samples}MHz|memory MHz|GiB used|cores"
    return Table(header.split("|"), rows, 4)


def check_table(log: Log) -> Table:
    rows = [
        [
            *(trial.workload, trial.device.name, checks.reference_network, f"{checks.reference_error:.1e}"),
            *(f"{checks.reference_bound:.1e}", f"{checks.steps:,}", f"{checks.repeats:,}"),
            *(in_gib(trial.setup.filled_bytes), in_gib(checks.checked_bytes)),
        ]
        for trial in log.trials
        if (checks := trial.checks) and trial.setup
    ]
    header = "workload|device|checked against float64|error|bound|steps|rounds repeated|memory filled|read back"
    return Table(header.split("|"), rows, 3)


def _against_alone(stage: ScalingStage, found: Ratio | None) -> str:
    return UNKNOWN if found is None else "1" if stage.workers == 1 and found.is_known else ratio_cell(found)


def scaling(log: Log) -> list[Part]:
    rows, causes, estimates = [], [], []
    for name, trials in log.workloads.items():
        for stage in stages_of(trials):
            ratios = (_against_alone(stage, found) for found in (stage.speed_up, stage.kept))
            rate = figure(stage.rate.value) if stage.rate.is_known else NOISY("en")
            rows.append([name, str(stage.workers), rate, *ratios])
            own = (noise_cause(trial.stages[stage.workers]) for trial in trials if stage.workers in trial.stages)
            if cause := next(filter(None, own), None):
                causes.append(f"{name} with {count(stage.workers, 'worker')} has no rate, because {cause}.")
        if capacity := capacity_of(trials, log.header.cores, log.header.cpu_quota):
            cards, low, high = (f"{each:,.{int(each < 10)}f}" for each in (capacity.cards, *capacity.interval))
            interval = f" ({low}–{high})" * (low != high)
            estimates.append(f"{name}: about {cards}{interval}, since {capacity.reason}.")
    table = Table(["workload", "workers", "samples/s", "speed-up", "first worker's rate ÷ alone"], rows, 1)
    parts: list[Part] = [table, Paragraph(RATIO_KEY("en")), Bullets(causes)] if rows else []
    heading = Paragraph("How many such GPUs this host could supply with data, if it had the slots and the power:")
    return [*parts, heading, Bullets(estimates)] if estimates else parts


def _stage_document(stage: ScalingStage) -> dict[str, Any]:
    found: dict[str, Any] = {"workers": stage.workers, "samples_per_second": stage.rate.value}
    for name, each in (("speed_up", stage.speed_up), ("kept", stage.kept)):
        found |= {name: each and known_value(each), f"{name}_interval": each and known_interval(each)}
    return found | {"noisy": not stage.rate.is_known}


def _trial_document(log: Log, trial: Trial) -> dict[str, Any]:
    records = {"setup": trial.setup, "checks": trial.checks, "controls": trial.controls}
    return {
        "workload": trial.workload,
        "device": trial.device.name,
        "passed": not log.faults(trial) and bool(trial.checks),
        **asdict(verdict_of(trial)),
        "evidence": evidence_of(trial),
        "contention": (contention := contention_in(trial.samples)) and asdict(contention),
        "samples_per_second": trial.rate,
        "interval": known_interval(trial.estimate),
        "spread": trial.spread,
        "flops_per_second": trial.flops_per_second,
        "wait_share": trial.per_second("waited"),
        "cpu_cores": trial.per_second("cpu_seconds"),
        "joules_per_sample": trial.joules_per_sample,
        "most_celsius": trial.peak("celsius"),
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
        "scaling": {name: list(map(_stage_document, stages_of(trials))) for name, trials in log.workloads.items()},
        "host_can_feed": {name: capacity and asdict(capacity) for name, capacity in capacities.items()},
        "run": asdict(header),
    }
