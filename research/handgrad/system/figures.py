"""The style of every figure, and its encoding as PNG."""

import io
from typing import Literal

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Canvas


def tidy(panel: Axes, grid: Literal["both", "x"] | None = "both", label_size: int | None = None) -> None:
    panel.spines[["top", "right"]].set_visible(False)
    if grid:
        panel.grid(axis=grid, color="#e8e8e8")
        panel.set_axisbelow(True)
    if label_size:
        panel.tick_params(labelsize=label_size)


def png_of(canvas: Canvas, dpi: int = 130) -> bytes:
    png = io.BytesIO()
    canvas.savefig(png, format="png", dpi=dpi, metadata={"Software": None})
    return png.getvalue()
