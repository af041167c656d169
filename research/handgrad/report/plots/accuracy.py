"""Error against speed, by precision."""

from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from handgrad.model.precision import PRECISIONS
from handgrad.report.plots import panels
from handgrad.report.plots.panels import NothingToDrawError, Records

_MARKERS = dict(zip(PRECISIONS, "hspd*", strict=True))


def error_against_speed(records: Records) -> Iterator[Canvas]:
    """Draws each network at the largest size that was timed in two precisions."""
    keys = (*panels.size_keys(records), "device", "threads", "machine")
    cases = panels.by((record for record in records if record.max_error), keys)
    cases = sorted((g for g in cases if panels.varying(g, ["precision"])), key=lambda g: g[0].batch * g[0].n)
    largest = {panels.label(group[0], (key for key in keys if key not in ("n", "batch"))): group for group in cases}
    if not largest:
        raise NothingToDrawError("no case was timed in two precisions on one device")
    drawn = [record for group in largest.values() for record in group]
    legend = {name: Line2D([], [], color=line.get_color(), lw=5) for name, line in panels.backend_legend(drawn).items()}
    for name in (name for name in PRECISIONS if any(record.precision == name for record in drawn)):
        legend[name] = Line2D([], [], linestyle="", marker=_MARKERS[name], markersize=9, color="white", mec="black")
    title = "Error against speed. The reference is float64, on inputs already rounded to the precision"
    return panels.pages(title, list(largest.values()), keys, _draw, legend)


def _draw(panel: Axes, group: Records) -> None:
    for record in group:
        look = panels.look(record.backend)
        look.update(marker=_MARKERS[record.precision], markersize=9)
        panel.plot(record.median(), record.max_error or 0, **look)
    errors = [record.max_error or 0 for record in group]
    panels.logarithmic(panel.xaxis, [record.median() for record in group])
    panel.set(yscale="log", ylim=(min(errors) / 5, max(errors) * 5))
    panel.set(xlabel="step (ms)", ylabel="largest relative error")
