"""A map of which back end has the fastest step where."""

from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure as Canvas
from matplotlib.patches import Rectangle

from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import are_apart
from handgrad.report.plots import panels
from handgrad.report.plots.panels import NothingToDrawError, Records
from handgrad.report.style import COLOURS, backend_label

_MOST_ACROSS, _MOST_DOWN = 24, 40


def winners(records: Records) -> Iterator[Canvas]:
    """Devices compete with each other. So do precisions, unless some back end was timed in more than one."""
    has_precisions = any(panels.varying(group, ["precision"]) for group in panels.by(records, ["backend", "device"]))
    places = [*panels.size_keys(records), "threads", "machine", *["precision"] * has_precisions]
    contests = [group for group in panels.by(records, places) if len(group) > 1]
    if not contests:
        raise NothingToDrawError("no case was timed on two back ends")
    rivals = [record for group in contests for record in group]
    axes = panels.varying(rivals, ("batch", "n", "network", "threads", "m", *panels.own_sizes(rivals)))
    across, down = list(dict.fromkeys([*axes, "batch", "network"]))[:2]
    keys = [key for key in panels.varying(rivals, places) if key not in (across, down)]
    groups, named = panels.by(rivals, keys), panels.varying(rivals, sorted({"device", "precision"} - {*places}))

    def draw(panel: Axes, group: Records) -> None:
        columns, rows = panels.values_along(group, across), panels.values_along(group, down)
        is_legible = len(columns) <= _MOST_ACROSS and len(rows) <= _MOST_DOWN
        for contest in panels.by(group, [across, down]):
            best, second = sorted(contest, key=SweepRecord.median)[:2]
            x, y = columns.index(panels.value_of(best, across)), rows.index(panels.value_of(best, down))
            panel.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=COLOURS[best.backend], edgecolor="white"))
            lead = f"{second.median() / best.median():.2f}×"
            lead = lead if are_apart(second.samples("step"), best.samples("step")) else "≈"
            name = backend_label(best.backend).replace(" ", "\n")
            words = "\n".join(filter(None, [name, panels.label(best, named), lead]))
            if is_legible:
                panel.text(x, y, words, ha="center", va="center", fontsize=7.5, color=_ink_on(COLOURS[best.backend]))
        panel.grid(False)
        panel.set(xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5), xlabel=across, ylabel=down)
        for axis, values, most in ((panel.xaxis, columns, _MOST_ACROSS), (panel.yaxis, rows, _MOST_DOWN)):
            every = 1 + (len(values) - 1) // most
            axis.set_ticks(range(0, len(values), every), [str(value or "–") for value in values[::every]])

    wide, tall = (max(len(panels.values_along(group, key)) for group in groups) for key in (across, down))
    size = 0.9 + 0.95 * min(wide, _MOST_ACROSS), 0.9 + (0.62 if named else 0.48) * min(tall, _MOST_DOWN)
    title = "The fastest step, and its lead over the next (≈: within the noise)"
    title += ". The precisions differ" * ("precision" in named)
    return panels.pages(title, groups, keys, draw, panels.backend_legend(rivals), size)


def _ink_on(colour: str) -> str:
    red, green, blue = to_rgb(colour)
    return "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 0.45 else "white"
