"""Questions about a recording's shape, which tell the planner where one read of x can serve twice."""

from collections.abc import Iterable, Sequence

from handgrad.model.recorder import ELEMENTWISE, VIEWS, Value


def base(value: Value) -> Value:
    """What `value` is a view of, or itself."""
    return base(value.args[0]) if value.op in VIEWS else value


def untransposed(value: Value) -> Value:
    return value.args[0] if value.op == "transpose" else value


def siblings(matmul: Value) -> list[Value]:
    """The matmuls that one call of `ops.matmuls` made."""
    return [v for v in matmul.recorder.calls.values() if v.op == matmul.op and v.args == matmul.args]


def formula_leaves(value: Value) -> list[Value]:
    """What `value` is an elementwise function of: views of inputs, and single rows or columns. Empty if it is not."""
    found, seen, waiting = [], set(), [value]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if node.op == "number" or (node.op in ELEMENTWISE and node.shape == value.shape):
                waiting += node.args[::-1]
            else:
                found.append(node)
    matrices = [leaf for leaf in found if leaf.shape == value.shape]
    return found if matrices and min(value.shape) > 1 and all(base(m).op == "input" for m in matrices) else []


def host_matmul(total: Value, calls: Sequence[Value]) -> Value | None:
    """A later matmul that walks the matrix which `total` sums a function of, along the same axis, and could be now."""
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
    return len(matmul.args) == 2 and any(
        len(later.args) == 2
        and later.args[0].op == "transpose"
        and later.args[0].args[0] is matmul.args[0]
        and later.args[1].shape == matmul.shape
        and _mixers(later.args[1]) == {matmul}
        for later in backward
        if later.op == "matmul"
    )


def _mixers(value: Value) -> set[Value]:
    """The nearest values before `value` that are matmuls, or sums over the batch."""
    found, seen, waiting = set(), set(), [value]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if node.op in ("matmul", "group_dot", "group_outer", "column_sum"):
                found.add(node)
            else:
                waiting += node.args
    return found
