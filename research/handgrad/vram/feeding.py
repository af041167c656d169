"""How many rows a call to the GPU takes, and the memory that they arrive in."""

import functools
from dataclasses import dataclass

from handgrad.compiler.cost import step_cost
from handgrad.model import PRECISIONS, Network
from handgrad.vram.plan import SLOTS, MemoryPlan

UPLOAD_BYTES = 2**26  # of a piece, while the whole data set is copied to the GPU
_CALL_BYTES = 2**27  # what the steps of one call touch together, unless one alone is more
_MOST_STEPS = 256  # of one call
_LONGER = 64  # times as many steps go in a call where its rows take no memory, since they are on the GPU already
_UNROLLED_ELEMENTS, _MOST_UNROLLED = 2**23, 32  # of x and y, and steps; an H100 then keeps those rows in L2


@dataclass(frozen=True)
class DataSize:
    """The GPU holds rows as the data set stores them. None stands for a data set of any size."""

    row_bytes: int
    stored_bytes: int | None = None
    training_rows: int | None = None

    @staticmethod
    def of(net: Network, samples: int | None = None, itemsize: int = 4) -> "DataSize":
        row_bytes = itemsize * net.n + 4 * net.target_columns
        return DataSize(row_bytes, samples and samples * row_bytes, samples)

    def bytes_on_card(self, streams: bool, slots: int, rows_per_call: int) -> int:
        """With the row numbers of each call that is under way."""
        if streams or self.stored_bytes is None:
            return slots * rows_per_call * (self.row_bytes + 4)
        orders = 2 * 4 * (self.training_rows or 0)  # of two epochs
        return self.stored_bytes + max(min(self.stored_bytes, UPLOAD_BYTES), orders) + SLOTS * rows_per_call * 4


def even_piece(total: int, most: int) -> int:
    """The least size that cuts `total` into no more pieces than `most` would."""
    return -(-total // -(-total // most))


@functools.lru_cache(1024)
def _step_bytes(net: Network, batch: int) -> int:
    return step_cost(net, batch, PRECISIONS["fp32"]).value_bytes


def steps_at_once(net: Network, batch: int, is_resident: bool = False) -> int:
    return max(1, _CALL_BYTES * (_LONGER if is_resident else 1) // _step_bytes(net, batch))


def unrolled_steps(net: Network, batch: int, steps: int) -> int:
    """How many of a call's steps have their rows prepared together, and are one CUDA graph."""
    most = _UNROLLED_ELEMENTS // (batch * (net.n + net.target_columns))
    return max(1, min(steps, most, _MOST_UNROLLED))


def steps_per_call(net: Network, batch: int, training_rows: int | None, plan: MemoryPlan) -> int:
    """Of a call that trains. The calls of an epoch are equally long, but for the last."""
    most = 1 if plan.splits else min(steps_at_once(net, batch, is_resident=not plan.streams), _MOST_STEPS)
    return even_piece(training_rows // batch, most) if training_rows and training_rows >= batch else most
