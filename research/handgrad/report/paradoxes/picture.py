"""A finding as one picture: where the time of each side goes, and what each control does to the gap."""

import textwrap
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.patches import Patch

from handgrad.bench.timing.profiles.operations import Operation
from handgrad.report.language import Text, digits
from handgrad.report.paradoxes.finding import ParadoxFinding, medians
from handgrad.report.paradoxes.location import total
from handgrad.system.figures import png_of, tidy

LISTED = 4  # operations of each side have a number, and a row in the table
KIND_NAMES = {
    "matmul": Text("matmuls", "умножения матриц"),
    "other": Text("other operations", "прочие операции"),
    "copy": Text("copies", "копирования"),
    "idle": Text("launching and idle", "запуск и простой"),
    "whole": Text("not broken down", "без разбивки"),
}
# They are pale, since the strong colours stand for back ends.
_COLOURS = {"matmul": "#8fb8de", "other": "#f2c078", "copy": "#c9a7d6", "idle": "#e4e4e4", "whole": "#b5c9b0"}
_AXIS = Text("time (ms)", "время, мс")


def _operations(panel: Axes, sides: Sequence[Sequence[Operation]], names: Sequence[str], language: str) -> None:
    longest = max(map(total, sides))
    for row, side in enumerate(sides):
        left, segments = 0.0, []
        for kind, colour in _COLOURS.items():
            listed = [(str(k + 1), each.ms) for k, each in enumerate(side[:LISTED]) if each.kind == kind]
            for label, ms in [*listed, ("", total(side[LISTED:], kind))]:
                segments.append((ms, left, colour))
                if ms > longest / 40 and kind not in ("idle", "whole"):
                    panel.text(left + ms / 2, row, label, ha="center", va="center", fontsize=9)
                left += ms
        widths, lefts, colours = zip(*(segment for segment in segments if segment[0]), strict=True)
        panel.barh([row] * len(widths), widths, 0.7, lefts, color=colours, edgecolor="white")
    panel.set(yticks=range(len(sides)), yticklabels=[textwrap.fill(name, 22) for name in names])
    shown = (kind for kind in _COLOURS if any(total(side, kind) for side in sides))
    key = [Patch(color=_COLOURS[kind], label=KIND_NAMES[kind](language)) for kind in shown]
    panel.legend(
        handles=key,
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(key),
        frameon=False,
        fontsize=8,
        columnspacing=1,
        handlelength=1,
    )


def picture(finding: ParadoxFinding, trials: Sequence[str], sides: Sequence[str], language: str) -> bytes:
    heights = [*[1.1] * bool(finding.location), 0.3 + 0.5 * len(trials)]
    canvas = Canvas(figsize=(8, 0.6 * len(heights) + sum(heights)), layout="constrained")
    *_, panel = panels = canvas.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    if location := finding.location:
        _operations(panels[0], [location.slow, location.fast], sides, language)
    for side, (key, grey) in enumerate((("slow_ms", "#777777"), ("fast_ms", "#d4d4d4"))):
        places = [row + 0.38 * (side - 0.5) for row in range(len(trials))]
        lengths = [medians(trial)[side] for trial in finding.trials]
        panel.barh(places, lengths, 0.36, color=grey, label=textwrap.fill(sides[side], 50))
        for place, trial in zip(places, finding.trials, strict=True):
            panel.plot(trial[key], [place] * len(trial[key]), ".", color="black", markersize=3)
    panel.set_yticks(range(len(trials)), [textwrap.fill(name, 34, max_lines=3, placeholder="…") for name in trials])
    panel.tick_params(axis="y", labelsize=8)
    panel.set_xlabel(_AXIS(language))
    panel.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False, fontsize=9)
    for each in panels:
        tidy(each, grid=None)
        each.invert_yaxis()
        each.xaxis.set_major_formatter(ticker.FuncFormatter(lambda ms, _: digits(f"{round(ms, 9):g}", language)))
    return png_of(canvas)
