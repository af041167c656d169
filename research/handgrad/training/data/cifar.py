"""CIFAR's binary files. A record is one label byte, or a coarse and a fine one, and then 3,072 bytes of pixels."""

from pathlib import Path

import numpy as np

from handgrad.errors import HandgradError, one_of
from handgrad.training.data.cells import whole_number_in
from handgrad.training.data.dataset import Origin, Targets
from handgrad.training.data.files import CIFAR_PIXELS, naming_faults
from handgrad.training.data.source import ReadRequest

_CLASS_COUNTS = ([10], [20, 100])  # for each label byte
NAME_FILES = {"label": "batches.meta.txt", "coarse": "coarse_label_names.txt", "fine": "fine_label_names.txt"}


def map_cifar(path: Path, request: ReadRequest) -> tuple[np.ndarray, Targets]:
    records, counts = _records(path)
    kinds = ["label"] if len(counts) == 1 else ["coarse", "fine"]
    like = request.like
    trained_on = like.targets[0] if like and like.targets and like.targets[0] in kinds else None
    kind = one_of("CIFAR --target", (request.source.target or trained_on or kinds[-1]).lower(), kinds)
    byte = kinds.index(kind)
    if like and like.classes and trained_on:  # the names must be the run's, whichever files lie here
        names = like.classes if whole_number_in(like.classes[0]) is None else None
    else:
        names = _names(path.with_name(NAME_FILES[kind]), counts[byte], request.source.encoding)
    labels = Targets([records[:, byte : byte + 1]], [kind], Origin([(str(path), len(records))]), names, bool(names))
    return records[:, len(counts) :], labels


def _records(path: Path) -> tuple[np.ndarray, list[int]]:
    with naming_faults(path):
        content = np.memmap(path, mode="r")
    fault = ""
    for counts in _CLASS_COUNTS:
        if len(content) % (size := len(counts) + CIFAR_PIXELS) == 0:
            records = content.reshape(-1, size)
            if not len(wrong := np.argwhere(records[:, : len(counts)] >= np.array([counts]))):
                return records, counts
            fault = f"record {wrong[0, 0] + 1} has the label {records[tuple(wrong[0])]}"
    raise HandgradError(f"{path} is damaged, or is not CIFAR: {fault}")


def _names(path: Path, count: int, encoding: str | None) -> list[str] | None:
    if not path.exists():
        return None
    from handgrad.training.data.decoding import whole_lines  # here, since it imports PyArrow

    text = b"".join(block for _, block in whole_lines(path, encoding, 2**16)).decode()
    names = [line.strip() for line in text.splitlines() if line.strip()]
    if not len(names) == len(set(names)) == count:
        raise HandgradError(f"{path} must list {count} different class names, one a line, and has {len(set(names))}")
    return names
