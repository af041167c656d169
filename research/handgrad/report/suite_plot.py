"""The benchmark's figures."""

from collections.abc import Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.patches import Patch

from handgrad.bench.suite.drawn import RANDOM
from handgrad.bench.suite.entries import STANDARD, WAYS
from handgrad.bench.suite.record import SuiteRecord
from handgrad.report.noise_summary import NOISY
from handgrad.report.style import COLOURS, backend_label
from handgrad.report.suite_summary import Line, Match, lines, matches
from handgrad.system.figures import png_of, tidy

_DOT: dict[str, Any] = {"marker": "o", "markersize": 3, "color": "black", "alpha": 0.55, "linestyle": "", "mew": 0}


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


def _finish(canvas: Canvas, title: str, shown: Sequence[Match], *more: Any) -> bytes:
    first, backends = shown[0].ours, dict.fromkeys(match.ours.backend for match in shown)
    legend = [*(Patch(color=COLOURS[name], label=backend_label(name)) for name in backends), *more]
    if any(match.noisy and match.speed_up.is_known for match in shown):
        legend.append(Patch(facecolor="#888888", edgecolor="white", hatch="////", label=NOISY("en")))
    canvas.legend(handles=legend, loc="outside lower right", ncols=len(legend), frameon=False)
    where = f"in {first.precision} on the {first.hardware[first.device]}"
    canvas.suptitle(f"{title}, with its 95% interval,\n{where}")
    return png_of(canvas)


def _by_network(groups: dict[tuple[str, str], list[Match]], way: str) -> bytes:
    """A panel for each shape, and in it a group of bars for each network."""
    backends, shapes = (list(dict.fromkeys(key[side] for key in groups)) for side in (0, 1))
    canvas = Canvas(
        figsize=(10, 1.1 + 2 * len(shapes) + (RANDOM in shapes) + (STANDARD in shapes)), layout="constrained"
    )
    width, size = 0.8 / len(backends), 8 if len(backends) == 1 else 6.5
    for shape, panel in zip(shapes, canvas.subplots(len(shapes), squeeze=False)[:, 0], strict=True):
        shown = [match for (_, own), group in groups.items() if own == shape for match in group]
        names = [match.ours.network + f", n {match.ours.n:,}" * (shape == STANDARD) for match in shown]
        networks = list(dict.fromkeys(names))
        for name, match in zip(names, shown, strict=True):
            offset = width * (backends.index(match.ours.backend) + 0.5) - 0.4
            _draw(panel, networks.index(name) + offset, width, match, size)
        panel.axhline(1, color="black", linewidth=0.8)
        tidy(panel, grid=None)
        panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
        panel.set(xlim=(-0.55, len(networks) - 0.45), ylim=(0, 1.15 * max(1, panel.dataLim.y1)), ylabel=shape)
        slanted: dict[str, Any] = {"rotation": 25, "ha": "right", "rotation_mode": "anchor"}
        panel.set_xticks(range(len(networks)), networks, **slanted if shape in (RANDOM, STANDARD) else {})
    canvas.supxlabel("network", fontsize="medium")
    everything = [match for group in groups.values() for match in group]
    return _finish(canvas, f"{WAYS[way].title}: the speed-up over the best baseline", everything)


def _draw_line(panel: Axes, place: int, line: Line) -> None:
    ratio, words = line.speed_up, NOISY("en")
    if ratio.is_known:
        words, hatch = f"{ratio.value:.2f}×" if ratio.has_winner else "≈ 1", "////" if line.noisy else None
        panel.barh(place, ratio.value, 0.72, color=COLOURS[line.backend], hatch=hatch, edgecolor="white", lw=0)
        panel.hlines(place, ratio.low, ratio.high, color="black", linewidth=0.8)
    each = [match.speed_up.value for match in line.matches if match.speed_up.is_known and len(line.matches) > 1]
    panel.plot(each, [place] * len(each), **_DOT)
    panel.annotate(words, (1, place), (6, 0), panel.get_yaxis_transform(), "offset points", va="center")


def _overview(found: Sequence[Line]) -> bytes:
    """A panel for each way, and in it a bar for each line of the summary."""
    ways = {way: own for way in WAYS if (own := [line for line in found if line.way == way])}
    canvas = Canvas(figsize=(10, 1.3 + 0.4 * len(ways) + 0.24 * len(found)), layout="constrained")
    panels = canvas.subplots(len(ways), sharex=True, squeeze=False, height_ratios=list(map(len, ways.values())))[:, 0]
    for panel, (way, own) in zip(panels, ways.items(), strict=True):
        for place, line in enumerate(own):
            _draw_line(panel, place, line)
        panel.axvline(1, color="black", linewidth=0.8)
        tidy(panel, grid=None)
        panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
        panel.set(ylim=(len(own) - 0.5, -0.5), yticks=range(len(own)), yticklabels=[line.cases for line in own])
        panel.set_title(WAYS[way].title, loc="left", fontsize="medium", fontweight="bold")
    panels[0].set_xlim(0, 1.04 * max(1, *(panel.dataLim.x1 for panel in panels)))
    dots = [Line2D([], [], label="one network", **_DOT)] * any(len(line.matches) > 1 for line in found)
    shown = [match for line in found for match in line.matches]
    return _finish(canvas, "Speed-up over the best baseline in PyTorch or JAX", shown, *dots)


def figures(records: Sequence[SuiteRecord]) -> dict[str, bytes]:
    """The overview shows the kernels alone only if nothing that a user can call was timed."""
    if not (found := lines(records)):
        return {}
    drawn = {"speed-ups.png": _overview([line for line in found if line.way != "step"] or found)}
    by_way = {way: matches(records, way) for way in WAYS if way != "train"}
    return drawn | {f"speed-ups-{way}.png": _by_network(groups, way) for way, groups in by_way.items() if groups}
