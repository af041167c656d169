"""Memory against the batch, as a picture."""

from matplotlib import ticker
from matplotlib.figure import Figure as Canvas

from handgrad.bench.estimate.job import CARD_SIZES, USABLE, MemoryEstimate
from handgrad.report.memory_summary import shown_curve, title
from handgrad.system.figures import png_of, tidy
from handgrad.vram.amounts import GIB, in_units

_LINES = {"total_bytes": ("total", "#D55E00", "o"), "tensor_bytes": ("tensors alone", "#0072B2", "s")}


def memory_picture(estimate: MemoryEstimate) -> bytes:
    curve = shown_curve(estimate)
    canvas = Canvas(figsize=(8, 4.4), layout="constrained")
    panel, batches = canvas.subplots(), [point["batch"] for point in curve]
    for key, (label, colour, marker) in _LINES.items():
        sizes = [point[key] / GIB for point in curve]
        panel.plot(batches, sizes, color=colour, marker=marker, markersize=4, label=label)
    budget = (estimate.budget_bytes or 0) / GIB
    top = 1.3 * max(USABLE * CARD_SIZES[0], budget, *(point["total_bytes"] / GIB for point in curve))
    bottom = min(max(curve[0]["tensor_bytes"] / GIB, 1 / 32), budget or 1, 0.5) / 1.5
    for size in (size for size in CARD_SIZES if USABLE * size < top):
        panel.axhline(USABLE * size, color="#bbbbbb", linewidth=0.8, zorder=0)
        panel.text(1.01, USABLE * size, f"{size} GB GPU", transform=panel.get_yaxis_transform(), va="center", size=8)
    if budget:
        panel.axhline(budget, color="#009E73", linestyle="--", label=f"the budget, {in_units(round(budget * GIB))}")
    panel.axvline(estimate.batch, color="#555555", linestyle=":", label=f"batch {estimate.batch:,}")
    panel.set_xscale("log", base=4)
    panel.set_yscale("log", base=2)
    panel.set(
        xlabel="batch (rows)",
        ylabel="predicted memory (GiB),\nwith no micro-batches or CPU offload",
        ylim=(bottom, top),
    )
    panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    panel.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    tidy(panel, grid=None)
    canvas.legend(loc="outside lower center", ncols=4, frameon=False)
    canvas.suptitle(title(estimate), fontsize=11, wrap=True)
    return png_of(canvas)
