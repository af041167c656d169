"""Finds the work that one kernel can do together, and so with fewer passes over memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from handgrad.model import ELEMENTWISE, MATMULS, SUMS, Program, Value, base, needed, untransposed, walk
from handgrad.model.primitives import ROW_REDUCTIONS

MATMUL_SUM = "matmul_sum"  # a₁ b₁ + a₂ b₂ + …, with the operands in turn as its arguments and the longest K first


def users_of(program: Program) -> dict[Value, list[Value]]:
    """An output counts as a user of itself."""
    users: dict[Value, list[Value]] = defaultdict(list)
    for value in program.values:
        for arg in value.args:
            users[arg].append(value)
    for output in program.outputs.values():
        users[output].append(output)
    return users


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


def with_summed_matmuls(program: Program, can_add: Callable[[Value], bool]) -> Program:
    """Matmuls that are only added up share their accumulators, if the one with the longest K `can_add` others."""
    users = users_of(program)
    new: dict[Value, Value] = {}

    def is_term(value: Value) -> bool:
        is_only_added = [(user.op, user.shape) for user in users[value]] == [("+", value.shape)]
        return is_only_added and users[value] != [value] and value not in program.saved

    def terms_of(total: Value) -> list[Value]:
        return [term for arg in total.args for term in (terms_of(arg) if arg.op == "+" and is_term(arg) else [arg])]

    def made(value: Value) -> Value:
        return new.setdefault(value, value)

    for value in program.values:
        terms = terms_of(value) if value.op == "+" and not is_term(value) else []
        matmuls = [term for term in terms if term.op == "matmul" and len(term.args) == 2 and is_term(term)]
        matmuls.sort(key=lambda matmul: -matmul.args[0].shape[1])
        if len(matmuls) < 2 or not can_add(matmuls[0]):
            new[value] = replace(value, args=tuple(new[arg] for arg in value.args))
            continue
        operands = tuple(new[operand] for matmul in matmuls for operand in matmul.args)
        total = functools.reduce(
            lambda total, term: made(Value("+", (total, new[term]), total.shape)),
            (term for term in terms if term not in matmuls),
            made(Value(MATMUL_SUM, operands, value.shape)),
        )
        new[value], total.name = new.pop(total), value.name
    return program.renewed(new).pruned()


def matrices_of(value: Value) -> set[Value]:
    """Returns the values of its own shape that `value` is an elementwise function of."""
    found = walk([value], lambda each: each.op not in ELEMENTWISE or each.shape != value.shape)
    return {each for each in found if each.op not in ELEMENTWISE and each.shape == value.shape}


def normalising_sums(program: Program) -> list[Value]:
    """Returns the sums along a row that elementwise work applies to the matrix that they came from, as a norm does."""
    users, found = users_of(program), []
    for total in (value for value in program.values if value.op in ROW_REDUCTIONS):
        later, matrices = {total}, matrices_of(total.args[0])
        for value in program.values:
            if value.op in ELEMENTWISE and not later.isdisjoint(value.args):
                later.add(value)
        ends = (value for value in later if any(user is value or user not in later for user in users[value]))
        if any(value.shape == total.args[0].shape and matrices & matrices_of(value) for value in ends):
            found.append(total)
    return found


def softmax_maximum(total: Value) -> Value | None:
    """Returns row_max(z), if `total` is row_sum(exp(z − row_max(z)))."""
    if total.op != "row_sum" or total.args[0].op != "exp" or (shifted := total.args[0].args[0]).op != "-":
        return None
    z, top = shifted.args
    return top if (top.op, top.args) == ("row_max", (z,)) else None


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
    return value.op in MATMULS or value.op in (MATMUL_SUM, "column_sum")
