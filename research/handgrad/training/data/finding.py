"""Tells features from labels, and training from validation and test data, by the names of files and npz keys."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from handgrad.errors import HandgradError
from handgrad.training.data.arrays import CIFAR_NAME_FILES, Member, npz_keys
from handgrad.training.data.cells import listed
from handgrad.training.data.files import format_of, is_npz, naming_faults
from handgrad.training.data.source import ReadRequest

_FEATURE_WORDS = {"x", "data", "features", "images", "inputs"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_TEST_WORDS = {"test", "testing", "t10k"}
VALIDATION_WORDS = {"val", "valid", "validation", "dev"}
_JOINED = re.compile(r"(?<![a-z])([xy]?)(train|test|val|valid)(set|data|images|labels|[xy]|)(?![a-z])")  # as in xtest
_NOT_DATA = re.compile(
    r"(?i)(\.|~\$).*|_[^.]*|thumbs\.db|.*zone\.identifier|.*submission\.csv|"
    r"(readme|licen[cs]e)\b(?!.*\.(csv|tsv|parquet|np[yz])).*|.*\.(md|json|html|crc|py|ipynb|yaml|yml|names|pdf|ini)"
)

Item = Any  # a Path, a Member, or an array or a data frame in memory


@dataclass
class SplitItems:
    data: list[Item] = field(default_factory=list)
    labels: list[Item] = field(default_factory=list)
    target_is_key: bool = False


def find(request: ReadRequest) -> dict[str, SplitItems]:
    """The "training" part, and any "validation" and "test" part. Data to test or predict on is all "training"."""
    source = request.source
    parts = _parts(source.data, request) if isinstance(source.data, Path) else {"training": SplitItems([source.data])}
    if request.like:
        if "test" in parts:
            request.note(f"Took only the test part of {source.data}.")
        taken = [parts["test"]] if "test" in parts else list(parts.values())
        data, labels = [x for part in taken for x in part.data], [y for part in taken for y in part.labels]
        parts = {"training": SplitItems(data, labels, taken[0].target_is_key)}
    if not (main := parts.get("training")):
        raise HandgradError(f"{source.data} has no training features; name one of its files with --data")
    if isinstance(source.labels, Path) and request.wants_targets:
        main.labels = [_labels_in(file, source.target) for file in _files(source.labels, request)]
        main.target_is_key |= isinstance(main.labels[0], Member) and main.labels[0].name == source.target
    elif source.labels is not None:
        main.labels = [source.labels]
    for name in [name for name, part in parts.items() if request.wants_targets and main.labels and not part.labels]:
        request.note(f"Left out the {name} part of {source.data}, which has no labels.")
        del parts[name]
    return parts


def paths_of(items: list[Item]) -> list[Path]:
    return [item.path if isinstance(item, Member) else item for item in items if isinstance(item, Path | Member)]


def words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[XY])(?=[Tt]rain|[Tt]est)", " ", name)
    return set(re.findall(r"t10k|[a-z]+", _JOINED.sub(r"\1 \2 \3", spaced.lower())))


def marked(names: list[str], marks: set[str]) -> set[str]:
    """A word counts only if it sets some names apart from the others."""
    found = {name for name in names if words(name) & marks}
    return found if len(found) < len(names) else set()


def _part_of(names: list[str], default: str) -> dict[str, str]:
    training = marked(names, {"train", "training"})
    devices = {name for name in names if not training and re.search(r"(?i)dev[\W_]?\d", name)}  # such as dev1.csv
    parts = dict.fromkeys(marked(names, VALIDATION_WORDS) - training - devices, "validation")
    return dict.fromkeys(names, default) | parts | dict.fromkeys(marked(names, _TEST_WORDS), "test")


def require_excluded(exclude: str, paths: list[Path]) -> None:
    files = [file for path in paths for file in (path, *path.glob("*"))]
    names = [file.name for file in files]
    keys = (key for file in files if is_npz(file) for key in npz_keys(file))  # read only if no name matches
    if paths and all(_included([name], exclude) for name in itertools.chain(names, keys)):
        raise HandgradError(f"--exclude {exclude!r} matches no file or npz key in {paths[0]}")


def _included(names: Iterable[str], exclude: str | None) -> list[str]:
    patterns = [pattern.strip() for pattern in (exclude or "").split(",")]
    return [name for name in names if not any(fnmatchcase(name, pattern) for pattern in patterns)]


def _files(path: Path, request: ReadRequest) -> list[Path]:
    """A folder's, with shard 2 before shard 10."""
    with naming_faults(path):
        if not path.is_dir():
            return [path]
        entries = sorted(path.iterdir(), key=lambda e: (re.sub(r"\d+", lambda m: m[0].zfill(20), e.name), e.name))
    files = (entry.name for entry in entries if not (entry.is_dir() or _NOT_DATA.fullmatch(entry.name)))
    names = set(_included(files, request.source.exclude))
    names -= {*CIFAR_NAME_FILES.values(), *(f"{name}.gz" for name in names)}  # torchvision keeps each file both ways
    used = {*names, *CIFAR_NAME_FILES.values()}
    others = [entry.name + "/" * entry.is_dir() for entry in entries if entry.name not in used]
    if not names:
        raise HandgradError(f"{path} has no data files" + (f", only {listed(others)}" if others else ""))
    if others:
        request.note(f"In {path}, did not read {listed(others, 20)}.")
    return [entry for entry in entries if entry.name in names]


def _parts(path: Path, request: ReadRequest) -> dict[str, SplitItems]:
    names = [file.name for file in _files(path, request)]
    parts: dict[str, SplitItems] = defaultdict(SplitItems)
    labels, all_keys = marked(names, _LABEL_WORDS), []
    for name, part in _part_of(names, "training").items():
        file = path / name if path.is_dir() else path
        if name in labels or format_of(file) != "npz":
            (parts[part].labels if name in labels else parts[part].data).append(_labels_in(file, None))
            continue
        all_keys += (keys := npz_keys(file))
        of_key = _part_of(_included(keys, request.source.exclude), part)
        for own in dict.fromkeys(of_key.values()):
            _add_members(parts[own], file, [key for key in of_key if of_key[key] == own], request)
    if not path.is_dir() and "images" in path.name and format_of(path) == "idx":
        name = path.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
        parts["training"].labels = [file for end in ("", ".gz") if (file := path.with_name(name + end)).is_file()][:1]
    parts = {name: part for name, part in parts.items() if part.data}
    if len(names) > 1 or len(all_keys) > 1:
        request.note(f"In {path}, {_what_was_taken(parts, {*all_keys, *labels})}.")
    return parts


def _what_was_taken(parts: dict[str, SplitItems], candidates: set[str]) -> str:
    roles = {f"{name} {kind}": getattr(part, kind) for name, part in parts.items() for kind in ("data", "labels")}
    taken = {role: list(dict.fromkeys(item.name for item in items)) for role, items in roles.items() if items}
    clauses = "; ".join(f"{listed(names, 4)} as {role}" for role, names in taken.items())
    unused = sorted(candidates.difference(*taken.values()))
    return f"took {clauses}" + (f". Left out {listed(unused, 20)}" if unused else "")


def _labels_in(path: Path, target: str | None) -> Path | Member:
    if format_of(path) != "npz":
        return path
    keys = npz_keys(path)
    if len(found := [key for key in keys if (key == target if target else words(key) & _LABEL_WORDS)] or keys) > 1:
        raise HandgradError(f"{path} holds {listed(keys)}; choose the labels with --target")
    return Member(path, found[0])


def _stem(key: str) -> tuple[set[str], list[str]]:
    """Equal for y2, y2_train and test_y2, and not for y1."""
    return words(key) - _TEST_WORDS - VALIDATION_WORDS - {"train"}, re.findall(r"\d+", key.replace("t10k", ""))


def _add_members(split: SplitItems, path: Path, keys: list[str], request: ReadRequest) -> None:
    target = request.source.target or ""
    named = [key for key in keys if key.lower() == target.lower()]
    named = named or [key for key in keys if words(target) and _stem(key) == _stem(target)]
    split.target_is_key |= bool(named)
    labels = named or [key for key in keys if _stem(key)[0] in [{w} for w in _LABEL_WORDS]]
    if keys == ["arr_0", "arr_1"]:  # numpy.savez(file, x, y)
        labels = labels or ["arr_1"]
    others = [key for key in keys if key not in labels]
    features = [key for key in others if words(key) & _FEATURE_WORDS] or others
    is_unknown = target and not named and not re.fullmatch(r"[\d, ]+", target)
    if is_unknown and len(keys) > 1 and request.source.labels is None and request.wants_targets:
        raise HandgradError(f"{path} has no key {target!r} for --target; it has {listed(keys)}")
    if len(features) != 1 or len(labels) > 1:
        raise HandgradError(f"{path} holds {listed(keys)}; save the features as x, and name the labels with --target")
    split.data.append(Member(path, features[0]))
    split.labels += [Member(path, key) for key in labels]
