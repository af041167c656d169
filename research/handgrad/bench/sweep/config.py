"""Reads a sweep's file and its `key=value` overrides.

YAML gives only the structure, and pydantic reads each value from its text. YAML's own rules would take the layer sizes
1024-10-10 for a date, 0100 for 64 and 1e3 for text.
"""

import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import yaml
from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FiniteFloat, ValidationError
from yaml.constructor import ConstructorError

from handgrad.backends import BACKENDS, backend_named, device_named
from handgrad.bench.sweep.grid import Axes, SweepGrid
from handgrad.errors import HandgradError, unknown
from handgrad.model.networks import VARIANTS, parse_network, size_defaults
from handgrad.model.precision import precision_named
from handgrad.model.source import is_file_name, read_source, require_distinct
from handgrad.system.validation import adapter_of, as_value_error, message_of

_MOST_BYTES, _MOST_VALUES, _MOST_EXCLUSIONS = 2**17, 1000, 100


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a single value is needed here, not a list or a mapping")
    if "," in value:
        raise ValueError(f"{value!r} has a comma; write a list as [a, b], and a number as 4096 or 1.5")
    return value.strip()


def _size_text(value: Any) -> str:
    if re.fullmatch(r"0\d\d", text := _text(value)):  # YAML splits [1,024] into 1 and 024
        raise ValueError(f"{text} looks like part of a number that has a comma; write 1024, not 1,024")
    if re.fullmatch(r"\d{1,3}\.000", text):
        raise ValueError(f"{text} may or may not mean thousands; leave out the point")
    return text


_Size = Annotated[
    Decimal, Field(ge=1, le=2**31 - 1, decimal_places=0), BeforeValidator(_size_text), AfterValidator(int)
]


class _Range(BaseModel, extra="forbid"):
    """from · timesᵏ, rounded, as far as `to`."""

    first: _Size = Field(alias="from")
    to: _Size
    times: Annotated[Decimal, Field(gt=1, le=2**31), BeforeValidator(_text)] = Decimal(2)


def _sizes(item: Any, _: Path) -> list[Any]:
    if not isinstance(item, dict):
        return [adapter_of(_Size).validate_python(item)]
    span = _Range.model_validate(item)
    steps = (round(span.first * span.times**k) for k in range(_MOST_VALUES + 1))
    if not 0 < len(values := list(itertools.takewhile(lambda value: value <= span.to, steps))) <= _MOST_VALUES:
        raise ValueError(f"a range must rise from `from` to `to`, in at most {_MOST_VALUES:,} steps")
    return values


def _networks(item: Any, folder: Path) -> list[str]:
    if is_file_name(text := _text(item)):
        return [read_source(str(folder / os.path.expanduser(text)))]
    return list(map(str, VARIANTS)) if text.lower() == "all" else [parse_network(text).name]


def _backends(item: Any, _: Path) -> list[str]:
    return list(BACKENDS) if (name := _text(item).lower()) == "all" else [backend_named(name).name]


def _devices(item: Any, _: Path) -> list[str]:
    return [device_named(_text(item).lower())]


def _precisions(item: Any, _: Path) -> list[str]:
    return [precision_named(_text(item).lower()).name]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value != "" else []


@as_value_error()
def _joined(lists: list[list[Any]]) -> list[Any]:
    require_distinct(itertools.chain(*lists))
    if len(values := list(dict.fromkeys(itertools.chain(*lists)))) > _MOST_VALUES:
        raise ValueError(f"an axis may have at most {_MOST_VALUES:,} values")
    return values


def _read_by(read: Callable[[Any, Path], list[Any]]) -> AfterValidator:
    """`read` gives the values of one item of an axis, and looks for files from a folder."""
    return AfterValidator(as_value_error()(lambda item, info: read(item, info.context)))


_AXIS = Field(min_length=1), BeforeValidator(_as_list), AfterValidator(_joined)  # one item, or a list of them
_Sizes = Annotated[list[Annotated[Any, _read_by(_sizes)]], *_AXIS]

_Reals = Annotated[list[Annotated[FiniteFloat, BeforeValidator(_text), AfterValidator(lambda real: [real])]], *_AXIS]


class _Axes(BaseModel, extra="allow"):
    """Any other key must be a size of one of the networks, which is known only once all of those are."""

    network: Annotated[list[Annotated[Any, _read_by(_networks)]], *_AXIS] = []
    backend: Annotated[list[Annotated[Any, _read_by(_backends)]], *_AXIS] = []
    device: Annotated[list[Annotated[Any, _read_by(_devices)]], *_AXIS] = []
    precision: Annotated[list[Annotated[Any, _read_by(_precisions)]], *_AXIS] = []
    n: _Sizes = []
    m: _Sizes = []
    batch: _Sizes = []
    threads: _Sizes = []


def _given_axes(axes: _Axes) -> Axes:
    if not axes.model_fields_set:
        raise ValueError("an exclusion is empty, and would exclude everything")
    return {key: values for key, values in axes if key in axes.model_fields_set}


class _SweepFile(_Axes):
    exclude: Annotated[
        list[Annotated[_Axes, AfterValidator(_given_axes)]],
        Field(max_length=_MOST_EXCLUSIONS),
        BeforeValidator(_as_list),
    ] = []
    format_version: Literal["1"] = "1"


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


def read_grid(path: Path, overrides: Sequence[str] = ()) -> SweepGrid:
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise HandgradError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _MOST_BYTES:
        raise HandgradError(f"{path} is larger than {_MOST_BYTES // 1024} KiB, the limit for a sweep's file")
    # A comment in an old code page does no harm, so bytes that are not UTF-8 are replaced.
    settings = _read(content.decode("utf-8-sig", "replace"), path.parent, lambda line: f"{path}, line {line}")
    overridden: dict[str, Any] = {}
    for override in overrides:
        key, _, text = (part.strip() for part in override.partition("="))
        if not text:
            raise HandgradError(f"{override!r} is not of the form key=value, such as batch=256 or n=64,128")
        if not key.isidentifier():
            raise HandgradError(unknown("key", key, _SweepFile.model_fields))
        if key in overridden:
            raise HandgradError(f"{key} is overridden twice; give one list, such as {key}=a,b")
        listed = text if text[0] == "[" or key == "format_version" else f"[{text}]"
        overridden |= _read(f"{key}: {listed}", Path(), lambda _: f"the override of {key}")  # noqa: B023 (called at once)
    settings |= overridden
    settings.pop("format_version", None)
    sizes = {name: size for each in settings.get("network", []) for name, size in size_defaults(each).items()}
    axes, *exclusions = (_with_sizes_read(each, sizes) for each in (settings, *settings.pop("exclude", [])))
    if "network" not in axes:
        raise HandgradError(f"{path} names no network; add a line such as `network: [7, 13]`")
    return SweepGrid(axes, exclusions)


class _Unread(NamedTuple):
    """The value of a key that may be a network's own size."""

    value: Any
    place: str


def _with_sizes_read(axes: Axes, sizes: Mapping[str, Any]) -> Axes:
    """`sizes` has the default of each size that the networks have."""
    read = dict(axes)
    for key, unread in axes.items():
        if isinstance(unread, _Unread):
            if key not in sizes:
                raise HandgradError(f"{unread.place}: {unknown('key', key, [*_SweepFile.model_fields, *sizes])}")
            try:
                read[key] = adapter_of(_Reals if isinstance(sizes[key], float) else _Sizes).validate_python(
                    unread.value
                )
            except ValidationError as errors:
                raise HandgradError(f"{unread.place}: {message_of(errors.errors()[0], key)}") from None
    return read


def _read(text: str, folder: Path, place: Callable[[int], str]) -> dict[str, Any]:
    """Returns the keys that the text gives. `place` names a line of it in a message."""
    try:
        loader = _Loader(text.expandtabs(4))
        root = loader.get_single_node()
        file = _SweepFile.model_validate(loader.construct_document(root) if root else {}, context=folder)
        settings = {key: value for key, value in file if key in file.model_fields_set}
        for path, axes in [
            ((), settings),
            *((("exclude", k), axes) for k, axes in enumerate(settings.get("exclude", []))),
        ]:
            for key in [key for key in axes if key not in (_Axes if path else _SweepFile).model_fields]:
                axes[key] = _Unread(axes[key], place(_line_of(root, (*path, key)) + 1))
        return settings
    except ValidationError as errors:
        error = min(errors.errors(), key=lambda each: each["type"] == "missing")
        line, cause = _line_of(root, error["loc"]), _cause_of(error)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = cause if isinstance(error, ConstructorError) else f"this is not YAML: {cause}"
    except yaml.reader.ReaderError as error:
        line, cause = text.count("\n", 0, error.position), "it holds a control character; save the file as UTF-8 text"
    except RecursionError:
        line, cause = 0, "its lists or mappings are nested too deeply"
    raise HandgradError(f"{place(line + 1)}: {cause}")


def _line_of(node: Any, path: Sequence[str | int]) -> int:
    """Counted from 0. A single item counts as a list of one, so an index may have no node."""
    mark = node.start_mark
    for step in path:
        if isinstance(node, yaml.SequenceNode) and isinstance(step, int):
            mark = (node := node.value[step]).start_mark
        elif isinstance(node, yaml.MappingNode):
            mark, node = next(((key.start_mark, value) for key, value in node.value if key.value == step), (mark, node))
    return mark.line


def _cause_of(error: Mapping[str, Any]) -> str:
    *outer, name = [step for step in error["loc"] if isinstance(step, str)] or [""]
    in_range = bool(outer) and outer[-1] != "exclude"
    keys = ("from", "to", "times") if in_range else (_Axes if outer or name == "exclude" else _SweepFile).model_fields
    if error["type"] == "model_type":
        return f"expected `key: value`, with a space after the colon, for any of {', '.join(keys)}"
    if error["type"] == "extra_forbidden":
        return unknown("key", name, keys)
    return message_of(error, f"`{name}` of {outer[-1]}" if in_range else name)
