"""The benchmark's figure."""

from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.figure import Figure as Canvas

from handgrad.bench.suite.run import SuiteRecord
from handgrad.report.style import COLOURS, backend_label
from handgrad.report.suite_summary import matches
from handgrad.system.figures import png_of, tidy


def speed_ups(records: Sequence[SuiteRecord]) -> bytes:
    """A panel for each shape, and in it a group of bars for each network."""
    groups = matches(records)
    backends, shapes = (list(dict.fromkeys(key[side] for key in groups)) for side in (0, 1))
    networks = list(dict.fromkeys(record.network for record in records))
    canvas = Canvas(figsize=(10, 0.9 + 2 * len(shapes)), layout="constrained")
    panels = dict(zip(shapes, canvas.subplots(len(shapes), sharex=True, squeeze=False)[:, 0], strict=True))
    width, size = 0.8 / len(backends), 8 if len(backends) == 1 else 6.5
    for (backend, shape), group in groups.items():
        name, offset = backend_label(backend), width * (backends.index(backend) + 0.5) - 0.4
        places = [networks.index(match.ours.network) + offset for match in group]
        bars = panels[shape].bar(places, [m.speed_up for m in group], width, color=COLOURS[backend], label=name)
        panels[shape].bar_label(bars, fmt="%.2f", fontsize=size, padding=1, bbox={"color": "white", "pad": 0})
    for shape, panel in panels.items():
        panel.axhline(1, color="black", linewidth=0.8)
        tidy(panel, grid=None)
        panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}×"))
        panel.margins(x=0.01, y=0.15)
        panel.set(ylabel=shape, xticks=range(len(networks)), xticklabels=networks)
    first, machine = panels[shapes[0]], records[0].hardware
    canvas.legend(*first.get_legend_handles_labels(), loc="outside lower right", ncols=len(backends), frameon=False)
    canvas.supxlabel("network", fontsize="medium")
    canvas.suptitle(f"Speed-up over the best baseline, in {records[0].precision} on the {machine[records[0].device]}")
    return png_of(canvas)
