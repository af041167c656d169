"""Backward ÷ forward, for each network and back end."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from handgrad.backends import BACKENDS
from handgrad.report.plots import panels
from handgrad.report.plots.panels import WAYS, Records


def backward_over_forward(records: Records) -> Iterator[Canvas]:
    """The x axis is whichever of the sizes has the most values."""
    across = max(
        ("network", "batch", "n", "m", *panels.own_sizes(records)),
        key=lambda key: len({panels.value_of(record, key) for record in records}),
    )
    keys = WAYS if across == "network" else ("network", *WAYS)
    values = panels.values_along(records, across)
    backends = [name for name in BACKENDS if any(record.backend == name for record in records)]
    rule = Line2D([], [], color="#444444", linestyle="--", linewidth=1)

    def draw(panel: Axes, group: Records) -> None:
        ratios = [record.median("backward") / record.median("forward") for record in group]
        for record, ratio in zip(group, ratios, strict=True):
            aside = 0.7 * ((backends.index(record.backend) + 0.5) / len(backends) - 0.5)
            panel.plot(values.index(panels.value_of(record, across)) + aside, ratio, **panels.look(record.backend))
        panel.axhline(2, color=rule.get_color(), linestyle="--", linewidth=1)
        panels.logarithmic(panel.yaxis, [*ratios, 0.5, 2])
        every = 1 + len(values) // 25
        names = [str(value or "–") for value in values[::every]]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 5 else {}
        panel.set_xticks(range(0, len(values), every), names, **slant)
        panel.set_xticks([place + 0.5 for place in range(len(values) - 1)], minor=True)
        panel.grid(False, axis="x")
        panel.grid(axis="x", which="minor", color="#e8e8e8")
        panel.set(xlim=(-0.5, len(values) - 0.5), xlabel=across, ylabel="backward ÷ forward (medians)")

    legend = panels.backend_legend(records) | {"2, the rule of thumb": rule}
    size = (min(12.0, max(4.2, 1 + 0.5 * len(values))), 3.1)
    return panels.pages(
        "The time of the backward pass ÷ that of the forward pass, with a mark for each size",
        panels.by(records, keys),
        keys,
        draw,
        legend,
        size,
    )
