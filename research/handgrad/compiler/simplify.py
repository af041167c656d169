"""Rewrites a program so that its speed does not depend on how it is spelt.

1. Dead code is dropped, and common subexpressions are merged, as by every Rewriter.
2. A matmul with M = 1, N = 1 or K = 1 becomes a multiplication and a sum, which can join an epilogue. If its left
   operand is a join, each piece gets its own, so that the join is never stored.
3. A slice of such an outer product is the product of the slices.
4. Two sums along the same axis that are only added become one sum.
5. `z ** 0.5` and `z ** -0.5`, which are traced as exp and log, become sqrt and rsqrt.

The GPU's planner also pairs the matmuls that share an operand.
"""

import functools
from collections import Counter
from collections.abc import Iterable

from handgrad.model import Cut, Program, Rewriter, Value, untransposed

_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}


def simplified(program: Program) -> Program:
    return _Simplifier(program).run()


class _Simplifier(Rewriter):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._uses = Counter([*self.old.outputs.values(), *(arg for value in self.old.values for arg in value.args)])

    def rule(self, value: Value, args: tuple[Value, ...]) -> Value:
        if value.op == "matmul" and 1 in (*value.shape, args[0].shape[1]):
            return self._thin_matmul(*args)
        if value.op == "+" and all(self._uses[arg] == self._uses[untransposed(arg)] == 1 for arg in value.args):
            return self._added(*args)
        if value.op == "slice" and args[0].op == "*" and all(arg.shape != args[0].shape for arg in args[0].args):
            return self.graph.add("*", tuple(self._sliced(factor, value.detail) for factor in args[0].args))
        if value.op == "exp" and args[0].op == "*":
            exponent, logarithm = args[0].args
            if (exponent.op, logarithm.op) == ("number", "log") and exponent.detail in _ROOTS:
                return self.graph.add(_ROOTS[exponent.detail], logarithm.args)
        return super().rule(value, args)

    def stands_for(self, saved: Value) -> Iterable[Value]:
        new = self.new[saved]
        return [new, *new.args] if new.op == "join" else [new]

    def _thin_matmul(self, a: Value, b: Value) -> Value:
        add, transposed = self.graph.add, self.graph.transposed
        if a.shape[1] == 1:
            return add("*", (a, b))
        if b.shape[1] != 1:
            return transposed(self._thin_matmul(transposed(b), transposed(a)))
        if (joined := untransposed(a)).op != "join" or joined.detail != 1:
            if a.op == "transpose":
                return transposed(add("column_sum", (add("*", (a.args[0], b)),)))
            return add("row_sum", (add("*", (a, transposed(b))),))
        if a.op == "transpose":
            return add("join", tuple(self._thin_matmul(transposed(piece), b) for piece in joined.args), 0)
        terms, first = [], 0
        for piece in joined.args:
            terms.append(self._thin_matmul(piece, self._sliced(b, (Cut(first, piece.shape[1]), None))))
            first += piece.shape[1]
        return functools.reduce(self._added, terms)

    def _added(self, a: Value, b: Value) -> Value:
        if a.op == b.op == "transpose" and a.args[0].op == b.args[0].op == "column_sum":
            return self.graph.transposed(self._added(a.args[0], b.args[0]))
        if a.op == b.op and a.op in ("row_sum", "column_sum"):
            (left,), (right,) = a.args, b.args
            if left.shape == right.shape or (a.op == "row_sum" and right.shape == (1, left.shape[1])):
                return self.graph.add(a.op, (self.graph.add("+", (left, right)),))
        return self.graph.add("+", (a, b))

    def _sliced(self, value: Value, cuts: tuple[Cut | None, ...]) -> Value:
        """An axis that broadcasts stays whole."""
        if value.op == "transpose":
            return self.graph.transposed(self._sliced(value.args[0], cuts[::-1]))
        kept = tuple(None if size == 1 else cut for cut, size in zip(cuts, value.shape, strict=True))
        return self.graph.add("slice", (value,), kept)
