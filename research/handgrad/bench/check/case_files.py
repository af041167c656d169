"""The files through which handgrad talks to a user's own program. docs/assignment.md describes them.

Every array is row-major little-endian float32, with no header, so that one `fread` reads it.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from handgrad.bench.check.cases import Case
from handgrad.compiler.identifiers import parameter_identifiers
from handgrad.errors import HandgradError
from handgrad.model import PRECISIONS, Network, dropout

_FLOAT = np.dtype("<f4")
_MOST_TEXT_BYTES = 2**20
_WORDS = {"precision": list(PRECISIONS), "device": ["cpu", "gpu"]}


class ProgramError(HandgradError):
    """A user's program has not given a result that could be compared."""


@dataclass(frozen=True)
class Answer:
    """What a program has written."""

    tensors: dict[str, np.ndarray]  # "loss", and each parameter's gradient
    times: dict[str, list[float]]  # of "forward" and of "backward", in ms
    precision: str | None
    device: str | None


def file_stems(net: Network) -> dict[str, str]:
    """Each parameter's file is named after it, unless some name would not do for a file, or two files would be one."""
    stems = [*net.shapes, *(f"d{name}" for name in net.shapes), *(f"mask{k}" for k in range(net.dropout_sites))]
    is_plain = all(re.fullmatch(r"\w[\w.]*", stem, re.ASCII) for stem in stems)
    if is_plain and len({stem.lower() for stem in stems}) == len(stems):
        return {name: name for name in net.shapes}
    return parameter_identifiers(net.shapes, stems[2 * len(net.shapes) :])


def result_stems(net: Network) -> dict[str, str]:
    return {"loss": "loss"} | {name: f"d{stem}" for name, stem in file_stems(net).items()}


def _masks(net: Network, case: Case) -> dict[str, np.ndarray]:
    """A site's mask is as wide as its widest use."""
    assert net.traced.loss is not None
    uses = [value for value in net.traced.loss.values if value.op == "dropout"]
    keys, masks = dropout.key_array(case.seed, net.dropout_sites), {}
    for value in sorted(uses, key=lambda value: value.shape[1]):
        site, rate = value.detail
        masks[f"mask{site}"] = dropout.array_keep(np, keys[site], (len(case.x), value.shape[1]), rate)
    return masks


def write_arrays(folder: Path, arrays: Mapping[str, np.ndarray]) -> None:
    folder.mkdir(exist_ok=True)
    for stem, array in arrays.items():
        np.asarray(array, _FLOAT).tofile(folder / f"{stem}.bin")


def write_case(folder: Path, net: Network, case: Case) -> None:
    """A variant's dropout rate is written only if it was changed, so the usual sizes are all whole numbers."""
    whole = {name: size for name, size in net.sizes.items() if isinstance(size, int)}
    sizes = {"batch": len(case.x)} | whole | net.named_sizes
    arrays = {stem: case.params[name] for name, stem in file_stems(net).items()} | {"x": case.x} | _masks(net, case)
    write_arrays(folder, arrays | ({} if case.y is None else {"y": case.y}))
    (folder / "sizes.txt").write_text("".join(f"{name} {size}\n" for name, size in sizes.items()), encoding="utf-8")


def read_answer(folder: Path, net: Network) -> Answer:
    paths = {name: folder / f"{stem}.bin" for name, stem in result_stems(net).items()}
    if missing := [path.name for path in paths.values() if not path.is_file()]:
        raise ProgramError(f"it did not write {', '.join(missing)} into the folder that --case names")
    shapes: dict[str, tuple[int, ...]] = {"loss": (), **net.shapes}
    try:
        return Answer({name: _read_array(path, shapes[name]) for name, path in paths.items()}, *_read_times(folder))
    except OSError as error:
        raise ProgramError(f"{Path(error.filename).name} cannot be read: {error.strerror}") from None


def _read_array(path: Path, shape: tuple[int, ...]) -> np.ndarray:
    size, wanted = path.stat().st_size, _FLOAT.itemsize * math.prod(shape)
    if size != wanted:
        numbers = f"{' × '.join(map(str, shape or (1,)))} float32 value{'s' * (math.prod(shape) > 1)}"
        raise ProgramError(f"{path.name} has {size} bytes, and must have {wanted}, for {numbers}{_hint(path, wanted)}")
    array = np.fromfile(path, _FLOAT).reshape(shape)
    if len(spoilt := np.argwhere(~np.isfinite(np.atleast_1d(array)))):
        what = "NaN" if np.isnan(array).any() else "infinity"
        places = f" in {len(spoilt)} of {array.size} places, first at {spoilt[0].tolist()}" * (array.size > 1)
        raise ProgramError(f"{path.name} holds {what}{places}")
    return array


def _hint(path: Path, wanted: int) -> str:
    """What a file of the wrong size may hold."""
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"\x93NUMPY"):
        return "; numpy.save adds a header, so use tofile"
    if re.fullmatch(rb"\s*-?\d[-+.,e\d\s]*", start):
        return "; it holds text, so write the numbers' bytes with fwrite or tofile"
    return {2 * wanted: "; it may be in float64", wanted // 2: "; it may be in fp16"}.get(path.stat().st_size, "")


def _read_times(folder: Path) -> tuple[dict[str, list[float]], str | None, str | None]:
    """Lines that begin with another word are the program's own."""
    times: dict[str, list[float]] = {"forward": [], "backward": []}
    said, text = dict[str, str](), ""
    if (path := folder / "times.txt").is_file():
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            text = "".join(file.readlines(_MOST_TEXT_BYTES))
    for number, line in enumerate(text.lower().splitlines(), 1):
        key, value, *rest = *line.split(), "", ""
        if key in times and rest[:1] in ([""], ["ms"]) and math.isfinite(ms := _number(value)) and ms >= 0:
            times[key].append(ms)
        elif value in _WORDS.get(key, ()):
            said[key] = value
        elif key in times or key in _WORDS:
            form = "|".join(_WORDS[key]) if key in _WORDS else "0.21"
            raise ProgramError(f"line {number} of times.txt is {line[:40]!r}, and must be like '{key} {form}'")
    return times, said.get("precision"), said.get("device")


def _number(text: str) -> float:
    """A program that follows its locale may write a decimal comma."""
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return math.nan
