"""The benchmark's figure."""

from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.patches import Patch

from handgrad.bench.suite.run import SuiteRecord
from handgrad.report.noise_summary import NOISY
from handgrad.report.style import COLOURS, backend_label
from handgrad.report.suite_summary import Match, matches
from handgrad.system.figures import png_of, tidy


def _draw(panel: Axes, place: float, width: float, match: Match, size: float) -> None:
    """A noisy case's bar is hatched, and a ratio that cannot be given has none."""
    ratio, words, top = match.speed_up, NOISY("en"), 0.0
    if ratio.is_known:
        words, top = f"{ratio.value:.2f}" if ratio.has_winner else "≈ 1", ratio.high
        hatch = "////" if match.noisy else None
        panel.bar(place, ratio.value, width, color=COLOURS[match.ours.backend], hatch=hatch, edgecolor="white", lw=0)
        panel.vlines(place, ratio.low, ratio.high, color="black", linewidth=0.8)
    text: dict[str, Any] = {"ha": "center", "va": "bottom", "fontsize": size, "bbox": {"color": "white", "pad": 0}}
    panel.annotate(words, (place, top), (0, 2), textcoords="offset points", rotation=0 if top else 90, **text)


def speed_ups(records: Sequence[SuiteRecord]) -> bytes:
    """A panel for each shape, and in it a group of bars for each network."""
    groups = matches(records)
    backends, shapes = (list(dict.fromkeys(key[side] for key in groups)) for side in (0, 1))
    networks = list(dict.fromkeys(record.network for record in records))
    canvas = Canvas(figsize=(10, 0.9 + 2 * len(shapes)), layout="constrained")
    panels = dict(zip(shapes, canvas.subplots(len(shapes), sharex=True, squeeze=False)[:, 0], strict=True))
    width, size = 0.8 / len(backends), 8 if len(backends) == 1 else 6.5
    for (backend, shape), group in groups.items():
        offset = width * (backends.index(backend) + 0.5) - 0.4
        places = [networks.index(match.ours.network) + offset for match in group]
        for place, match in zip(places, group, strict=True):
            _draw(panels[shape], place, width, match, size)
    for shape, panel in panels.items():
        panel.axhline(1, color="black", linewidth=0.8)
        tidy(panel, grid=None)
        panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
        panel.set(xlim=(-0.55, len(networks) - 0.45), ylim=(0, 1.15 * max(1, panel.dataLim.y1)))
        panel.set(ylabel=shape, xticks=range(len(networks)), xticklabels=networks)
    machine, legend = records[0].hardware, [Patch(color=COLOURS[name], label=backend_label(name)) for name in backends]
    if any(match.noisy and match.speed_up.is_known for group in groups.values() for match in group):
        legend.append(Patch(facecolor="#888888", edgecolor="white", hatch="////", label=NOISY("en")))
    canvas.legend(handles=legend, loc="outside lower right", ncols=len(legend), frameon=False)
    canvas.supxlabel("network", fontsize="medium")
    where = f"in {records[0].precision} on the {machine[records[0].device]}"
    canvas.suptitle(f"Speed-up over the best baseline, with its 95% interval, {where}")
    return png_of(canvas)
