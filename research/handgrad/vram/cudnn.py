"""The memory that cuDNN asks for besides its results, under PyTorch and under XLA.

Only a GPU can ask cuDNN itself, so these formulas follow what cuDNN 9 asked for on an H100.
"""

from dataclasses import dataclass

from handgrad.vram.amounts import MIB
from handgrad_native.blocks import ceil_div

# For a layer of each kind: its gates, and how many hidden vectors it keeps of each token. A layer that is narrower
# than the third number may have other kernels, whose workspace holds as many more hidden vectors as the fourth says.
RECURRENT = {"lstm": (4, 6, 256, 16), "gru": (3, 7, 256, 14), "rnn_tanh": (1, 2, 512, 12), "rnn_relu": (1, 2, 512, 12)}


@dataclass(frozen=True)
class Recurrent:
    kind: str
    batch: int
    steps: int
    inputs: int
    hidden: int
    layers: int
    directions: int
    has_dropout: bool
    itemsize: int
    has_narrow_kernels: bool = True  # JAX takes the same kernels at every width

    @property
    def reserve_bytes(self) -> int:
        """What forward leaves for backward. Dropout between the layers keeps a bit for each value."""
        outputs, kept = self.batch * self.steps * self.hidden * self.directions, RECURRENT[self.kind][1]
        return self.itemsize * outputs * (kept * self.layers - 1) + outputs * (self.layers - 1) * self.has_dropout // 8

    @property
    def workspace_bytes(self) -> int:
        """Of each pass. It has room for one layer's gates, a copy of the weights, and each layer's matmuls."""
        (gates, _, narrow, more), width = RECURRENT[self.kind], self.hidden * self.directions
        token = max(
            width * (gates + 1 + 2 * (self.directions - 1)) + self.inputs,
            width * (gates - 1 + (self.directions > 1 and self.layers > 1)) + 3 * self.directions * self.inputs,
        )
        token += width * self.has_dropout + more * self.hidden * (self.has_narrow_kernels and self.hidden < narrow)
        weights = gates * width * (self.inputs + (self.layers - 1) * width + self.layers * self.hidden)
        elements = self.batch * (self.steps * token + 6 * width * self.layers) + weights
        return self.itemsize * elements + 8 * MIB * self.layers * self.directions


def attention_sums(batch: int, heads: int, queries: int, width: int) -> tuple[int, int]:
    """Backward sums in fp32: a number for each query, and the queries' gradient. These are their bytes."""
    rows = batch * heads * 128 * ceil_div(queries, 128)
    return 4 * rows, 4 * rows * 32 * ceil_div(width, 32)
