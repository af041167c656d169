"""A log as a page, with figures of its readings over time and of its scaling."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from handgrad.bench.stress.log import Header, Log, Sample, Trial
from handgrad.bench.stress.scaling import stages_of
from handgrad.bench.timing.noise import Ratio
from handgrad.report import render
from handgrad.report.document import Bullets, Code, Figure, Paragraph, Part, Table, sections_of
from handgrad.report.stress import command, summary
from handgrad.report.style import SERIES_COLOURS, backend_label, series_colour
from handgrad.system.figures import png_of, tidy
from handgrad.system.hardware.host import gibibytes
from handgrad.system.words import under_quota

PAGE, _OVER_TIME, _SCALING = "stress.html", "stress-over-time", "stress-scaling"
FILES: tuple[str, ...] = (PAGE, "stress.md", f"{_OVER_TIME}.png", f"{_SCALING}.png")
_MOST_MARKERS = 30


def machine_facts(header: Header) -> dict[str, str]:
    models = [device.model for device in header.devices if device.is_card]
    memory = header.hardware.get("memory_bytes")
    facts = {
        "GPUs": ", ".join(f"{models.count(model)} × {model}" for model in dict.fromkeys(models)) or "none",
        "CPU": header.hardware.get("cpu"),
        "cores used": f"{header.cores}{under_quota(header.cpu_quota)}",
        "workers": len(header.devices),
        "memory": gibibytes(memory) if type(memory) is int and 0 < memory < 2**64 else None,
        "system": header.hardware.get("system"),
        "started": header.started,
        "seconds of load": f"{header.seconds:,g}" if header.seconds else "until the command ends",
        "handgrad": header.handgrad_version,
    }
    unknown = {name: summary.UNKNOWN if value is None else str(value) for name, value in facts.items()}
    return unknown | {name: version or "none" for name, version in header.versions.items()}


def _workloads(log: Log) -> Table:
    rows = []
    for s in filter(None, (trial.setup for trial in log.trials)):
        way = backend_label(s.backend), s.precision, s.optimizer, "streamed" if s.streams else "resident"
        rows.append([s.workload, s.device, s.network, *way, f"{s.batch:,}"])
    return Table(["workload", "device", "network", "back end", "precision", "optimizer", "data", "batch"], rows, 7)


def files(log: Log) -> dict[str, bytes]:
    gpus = [[device.name, device.model] for device in log.header.devices if device.is_card]
    machine = Table(["", ""], [*gpus, *map(list, machine_facts(log.header).items())], 2)
    if log.header.command:
        result: list[Part] = [
            Code(command.command_text(log.header)),
            Paragraph(command.outcome(log)),
            Bullets(log.failures()),
        ]
        watched: dict[str, Sequence[Part]] = {
            "Result": [*result, command.run_table(log)],
            "Evidence": command.evidence(log),
            "Scaling": command.scaling(log),
            "Over time": _time_plot(log),
            "Sensors": [summary.sensor_table(log)],
            "Machine": [machine],
        }
        return render.files("stress", "Your job on this machine", sections_of(watched), "en")
    sections: dict[str, Sequence[Part]] = {
        "Result": [Paragraph(summary.outcome(log)), Bullets(log.failures()), summary.verdict_table(log)],
        "Evidence": summary.evidence(log),
        "Over time": _time_plot(log),
        "Sensors": [summary.sensor_table(log)],
        "Scaling": [*_scaling_plot(log), *summary.scaling(log)],
        "Checks": [summary.check_table(log)],
        "Workloads": [_workloads(log)],
        "Machine": [machine],
    }
    return render.files("stress", "Load test", sections_of(sections), "en")


def _times(value: float | None, factor: float) -> float | None:
    return None if value is None else factor * value


def _link_rate(sample: Sample) -> float | None:
    """The link's rate in GB/s. A lane carries 0.25 in PCIe 1, and about twice as much in each later generation."""
    generation, lanes = sample.reading.pcie_generation, sample.reading.pcie_lanes
    return lanes * 2.0 ** (min(generation, 10) - 3) if generation and lanes else None


_ROWS: dict[str, Callable[[Sample], float | None]] = {
    "samples/s": lambda s: None if s.usage else s.rate,
    "data wait, %": lambda s: None if s.usage else 100 * s.waited / s.seconds,
    "utilisation, %": lambda s: _times(s.reading.utilisation, 100),
    "temperature, °C": lambda s: s.reading.celsius,
    "power, W": lambda s: s.reading.watts,
    "mJ/sample": lambda s: _times(s.reading.watts, 1000 / s.rate) if s.rate else None,
    "clock, MHz\n(× if throttled)": lambda s: s.reading.clock_mhz,
    "PCIe link, GB/s": _link_rate,
    "cores used": lambda s: s.cpu_seconds / s.seconds,
    "busiest\nthread, %": lambda s: _times(s.usage.busiest_thread, 100) if s.usage else None,
    "RAM, GiB": lambda s: s.usage.resident_bytes / 2**30 if s.usage else None,
    "GPU\nmemory, GiB": lambda s: _times(s.usage.gpu_bytes, 2**-30) if s.usage else None,
    "disk read,\nMB/s": lambda s: _times(s.disk_bytes, 1e-6 / s.seconds) if s.usage else None,
    "disk written,\nMB/s": lambda s: _times(s.usage.written_bytes, 1e-6 / s.seconds) if s.usage else None,
    "other\nprograms, %": lambda s: _times(summary.others_share(s.contention), 100),
}


def _look(index: int) -> dict[str, Any]:
    return {"color": series_colour(index), "linestyle": "-" if index < len(SERIES_COLOURS) else "--"}


def _all_samples(trial: Trial) -> list[Sample]:
    return [sample for stage in trial.stages.values() for sample in stage]


def _draw(panel: Axes, row: str, trials: Sequence[Trial]) -> None:
    began = min(sample.time - sample.seconds for trial in trials for sample in _all_samples(trial))
    top = 0.0
    for index, trial in enumerate(trials):
        samples = _all_samples(trial)
        times = [s.time - began for s in samples]
        values = [math.nan if (v := _ROWS[row](s)) is None else v for s in samples]
        top = max([top, *(value for value in values if not math.isnan(value))])
        panel.plot(times, values, linewidth=1.2, marker="." * (len(samples) <= _MOST_MARKERS), **_look(index))
        if row.startswith("clock"):
            limited = [value if s.reading.throttles else math.nan for s, value in zip(samples, values, strict=True)]
            panel.plot(times, limited, "x", markersize=5, color=series_colour(index))
        if trial.failures and times:
            panel.axvline(times[-1], color=series_colour(index), linestyle=":")
    if fewer := [s for trial in trials for s in _all_samples(trial) if s.workers < max(trial.stages)]:
        start, end = min(s.time - s.seconds for s in fewer), max(s.time for s in fewer)
        panel.axvspan(start - began, end - began, color="#f0f0f0", zorder=0)
    panel.set_ylim(0, 105 if row.endswith("%") else 1.15 * top or 1)
    panel.yaxis.set_major_formatter(ticker.EngFormatter(sep="") if row == "samples/s" else "{x:,g}")
    tidy(panel, label_size=8)


def _time_plot(log: Log) -> list[Figure]:
    """A column for each workload, and a row for each reading that is known."""
    workloads = {name: trials for name, trials in log.workloads.items() if any(trial.stages for trial in trials)}
    samples = [sample for trial in log.trials for sample in _all_samples(trial)]
    if not samples:
        return []
    rows = [row for row, value in _ROWS.items() if any(value(sample) is not None for sample in samples)]
    canvas = Canvas((max(8, 2.8 * len(workloads)), 1.2 + 1.3 * len(rows)), layout="constrained")
    grid = canvas.subplots(len(rows), len(workloads), sharex="col", squeeze=False)
    for column, (name, trials) in zip(grid.T, workloads.items(), strict=True):
        for panel, row in zip(column, rows, strict=True):
            _draw(panel, row, trials)
        column[0].set_title(command.command_text(log.header)[:80] or name[:30], fontsize="medium", parse_math=False)
        column[-1].set(xlabel="seconds under load", xlim=(0, None))
    for panels, row in zip(grid, rows, strict=True):
        panels[0].set_ylabel(row, fontsize=9)
        top = max(panel.get_ylim()[1] for panel in panels)
        for panel in panels if "sample" not in row else []:  # a sample is other work in each workload
            panel.set_ylim(0, top)
    canvas.align_ylabels()
    devices = log.header.devices
    lines = [Line2D([], [], **_look(index)) for index in range(len(devices))]
    columns = min(len(devices), int(canvas.get_figwidth() / 1.8))
    canvas.legend(lines, [d.name for d in devices], loc="outside upper center", ncols=columns, frameon=False)
    caption = "Each device over time. Readings that no sensor gave are left out."
    shaded = "fewer copies run" if log.header.command else "workers stop one after another"
    caption += f" In the shaded part, {shaded}." * any(len(trial.stages) > 1 for trial in log.trials)
    caption += " A dotted line marks a failure." * any(trial.failures for trial in log.trials)
    return [Figure(_OVER_TIME, png_of(canvas), caption)]


def _scaling_plot(log: Log) -> list[Figure]:
    curves: dict[str, dict[int, Ratio]] = {}
    for name, trials in log.workloads.items():
        known = {stage.workers: up for stage in stages_of(trials) if (up := stage.speed_up) and up.is_known}
        curves |= {name: known} if len(known) > 1 else {}
    if not curves:
        return []
    canvas = Canvas((6.5, 3.6), layout="constrained")
    panel, most = canvas.subplots(), max(map(max, curves.values()))
    panel.plot([1, most], [1, most], color="#888888", linestyle="--", linewidth=1, label="ideal scaling")
    for index, (name, known) in enumerate(curves.items()):
        values, lows, highs = zip(*((up.value, up.low, up.high) for up in known.values()), strict=True)
        panel.plot(list(known), values, marker="os^Dv"[index % 5], color=series_colour(index), label=name)
        panel.vlines(list(known), lows, highs, color=series_colour(index))
    panel.set(xlabel="workers", ylabel="speed-up over one worker", ylim=(0, None))
    panel.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    for text in panel.legend(frameon=False).get_texts():
        text.set_parse_math(False)
    tidy(panel, label_size=8)
    caption = "The rate of all the workers together, against that of the first alone, with its confidence interval."
    return [Figure(_SCALING, png_of(canvas), caption)]
