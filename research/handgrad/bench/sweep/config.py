"""Reads a sweep's file and its `key=value` overrides.

YAML gives only the structure, and pydantic reads each value from its text. YAML's own rules would take the layer sizes
1024-10-10 for a date, 0100 for 64 and 1e3 for text.
"""

import itertools
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from anyascii import anyascii
from pydantic import AfterValidator, TypeAdapter, ValidationError
from typing_extensions import TypedDict
from yaml.constructor import ConstructorError

from handgrad.backends import BACKENDS, backend_named, device_named
from handgrad.bench.sweep.axes import axis, list_of, reals, single, sizes
from handgrad.bench.sweep.exclusions import mismatch
from handgrad.bench.sweep.grid import Axes, SweepGrid
from handgrad.bench.sweep.training.grid import TrainingGrid, training_axes
from handgrad.errors import HandgradError, unknown
from handgrad.model import is_file_name, precision_named, read_source
from handgrad.model.networks import VARIANTS, parse_network, size_defaults
from handgrad.system.validation import message_of

_MOST_BYTES, _MOST_EXCLUSIONS = 2**17, 100
_MOST_LOOK_ALIKES = 20  # lines that are tried, each with a reading of the whole file


def _networks(item: Any, folder: Path) -> list[str]:
    if is_file_name(text := single(item)):
        return [read_source(str(folder / os.path.expanduser(text)))]
    return list(map(str, VARIANTS)) if text.lower() == "all" else [parse_network(text).name]


def _trained_networks(item: Any, folder: Path) -> list[str]:
    """In training, `mlp` takes its sizes from the data."""
    return ["mlp"] if single(item).lower() == "mlp" else _networks(item, folder)


def _backends(name: str) -> list[str]:
    return list(BACKENDS) if name == "all" else [backend_named(name).name]


_AXES = {
    "network": axis(_networks),
    "backend": axis(lambda item, _: _backends(single(item).lower())),
    "device": axis(lambda item, _: [device_named(single(item).lower())]),
    "precision": axis(lambda item, _: [precision_named(single(item).lower()).name]),
    **dict.fromkeys(("n", "m", "batch", "threads"), axis(sizes)),
}
_OTHER_KEYS = ("exclude", "format_version", "task")
_Task = Literal["time", "train"]


def _mapping_of(types: dict[str, Any]) -> Any:
    """The type of a mapping in which any of these keys may be left out."""
    return TypedDict("Keys", types, total=False)  # type: ignore[operator]


def _not_empty(exclusion: Axes) -> Axes:
    if not exclusion:
        raise ValueError("an exclusion is empty, and would exclude everything")
    return exclusion


def _key_types(of_task: dict[str, Any], networks: Sequence[str]) -> dict[str, Any]:
    """The type of each key of a sweep. The networks' own sizes are axes too."""
    own = {name: size for each in networks for name, size in size_defaults(each).items() if name not in of_task}
    axes = of_task | {name: axis(reals if isinstance(size, float) else sizes) for name, size in own.items()}
    exclude = list_of(Annotated[_mapping_of(axes), AfterValidator(_not_empty)], max_length=_MOST_EXCLUSIONS)
    return axes | {"exclude": exclude, "format_version": Literal["1"], "task": _Task}


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """YAML would silently keep the last value of a key that is given twice."""
        mapping, seen = super().construct_mapping(node, deep), set()
        for key, _ in node.value:
            if key.value in seen:
                problem = f"{key.value} is given twice; keep one, and for several values write {key.value}: [a, b]"
                raise ConstructorError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return mapping


def read_grid(path: Path, overrides: Sequence[str] = ()) -> SweepGrid | TrainingGrid:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise HandgradError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise HandgradError(f"{path} is larger than {_MOST_BYTES // 1024} KiB, the limit for a sweep's file")
    # A comment in an old code page does no harm, so bytes that are not UTF-8 are replaced.
    texts = {"": content.decode("utf-8-sig", "replace")}  # the file's, and then each override's by its key
    for override in overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if not text:
            raise HandgradError(f"{override!r} is not of the form key=value, such as batch=256 or n=64,128")
        if not key.isidentifier():
            raise HandgradError(unknown("key", key, [*_AXES, *_OTHER_KEYS]))
        if key in texts:
            raise HandgradError(f"{key} is overridden twice; give one list, such as {key}=a,b")
        texts[key] = f"{key}: {text}" if text[0] == "[" or key in ("format_version", "task") else f"{key}: [{text}]"

    def read(types: dict[str, Any]) -> list[dict[str, Any]]:
        return [_read(text, types, path, name) for name, text in texts.items()]

    def grid_of(keys: dict[str, Any]) -> SweepGrid | TrainingGrid:
        kind = TrainingGrid if trains else SweepGrid
        return kind({key: keys[key] for key in keys if key not in _OTHER_KEYS}, keys.get("exclude", []))

    # The task and the networks are read first, and only once, since they decide which other keys there are.
    trains = _merged(read({"task": _Task})).get("task") == "train"
    axes = training_axes() | {"network": axis(_trained_networks)} if trains else _AXES
    firsts = read({"network": axes["network"]})
    networks = _merged(firsts).get("network", [])
    others = read(_key_types(axes, networks) | {"network": Any})
    layers = [keys | first for keys, first in zip(others, firsts, strict=True)]
    if not networks:
        raise HandgradError(f"{path} names no network; add a line such as `network: [7, 13]`")
    grid = grid_of(_merged(layers))
    # An override may well leave out the cells that one of the file's exclusions is for.
    override = "exclude" if "exclude" in texts else ""
    as_written = grid if override else grid_of({"network": networks} | layers[0])
    for index, exclusion in enumerate(grid.exclusions):
        if (fault := mismatch(grid, exclusion)) and mismatch(as_written, exclusion):
            line = _line_of(yaml.compose(texts[override].expandtabs(4), _Loader), ("exclude", index, fault[0]))
            raise HandgradError(f"{_place(path, override, line)}: this exclusion matches nothing, since {fault[1]}")
    return grid


def _merged(layers: Sequence[dict[str, Any]]) -> dict[str, Any]:
    return {key: value for layer in layers for key, value in layer.items()}


def _place(path: Path, override: str, line: int) -> str:
    return f"the override of {override}" if override else f"{path}, line {line + 1}"


def _read(text: str, types: dict[str, Any], path: Path, override: str) -> dict[str, Any]:
    """Returns the keys of the file at `path`, or of an `override`. Once `types` is whole, it refuses any other key."""
    folder = Path() if override else path.parent
    if isinstance(found := _parse(text, types, folder), dict):
        return found
    # YAML takes a look-alike for part of a word, and then fails on another line, or for a cause that cannot be seen.
    for line, character, retyped in itertools.islice(_look_alikes(text), _MOST_LOOK_ALIKES):
        if _parse(retyped, types, folder) != found:
            plain = anyascii(character)
            remedy = "type a plain space instead" if plain == " " else f"type {plain} instead" if plain else "delete it"
            name = f"U+{ord(character):04X} ({unicodedata.name(character).lower()})"
            found = line, f"it holds the character {name}, which pasted text often has; {remedy}"
            break
    raise HandgradError(f"{_place(path, override, found[0])}: {found[1]}")


def _is_look_alike(character: str) -> bool:
    """It is a space, a sign or an invisible mark beyond ASCII, or the full-width form of an ASCII character."""
    is_sign = unicodedata.category(character).startswith(("Zs", "Cf", "P"))
    return not character.isascii() and (is_sign or "\uff01" <= character <= "\uff5e")


def _look_alikes(text: str) -> Iterator[tuple[int, str, str]]:
    """For each line with some outside its comment: its number, the first, and the text with that line retyped."""
    lines = text.splitlines(keepends=True)
    for number, line in enumerate(lines):
        code = re.split(r"(?:^|[ \t])#", line)[0]
        if odd := list(filter(_is_look_alike, code)):
            retyped = line.translate({ord(character): anyascii(character) for character in odd})
            yield number, odd[0], "".join([*lines[:number], retyped, *lines[number + 1 :]])


def _parse(text: str, types: dict[str, Any], folder: Path) -> dict[str, Any] | tuple[int, str]:
    """Returns the keys, or else the line of the first fault, counted from 0, and its cause."""
    try:
        loader = _Loader(text.expandtabs(4))
        root = loader.get_single_node()
        return TypeAdapter(_mapping_of(types)).validate_python(
            loader.construct_document(root) if root else {},
            extra="forbid" if "exclude" in types else "ignore",
            context=folder,
        )
    except ValidationError as errors:
        error = min(errors.errors(), key=lambda each: each["type"] == "missing")
        return _line_of(root, error["loc"]), _cause_of(error, types)
    except yaml.MarkedYAMLError as error:
        # The scanner finds that a key has no colon only when it reaches the next key.
        mark = error.context_mark if error.context == "while scanning a simple key" else error.problem_mark
        line, cause = mark.line if mark else 0, ", ".join(filter(None, (error.context, error.problem)))
        return line, cause if isinstance(error, ConstructorError) else _syntax_cause(text, line, cause)
    except yaml.reader.ReaderError as error:
        return text.count("\n", 0, error.position), "it holds a control character; save the file as UTF-8 text"
    except RecursionError:
        return 0, "its lists or mappings are nested too deeply"


def _syntax_cause(text: str, line: int, cause: str) -> str:
    written = "".join(text.splitlines()[line : line + 1])
    if written.startswith("```"):
        return "it marks a block of code in Markdown; delete it, and the one that ends the block"
    if re.match(r" *\t", written):
        return "it is indented with a tab, so it does not line up with the lines above; indent with spaces"
    return f"this is not YAML: {cause}"


def _line_of(node: Any, path: Sequence[str | int]) -> int:
    """Counted from 0. A single item counts as a list of one, so an index may have no node."""
    mark = node.start_mark
    for step in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            mark = (node := node.value[step]).start_mark
        elif isinstance(node, yaml.MappingNode):
            mark, node = next(((key.start_mark, value) for key, value in node.value if key.value == step), (mark, node))
    return mark.line


def _cause_of(error: Mapping[str, Any], types: dict[str, Any]) -> str:
    *outer, name = [step for step in error["loc"] if isinstance(step, str)] or [""]
    in_range = bool(outer) and outer[-1] != "exclude"
    axes = [key for key in (types if "exclude" in types else _AXES) if key not in _OTHER_KEYS]
    keys = (
        ("from", "to", "times", "count") if in_range else axes if outer or name == "exclude" else [*axes, *_OTHER_KEYS]
    )
    if error["type"] == "dict_type":
        return f"expected `key: value`, with a space after the colon, for any of {', '.join(keys)}"
    if error["type"] == "extra_forbidden":
        if in_range and name in keys:
            return f"a range of {outer[-1]} takes no `{name}`"
        if not in_range and "lr" not in types and name in training_axes():
            return f"{name} is an option of training; add the line `task: train`"
        return unknown("key", name, keys)
    return message_of(error, f"`{name}` of {outer[-1]}" if in_range else name)
