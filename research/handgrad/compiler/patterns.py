"""Questions about a recording's shape, which tell the planner where one read of x can serve twice."""

from collections.abc import Iterable, Sequence

from handgrad.model.recorder import ELEMENTWISE, VIEWS, Value


def base(value: Value) -> Value:
    """What `value` is a view of, or itself."""
    return base(value.args[0]) if value.op in VIEWS else value


def untransposed(value: Value) -> Value:
    return value.args[0] if value.op == "transpose" else value


def siblings(product: Value) -> list[Value]:
    """The products that one call of `ops.products` made."""
    return [v for v in product.recorder.calls.values() if v.op == product.op and v.args == product.args]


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


def host_product(total: Value, calls: Sequence[Value]) -> Value | None:
    """A later product that walks the matrix which `total` sums a function of, along the same axis, and could be now."""
    later, leaves = calls[calls.index(total) :], formula_leaves(total.args[0])
    for product in later:
        if product.op == "product" and len(product.args) == 2 and not any(base(a) in later for a in product.args):
            left = product.args[0]
            along = "column_sum" if left.op == "transpose" else "row_sum"
            if total.op == along and untransposed(left) in leaves and untransposed(left).shape == total.args[0].shape:
                return product
    return None


def has_row_gradient(product: Value, backward: Iterable[Value]) -> bool:
    """For `product` = x w, whether backward takes xᵀ dz of a dz that follows from it one row at a time."""
    return len(product.args) == 2 and any(
        len(later.args) == 2
        and later.args[0].op == "transpose"
        and later.args[0].args[0] is product.args[0]
        and later.args[1].shape == product.shape
        and _mixers(later.args[1]) == {product}
        for later in backward
        if later.op == "product"
    )


def _mixers(value: Value) -> set[Value]:
    """The nearest values before `value` that are products, or sums over the batch."""
    found, seen, waiting = set(), set(), [value]
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            if node.op in ("product", "group_dot", "group_outer", "column_sum"):
                found.add(node)
            else:
                waiting += node.args
    return found
