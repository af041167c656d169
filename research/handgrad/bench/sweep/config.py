"""Reads a sweep's file and its `key=value` overrides.

YAML gives only the structure. Each value is read by its key's own rule, since YAML would take the layer sizes
1024-10-10 for a date, 0100 for 64 and 1e3 for text.
"""

import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path
from typing import Any

import yaml

from handgrad.backends import BACKENDS, backend_named, device_named
from handgrad.bench.sweep.grid import Axes, Grid
from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model.networks import VARIANTS, parse_network
from handgrad.model.networks.own.source import is_file_name, read_source, require_distinct
from handgrad.model.precision import precision_named
from handgrad.system.storage import decoded

CONFIG_VERSION = "1"
_MOST_BYTES, _MOST_VALUES, _MOST_EXCLUSIONS = 2**17, 1000, 100
_SIZES = ("n", "m", "batch", "threads")
_NAMES: dict[str, Callable[[str], str]] = {
    "network": lambda text: parse_network(text).name,
    "backend": lambda text: backend_named(text).name,
    "device": device_named,
    "precision": lambda text: precision_named(text).name,
}
_ALL = {"network": list(map(str, VARIANTS)), "backend": list(BACKENDS)}
_AXES = (*_NAMES, *_SIZES)
_KEYS = (*_AXES, "exclude", "format_version")


class _PlacedError(HandgradError):
    """Its message says where the fault is."""


def read_grid(path: Path, overrides: Sequence[str] = ()) -> Grid:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise HandgradError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise HandgradError(f"{path} is larger than {_MOST_BYTES // 1024} KiB, the limit for a sweep's file")
    # Only a comment can hold other than ASCII, so one in an old code page does no harm.
    root = _compose(decoded(content, errors="replace"), f"{path}, line {{}}")
    settings = {key: _setting(key, node, path.parent) for key, node in _entries(root, _KEYS).items()} if root else {}
    settings |= _overridden(overrides)
    if "network" not in settings:
        raise HandgradError(f"{path} names no network; add a line such as `network: [7, 13]`")
    return Grid({key: settings[key] for key in _AXES if key in settings}, settings.get("exclude", []))


def _overridden(overrides: Sequence[str]) -> dict[str, Any]:
    settings = {}
    for override in overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if not text:
            raise HandgradError(f"{override!r} is not of the form key=value, such as batch=256 or n=64,128")
        if one_of("key", key, _KEYS) in settings:
            raise HandgradError(f"{key} is overridden twice; give one list, such as {key}=a,b")
        node = _compose(text if text[0] == "[" else f"[{text}]", f"the override of {key}")
        settings[key] = _setting(key, node, Path())
    return settings


def _compose(text: str, place: str) -> Any:
    """Every node's mark is named `place`, with `{}` at its end for the line."""
    try:
        loader = yaml.BaseLoader(text.expandtabs(4))
        loader.name = place
        return loader.get_single_node()
    except yaml.MarkedYAMLError as error:
        assert error.problem_mark is not None
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise HandgradError(f"{_place(error.problem_mark)}: this is not YAML: {cause}") from None
    except (yaml.YAMLError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise HandgradError(f"{place.removesuffix(', line {}')}: this is not YAML: {cause}") from None


def _place(mark: Any) -> str:
    return f"{mark.name[:-2]}{mark.line + 1}" if mark.name.endswith("{}") else mark.name


@contextmanager
def _at(node: yaml.Node) -> Iterator[None]:
    try:
        yield
    except _PlacedError:
        raise
    except HandgradError as error:
        raise _PlacedError(f"{_place(node.start_mark)}: {error}") from None


def _entries(node: yaml.Node, keys: Iterable[str]) -> dict[str, yaml.Node]:
    with _at(node):
        if not isinstance(node, yaml.MappingNode):
            raise HandgradError(f"expected `key: value`, with a space after the colon, for any of {', '.join(keys)}")
    entries: dict[str, yaml.Node] = {}
    for key, value in node.value:
        with _at(key):
            if (name := one_of("key", _text("a key", key), keys)) in entries:
                raise HandgradError(f"{name} is given twice; keep one, and for several values write {name}: [a, b]")
        entries[name] = value
    return entries


def _items(node: yaml.Node) -> list[yaml.Node]:
    return node.value if isinstance(node, yaml.SequenceNode) else [node]


def _text(name: str, node: yaml.Node) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise HandgradError(f"{name} must be a single value here")
    if "," in node.value:
        raise HandgradError(
            f"{name} has a comma in {node.value!r}; write a list as [a, b], and a number as 4096 or 1.5"
        )
    return node.value.strip()


def _setting(key: str, node: yaml.Node, folder: Path) -> Any:
    """A network's file is looked for from `folder`."""
    with _at(node):
        if key == "format_version":
            if (version := _text(key, node)) != CONFIG_VERSION:
                raise HandgradError(f"its format version is {version!r}, and this handgrad reads {CONFIG_VERSION}")
            return version
        if key != "exclude":
            return _axis(key, node, folder)
        if len(_items(node)) > _MOST_EXCLUSIONS:
            raise HandgradError(f"there are more than {_MOST_EXCLUSIONS} exclusions; one may list many values")
        return [] if node.value == "" else [_exclusion(item, folder) for item in _items(node)]


def _exclusion(node: yaml.Node, folder: Path) -> Axes:
    axes = {key: _axis(key, value, folder) for key, value in _entries(node, _AXES).items()}
    if not axes:
        raise HandgradError("an exclusion is empty, and would exclude everything")
    return axes


@functools.lru_cache(64)  # aliases can name one long list many times
def _axis(key: str, node: yaml.Node, folder: Path) -> list[Any]:
    values: dict[Any, None] = {}
    with _at(node):
        if not node.value:
            raise HandgradError(f"{key} has no value")
        for item in _items(node):
            with _at(item):
                more = _values(key, item, folder)
                if key == "network":
                    require_distinct([*values, *more])
                values |= dict.fromkeys(more)
            if len(values) > _MOST_VALUES:
                raise HandgradError(f"{key} has more than {_MOST_VALUES:,} values")
    return list(values)


def _values(key: str, node: yaml.Node, folder: Path) -> list[Any]:
    if key in _SIZES:
        return _geometric_range(key, node) if isinstance(node, yaml.MappingNode) else [_size(key, node)]
    if key == "network" and is_file_name(_text(key, node)):
        return [read_source(str(folder / os.path.expanduser(_text(key, node))))]
    text = _text(key, node).lower()
    return _ALL[key] if text == "all" and key in _ALL else [_NAMES[key](text)]


def _number(name: str, node: yaml.Node) -> Decimal:
    text = _text(name, node)
    if not re.fullmatch(r"[-+]?(\d{1,20}(_\d{1,20}){0,5}(\.\d{0,20})?|\.\d{1,20})([eE][-+]?\d{1,2})?", text):
        raise HandgradError(f"{name} must be a number, not {text!r}")
    return Decimal(text)


def _size(name: str, node: yaml.Node) -> int:
    number = _number(name, node)
    if re.fullmatch(r"0\d\d", node.value):
        raise HandgradError(f"{name} is {node.value}, as if it has a comma for thousands; write 1024, not 1,024")
    if re.fullmatch(r"\d{1,3}\.000", node.value):
        raise HandgradError(f"{name} is {node.value}, which may or may not mean thousands; leave out the point")
    return whole_number(name, int(number) if number == int(number) else float(number))


def _geometric_range(key: str, node: yaml.Node) -> list[int]:
    """from · timesᵏ, rounded, as far as `to`."""
    entries = _entries(node, ("from", "to", "times"))
    if not {"from", "to"} <= entries.keys():
        raise HandgradError(f"a range needs both ends, as in {key}: {{from: 64, to: 4096, times: 2}}")
    first, last = (_size(f"`{end}` of {key}", entries[end]) for end in ("from", "to"))
    times = _number(f"`times` of {key}", entries["times"]) if "times" in entries else Decimal(2)
    if last < first or times <= 1:
        raise HandgradError(f"the range of {key} must rise: `to` at least `from`, and `times` above 1")
    values: list[int] = []
    while (value := round(first * times ** len(values))) <= last:
        if len(values) == _MOST_VALUES:
            raise HandgradError(f"the range of {key} has more than {_MOST_VALUES:,} steps")
        values.append(value)
    return values
