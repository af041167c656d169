"""The figures of a sweep of training runs: the score against each axis, and what it takes to reach a target score."""

import functools
import math
import statistics
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from handgrad.bench.sweep.training.record import RunRecord, in_words, score_text
from handgrad.bench.sweep.training.tuning import (
    Repeats,
    Study,
    best_of,
    seconds_to,
    shortfall,
    steps_to,
    usual_target,
    without,
)
from handgrad.report.plots.panels import logarithmic
from handgrad.report.run_summary import noise_mark, only, score_name, tuned_on
from handgrad.report.style import series_colour
from handgrad.system.figures import tidy

_RED = "#d62728"
_RING: dict[str, Any] = {"marker": "o", "markersize": 13, "fillstyle": "none", "color": _RED, "linestyle": ""}
_MOST_LINES, _MOST_LABELS = 7, 10
Point = tuple[Repeats, Sequence[float]]  # the chosen options, and a value for each seed; none if they gave nothing


def _are_numbers(values: Sequence[Any]) -> bool:
    return all(type(value) in (int, float) for value in values)


def _places(panel: Axes, axis: str, values: Sequence[Any]) -> list[float]:
    """Numbers lie on a scale, which is logarithmic if they span a wide range. Other values are evenly spaced."""
    are_numbers = _are_numbers(values)
    if are_numbers and values[-1] >= 4 * values[0] > 0:
        panel.set_xscale("log")
    places, every = list(values if are_numbers else range(len(values))), -(-len(values) // _MOST_LABELS)
    labels = [f"{value:g}" if isinstance(value, float) else str(value) for value in values]
    slanted: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, labels[::every])) > 40 else {}
    panel.set_xticks(places[::every], labels[::every], parse_math=False, **slanted)
    panel.xaxis.set_minor_locator(ticker.NullLocator())
    panel.set_xlabel(axis)
    panel.margins(0.08, 0.14)
    tidy(panel)
    return places


def _draw(panel: Axes, study: Study, axis: str, points: Sequence[Point], best: Repeats, lacking: Sequence[str]) -> None:
    """`lacking` has the legend's words for a point with no value, and for one that some of its seeds did not give."""
    places = _places(panel, axis, [repeats.options[axis] for repeats, _ in points])
    low, middle, high = (
        [pick(each) if each else math.nan for _, each in points] for pick in (min, statistics.median, max)
    )
    colour, line = series_colour(0), "-" * _are_numbers([repeats.options[axis] for repeats, _ in points])
    panel.plot(places, middle, marker="o", color=colour, linestyle=line, zorder=3, label="the median of the seeds")
    if any(len(each) > 1 for _, each in points):
        panel.vlines(places, low, high, color=colour, alpha=0.4, linewidth=3, label="their range")
        panel.fill_between(places, low, high, color=colour, alpha=0.15 * bool(line), linewidth=0)
    for place, value, top, (repeats, values) in zip(places, middle, high, points, strict=True):
        if len(values) < len(repeats.runs):
            where, (marker, label) = panel.get_xaxis_transform(), ("^", lacking[1]) if values else ("x", lacking[0])
            panel.plot(place, 0.03, marker=marker, color=_RED, linestyle="", transform=where, label=label)
            panel.update_datalim([(place, 1)], updatey=False)
        if not values:
            continue
        if len(places) <= _MOST_LABELS:
            tuned = in_words(without(only(repeats.options, study.axes), axis)).replace(", ", "\n")
            text: dict[str, Any] = {"ha": "center", "va": "bottom", "fontsize": 7, "parse_math": False}
            panel.annotate(tuned, (place, top), (0, 8), textcoords="offset points", **text)
        if (axis != "lr" or repeats is best) and study.edge(repeats):
            panel.plot(place, value, label="the best lr is at the edge of its range", **_RING)
    panel.autoscale_view()


def _finished(canvas: Canvas, title: str, study: Study) -> Canvas:
    shared = without(study.finished[0].options, "seed", *study.axes)
    lines = (textwrap.fill(line, int(12 * canvas.get_figwidth())) for line in (title, in_words(shared)))
    canvas.suptitle("\n".join(lines), fontsize="medium", parse_math=False)
    named = {text: mark for panel in canvas.axes for mark, text in zip(*panel.get_legend_handles_labels(), strict=True)}
    legend = canvas.legend(named.values(), named, loc="outside lower center", ncols=min(4, len(named)), frameon=False)
    for text in legend.get_texts():
        text.set(parse_math=False, fontsize="small")
    return canvas


def _tuned_words(study: Study, axis: str) -> str:
    return f", with {' and '.join(others)} tuned" if (others := [each for each in study.axes if each != axis]) else ""


def _draw_rate_curves(panel: Axes, study: Study) -> None:
    """A thin line for each value of the first other axis shows how the best learning rate moves with it."""
    other = next((axis for axis in study.axes if axis != "lr"), "")
    for index, (value, group) in enumerate(groups.items() if len(groups := study.along(other)) <= _MOST_LINES else ()):
        rates = {rate: best_of(each).scores for rate, each in Study(group).along("lr").items()}
        medians = [statistics.median(scores) if scores else math.nan for scores in rates.values()]
        panel.plot(list(rates), medians, ".--", lw=0.9, color=series_colour(1 + index), label=in_words({other: value}))


def score_against(axis: str, found: Sequence[Study]) -> Iterator[Canvas]:
    for study in (study for study in found if axis in study.axes):
        canvas = Canvas((8.5, 5), layout="constrained")
        panel, best = canvas.add_subplot(), map(best_of, study.along(axis).values())
        if axis == "lr":
            _draw_rate_curves(panel, study)
        points = [(each, each.scores) for each in best]
        _draw(panel, study, axis, points, best_of(study.repeats), ("diverged", "some seeds diverged"))
        name = score_name(study)
        panel.set_ylabel(name)
        if study.metric == "accuracy":
            panel.yaxis.set_major_formatter(ticker.PercentFormatter(1))
        tuned = _tuned_words(study, axis)
        yield _finished(canvas, f"The {name} against {axis}{tuned and f'{tuned} on the {tuned_on(study)} rows'}", study)


def _cheapest(group: Sequence[Repeats], cost: Callable[[RunRecord], float]) -> Point:
    """Most of its seeds must reach the target. One that does not has no place in the range."""
    best = min(group, key=lambda each: (each.median(cost), each.rank))
    values = [value for value in map(cost, best.finished) if value < math.inf]
    return best, values if best.median(cost) < math.inf else []


def cost_against(axis: str, target: float | None, found: Sequence[Study]) -> Iterator[Canvas]:
    for study in (study for study in found if axis in study.axes):
        canvas, score = Canvas((11, 5), layout="constrained"), usual_target(study, axis) if target is None else target
        costs = {"steps": steps_to, f"seconds, without compilation{noise_mark(study)}": seconds_to}
        for panel, (name, cost) in zip(canvas.subplots(1, 2), costs.items(), strict=True):
            points = [_cheapest(group, functools.partial(cost, score)) for group in study.along(axis).values()]
            best, _ = _cheapest(study.repeats, functools.partial(cost, score))
            _draw(panel, study, axis, points, best, ("not reached by most seeds", "not reached by some"))
            if values := [value for _, each in points for value in each if value > 0]:
                logarithmic(panel.yaxis, [min(values), max(values) * (max(values) / min(values)) ** 0.1])
            else:
                peak = min(shortfall(study.metric, epoch) for run in study.finished for epoch in run.history)
                words = f"The best epoch of any run has {score_text(study.metric, abs(peak))}."
                panel.text(0.5, 0.5, words, ha="center", transform=panel.transAxes)
                panel.set_yticks([])
            panel.set_ylabel(name)
        goal = f"{study.finished[0].epochs_scored_on} {score_text(study.metric, score)}"
        yield _finished(canvas, f"Until the first epoch that ends with {goal}{_tuned_words(study, axis)}", study)
