"""The report's figures. Rows are grouped by device and precision."""

import itertools
from collections.abc import Callable, Sequence

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from handgrad.bench.timing.noise import median_interval
from handgrad.bench.timing.record import PHASES, TimingRecord
from handgrad.report.document import Figure
from handgrad.report.language import Text, digits, number
from handgrad.report.style import backend_colour
from handgrad.report.timing_summary import PHASE_NAMES, marked
from handgrad.system.figures import png_of, tidy

Namer = Callable[[TimingRecord], str]


def _rows(
    records: Sequence[TimingRecord], panels: int, language: str, name_of: Namer
) -> tuple[Canvas, list[Axes], list[float]]:
    """Panels side by side that share one labelled row for each record, with a rule between groups."""
    canvas = Canvas(figsize=(10, 1.1 + 0.3 * len(records)), layout="constrained")
    axes = list(canvas.subplots(1, panels, sharey=True, squeeze=False)[0])
    steps = (1 + 0.6 * (above.setting != below.setting) for above, below in itertools.pairwise(records))
    places = list(itertools.accumulate(steps, initial=0.0))
    names = [marked(name_of(record), record.noisy, language) for record in records]
    axes[0].set_yticks(places, names, parse_math=False)
    axes[0].set_ylim(places[-1] + 0.7, -0.7)
    for panel in axes:
        tidy(panel, "x", label_size=9)
        panel.tick_params(axis="y", length=0)
        for index in range(1, len(records)):
            if records[index].setting != records[index - 1].setting:
                panel.axhline(places[index] - 0.8, color="#888888", linewidth=0.6)
    return canvas, axes, places


def _log_dots(
    panel: Axes,
    records: Sequence[TimingRecord],
    places: list[float],
    values: list[float],
    language: str,
    label_at: Sequence[float] = (),
) -> None:
    """Draws dots, since on a logarithmic axis the length of a bar means nothing."""
    panel.scatter(
        values, places, s=70, c=[backend_colour(r.backend) for r in records], edgecolors="black", linewidths=0.6
    )
    for value, end, place in zip(values, label_at or values, places, strict=True):
        words = number(value, language)
        panel.annotate(words, (end, place), (7, 0), textcoords="offset points", va="center", fontsize=9)
    panel.set_xscale("log")
    panel.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 3) if max(values) < 30 * min(values) else (1,)))
    panel.xaxis.set_major_formatter(ticker.FuncFormatter(lambda value, _: digits(f"{value:,.12g}", language)))
    panel.xaxis.set_minor_formatter(ticker.NullFormatter())


def _log_limits(values: Sequence[float]) -> tuple[float, float]:
    """The axis spans at least a decade, with room on the right for the labels."""
    span = max(max(values) / min(values), 8)
    return min(values) / span**0.1, min(values) * span**1.28


def medians(records: Sequence[TimingRecord], language: str, name_of: Namer, file: str) -> Figure:
    canvas, axes, places = _rows(records, len(PHASES), language, name_of)
    spans = {phase: [median_interval(record.samples(phase)) for record in records] for phase in PHASES}
    limits = _log_limits([end for phase in PHASES for span in spans[phase] for end in span])
    for panel, phase in zip(axes, PHASES, strict=True):
        lows, highs = zip(*spans[phase], strict=True)
        panel.hlines(places, lows, highs, color="#444444", linewidth=1, zorder=0.9)
        _log_dots(panel, records, places, [record.median(phase) for record in records], language, highs)
        label = Text("median time (ms)", "медианное время, мс")(language)
        panel.set(title=PHASE_NAMES[phase](language), xlabel=label, xlim=limits)
    caption = Text(
        "Median times with their confidence intervals, on a logarithmic scale. Further left is faster.",
        "Медианное время и доверительные интервалы. Шкала логарифмическая; чем левее, тем быстрее.",
    )
    return Figure(file, png_of(canvas), caption(language))


def samples(records: Sequence[TimingRecord], language: str, name_of: Namer) -> Figure:
    canvas, axes, places = _rows(records, len(PHASES), language, name_of)
    for panel, phase in zip(axes, PHASES, strict=True):
        for record, place in zip(records, places, strict=True):
            offsets = [100 * (sample / record.median(phase) - 1) for sample in record.samples(phase)]
            colour, heights = backend_colour(record.backend), [place] * len(offsets)
            panel.scatter(offsets, heights, s=26, c=colour, edgecolors="black", linewidths=0.4, alpha=0.8)
        panel.set(title=PHASE_NAMES[phase](language))
    axes[1].set_xlabel(Text("distance from the row's median (%)", "отклонение от медианы, %")(language))
    caption = Text(
        "The ten samples of each row, against their own median.",
        "Разброс десяти замеров относительно медианы.",
    )
    return Figure("samples", png_of(canvas), caption(language))


def rates(records: Sequence[TimingRecord], language: str, name_of: Namer) -> Figure:
    canvas, axes, places = _rows(records, 2, language, name_of)
    amounts: dict[Text, Callable[[TimingRecord], int | None]] = {
        Text("arithmetic (GFLOP/s)", "производительность, GFLOPS"): lambda record: record.step_flops,
        Text("minimum memory traffic (GB/s)", "обмен с памятью (оценка снизу), ГБ/с"): lambda record: record.step_bytes,
    }
    for panel, (label, amount) in zip(axes, amounts.items(), strict=True):
        values = [(amount(record) or 0) / record.median() / 1e6 for record in records]
        _log_dots(panel, records, places, values, language)
        panel.set(xlabel=label(language), xlim=_log_limits(values))
    caption = Text(
        "Rates over one step, on a logarithmic scale. Each row counts its own arithmetic and its own bytes.",
        "Производительность за итерацию, шкала логарифмическая. Число операций и объём данных у реализаций разные.",
    )
    return Figure("rates", png_of(canvas), caption(language))
