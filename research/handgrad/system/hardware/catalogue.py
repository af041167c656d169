"""Common NVIDIA GPUs by name, for questions about a GPU that this machine does not have.

The figures in cards.csv are published ones, from TechPowerUp's GPU database and drivers' reports; none is measured.
Sizes are those on the box, read as GiB. The driver offers less: up to 8% less where ECC takes a share, as on a T4 or
an A10G. A K80 is one of the board's two GPUs, since a run uses one.
"""

import csv
import difflib
import functools
import re
from pathlib import Path
from typing import Any

from handgrad.errors import HandgradError
from handgrad.system.hardware.architecture import fp32_cores
from handgrad.system.hardware.gpu import Gpu

_GIB = 2**30
# The most that a block may ask for, by capability, from the CUDA programming guide. Before 7.0 it is 48.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
_SOURCES = {
    "TechPowerUp": "TechPowerUp's GPU database, December 2025",
    "TechPowerUp+NVIDIA": "TechPowerUp's GPU database, December 2025; the bandwidth is NVIDIA's, as others quote it",
    "": "none for the clock and the bandwidth, since several GPUs are sold under this name",
}
_TENSOR_SOURCES = {
    "quoted": "NVIDIA's figure, as others quote it",
    "design": "derived from NVIDIA's figure for a GPU of the same design, by multiprocessors and clock",
    "recalled": "recalled, and not checked against a source",
}

# A bare G is a size only where the number stands alone, since the A10G is a model.
_SIZE = re.compile(r"(?<!\d)(\d{1,3})\s*gi?b|\b(\d{1,3})g\b")
_FILLER = re.compile(
    r"nvidia|geforce|tesla|gpu|generation|(?:hbm\de?|gddr\dx?)\b|\(tm\)|\(r\)"
    r"|(?:founders|server|(?:max.?q )?workstation) edition"
)
_LAPTOP = re.compile(r"laptop|mobile|notebook|(?:with )?max.?q(?: design)?")
_SOCKET = re.compile(r"sxm|pcie")
_SERIES = re.compile(r"^(?:gtx|gt|rtx)(?=a?\d)")


def gpu_named(name: object) -> Gpu:
    """The GPU that a person or nvidia-smi calls `name`; with no size in the name, the smallest sold.

    The result's name always ends in the size taken. Spelling is loose, but a near miss is only ever suggested.
    """
    if not isinstance(name, str):
        raise HandgradError(f"a GPU's name must be text, such as 'RTX 3060', not {name!r}")
    key, sizes = _parse(name)
    models = _models()
    # The socket counts only where it changes the figures, and there the table names it.
    gpus = models.get(key) or models.get(_SOCKET.sub("", key))
    if not gpus:
        raise HandgradError(f"unknown GPU {name!r}; {_suggestion(key)}")
    for gpu in gpus:
        if sizes <= {gpu.memory_bytes // _GIB}:
            return gpu
    # "RTX 3060 6GB" is how a laptop's owner would put it.
    nearest = [*gpus, *models.get(f"{key}laptop", [])]
    raise HandgradError(f"no GPU {name!r} of that size; the nearest are {', '.join(gpu.name for gpu in nearest)}")


def capability_of(name: str) -> int | None:
    """Returns None for a GPU that the table lacks."""
    try:
        return gpu_named(name).capability
    except HandgradError:
        return None


def _parse(name: str) -> tuple[str, set[int]]:
    """The model, in a form that all its spellings share, and the sizes in GiB that the name gives."""
    text = " ".join(name.lower().replace("_", " ").split())
    sizes = {int(with_unit or with_g) for with_unit, with_g in _SIZE.findall(text)}
    text = _FILLER.sub(" ", _SIZE.sub(" ", text))
    text, laptop_words = _LAPTOP.subn(" ", re.sub(r"sxm\d\b", "sxm", text))
    return re.sub(r"\W", "", text) + ("laptop" if laptop_words else ""), sizes


@functools.cache
def rows() -> dict[Gpu, dict[str, str]]:
    """A row stands for one GPU of each of its sizes."""
    found = {}
    for row in csv.DictReader(Path(__file__).with_name("cards.csv").read_text(encoding="utf-8").splitlines()):
        capability = int(row["capability"])
        shared_bytes = 1024 * (_SHARED_KIB[capability] if capability >= 70 else 48)
        for size in map(int, row["sizes"].split("/")):
            gpu = Gpu(f"{row['model']} {size}GB", capability, int(row["multiprocessors"]), shared_bytes, size * _GIB)
            found[gpu] = row
    return found


@functools.cache
def _models() -> dict[str, list[Gpu]]:
    """For each key of `_parse`, the model's GPUs, smallest first."""
    models: dict[str, list[Gpu]] = {}
    for gpu, row in rows().items():
        keys = [_parse(name)[0] for name in (row["model"], *row["other_names"].split("/")) if name]
        for key in dict.fromkeys([*keys, *(_SERIES.sub("", key) for key in keys)]):
            models.setdefault(key, []).append(gpu)
    return {key: sorted(gpus, key=lambda gpu: gpu.memory_bytes) for key, gpus in models.items()}


def _suggestion(key: str) -> str:
    models = _models()
    # The number says more than the letters round it, so models that share it come first, then those that hold the key.
    numbers = re.findall(r"\d+", key)
    close = difflib.get_close_matches(key, models, n=len(models), cutoff=0.55)
    close.sort(key=lambda other: (re.findall(r"\d+", other) != numbers, key not in other))
    names = list(dict.fromkeys(models[other][0].name.rpartition(" ")[0] for other in close))[:4]
    if not names:
        return "only NVIDIA GPUs are listed, with names such as 'RTX 3060', 'T4' or 'A100 80GB'"
    return f"the nearest are {', '.join(names)}"


def datasheet_of(gpu: Gpu) -> dict[str, Any]:
    """The published figures of a GPU from the catalogue, and the peak rates that follow. An empty cell is unknown.

        fp32 rate   = multiprocessors × fp32 cores in each × 2 × boost clock      (a multiply-add is two operations)
        tensor rate = multiprocessors × `tensor_per_clock` × boost clock          (16-bit operands, fp32 sums, dense)

    Where the row gives `tensor_tflops`, that is the tensor rate. `variant` says which GPU of this name is meant.
    """
    row = rows()[gpu]
    clock, bandwidth, tensor_tflops, tensor_per_clock = (
        float(row[name]) if row[name] else None
        for name in ("boost_mhz", "bandwidth_gb_s", "tensor_tflops", "tensor_per_clock")
    )

    def tflops(per_clock: float | None) -> float | None:
        return round(gpu.multiprocessors * per_clock * clock / 1e6, 2) if per_clock and clock else None

    is_laptop = row["model"].endswith("Laptop")
    return {
        "boost_mhz": clock,
        "bandwidth_gb_s": bandwidth,
        "fp32_tflops": tflops(2 * fp32_cores(gpu.capability)),
        "tensor_tflops": tensor_tflops or tflops(tensor_per_clock),
        "source": _SOURCES[row["source"]],
        "tensor_source": _TENSOR_SOURCES[row["tensor_source"]] if row["tensor_source"] else None,
        "variant": "one power limit, and each laptop sets its own" if is_laptop else row["variant"] or None,
    }
