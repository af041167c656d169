"""The look that figures share. A back end has one colour in all of them."""

import io
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas

from handgrad.backends import BACKENDS

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_PALETTE = ("#999999", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#000000", "#F0E442", "#56B4E9", "#0072B2")
COLOURS = dict(zip(BACKENDS, _PALETTE, strict=True))
SERIES_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def series_colour(index: int) -> str:
    """For what is no back end, such as a device or a machine."""
    return SERIES_COLOURS[index % len(SERIES_COLOURS)]


def tidy(panel: Axes, grid: Literal["both", "x"] | None = "both", label_size: int | None = None) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    if grid:
        panel.grid(axis=grid, color="#e8e8e8")
        panel.set_axisbelow(True)
    if label_size:
        panel.tick_params(labelsize=label_size)


def png_of(canvas: Canvas) -> bytes:
    png = io.BytesIO()
    canvas.savefig(png, format="png", dpi=130, metadata={"Software": None})
    return png.getvalue()
