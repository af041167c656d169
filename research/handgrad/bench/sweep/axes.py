"""Reads the values of an axis from their text. A reader takes one item of a list, and the folder of the file."""

import itertools
import math
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, FiniteFloat

from handgrad.model import require_distinct
from handgrad.system.validation import adapter_of, as_value_error

_MOST_VALUES = 1000
_MUST_RISE = f"a range must rise from `from` to `to`, in at most {_MOST_VALUES:,} steps"
_Positive = Annotated[FiniteFloat, Field(gt=0)]


def single(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("a single value is needed here, not a list or a mapping")
    if "," in value:
        raise ValueError(f"{value!r} has a comma; write a list as [a, b], and a number as 4096 or 1.5")
    return value.strip()


def _size_text(value: Any) -> str:
    if re.fullmatch(r"0\d\d", text := single(value)):  # YAML splits [1,024] into 1 and 024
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
    times: Annotated[Decimal, Field(gt=1, le=2**31), BeforeValidator(single)] = Decimal(2)


def sizes(item: Any, _: Path) -> list[Any]:
    if not isinstance(item, dict):
        return [adapter_of(_Size).validate_python(item)]
    span = _Range.model_validate(item)
    steps = (round(span.first * span.times**k) for k in range(_MOST_VALUES + 1))
    if not 0 < len(values := list(itertools.takewhile(lambda value: value <= span.to, steps))) <= _MOST_VALUES:
        raise ValueError(_MUST_RISE)
    return values


class _RealRange(BaseModel, extra="forbid"):
    """from · timesᵏ as far as `to`, or `count` values in equal ratios from one end to the other."""

    first: _Positive = Field(alias="from")
    to: _Positive
    times: Annotated[_Positive, Field(gt=1)] | None = None
    count: Annotated[int, Field(ge=2, le=_MOST_VALUES)] | None = None


def reals(item: Any, _: Path) -> list[float]:
    """The values of a range have four significant digits, so that one can type them in an exclusion."""
    if not isinstance(item, dict):
        return [adapter_of(FiniteFloat).validate_python(single(item))]
    span = _RealRange.model_validate(item)
    if span.times and span.count:
        raise ValueError("a range takes `times` or `count`, not both")
    length = math.log(span.to) - math.log(span.first)
    step = length / (span.count - 1) if span.count else math.log(span.times or 2)
    if length < 0 or not step > 0 or length / step > _MOST_VALUES:
        raise ValueError(_MUST_RISE)
    return [float(f"{math.exp(math.log(span.first) + k * step):.4g}") for k in range(int(length / step + 1e-3) + 1)]


class _Run(BaseModel, extra="forbid"):
    first: int = Field(alias="from")
    to: int


def consecutive(item: Any, _: Path) -> list[int]:
    """A whole number, or every one in a range."""
    if not isinstance(item, dict):
        return [adapter_of(int).validate_python(single(item))]
    span = _Run.model_validate(item)
    if not 0 <= span.to - span.first < _MOST_VALUES:
        raise ValueError(_MUST_RISE)
    return list(range(span.first, span.to + 1))


@as_value_error()
def _joined(lists: list[list[Any]]) -> list[Any]:
    require_distinct(itertools.chain(*lists))
    if len(values := list(dict.fromkeys(itertools.chain(*lists)))) > _MOST_VALUES:
        raise ValueError(f"an axis may have at most {_MOST_VALUES:,} values")
    return values


def list_of(item: Any, **limits: Any) -> Any:
    """The type of one item, or a list of them."""
    as_list = BeforeValidator(lambda value: value if isinstance(value, list) else [value] if value != "" else [])
    return Annotated[list[item], Field(**limits), as_list]


def axis(read: Callable[[Any, Path], list[Any]]) -> Any:
    """The type of an axis. `read` gives the values of an item, and looks for files in a folder."""
    item = AfterValidator(as_value_error()(lambda item, info: read(item, info.context)))
    return Annotated[list_of(Annotated[Any, item], min_length=1), AfterValidator(_joined)]
