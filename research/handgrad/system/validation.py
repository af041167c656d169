"""pydantic validates configs and records. These are the types that they share, and the words for its errors."""

import contextlib
import functools
import reprlib
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

from pydantic import Field, PlainValidator, TypeAdapter

from handgrad.errors import HandgradError

# Measured figures. With these bounds, no quotient of a damaged file's figures overflows.
Count = Annotated[int, Field(ge=0, le=10**30)]
PositiveCount = Annotated[int, Field(ge=1, le=10**30)]
Amount = Annotated[float, Field(ge=0, le=1e30)]
Divisor = Annotated[float, Field(ge=1e-9, le=1e30)]

adapter_of: Callable[[Any], TypeAdapter[Any]] = functools.cache(TypeAdapter)
_MESSAGES = {  # by the start of the error's type
    ("value_error",): "{error}",
    ("missing",): "{name} is missing",
    ("unexpected_keyword",): "it has the unknown field {name!r}",
    ("greater_than_equal",): "{name} must be at least {ge:g}, not {number}",
    ("greater_than",): "{name} must be above {gt:g}, not {number}",
    ("less_than_equal",): "{name} must be at most {le:.10g}, not {number}",
    ("less_than",): "{name} must be below {lt:g}, not {number}",
    ("int_", "decimal_max_places"): "{name} must be a whole number, not {value}",
    ("float_", "decimal_", "finite_"): "{name} must be a number, not {value}",
    ("bool_",): "{name} must be True or False, not {value}",
    ("literal_",): "{name} must be {expected}, not {value}",
    ("too_short",): "{name} has no value",
    ("too_long",): "{name} has more than {max_length:,} items",
    ("",): "{name} cannot be {value}",
}


@contextlib.contextmanager
def as_value_error() -> Iterator[None]:
    """pydantic notes the place of a ValueError that a validator raises, and lets other errors pass."""
    try:
        yield
    except HandgradError as error:
        raise ValueError(str(error)) from None


def checked_by(check: Callable[[Any], Any]) -> PlainValidator:
    return PlainValidator(as_value_error()(lambda value: check(value)))


def message_of(error: Mapping[str, Any], name: str | None = None) -> str:
    """One of a ValidationError's errors, as a sentence. `name` defaults to the path of the field."""
    name = name or ".".join(part for part in error["loc"] if isinstance(part, str))
    template = next(text for starts, text in _MESSAGES.items() if error["type"].startswith(starts))
    value = reprlib.repr(error["input"])
    return template.format(name=name, value=value, number=value.strip("'"), **error.get("ctx", {}))
