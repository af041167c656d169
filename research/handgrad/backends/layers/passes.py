"""A layer's programs on one back end, and what both frameworks need to call them."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping
from typing import Any

from handgrad.backends import backend_named
from handgrad.backends.base import Backend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.cpp import CppBackend
from handgrad.compiler.gpu.in_place import in_place
from handgrad.compiler.gpu.plan import Plan, Target
from handgrad.compiler.layer_programs import (
    SAVED,
    SCALE,
    by_row,
    layer_programs,
    scaling_program,
    with_outputs,
    with_totals,
)
from handgrad.errors import HandgradError
from handgrad.model import Layer, Program, Shape
from handgrad.model.network import is_traced

IGNORED_LABEL = -100
LAYER_BACKENDS = ("jax", "cpp", "triton", "wmma", "numpy")
_TILE_ROWS, _MOST_BLOCK_ROWS = 128, 1024
_LEAST_SCORES = 2**23  # of a block on a GPU. With fewer, its launches would take longer than its work
_BUCKETS = 4  # from one power of two to the next, so that less than a fifth of the rows are padding
_SCALED_DOUT = 4  # in fp16, the largest element of dout gets this exponent: 2¹¹ below overflow, and 2¹⁸ above underflow


def check_layer(layer: object, backend: str | None) -> None:
    if not (isinstance(layer, Layer) and is_traced(layer)):
        raise HandgradError(f"layer must come from handgrad.layer, not be {layer!r}")
    if backend is not None and backend_named(backend).name not in LAYER_BACKENDS:
        raise HandgradError(f"{backend} does not run layers; choose from {', '.join(LAYER_BACKENDS)}")
    if not layer.traced.passes:
        raise HandgradError(f"{layer.name} has no forward and backward; write them, and then run handgrad check")


def check_shapes(layer: Layer, params: Mapping[str, Any], x: Any, labels: Any) -> None:
    """Reads only shapes, and formats only numbers, so that `torch.compile` can trace it."""
    if not x.shape or x.shape[-1] != layer.n:
        raise HandgradError(f"x has shape {list(x.shape)}, and {layer.name} needs [..., {layer.n}]")
    for name, shape in layer.shapes.items():
        if tuple(params[name].shape) != shape:
            raise HandgradError(f"{name} has shape {list(params[name].shape)}, and {layer.name} needs {list(shape)}")
    if labels is None and layer.is_loss:
        raise HandgradError(f"{layer.name} is a loss, so it needs labels after x")
    if labels is not None and not layer.is_loss:
        raise HandgradError(f"{layer.name} takes x alone, and no labels")
    if labels is not None and tuple(labels.shape) != tuple(x.shape[:-1]):
        raise HandgradError(f"labels has shape {list(labels.shape)}, and must have {list(x.shape[:-1])}, as x has rows")


def check_labels(layer: Layer, labels: Any) -> None:
    """Takes a NumPy array."""
    if (stray := labels[(labels != IGNORED_LABEL) & ((labels < 0) | (labels >= layer.outputs))]).size:
        choices = f"0 to {layer.outputs - 1}, and {IGNORED_LABEL} for a row to ignore"
        raise HandgradError(f"labels holds {int(stray[0])}, and {layer} takes {choices}")


def row_weights(xp: Any, labels: Any, classes: int) -> Any:
    """Takes the labels as floats. One that names no class gets the weight NaN, since a device cannot raise an error."""
    counts = labels != IGNORED_LABEL
    ones = xp.where((labels >= 0) & (labels < classes), xp.ones_like(labels), xp.nan)
    return xp.where(counts, ones / counts.sum(dtype=labels.dtype), 0)


def dout_scale(xp: Any, dout: Any) -> Any:
    """Returns the power of two that puts a dout in fp32 into the range of fp16. Backward is linear in dout."""
    return xp.exp2(_SCALED_DOUT - xp.floor(xp.log2(abs(dout).max() + 2.0**-100))).reshape(1, 1)


def held_type(engine: Backend, dtype: str | None) -> str:
    """Returns the type in which the kernels take an array of this type."""
    return dtype if dtype == engine.precision.operand else engine.precision.sums


def _gpu_target(engine: Backend) -> Target[Any] | None:
    return engine.target if isinstance(engine, CompiledBackend) and engine.has_stages else None


class Pass:
    """One program, for any number of rows. Each of its arrays has a row for each sample, or is shared by all rows."""

    def __init__(self, engine: Backend, program: Program, whole: Pass | None = None) -> None:
        assert isinstance(engine.net, Layer)
        self.engine, self.layer, self.program, self.whole = engine, engine.net, program, whole or self
        self.totals = dict(program.aliases)  # the input that each of these outputs is added to
        self.inputs = tuple(name for name in program.inputs if name not in (SCALE, *self.totals.values()))
        self.outputs = tuple(program.outputs)
        self.row_inputs = tuple(name for name in self.inputs if by_row(program.inputs[name]))
        self.row_outputs = tuple(name for name in self.outputs if by_row(program.outputs[name]))
        self.backward: Pass | None = None
        self._target = _gpu_target(engine)
        self._parts: dict[frozenset[str], Pass] = {}

    def only(self, outputs: Collection[str]) -> Pass:
        """Returns the pass that does no work for other outputs. A forward pass keeps the layer's arguments."""
        whole, key = self.whole, frozenset(outputs)
        if key not in whole._parts:
            arguments = ["x", *self.layer.shapes, *["y", "dout"] * self.layer.is_loss]
            program = with_outputs(whole.program, key, arguments if "out" in whole.outputs else ["dout"])
            whole._parts.setdefault(key, Pass(self.engine, program, whole))
        return whole._parts[key]

    def for_gradients(self, wanted: Collection[str]) -> tuple[Pass, Pass | None]:
        """Returns forward and backward for the gradients of these inputs. A loss gives them in its forward pass."""
        if not (wanted and self.whole.backward):
            return self.only(["out", *wanted]), None
        backward = self.whole.backward.only(wanted)
        return self.only(["out", *(name for name in backward.inputs if name in self.whole.outputs)]), backward

    @functools.cached_property
    def adding(self) -> Pass:
        """The pass for each block of a loss after the first."""
        return Pass(self.engine, with_totals(self.program))

    def blocks(self, rows: int) -> tuple[int, int, int]:
        """Returns a number of full blocks, their rows, and the rows of a last block, with its padding.

        A loss takes its rows in blocks, whose scores take about as much memory as its weights' gradient. Scores that
        are held once, in 16 bits, allow larger blocks, and so fewer passes over that gradient.
        """
        if not self.layer.is_loss:
            return 0, 0, self._padded(rows)
        block = min(max(1 << (self.layer.n - 1).bit_length(), _TILE_ROWS), _MOST_BLOCK_ROWS)
        if self.works_in_place and self.engine.precision.name == "bf16":
            block *= next((factor for factor in (4, 2) if 2 * factor * block <= rows), 1)
        while self.engine.device == "gpu" and 2 * block * self.layer.outputs <= _LEAST_SCORES:
            block *= 2
        return rows // block, block, self._padded(rows % block)

    @property
    def works_in_place(self) -> bool:
        return bool(self._target and self._target.works_in_place)

    def _padded(self, rows: int) -> int:
        """A GPU's kernels are compiled for their sizes, so nearby numbers of rows share those of the largest.

        The padding repeats the last row, with a dout of 0. A row of zeros could give NaN, which no factor removes.
        """
        if not self._target:
            return rows
        step = max(_TILE_ROWS, (1 << rows.bit_length()) // (2 * _BUCKETS))
        return -(-rows // step) * step

    def sized(self, rows: int) -> Program:
        return self.program.with_sizes({"batch": rows})

    def plan(self, rows: int, donates: bool = False) -> Plan[Any]:
        """With `donates`, a backward pass may overwrite what forward saved."""
        if isinstance(self.engine, CppBackend):
            return self.engine.plan_symbolic(self.program, {"batch": rows})
        assert isinstance(self.engine, CompiledBackend)
        plan = self.engine.plan_program(self.sized(rows))
        donated = [name for name in self.inputs if donates and name.startswith(SAVED)]
        return in_place(plan, donated) if self.works_in_place else plan

    def __repr__(self) -> str:
        names = (name.strip() if name == "out" or "\t" in name else f"d{name}" for name in self.outputs)
        return f"{self.layer.name}({', '.join(names)})"


@functools.lru_cache(256)
def inference(engine: Backend, dtypes: tuple[str, ...]) -> Pass:
    """Returns the pass that gives "out" and saves nothing, for these held types of x and then of the parameters."""
    layer = engine.net
    assert isinstance(layer, Layer)
    types = dict(zip(("x", *layer.shapes), dtypes, strict=True))
    forward, backward = layer_programs(layer, engine.precision, types, _gpu_target(engine))
    whole = Pass(engine, forward)
    whole.backward = Pass(engine, backward) if backward else None
    return whole.only(["out"])


@functools.lru_cache(256)
def scaling(engine: Backend, shape: Shape, dtype: str) -> Pass:
    return Pass(engine, scaling_program(shape, dtype))
