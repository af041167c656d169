"""The time of a step against one size."""

from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.typing import LineStyleType

from handgrad.report.plots import panels
from handgrad.report.plots.panels import WAYS, NothingToDrawError, Records

_DASHES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")
_AXIS_NAMES = {"n": "n (inputs)", "batch": "batch (rows)"}


def time_against(size: str, records: Records) -> Iterator[Canvas]:
    """Devices, precisions and thread counts share a panel while there are dashes enough to tell them apart."""
    ways, name = panels.varying(records, WAYS), size.removeprefix("sizes.")
    way_names = list(dict.fromkeys(panels.label(record, ways) for record in records))
    dashes = dict(zip(way_names, _DASHES, strict=False)) if 1 < len(way_names) <= len(_DASHES) else {}
    keys = [key for key in panels.size_keys(records) if key != size] + ([] if dashes else ways)
    groups = [
        group
        for group in panels.by((r for r in records if panels.value_of(r, size) is not None), keys)
        if panels.varying(group, [size])
    ]
    if not groups:
        raise NothingToDrawError(f"no network was timed at two values of {name}")

    def draw(panel: Axes, group: Records) -> None:
        for series in panels.by(group, ["backend", *ways]):
            series.sort(key=lambda record: panels.value_of(record, size))
            places, look = [panels.value_of(record, size) for record in series], panels.look(series[0].backend)
            dash = dashes.get(panels.label(series[0], ways), "-")
            panel.plot(places, [record.median() for record in series], linestyle=dash, **look)
            least, most = ([edge(record.samples("step")) for record in series] for edge in (min, max))
            panel.fill_between(places, least, most, color=look["color"], alpha=0.18, linewidth=0)
        panels.logarithmic(panel.yaxis, [sample for record in group for sample in record.samples("step")])
        _size_axis(panel, sorted({panels.value_of(record, size) for record in group}))
        panel.set(xlabel=_AXIS_NAMES.get(size, name), ylabel="step (ms)")

    legend = panels.backend_legend(records)
    legend |= {name: Line2D([], [], color="#444444", linestyle=dash) for name, dash in dashes.items()}
    title = f"Time against {name}: a line is the median, and its band spans all the samples"
    return panels.pages(title, groups, keys, draw, legend)


def _size_axis(panel: Axes, sizes: list[int]) -> None:
    """Sizes that lie close together, as in a study of alignment, keep a linear axis."""
    if sizes[-1] >= 4 * sizes[0] > 0:
        panel.set_xscale("log", base=2)
        ticks = sizes[:1]
        for size in sizes:
            if size >= ticks[-1] * (sizes[-1] / sizes[0]) ** (1 / 7):
                ticks.append(size)
        panel.set_xticks(ticks, map(str, ticks))
