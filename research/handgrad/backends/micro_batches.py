"""Any back end's step on a few rows at a time."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from handgrad.backends import arrays
from handgrad.backends.base import Backend, Result
from handgrad.model import dropout


def step_in_pieces(engine: Backend, params: Mapping[str, Any], x: Any, y: Any, seed: int, rows: int) -> Result:
    """A piece's results are means over its rows, so it weighs rows ÷ batch. Only one is on the device at a time."""
    batch, precision = x.shape[0], engine.precision
    placed = {name: engine.convert(params[name], precision.operand, x) for name in engine.net.shapes}
    sums: dict[str | None, Any] = {}  # the loss is under None

    def add(start: int, stop: int) -> None:
        with _keeping_fp64():
            piece = x[start:stop], None if y is None else y[start:stop]
        loss, grads = engine.step(engine.place(placed, *piece), dropout.from_row(seed, start))
        with _keeping_fp64():
            for name, result in ((None, loss), *grads.items()):
                part = arrays.like(result, result, precision.sums) * ((stop - start) / batch)
                if name in sums:
                    sums[name] += part
                else:
                    sums[name] = part

    for start in range(0, batch, rows):
        add(start, min(start + rows, batch))
    return sums[None], {name: sums[name] for name in placed}


def _keeping_fp64() -> AbstractContextManager[Any]:
    return sys.modules["jax"].enable_x64(True) if "jax" in sys.modules else nullcontext()
