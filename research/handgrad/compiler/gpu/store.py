"""The planner's ledger of memory: which values have been stored, where, and from which level on."""

import re
from collections.abc import Collection
from dataclasses import dataclass

from handgrad.compiler.gpu.plan import Buffer, Combine, Tensor
from handgrad.model import VIEWS, Program, Shape, Value, base

# A saved value of this many columns or more is held in the operand type. A narrower one costs little in fp32, and
# has too few columns for its rounding errors to average out.
WIDE = 64
_VECTOR, _LINE = 16, 64  # elements; the rows of our own buffers start where vector loads can, and long ones on a line


def rounded_saved(program: Program) -> set[Value]:
    """Returns the saved values that are held in the operand type."""
    wide = (value for value in program.saved if isinstance(value.shape[1], int) and value.shape[1] >= WIDE)
    return set(wide) - program.tied


@dataclass(frozen=True)
class Copy:
    tensor: Tensor
    level: int  # the first level that can read it


class Store:
    def __init__(self, tied: Collection[Value]) -> None:
        self._tied = tied
        self._copies: dict[Value, list[Copy]] = {}
        self._scratch_count = 0

    def add(self, value: Value, tensor: Tensor, level: int) -> Copy:
        self._copies.setdefault(value, []).append(Copy(tensor, level))
        return self._copies[value][-1]

    def copies(self, value: Value) -> list[Copy]:
        """Returns the best first: with no partial sums, then in fp32, then aligned. A view has its source's too."""
        copies = list(self._copies.get(value, []))
        if value.op in VIEWS:
            copies += [Copy(viewed(value, copy.tensor), copy.level) for copy in self.copies(value.args[0])]
        return sorted(copies, key=lambda copy: _faults(copy.tensor))

    def readable(self, value: Value, level: int) -> Tensor | None:
        """A tied value's 16-bit copy serves only matmuls."""
        is_exact = value in self._tied and base(value).op != "input"
        tensors = (copy.tensor for copy in self.copies(value) if copy.level <= level)
        return next((tensor for tensor in tensors if tensor.buffer.dtype == "fp32" or not is_exact), None)

    def scratch(
        self, shape: Shape, dtype: str, partials: int = 1, combine: Combine = None, down: bool = False
    ) -> Tensor:
        """Returns a new tensor in the arena. With `down`, it is column-major."""
        if down:
            return self.scratch(shape[::-1], dtype, partials, combine).T
        rows, columns = shape
        pitch = _pitch(columns)
        self._scratch_count += 1
        buffer = Buffer(f"t{self._scratch_count}", "arena", dtype, partials * rows * pitch, width=columns)
        return Tensor(buffer, shape, (pitch, 1), partials=partials, partial_stride=rows * pitch, combine=combine)


def _pitch(columns: int) -> int:
    alignment = 1 if columns == 1 else _LINE if columns > 8 * _LINE else _VECTOR
    return -(-columns // alignment) * alignment


def is_aligned_as_scratch(dense: Tensor) -> bool:
    return _pitch(dense.shape[1]) == dense.shape[1]


def straddles_lines(tensor: Tensor) -> bool:
    """Whether its rows start within cache lines, where those of a copy would not."""
    window = tensor.window
    return window is not None and window.shape[1] > 8 * _LINE and window.strides[0] % _LINE != 0


def _faults(tensor: Tensor) -> tuple[bool, ...]:
    return bool(tensor.combine), tensor.buffer.dtype != "fp32", not tensor.window, straddles_lines(tensor)


def boundary_tensors(program: Program, operand: str) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns where the inputs lie, and where the outputs go."""
    # A buffer's name is written into kernels, and a user's parameter may be called anything.
    names = enumerate(program.inputs | program.outputs)
    labels = {name: name if re.fullmatch(r"[xy]|[wb][0-9]*|loss", name) else f"p{k}" for k, name in names}
    inputs, results = {}, {}
    for name, value in program.inputs.items():
        inputs[name] = _dense(labels[name], name, program.dtypes.get(name, operand), value.shape)
    for name, value in program.outputs.items():
        label = "d" * (name != "loss") + labels[name]
        results[name] = _dense(label, "results", program.output_dtypes.get(name, "fp32"), value.shape)
    return inputs, results


def _dense(name: str, home: str, dtype: str, shape: Shape) -> Tensor:
    return Tensor(Buffer(name, home, dtype, shape[0] * shape[1]), shape, (shape[1], 1))


def viewed(view: Value, source: Tensor) -> Tensor:
    if view.op == "transpose":
        return source.T
    return source.cut(*(range(cut.first, cut.first + cut.length * cut.step, cut.step) for cut in view.cuts))


def pieces(value: Value, tensor: Tensor) -> list[tuple[Value, Tensor]]:
    """Returns what to store where, so that `tensor` holds `value`. A join or a transpose moves the destination."""
    if value.op == "transpose":
        return pieces(value.args[0], tensor.T)
    if value.op != "join":
        return [(value, tensor)]
    found, start = [], 0
    for piece in value.args:
        ranges = [range(size) for size in piece.shape]
        ranges[value.detail] = range(start, start + piece.shape[value.detail])
        found += pieces(piece, tensor.cut(*ranges))
        start += piece.shape[value.detail]
    return found
