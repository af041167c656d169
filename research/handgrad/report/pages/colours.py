"""The colours of figures. A back end has the same colour in all of them."""

from handgrad.backends import BACKENDS

# Okabe and Ito's colours, which stay distinct under the common kinds of colour blindness.
_PALETTE = ("#999999", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#000000", "#F0E442", "#56B4E9", "#0072B2")
COLOURS = dict(zip(BACKENDS, _PALETTE, strict=True))
SERIES_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")


def series_colour(index: int) -> str:
    """For what is no back end, such as a device or a machine."""
    return SERIES_COLOURS[index % len(SERIES_COLOURS)]
