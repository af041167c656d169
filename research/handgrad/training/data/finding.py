"""Finds the features, the labels and the test part among a folder's files or an npz's keys, by their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from handgrad.errors import HandgradError
from handgrad.system.words import Note
from handgrad.training.data.binary import npz_keys
from handgrad.training.data.cells import listed
from handgrad.training.data.cifar import NAME_FILES
from handgrad.training.data.files import format_of, naming_faults
from handgrad.training.data.source import ReadRequest

_FEATURE_WORDS = {"x", "data", "features", "images", "inputs"}
_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}
_TEST_WORDS = {"test", "testing", "t10k"}
_VALIDATION_WORDS = {"val", "valid", "validation", "dev"}
_JOINED = re.compile(r"(?<![a-z])([xy]?)(train|test|val|valid)(set|data|images|labels|[xy]|)(?![a-z])")  # as in xtest
_NOT_DATA = re.compile(
    r"(?i)[._~].*|(readme|license|licence)\b.*|.*submission\.csv|"
    r".*\.(md|json|html|crc|py|ipynb|yaml|yml|names|pdf|ini)"
)


@dataclass(frozen=True)
class Member:
    path: Path
    key: str


Item = Path | Member | np.ndarray


@dataclass
class SplitItems:
    data: list[Item] = field(default_factory=list)
    labels: list[Item] = field(default_factory=list)
    target_is_key: bool = False


def find(request: ReadRequest) -> tuple[SplitItems, SplitItems | None]:
    """The part to read, and the test part if there is one as well."""
    source = request.source
    if isinstance(source.data, np.ndarray):
        main, test = SplitItems([source.data]), SplitItems()
    else:
        main, test = _by_name(_files(source.data, request.note), request.note)
        if not source.data.is_dir() and request.wants_targets and format_of(source.data) == "idx":
            main.labels = _sibling_labels(source.data)
        main, test = _open_archives(main, test, request)
    if request.like and test.data:
        request.note(f"Took the test part of {source.data}.")
        main, test = test, SplitItems()
    if request.wants_targets and test.data and not test.labels and (main.labels or source.labels is not None):
        request.note(f"Left out the test part of {source.data}, which has no labels.")
        test = SplitItems()
    if isinstance(source.labels, np.ndarray):
        main.labels = [source.labels]
    elif source.labels is not None and request.wants_targets:
        main.labels = [*_files(source.labels, request.note)]
        main = _with_label_keys(main, source.target)
    return main, test if test.data else None


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[XY])(?=[Tt]rain|[Tt]est)", " ", name)
    return set(re.findall(r"t10k|[a-z]+", _JOINED.sub(r"\1 \2 \3", spaced.lower())))


def _stem(key: str) -> tuple[set[str], list[str]]:
    """Equal for y2, y2_train and test_y2, and not for y1."""
    return _words(key) - _TEST_WORDS - {"train"}, re.findall(r"\d+", key.replace("t10k", ""))


def _files(path: Path, note: Note) -> list[Path]:
    """A folder's, with shard 2 before shard 10."""
    with naming_faults(path):
        if not path.is_dir():
            return [path]
        entries = [e for e in path.iterdir() if not _NOT_DATA.fullmatch(e.name) and e.name not in NAME_FILES.values()]
    folders = sorted(entry.name for entry in entries if entry.is_dir())
    names = {entry.name for entry in entries} - set(folders)
    names -= {f"{name}.gz" for name in names}  # torchvision keeps each file both ways
    if not names:
        raise HandgradError(f"{path} has no data files" + (f", only the folders {listed(folders)}" if folders else ""))
    if folders:
        note(f"Did not look into the folders {listed(folders)} in {path}.")
    return [path / name for name in sorted(names, key=lambda n: (re.sub(r"\d+", lambda m: m[0].zfill(20), n), n))]


def _roles(main: SplitItems, test: SplitItems) -> dict[str, list[Item]]:
    return {"data": main.data, "labels": main.labels, "test data": test.data, "test labels": test.labels}


def _by_name(files: list[Path], note: Note) -> tuple[SplitItems, SplitItems]:
    """A word counts only if it sets some files apart from the others."""

    def having(words: set[str]) -> set[Path]:
        found = {file for file in files if _words(file.name) & words}
        return found if len(found) < len(files) else set()

    if unused := having(_VALIDATION_WORDS):
        note(f"Left out {listed(sorted(file.name for file in unused))}, whose name marks it as validation data.")
        files = [file for file in files if file not in unused]
    main, test = SplitItems(), SplitItems()
    tests, labels = having(_TEST_WORDS), having(_LABEL_WORDS)
    for file in files:
        split = test if file in tests else main
        (split.labels if file in labels else split.data).append(file)
    if not main.data:
        raise HandgradError(f"{files[0].parent} has no training features, only {listed([f.name for f in files])}")
    if len(files) > 1:
        parts = _roles(main, test)
        names = {role: [file.name for file in files if file in found] for role, found in parts.items() if found}
        note(f"In {files[0].parent}, took " + "; ".join(f"{listed(n, 3)} as {role}" for role, n in names.items()) + ".")
    return main, test


def _sibling_labels(images: Path) -> list[Item]:
    name = images.name.removesuffix(".gz").replace("images", "labels").replace("idx3", "idx1")
    siblings = [images.with_name(name + ending) for ending in ("", ".gz")] if "images" in images.name else []
    return next(([sibling] for sibling in siblings if sibling.is_file()), [])


def _archives(items: Sequence[Item]) -> list[Path]:
    """All of the items, or none."""
    paths = [item for item in items if isinstance(item, Path) and format_of(item) == "npz"]
    return paths if len(paths) == len(items) else []


def _with_label_keys(split: SplitItems, target: str | None) -> SplitItems:
    if not (archives := _archives(split.labels)):
        return split
    labels: list[Item] = []
    for path in archives:
        keys = [key for key in npz_keys(path) if (key == target if target else _words(key) & _LABEL_WORDS)]
        labels.append(Member(path, keys[0]) if len(keys) == 1 else path)
    return SplitItems(split.data, labels, target_is_key=isinstance(labels[0], Member))


def _open_archives(main: SplitItems, test: SplitItems, request: ReadRequest) -> tuple[SplitItems, SplitItems]:
    """Replaces each npz by its members."""
    if not (archives := _archives([*main.data, *test.data])):
        return main, test
    opened = SplitItems(labels=main.labels), SplitItems(labels=test.labels)
    for path in archives:
        keys = all_keys = npz_keys(path)
        if len(keys) > 1:
            keys = [key for key in keys if not _words(key) & _VALIDATION_WORDS] or keys
        tests = [key for key in keys if _words(key) & _TEST_WORDS]
        own = opened[path in test.data]
        if groups := [key for key in keys if key not in tests]:
            _add_members(own, path, groups, request)
        if tests:
            _add_members(opened[1] if groups else own, path, tests, request)
        if path == archives[0] and len(all_keys) > 1:
            request.note(_keys_taken(path, all_keys, *opened))
    return opened


def _keys_taken(path: Path, keys: list[str], main: SplitItems, test: SplitItems) -> str:
    roles = {item.key: role for role, items in _roles(main, test).items() for item in items if isinstance(item, Member)}
    unused = [key for key in keys if key not in roles]
    taken = "; ".join(f"{key!r} as {role}" for key, role in roles.items())
    return f"In {path}, took {taken}." + (f" Left out {listed(unused)}." if unused else "")


def _add_members(split: SplitItems, path: Path, keys: list[str], request: ReadRequest) -> None:
    target = request.source.target or ""
    named = [key for key in keys if key.lower() == target.lower()] or [
        key for key in keys if _words(target) and _stem(key) == _stem(target)
    ]
    split.target_is_key |= bool(named)
    labels = named or [key for key in keys if _stem(key)[0] in [{w} for w in _LABEL_WORDS]]
    if keys == ["arr_0", "arr_1"]:  # numpy.savez(file, x, y)
        labels = labels or ["arr_1"]
    others = [key for key in keys if key not in labels]
    features = [key for key in others if _words(key) & _FEATURE_WORDS] or others
    is_unknown = target and not named and not re.fullmatch(r"[\d, ]+", target)
    if is_unknown and request.source.labels is None and request.wants_targets:
        raise HandgradError(f"{path} has no key {target!r} for --target; it has {listed(keys)}")
    if len(features) != 1 or len(labels) > 1:
        raise HandgradError(f"{path} holds {listed(keys)}; save the features as x, and name the labels with --target")
    split.data.append(Member(path, features[0]))
    split.labels += [Member(path, key) for key in labels]
