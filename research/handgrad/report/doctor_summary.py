"""The doctor's findings, for a terminal."""

from collections.abc import Iterable

from handgrad.bench.doctor.findings import Findings
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.style import backend_label
from handgrad.system.hardware.host import gibibytes
from handgrad.system.words import count, figure, under_quota

_UNKNOWN = "unknown"


def machine_summary(found: Findings) -> list[Part]:
    host, driver = found["host"], found["driver"]
    driver_text = f"{driver['version']}, for CUDA up to {driver['cuda_version'] or _UNKNOWN}"
    settings = {"CUDA_VISIBLE_DEVICES": found["visible_devices"], "CUDA_DEVICE_ORDER": found["device_order"]}
    facts = [
        ("System", host["system"]),
        ("CPU", f"{host['cpu']}, {count(host['cores'], 'core')}{under_quota(host['cpu_quota'])}"),
        ("Vector instructions", _joined(host["vector_instructions"])),
        ("Memory", f"{gibibytes(host['memory_bytes'])}, of which {gibibytes(host['free_bytes'])} is free"),
        ("NVIDIA driver", driver_text if driver["version"] else f"{_UNKNOWN} (NVML: {driver['nvml_problem']})"),
        *((name, repr(value)) for name, value in settings.items() if value is not None),
        *((name, version or "not found") for name, version in found["compilers"].items()),
        *((name, version or "not installed") for name, version in found["libraries"].items()),
    ]
    in_use = next((_label(gpu) for gpu in found["cards"] if gpu["cuda_index"] == 0), "")
    caption = "Each back end ran one tiny step in its first precision, which was checked against float64"
    backends = _backends(found, "ran on", in_use, caption)
    return [Bullets([f"{name}: {value}" for name, value in facts]), *_gpus(found), *backends]


def card_summary(found: Findings) -> list[Part]:
    gpu = found["card"]

    def amount(key: str, unit: str) -> str:
        return f"{figure(gpu[key])} {unit}" if gpu[key] else _UNKNOWN

    rows = [
        ["memory", gibibytes(gpu["memory_bytes"])],
        ["capability", _capability(gpu)],
        ["multiprocessors", str(gpu["multiprocessors"])],
        ["tensor cores", _joined(gpu["tensor_cores"])],
        ["boost clock", amount("boost_mhz", "MHz")],
        ["bandwidth", amount("bandwidth_gb_s", "GB/s")],
        ["peak fp32", amount("fp32_tflops", "TFLOP/s")],
    ]
    sources = [f"Source: {gpu['source']}."]
    if gpu["fp32_tflops"]:
        sources.append("Peak fp32 is the number of cores × 2 × the boost clock.")
    if gpu["tensor_cores"]:
        rows.append(["peak 16-bit tensor, fp32 accumulation", amount("tensor_tflops", "TFLOP/s")])
        sources.append(f"The tensor rate is {gpu['tensor_source']}.")
    if gpu["variant"]:
        sources.append(f"The figures are for {gpu['variant']}.")
    return [
        Table(("", gpu["name"]), rows, text_columns=2, caption="Datasheet figures, not measured"),
        Paragraph(" ".join(sources)),
        *_backends(found, "on", "the GPU", "Judged by its compute capability; nothing was launched"),
        Paragraph(_builds(found)),
    ]


def _builds(found: Findings) -> str:
    builds, older = found["builds"], found["builds_for_older_driver"]
    if not builds:
        return "No build serves this GPU, so the set-up leaves it idle, and every job runs on the CPU."
    text = "It needs the CUDA {cuda} builds and driver {least_driver} or later: {command}.".format(**builds)
    if older:
        text += " An older driver, from {least_driver}, takes the CUDA {cuda} builds: {command}.".format(**older)
    if found["card"]["tensor_cores"]:
        text += f" For wmma and cublas, {builds['nvcc'] or 'add the extra nvcc, or install the CUDA toolkit'}."
    return f"{text} The set-up makes this choice by itself."


def _gpus(found: Findings) -> list[Part]:
    if not found["cards"]:
        return [Paragraph("No NVIDIA GPU was found.")]
    rows, notes = [], []
    for gpu in found["cards"]:
        offered = {None: "not offered", 0: "0 (handgrad uses this one)"}.get(gpu["cuda_index"], str(gpu["cuda_index"]))
        memory = gibibytes(gpu["memory_bytes"]) if gpu["memory_bytes"] else _UNKNOWN
        facts = [gpu["name"] or _UNKNOWN, memory, _capability(gpu), _joined(gpu["tensor_cores"])]
        rows.append([_UNKNOWN if gpu["index"] is None else str(gpu["index"]), *facts, offered])
        if gpu["problem"]:
            notes.append(f"{_label(gpu)}: {gpu['problem']}.")
        if gpu["cuda_index"] != 0 and gpu["could_run"]:
            notes.append(f"{_label(gpu)} was not tried. By its capability, it could run {_joined(gpu['could_run'])}.")
    if fault := found["visible_devices_fault"]:
        notes.append(f"In CUDA_VISIBLE_DEVICES, {fault}.")
    offered_numbers = [(gpu["index"], gpu["cuda_index"]) for gpu in found["cards"] if gpu["cuda_index"] is not None]
    is_mixed = len({gpu["name"] for gpu in found["cards"]}) > 1
    if is_mixed and found["device_order"] != "PCI_BUS_ID" and any(ours != cudas for ours, cudas in offered_numbers):
        notes.append("CUDA numbers the fastest GPU first. Set CUDA_DEVICE_ORDER=PCI_BUS_ID for nvidia-smi's order.")
    header = ("GPU", "name", "memory", "capability", "tensor cores", "CUDA's number")
    return [Table(header, rows, text_columns=6, caption="GPUs, numbered as nvidia-smi does"), Bullets(notes)]


def _backends(found: Findings, device_title: str, gpu_name: str, caption: str) -> list[Part]:
    """A table, and the reasons. Back ends with the same cause share a line."""
    rows = []
    sharing: dict[str, list[str]] = {}
    for name, answer in found["backends"].items():
        device = gpu_name if answer["device"] == "gpu" else (answer["device"] or "").upper()
        runs = "yes" if answer["available"] else "no"
        rows.append([backend_label(name), runs, device, ", ".join(answer["precisions"])])
        if answer["reason"]:
            text = answer["reason"] + f". Remedy: {answer['remedy']}" * bool(answer["remedy"])
            sharing.setdefault(text, []).append(name)
    table = Table(("back end", "runs", device_title, "precisions"), rows, text_columns=4, caption=caption)
    return [table, Bullets([f"{_joined(names)}: {text}." for text, names in sharing.items()])]


def _label(gpu: Findings) -> str:
    return gpu["name"] if gpu["index"] is None else f"GPU {gpu['index']}"


def _capability(gpu: Findings) -> str:
    return (gpu["capability"] or _UNKNOWN) + f" ({gpu['generation']})" * bool(gpu["generation"])


def _joined(names: Iterable[str] | None) -> str:
    return _UNKNOWN if names is None else ", ".join(names) or "none"
