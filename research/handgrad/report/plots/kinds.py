"""The kinds of figure. Each yields its pages, or raises NothingToDrawError."""

from collections.abc import Iterator
from typing import Any

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import LineStyleType

from handgrad.backends import BACKENDS
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import Ratio, least, ratio
from handgrad.model import PRECISIONS
from handgrad.report.noise_summary import interval
from handgrad.report.plots import panels
from handgrad.report.plots.panels import WAYS, NothingToDrawError, Records
from handgrad.report.style import COLOURS, backend_label
from handgrad.system.words import figure

_DASHES: tuple[LineStyleType, ...] = ("-", "--", ":", "-.")
_GUIDE = "#444444"  # the colour of a line that stands for no back end
_NO_WINNER = "#e8e8e8"
_AXIS_NAMES = {"n": "n (inputs)", "batch": "batch (rows)"}
_MOST_ACROSS, _MOST_DOWN = 24, 40
_MARKERS = dict(zip(PRECISIONS, "hspd*", strict=True))


def _bare(key: str) -> str:
    return key.removeprefix("sizes.")


def time_against(size: str, records: Records) -> Iterator[Canvas]:
    """The time of a step against one size.

    Devices, precisions and thread counts share a panel while there are dashes enough to tell them apart.
    """
    ways, name = panels.varying(records, WAYS), _bare(size)
    way_names = list(dict.fromkeys(panels.label(record, ways) for record in records))
    dashes = dict(zip(way_names, _DASHES, strict=False)) if 1 < len(way_names) <= len(_DASHES) else {}
    keys = [key for key in panels.size_keys(records) if key != size] + ([] if dashes else ways)
    sized = (record for record in records if panels.value_of(record, size) is not None)
    groups = [group for group in panels.by(sized, keys) if panels.varying(group, [size])]
    if not groups:
        raise NothingToDrawError(f"no network was timed at two values of {name}")

    def draw(panel: Axes, group: Records) -> None:
        for series in panels.by(group, ["backend", *ways]):
            series.sort(key=lambda record: panels.value_of(record, size))
            places, look = [panels.value_of(record, size) for record in series], panels.look(series[0].backend)
            dash = dashes.get(panels.label(series[0], ways), "-")
            panel.plot(places, [record.median() for record in series], linestyle=dash, **look)
            for place, record in zip(places, series, strict=True):
                panels.ring_if_noisy(panel, record, place, record.median())
            fastest, slowest = ([edge(record.samples("step")) for record in series] for edge in (min, max))
            panel.fill_between(places, fastest, slowest, color=look["color"], alpha=0.18, linewidth=0)
        panels.logarithmic(panel.yaxis, [sample for record in group for sample in record.samples("step")])
        _size_axis(panel, sorted({panels.value_of(record, size) for record in group}))
        panel.set(xlabel=_AXIS_NAMES.get(size, name), ylabel="step (ms)")

    legend = panels.backend_legend(records) | panels.noise_legend(records)
    legend |= {name: Line2D([], [], color=_GUIDE, linestyle=dash) for name, dash in dashes.items()}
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
    else:
        panel.xaxis.set_major_locator(MaxNLocator("auto", integer=isinstance(sizes[0], int)))


def roofline(records: Records) -> Iterator[Canvas]:
    """Each step's rate against its arithmetic intensity, under the machine's measured ceilings."""
    usable = [record for record in records if record.ceilings and record.step_flops and record.step_bytes]
    if not usable:
        raise NothingToDrawError("the records hold no ceilings, and this is not the machine to measure them on")
    legend = (
        panels.backend_legend(usable) | panels.noise_legend(usable) | {"measured roof": Line2D([], [], color=_GUIDE)}
    )
    title = "Roofline, by each back end's own FLOPs. A step can exceed the memory roof if its inputs stay in cache"
    return panels.pages(title, panels.by(usable, WAYS), WAYS, _draw_roofline, legend)


def _draw_roofline(panel: Axes, group: Records) -> None:
    ceilings = [record.ceilings for record in group if record.ceilings]  # a resumed sweep has measured them again
    bandwidth, peak = (max(each[name] for each in ceilings) / 1e9 for name in ("bytes_per_second", "flops_per_second"))
    intensities = [(record.step_flops or 0) / (record.step_bytes or 1) for record in group]
    rates = [(record.step_flops or 0) / record.median() / 1e6 for record in group]
    for record, intensity, rate in zip(group, intensities, rates, strict=True):
        panel.plot(intensity, rate, linestyle="", **panels.look(record.backend))
        panels.ring_if_noisy(panel, record, intensity, rate)
    ridge = peak / bandwidth
    corners = [min(*intensities, ridge / 4) / 1.3, ridge, max(*intensities, 4 * ridge) * 1.3]
    panel.plot(corners, [min(peak, bandwidth * intensity) for intensity in corners], color=_GUIDE)
    words = f"copy: {figure(bandwidth)} GB/s; large matmul: {figure(peak)} GFLOP/s"
    words += " (noisy)" * all(each.get("noisy") for each in ceilings)
    panel.text(0.02, 0.99, words, transform=panel.transAxes, va="top", fontsize="small")
    panels.logarithmic(panel.xaxis, corners)
    low, high = min(*rates, bandwidth * corners[0]), max(peak, *rates)
    panels.logarithmic(panel.yaxis, [low, high * max(2, (high / low) ** 0.08)])  # with room for the words
    panel.set(xlabel="arithmetic intensity (FLOP/byte)", ylabel="rate of a step (GFLOP/s)")


def winners(records: Records) -> Iterator[Canvas]:
    """A map of which back end has the fastest step where.

    Devices compete with each other. So do precisions, unless some back end was timed in more than one.
    """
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
            best, *others = sorted(contest, key=SweepRecord.median)
            x, y = columns.index(panels.value_of(best, across)), rows.index(panels.value_of(best, down))
            lead = least(map(best.speed_up_over, others))
            colour, lines = _NO_WINNER, ["noisy"]
            if lead.is_known or lead.has_winner:
                colour, name = COLOURS[best.backend], backend_label(best.backend).replace(" ", "\n")
                is_noisy = any(record.noisy for record in contest)
                lines = [name, panels.label(best, named), _lead(lead, is_noisy)]
            panel.add_patch(Rectangle((x - 0.5, y - 0.5), 1, 1, facecolor=colour, edgecolor="white"))
            if is_legible:
                words = "\n".join(filter(None, lines))
                panel.text(x, y, words, ha="center", va="center", fontsize=7.5, color=_ink_on(colour))
        panel.grid(False)
        panel.set(
            xlim=(-0.5, len(columns) - 0.5), ylim=(-0.5, len(rows) - 0.5), xlabel=_bare(across), ylabel=_bare(down)
        )
        for axis, values, most in ((panel.xaxis, columns, _MOST_ACROSS), (panel.yaxis, rows, _MOST_DOWN)):
            every = 1 + (len(values) - 1) // most
            axis.set_ticks(range(0, len(values), every), [str(value or "–") for value in values[::every]])

    wide, tall = (max(len(panels.values_along(group, key)) for group in groups) for key in (across, down))
    size = 0.9 + 0.95 * min(wide, _MOST_ACROSS), 0.9 + (0.75 if named else 0.6) * min(tall, _MOST_DOWN)
    title = "The fastest step, and its lead with a 95% interval (≈: within the noise)"
    title += ". The precisions differ" * ("precision" in named)
    return panels.pages(title, groups, keys, draw, panels.backend_legend(rivals), size)


def _lead(lead: Ratio, is_noisy: bool) -> str:
    if not lead.is_known:
        return "noisy"
    words = f"{figure(lead.value)}×" if lead.has_winner else "≈"
    return words + ", noisy" * is_noisy + f"\n{interval(lead)}" * lead.has_winner


def _ink_on(colour: str) -> str:
    red, green, blue = to_rgb(colour)
    return "black" if 0.3 * red + 0.59 * green + 0.11 * blue > 0.45 else "white"


def _backward_ratio(record: SweepRecord) -> Ratio:
    return ratio(record.samples("backward"), record.samples("forward"), record.is_disturbed)


def backward_over_forward(records: Records) -> Iterator[Canvas]:
    """A mark for each record whose ratio can be given. The x axis is whichever of the sizes has the most values."""
    total, records = len(records), [record for record in records if _backward_ratio(record).is_known]
    if not records:
        raise NothingToDrawError("the timings are too noisy for any ratio")
    sizes = ("network", "batch", "n", "m", *panels.own_sizes(records))
    across = max(sizes, key=lambda key: len(panels.values_along(records, key)))
    keys = WAYS if across == "network" else ("network", *WAYS)
    values = panels.values_along(records, across)
    backends = [name for name in BACKENDS if any(record.backend == name for record in records)]
    rule: dict[str, Any] = {"color": _GUIDE, "linestyle": "--", "linewidth": 1}

    def draw(panel: Axes, group: Records) -> None:
        ratios = list(map(_backward_ratio, group))
        for record, found in zip(group, ratios, strict=True):
            aside = 0.7 * ((backends.index(record.backend) + 0.5) / len(backends) - 0.5)
            place = values.index(panels.value_of(record, across)) + aside
            panel.vlines(place, found.low, found.high, color=COLOURS[record.backend], linewidth=1)
            panel.plot(place, found.value, **panels.look(record.backend))
            panels.ring_if_noisy(panel, record, place, found.value)
        panel.axhline(2, **rule)
        panels.logarithmic(panel.yaxis, [*(end for found in ratios for end in (found.low, found.high)), 0.5, 2])
        every = 1 + len(values) // 25
        names = [str(value or "–") for value in values[::every]]
        slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if max(map(len, names)) > 5 else {}
        panel.set_xticks(range(0, len(values), every), names, **slant)
        panel.set_xticks([place + 0.5 for place in range(len(values) - 1)], minor=True)
        panel.grid(False, axis="x")
        panel.grid(axis="x", which="minor", color="#e8e8e8")
        panel.set(xlim=(-0.5, len(values) - 0.5), xlabel=_bare(across), ylabel="backward ÷ forward (medians)")

    legend = panels.backend_legend(records) | panels.noise_legend(records)
    legend["2, the rule of thumb"] = Line2D([], [], **rule)
    size = (min(12.0, max(4.2, 1 + 0.5 * len(values))), 3.1)
    title = "Backward's time ÷ forward's, with a mark and a 95% interval for each size"
    if others := [key for key in sizes[1:] if key != across and panels.varying(records, [key])]:
        title += f". The marks also differ in {' and '.join(map(_bare, others))}"
    if too_noisy := total - len(records):
        title += f". Left out as too noisy: {too_noisy} of {total}"
    return panels.pages(title, panels.by(records, keys), keys, draw, legend, size)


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
    return panels.pages(title, list(largest.values()), keys, _draw_errors, legend | panels.noise_legend(drawn))


def _draw_errors(panel: Axes, group: Records) -> None:
    for record in group:
        look: dict[str, Any] = panels.look(record.backend) | {"marker": _MARKERS[record.precision], "markersize": 9}
        panel.plot(record.median(), record.max_error or 0, **look)
        panels.ring_if_noisy(panel, record, record.median(), record.max_error or 0)
    errors = [record.max_error or 0 for record in group]
    panels.logarithmic(panel.xaxis, [record.median() for record in group])
    panel.set(yscale="log", ylim=(min(errors) / 5, max(errors) * 5))
    panel.set(xlabel="step (ms)", ylabel="largest relative error")
