"""Finds where one read of x can serve twice."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from handgrad.model import ELEMENTWISE, MATMULS, SUMS, Program, Value, base, needed, untransposed, walk


def with_paired_matmuls(program: Program) -> Program:
    """Two matmuls of one shape whose left operands come from the same matrix are made side by side, by one kernel.

    Each of a pair has the operands of both as its arguments, and its place in the pair as its detail.
    """
    new: dict[Value, Value] = {}

    def copy(value: Value, args: Iterable[Value], detail: object) -> None:
        new[value] = replace(value, args=tuple(new[arg] for arg in args), detail=detail)

    for values in (program.forward, program.backward):
        for first in (value for value in values if value not in new):
            if first.op != "matmul" or not (found := _partner(first, [v for v in values if v not in new])):
                copy(first, first.args, first.detail)
                continue
            *operands, second = found
            for value in operands:
                copy(value, value.args, value.detail)
            for place, matmul in enumerate((first, second)):
                copy(matmul, (*first.args, *second.args), place)
    return program.renewed(new)


def _partner(first: Value, later: list[Value]) -> list[Value]:
    """Returns the elementwise values that a partner of `first` still needs, and then that partner, if there is one."""

    def form(matmul: Value) -> object:
        left, rows = matmul.args[0], untransposed(matmul.args[0])
        return matmul.shape, left.shape, left is rows, {base(leaf) for leaf in formula_leaves(rows) or [rows]}

    for second in later:
        if second is not first and second.op == "matmul" and form(second) == form(first):
            wanted = needed(later, [second])
            if not any(value.op in MATMULS | SUMS for value in wanted[:-1]):
                return wanted
    return []


def formula_leaves(value: Value) -> list[Value]:
    """Returns what `value` is an elementwise function of, if that is views of inputs and single rows or columns."""

    def is_leaf(node: Value) -> bool:
        return node.op != "number" and (node.op not in ELEMENTWISE or node.shape != value.shape)

    found = list(filter(is_leaf, walk([value], is_leaf)))
    matrices = [leaf for leaf in found if leaf.shape == value.shape]
    return found if matrices and min(value.shape) > 1 and all(base(m).op == "input" for m in matrices) else []


def host_matmul(total: Value, calls: Sequence[Value]) -> Value | None:
    """Returns a later matmul that could run now, and whose K runs over what `total` sums a function of."""
    later, leaves = calls[calls.index(total) :], formula_leaves(total.args[0])
    for matmul in later:
        if matmul.op == "matmul" and len(matmul.args) == 2 and not any(base(a) in later for a in matmul.args):
            left = matmul.args[0]
            along = "column_sum" if left.op == "transpose" else "row_sum"
            if total.op == along and untransposed(left) in leaves and untransposed(left).shape == total.args[0].shape:
                return matmul
    return None


def has_row_gradient(matmul: Value, backward: Iterable[Value]) -> bool:
    """For `matmul` = x w, whether backward takes xᵀ dz of a dz that follows from it one row at a time."""
    gradients = (later.args for later in backward if later.op == "matmul" and len(later.args) == 2)
    return len(matmul.args) == 2 and any(
        (left.op, left.args) == ("transpose", matmul.args[:1])
        and dz.shape == matmul.shape
        and list(filter(_is_matmul_or_total, walk([dz], _is_matmul_or_total))) == [matmul]
        for left, dz in gradients
    )


def _is_matmul_or_total(value: Value) -> bool:
    return value.op in MATMULS or value.op == "column_sum"
