"""A log as a page."""

from collections.abc import Sequence

from handgrad.bench.stress.log import Log
from handgrad.bench.stress.records import Header
from handgrad.report import render
from handgrad.report.document import Bullets, Paragraph, Part, Table, sections_of
from handgrad.report.stress import plots, summary
from handgrad.report.style import backend_label
from handgrad.system.hardware.host import gibibytes
from handgrad.system.words import under_quota

PAGE = "stress.html"
FILES: tuple[str, ...] = (PAGE, "stress.md", f"{plots.OVER_TIME}.png", f"{plots.SCALING}.png")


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
        "seconds of load": f"{header.seconds:,g}",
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
    sections: dict[str, Sequence[Part]] = {
        "Result": [Paragraph(summary.outcome(log)), Bullets(log.failures()), summary.verdict_table(log)],
        "Evidence": summary.evidence(log),
        "Over time": plots.over_time(log),
        "Sensors": [summary.sensor_table(log)],
        "Scaling": [*plots.scaling(log), *summary.scaling(log)],
        "Checks": [summary.check_table(log)],
        "Workloads": [_workloads(log)],
        "Machine": [Table(["", ""], [*gpus, *map(list, machine_facts(log.header).items())], 2)],
    }
    return render.files("stress", "Load test", sections_of(sections), "en")
