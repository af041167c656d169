"""Each step's rate against its arithmetic intensity, under the machine's measured ceilings."""

from collections.abc import Iterator

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas
from matplotlib.lines import Line2D

from handgrad.report.plots import panels
from handgrad.report.plots.panels import WAYS, NothingToDrawError, Records
from handgrad.system.words import figure


def roofline(records: Records) -> Iterator[Canvas]:
    usable = [record for record in records if record.ceilings and record.step_flops and record.step_bytes]
    if not usable:
        raise NothingToDrawError("the records hold no ceilings, and this is not the machine to measure them on")
    legend = panels.backend_legend(usable) | {"measured roof": Line2D([], [], color="#444444")}
    title = "Roofline, by each back end's own FLOPs. A step can exceed the memory roof if its inputs stay in cache"
    return panels.pages(title, panels.by(usable, WAYS), WAYS, _draw, legend)


def _draw(panel: Axes, group: Records) -> None:
    ceilings = [record.ceilings for record in group if record.ceilings]  # a resumed sweep has measured them again
    bandwidth, peak = (max(each[name] for each in ceilings) / 1e9 for name in ("bytes_per_second", "flops_per_second"))
    intensities = [(record.step_flops or 0) / (record.step_bytes or 1) for record in group]
    rates = [(record.step_flops or 0) / record.median() / 1e6 for record in group]
    for record, intensity, rate in zip(group, intensities, rates, strict=True):
        panel.plot(intensity, rate, linestyle="", **panels.look(record.backend))
    ridge = peak / bandwidth
    corners = [min(*intensities, ridge / 4) / 1.3, ridge, max(*intensities, 4 * ridge) * 1.3]
    panel.plot(corners, [min(peak, bandwidth * intensity) for intensity in corners], color="#444444")
    words = f"copy: {figure(bandwidth)} GB/s; large matmul: {figure(peak)} GFLOP/s"
    panel.text(0.02, 0.99, words, transform=panel.transAxes, va="top", fontsize="small")
    panels.logarithmic(panel.xaxis, corners)
    least, most = min(*rates, bandwidth * corners[0]), max(peak, *rates)
    panels.logarithmic(panel.yaxis, [least, most * max(2, (most / least) ** 0.08)])  # with room for the words
    panel.set(xlabel="arithmetic intensity (FLOP/byte)", ylabel="rate of a step (GFLOP/s)")
