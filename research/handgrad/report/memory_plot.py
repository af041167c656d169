"""Memory against the batch, as a picture."""

from matplotlib import ticker
from matplotlib.figure import Figure as Canvas

from handgrad.bench.estimate.job import CARD_SIZES, USABLE, MemoryEstimate
from handgrad.report.memory_summary import shown_curve, title
from handgrad.system.figures import png_of, tidy
from handgrad.vram.amounts import GIB

_LINES = {"total_bytes": ("total", "#D55E00", "o"), "tensor_bytes": ("tensors alone", "#0072B2", "s")}


def memory_picture(estimate: MemoryEstimate) -> bytes:
    curve = shown_curve(estimate)
    canvas = Canvas(figsize=(8, 4.4), layout="constrained")
    panel, batches = canvas.subplots(), [point["batch"] for point in curve]
    for key, (label, colour, marker) in _LINES.items():
        sizes = [point[key] / GIB for point in curve]
        panel.plot(batches, sizes, color=colour, marker=marker, markersize=4, label=label)
    top = 1.08 * max(USABLE * CARD_SIZES[0], *(point["total_bytes"] / GIB for point in curve))
    for size in CARD_SIZES:
        if top / 25 < USABLE * size < top:
            panel.axhline(USABLE * size, color="#bbbbbb", linewidth=0.8, zorder=0)
            place = panel.get_yaxis_transform()
            panel.text(1.01, USABLE * size, f"{size} GB GPU", transform=place, va="center", fontsize=8)
    panel.axvline(estimate.batch, color="#555555", linestyle=":", label=f"batch {estimate.batch:,}")
    panel.set_xscale("log", base=4)
    panel.set(
        xlabel="batch (rows)", ylabel="predicted memory (GiB),\nwith no micro-batches or CPU offload", ylim=(0, top)
    )
    panel.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
    tidy(panel, grid=None)
    canvas.legend(loc="outside lower center", ncols=3, frameon=False)
    canvas.suptitle(title(estimate), fontsize=11, wrap=True)
    return png_of(canvas)
