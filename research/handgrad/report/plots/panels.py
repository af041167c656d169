"""What the figures share: records sorted into panels, pages of those, and one look for each back end."""

import math
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from handgrad.backends import BACKENDS
from handgrad.bench.sweep.record import SweepRecord, grouped, machine_name
from handgrad.report.style import COLOURS, backend_label
from handgrad.system.figures import tidy
from handgrad.system.words import count

Records = Sequence[SweepRecord]
Legend = dict[str, Line2D]

WAYS = ("device", "precision", "threads", "machine")
_MARKERS = dict(zip(BACKENDS, "osD^vPX<>", strict=True))  # so that no reader depends on colour alone
_MOST_PANELS = 12
_RING: dict[str, Any] = {"marker": "o", "markersize": 13, "fillstyle": "none", "color": "#d62728", "linestyle": ""}
_WORDS: dict[str, Callable[[Any], str]] = {
    "network": lambda name: f"variant {name}" if name.isdigit() else name,
    "n": "n = {}".format,
    "m": "m = {}".format,
    "batch": "batch {}".format,
    "device": str.upper,
    "threads": lambda threads: count(threads, "thread"),
}


class NothingToDrawError(Exception):
    """The message says what the records lack."""


def value_of(record: SweepRecord, key: str) -> Any:
    if key.startswith("sizes."):
        return record.sizes.get(key.removeprefix("sizes."))
    return machine_name(record) if key == "machine" else getattr(record, key)


def own_sizes(records: Records) -> list[str]:
    """The keys of the sizes that networks have besides n and m."""
    return list(dict.fromkeys(f"sizes.{name}" for record in records for name in record.sizes))


def size_keys(records: Records) -> list[str]:
    return ["network", "n", "m", *own_sizes(records), "batch"]


def by(records: Iterable[SweepRecord], keys: Sequence[str]) -> list[list[SweepRecord]]:
    return grouped(records, lambda record: tuple(value_of(record, key) for key in keys))


def varying(records: Records, keys: Iterable[str]) -> list[str]:
    return [key for key in keys if len({value_of(record, key) for record in records} - {None}) > 1]


def values_along(records: Records, key: str) -> list[Any]:
    values = list(dict.fromkeys(value_of(record, key) for record in records))
    return values if key == "network" else sorted(values, key=lambda value: value or 0)


def label(record: SweepRecord, keys: Iterable[str]) -> str:
    values = {key: value_of(record, key) for key in keys}
    return ", ".join(_in_words(key, value) for key, value in values.items() if value is not None)


def _in_words(key: str, value: Any) -> str:
    return f"{key.removeprefix('sizes.')} = {value}" if key.startswith("sizes.") else _WORDS.get(key, str)(value)


def look(backend: str) -> dict[str, Any]:
    edge = {"markeredgecolor": "black", "markeredgewidth": 0.5}
    return {"color": COLOURS[backend], "marker": _MARKERS[backend], "markersize": 6, **edge}


def ring_if_noisy(panel: Axes, record: SweepRecord, x: float, y: float) -> None:
    if record.noisy:
        panel.plot(x, y, **_RING)


def noise_legend(records: Records) -> Legend:
    return {"noisy": Line2D([], [], **_RING)} if any(record.noisy for record in records) else {}


def backend_legend(records: Records) -> Legend:
    present = {record.backend for record in records}
    return {backend_label(name): Line2D([], [], linestyle="", **look(name)) for name in BACKENDS if name in present}


def logarithmic(axis: Axis, values: Sequence[float]) -> None:
    """Ticks in plain numbers, at 1, 2 and 5 where `values` span too little for powers of ten."""
    low, high = min(values) / 1.3, max(values) * 1.3
    axis.axes.set(**{f"{axis.axis_name}scale": "log", f"{axis.axis_name}lim": (low, high)})  # type: ignore[attr-defined]
    axis.set_major_locator(ticker.LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5), numticks=12))
    axis.set_major_formatter(ticker.FuncFormatter(lambda v, _: f"{v:.0e}" if v < 1e-4 else f"{v:,.12g}"))
    axis.set_minor_formatter(ticker.NullFormatter())


def _wrapped(text: str, inches: float) -> str:
    """Matplotlib's own wrapping would read a `$` in a machine's name as mathematics."""
    return textwrap.fill(text, int(13 * inches))


def pages(
    title: str,
    groups: Sequence[Records],
    keys: Sequence[str],
    draw: Callable[[Axes, Records], object],
    legend: Legend,
    size: tuple[float, float] = (4.2, 3.1),
) -> Iterator[Canvas]:
    """A panel for each group, which has one value of each of `keys`. What all share goes under the title."""
    everything = [record for group in groups for record in group]
    changing = varying(everything, keys)
    shared = [key for key in (*size_keys(everything), *WAYS) if not varying(everything, [key])]
    heading = label(max(everything, key=lambda record: record.m is not None), shared)
    on_a_page = math.ceil(len(groups) / math.ceil(len(groups) / _MOST_PANELS))
    for first in range(0, len(groups), on_a_page):
        page = groups[first : first + on_a_page]
        columns = min(2 if len(page) == 4 else 3, len(page), max(1, int(14 / size[0])))
        rows = math.ceil(len(page) / columns)
        grown = 1.4 if len(page) == 1 and size[0] < 5 else 1
        height = max(grown * size[1] * rows + 0.6, 1.2 + 0.22 * len(legend))
        canvas = Canvas((max(grown * size[0] * columns + 1.7, 8), height), layout="constrained")
        for index, group in enumerate(page):
            panel = canvas.add_subplot(rows, columns, index + 1)
            tidy(panel)
            panel.set_title(_wrapped(label(group[0], changing), size[0]), fontsize="medium", parse_math=False)
            draw(panel, group)
        lines = (_wrapped(line, canvas.get_figwidth()) for line in (title, heading))
        canvas.suptitle("\n".join(lines), fontsize="medium", parse_math=False)
        for text in canvas.legend(legend.values(), legend, loc="outside right center", frameon=False).get_texts():
            text.set_parse_math(False)
        yield canvas
