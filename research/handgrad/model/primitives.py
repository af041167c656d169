"""The table of primitives. A new elementwise function is one row of `FUNCTIONS`, and every back end then has it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

Shape: TypeAlias = tuple[Any, Any]  # rows and columns, each a number or a Symbol
SCALAR: Any = ()  # the shape of a whole batch's loss
ShapeRule = Callable[[Sequence[Shape], Any], Any]  # of the operands' shapes and the detail; None refuses them


def matrix_shape(shape: Sequence[Any]) -> Shape:
    """A vector is one row."""
    return (1, shape[0]) if len(shape) == 1 else (shape[0], shape[1])


def _broadcast(shapes: Sequence[Shape], _: Any) -> Any:
    if SCALAR in shapes:
        return SCALAR
    sizes = [{shape[axis] for shape in shapes} - {1} or {1} for axis in (0, 1)]
    return None if any(len(choices) > 1 for choices in sizes) else tuple(choices.pop() for choices in sizes)


def joined_shape(shapes: Sequence[Shape], axis: int) -> Any:
    along, across = sum(shape[axis] for shape in shapes), shapes[0][1 - axis]
    if any(shape[1 - axis] != across for shape in shapes):
        return None
    return (across, along) if axis else (along, across)


def _sliced(shapes: Sequence[Shape], cuts: Any) -> Any:
    return tuple(cut.length if cut else size for cut, size in zip(cuts, shapes[0], strict=True))


def _matmul(shapes: Sequence[Shape], _: Any) -> Any:
    return (shapes[0][0], shapes[1][1]) if shapes[0][1] == shapes[1][0] else None


def _group_dot(shapes: Sequence[Shape], _: Any) -> Any:
    (rows, columns), (weight_rows, size) = shapes
    return (rows, columns // size) if columns % size == 0 and weight_rows in (1, columns // size) else None


def _group_outer(shapes: Sequence[Shape], _: Any) -> Any:
    (rows, columns), (other_rows, groups) = shapes
    return (groups, columns // groups) if columns % groups == 0 and rows == other_rows else None


@dataclass(frozen=True)
class Primitive:
    """With no shape rule, the caller gives the shape. The kinds are listed below the table."""

    kind: str
    shape: ShapeRule | None = None
    latex: str = ""  # #1 and #2 are its operands, and #d is its detail; report/derivation/notation.py has the operators


@dataclass(frozen=True)
class Function:
    """An elementwise function of one matrix, as an expression in each language. `{0}` is its argument."""

    name: str
    numpy: str
    jax: str
    torch: str
    triton: str  # may call the functions of handgrad_kernels.device
    c: str  # standard C++, for a float or a double
    latex: str = ""  # #1 is its argument; without it, the function is written as name(#1)
    cuda: str = ""  # a faster form than `c` on the GPU
    is_vectorized: bool = False  # whether cpu/functions.hpp has a faster form than `c` on each lane
    is_piecewise_linear: bool = False  # then f(c z) = c f(z) for c > 0, and its slope jumps at 0


# fmt: off
FUNCTIONS = {row.name: row for row in (
    Function("exp", "np.exp({0})", "jnp.exp({0})", "torch.exp({0})", "tl.exp({0})", "std::exp({0})",
             cuda="__expf({0})", is_vectorized=True),
    Function("log", "np.log({0})", "jnp.log({0})", "torch.log({0})", "tl.log({0})", "std::log({0})",
             latex=r"\ln(#1)"),
    Function("abs", "np.abs({0})", "jnp.abs({0})", "torch.abs({0})", "tl.abs({0})", "std::fabs({0})",
             latex=r"\vert #1\vert ", is_vectorized=True, is_piecewise_linear=True),
    Function("relu", "np.maximum({0}, 0)", "jax.nn.relu({0})", "torch.relu({0})", "tl.where(-{0} > 0, 0.0, {0})",
             "-{0} > 0 ? 0 : {0}",  # this way round, NaN stays NaN
             is_vectorized=True, is_piecewise_linear=True),
    Function("sigmoid", "1 / (1 + np.exp(-{0}))", "jax.nn.sigmoid({0})", "torch.sigmoid({0})", "sigmoid({0})",
             "1 / (1 + std::exp(-{0}))", latex=r"\sigma(#1)",
             cuda="__fdividef(1.0f, 1.0f + __expf(-{0}))", is_vectorized=True),
    Function("tanh", "np.tanh({0})", "jnp.tanh({0})", "torch.tanh({0})", "tanh({0})", "std::tanh({0})",
             is_vectorized=True),
    Function("sqrt", "np.sqrt({0})", "jnp.sqrt({0})", "torch.sqrt({0})", "tl.sqrt({0})", "std::sqrt({0})",
             latex=r"\sqrt{#1}", is_vectorized=True),
    Function("rsqrt", "1 / np.sqrt({0})", "jax.lax.rsqrt({0})", "torch.rsqrt({0})", "tl.rsqrt({0})",
             "1 / std::sqrt({0})",
             latex=r"\dfrac{1}{\sqrt{#1}}", is_vectorized=True),
    Function("sin", "np.sin({0})", "jnp.sin({0})", "torch.sin({0})", "tl.sin({0})", "std::sin({0})"),
    Function("cos", "np.cos({0})", "jnp.cos({0})", "torch.cos({0})", "tl.cos({0})", "std::cos({0})"),
    Function("erf", "np.vectorize(math.erf, [{0}.dtype])({0})", "jax.lax.erf({0})", "torch.erf({0})", "tl.erf({0})",
             "std::erf({0})"),
)}
# fmt: on

PRIMITIVES = {
    **dict.fromkeys((*"+-*/", "negate", "if_positive"), Primitive("arithmetic", _broadcast)),
    **{name: Primitive("arithmetic", _broadcast, row.latex) for name, row in FUNCTIONS.items()},
    "input": Primitive("input"),  # the detail is its name
    "number": Primitive("generated", lambda *_: (1, 1)),
    "column_index": Primitive("generated", latex="j"),
    "dropout_keep": Primitive("generated", latex=r"\mathrm{mask}_{#d}"),  # the detail is (site, threshold)
    "transpose": Primitive("view", lambda shapes, _: shapes[0][::-1]),
    "slice": Primitive("view", _sliced),  # the detail is a Cut for each axis, or None for all of it
    "shift": Primitive("move", latex=r"\mathrm{shift}_{#d}(#1)"),
    "roll": Primitive("move", latex=r"\mathrm{roll}_{#d}(#1)"),
    "join": Primitive("join", joined_shape),
    "row_sum": Primitive("sum", lambda shapes, _: (shapes[0][0], 1), r"\sum_{j} #1"),
    "row_max": Primitive("sum", lambda shapes, _: (shapes[0][0], 1), r"\max_{j} #1"),
    "column_sum": Primitive("sum", lambda shapes, _: (1, shapes[0][1]), r"\sum_{i} #1"),
    # Σ a², for loss scaling. The detail is (limit, weight): a square above the limit counts that many times.
    # A kernel may test the sum of some neighbours' squares instead, which leaves one instruction for each element.
    "square_sum": Primitive("sum", lambda *_: (1, 1)),
    "matmul": Primitive("matmul", _matmul),
    "group_dot": Primitive("matmul", _group_dot, r"\mathrm{groupdot}(#1, #2)"),
    "group_outer": Primitive("matmul", _group_outer, r"\mathrm{groupouter}(#1, #2)"),
    # The compiler replaces these by those above.
    "row": Primitive("composite", lambda shapes, _: shapes[0]),  # a vector of parameters, as one row
    "reshape": Primitive("composite"),
    "dropout": Primitive("composite", _broadcast, r"\mathrm{drop}_{#d}(#1)"),  # the detail is (site, rate)
    "one_hot": Primitive("composite", lambda shapes, classes: (shapes[0][0], classes), r"\mathrm{onehot}(#1)"),
    "batch": Primitive("composite", lambda *_: (1, 1), "B"),
    "dloss": Primitive("composite", lambda *_: (1, 1), r"\frac{1}{B}"),
    "mean_sum": Primitive("composite", lambda *_: SCALAR, r"\frac{1}{B} \sum_{i,j} #1"),
    "mean_squares": Primitive("composite", lambda *_: SCALAR, r"\frac{1}{B} \Vert #1\Vert ^{2}"),
    "cross_entropy": Primitive("composite", lambda *_: SCALAR, r"\mathrm{CE}(#1, #2)"),
}


def _of_kind(kind: str) -> frozenset[str]:
    return frozenset(name for name, row in PRIMITIVES.items() if row.kind == kind)


ARITHMETIC = _of_kind("arithmetic")
ELEMENTWISE = ARITHMETIC | _of_kind("generated")  # each element follows from those at its place, or from that place
VIEWS = _of_kind("view")  # the same memory, under other strides
MOVES = _of_kind("move")  # the same memory, under a map of rows that strides cannot express
SUMS = _of_kind("sum")
ROW_REDUCTIONS = SUMS - {"column_sum", "square_sum"}
MATMULS = _of_kind("matmul")
