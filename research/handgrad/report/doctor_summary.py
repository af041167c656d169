"""The doctor's findings, for a terminal."""

from collections.abc import Iterable, Mapping

from handgrad.bench.doctor.findings import Findings
from handgrad.report.document import Bullets, Paragraph, Part, Table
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
    rows = [
        [name, _yes_or_no(answer), _device(answer, found), ", ".join(answer["precisions"])]
        for name, answer in found["backends"].items()
    ]
    caption = "One tiny step of each back end, in its first precision, checked against float64"
    return [
        Bullets([f"{name}: {value}" for name, value in facts]),
        *_cards(found),
        Table(("back end", "runs", "ran on", "precisions"), rows, text_columns=4, caption=caption),
        *_reasons(found["backends"]),
    ]


def card_summary(found: Findings) -> list[Part]:
    card = found["card"]

    def amount(key: str, unit: str) -> str:
        return f"{figure(card[key])} {unit}" if card[key] else _UNKNOWN

    rows = [
        ["memory", gibibytes(card["memory_bytes"])],
        ["capability", _capability(card)],
        ["multiprocessors", str(card["multiprocessors"])],
        ["tensor cores", _joined(card["tensor_cores"])],
        ["boost clock", amount("boost_mhz", "MHz")],
        ["bandwidth", amount("bandwidth_gb_s", "GB/s")],
        ["peak fp32", amount("fp32_tflops", "TFLOP/s")],
    ]
    sources = [f"Source: {card['source']}."]
    if card["fp32_tflops"]:
        sources.append("Peak fp32 is the number of cores × 2 × the boost clock.")
    if card["tensor_cores"]:
        rows.append(["peak 16-bit tensor, fp32 sums", amount("tensor_tflops", "TFLOP/s")])
        sources.append(f"The tensor rate is {card['tensor_source']}.")
    if card["variant"]:
        sources.append(f"The figures are for {card['variant']}.")
    if found["backends"].get("wmma", {}).get("available") and not card["tensor_cores"]:
        sources.append("With no tensor cores, it gets none of their speed from wmma or from fp16.")
    places = {"cpu": "CPU", "gpu": "the GPU", None: ""}
    backends = [
        [name, _yes_or_no(answer), places[answer["device"]], ", ".join(answer["precisions"])]
        for name, answer in found["backends"].items()
    ]
    return [
        Table(("", card["name"]), rows, text_columns=2, caption="Datasheet figures, not measured"),
        Paragraph(" ".join(sources)),
        Table(("back end", "runs", "on", "precisions"), backends, 4, "By its capability; nothing was launched"),
        *_reasons(found["backends"]),
        Paragraph(_builds(found)),
    ]


def _builds(found: Findings) -> str:
    builds, older = found["builds"], found["builds_for_older_driver"]
    if not builds:
        return "No build serves this GPU, so the set-up leaves it idle, and every job runs on the CPU."
    text = "It needs the CUDA {cuda} builds and driver {least_driver} or later: {command}.".format(**builds)
    if older:
        text += " An older driver, from {least_driver}, takes the CUDA {cuda} builds: {command}.".format(**older)
    if builds["nvcc"] and found["card"]["tensor_cores"]:
        text += f" For wmma and cublas, {builds['nvcc']}."
    return f"{text} The set-up makes this choice by itself."


def _cards(found: Findings) -> list[Part]:
    if not found["cards"]:
        return [Paragraph("No NVIDIA GPU was found.")]
    rows, notes = [], []
    for card in found["cards"]:
        offered = {None: "not offered", 0: "0, which runs use"}.get(card["cuda_index"], str(card["cuda_index"]))
        memory = gibibytes(card["memory_bytes"]) if card["memory_bytes"] else _UNKNOWN
        facts = [card["name"] or _UNKNOWN, memory, _capability(card), _joined(card["tensor_cores"])]
        rows.append([_UNKNOWN if card["index"] is None else str(card["index"]), *facts, offered])
        if card["problem"]:
            notes.append(f"{_label(card)}: {card['problem']}.")
        if card["cuda_index"] != 0 and card["could_run"]:
            notes.append(f"{_label(card)} was not tried. By its capability, it could run {_joined(card['could_run'])}.")
    if fault := found["visible_devices_fault"]:
        notes.append(f"In CUDA_VISIBLE_DEVICES, {fault}.")
    offered_numbers = [(card["index"], card["cuda_index"]) for card in found["cards"] if card["cuda_index"] is not None]
    is_mixed = len({card["name"] for card in found["cards"]}) > 1
    if is_mixed and found["device_order"] != "PCI_BUS_ID" and any(ours != cudas for ours, cudas in offered_numbers):
        notes.append(
            "CUDA counts from the fastest GPU. With CUDA_DEVICE_ORDER=PCI_BUS_ID it counts as nvidia-smi does."
        )
    header = ("card", "name", "memory", "capability", "tensor cores", "CUDA's number")
    table = Table(header, rows, text_columns=6, caption="Cards, numbered as nvidia-smi does")
    return [table, Bullets(notes)] if notes else [table]


def _reasons(backends: Mapping[str, Findings]) -> list[Part]:
    """Back ends with the same cause share a line."""
    sharing: dict[str, list[str]] = {}
    for name, answer in backends.items():
        if answer["reason"]:
            text = answer["reason"] + f". Remedy: {answer['remedy']}" * bool(answer["remedy"])
            sharing.setdefault(text, []).append(name)
    return [Bullets([f"{_joined(names)}: {text}." for text, names in sharing.items()])] if sharing else []


def _device(answer: Findings, found: Findings) -> str:
    if answer["device"] == "gpu":
        return next(_label(card) for card in found["cards"] if card["cuda_index"] == 0)
    return "CPU" if answer["device"] else ""


def _label(card: Findings) -> str:
    return card["name"] if card["index"] is None else f"GPU {card['index']}"


def _capability(card: Findings) -> str:
    return (card["capability"] or _UNKNOWN) + f" ({card['generation']})" * bool(card["generation"])


def _yes_or_no(answer: Findings) -> str:
    return "yes" if answer["available"] else "no"


def _joined(names: Iterable[str] | None) -> str:
    return _UNKNOWN if names is None else ", ".join(names) or "none"
