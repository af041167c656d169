"""Turns a network's traced methods into the programs that run: a training step, and the scores of the plain formula."""

import functools
import math
from dataclasses import replace
from typing import Any

from handgrad.compiler.simplify import simplified
from handgrad.errors import HandgradError
from handgrad.model import Layer, Network, Precision, Program, Rewriter, Value, dropout
from handgrad.model.arrays import OPERATORS

# fp16 is accurate from about 1e-5 to 65,504, and dz / B falls below that at large batches. So each row's loss is
# weighted by this constant while gradients pass through fp16, and the 1/B follows in fp32. The value suits errors from
# about 1e-4 to 4,000. For others, `loss_scaling.py` finds further scales.
_FP16_ROW_WEIGHT = 8.0


@functools.lru_cache(256)
def step_for_any_batch(net: Network, is_fp16: bool, as_written: bool = False) -> Program:
    """Returns a program whose outputs are the mean "loss" and each parameter's gradient, and maybe that of "x".

    A layer's, which serves to check and count, has "out" / B in place of the loss, and the gradient of "x".
    NumPy fuses nothing and rounds nothing, so it is quicker on the step `as_written`, which is not simplified.
    """
    if (traced := net.traced.derivation) is None:
        raise HandgradError(f"{net.name} has no forward and backward; write them, or use an autodiff back end")
    batch, values = traced.inputs["x"].shape[0], list(traced.values)

    def scaled(value: Value, factor: Any) -> Value:
        values.append(Value("number", (), (1, 1), factor))
        values.append(Value("*", (value, values[-1]), value.shape))
        return values[-1]

    values.append(total := Value("column_sum", (traced.outputs["loss"],), (1, 1)))
    outputs = {"loss": scaled(total, 1 / batch)}
    if isinstance(net, Layer) and not net.is_loss:
        outputs = {"out": scaled(net.derived_out, 1 / batch)}
    for name in net.differentiable:
        grad = traced.outputs[name]
        outputs[name] = scaled(grad, 1 / (_FP16_ROW_WEIGHT * batch)) if is_fp16 else grad
    step = replace(traced, values=tuple(values), outputs=outputs)
    step = _Lowering(step, net, _FP16_ROW_WEIGHT if is_fp16 else 1 / batch).run()
    return step if as_written else simplified(step)


@functools.lru_cache(256)
def step_program(net: Network, batch: int, precision: Precision, **options: bool) -> Program:
    return step_for_any_batch(net, precision.operand == "fp16", **options).with_sizes({"batch": batch})


def scoring_program(net: Network, batch: int) -> Program:
    """Returns the plain formula with no dropout. Its outputs are each row's "losses", and the network's "out"."""
    predict, loss = net.traced.predict, net.traced.loss
    assert loss is not None
    values = (*loss.inputs.values(), *(v for v in (*predict.values, *loss.values) if v not in loss.inputs.values()))
    both = replace(loss, values=values, outputs={"losses": loss.outputs["loss"], "out": predict.outputs["out"]})
    return simplified(_Lowering(both, net, None).run()).with_sizes({"batch": batch})


def lowered(program: Program) -> Program:
    """Prepares a program from `trace_program` for planning."""
    return simplified(_Lowering(program, None, 1).run())


def with_checked_labels(step: Program, classes: int) -> Program:
    """Returns a step in which a label that names no class makes the loss NaN, and its row of `one_hot` too."""
    y, total = step.inputs["y"], step.outputs["loss"].args[0]
    new: dict[Value, Value] = {}

    def add(op: str, *operands: Any) -> Value:
        args = tuple(a if isinstance(a, Value) else Value("number", (), (1, 1), a) for a in operands)
        made = Value(op, args, max((arg.shape for arg in args), key=math.prod))
        new.update({value: value for value in (*(arg for arg in args if arg not in operands), made)})
        return made

    new[y] = replace(y)
    if_too_large = add("if_positive", add("-", new[y], classes - 1), math.nan, 0)
    stray = add("if_positive", add("negate", new[y]), math.nan, if_too_large)  # 0 for a good label
    for value in (value for value in step.values if value is not y):
        args = [new[arg] for arg in value.args]
        if value is total:
            args[0] = add("+", args[0], stray)
        elif _is_one_hot(value, y):
            args[1] = stray
        new[value] = replace(value, args=tuple(args))
    return step.renewed(new)


def _is_one_hot(value: Value, labels: Value) -> bool:
    """Recognises what `_Lowering._one_hot` makes."""
    if value.op != "if_positive" or value.args[0].op != "abs" or (distance := value.args[0].args[0]).op != "-":
        return False
    return distance.args[0].op == "column_index" and distance.args[1] is labels


class _Lowering(Rewriter):
    """Replaces the composite primitives, and computes what is made of numbers alone. With no `dloss`, it scores."""

    def __init__(self, program: Program, net: Network | None, dloss: Any) -> None:
        super().__init__(program)
        self._shapes, self._dloss = net.matrix_shapes if net else {}, dloss

    def rule(self, value: Value, args: tuple[Value, ...]) -> Value:
        add, op = self._add, value.op
        if args and all(arg.op == "number" for arg in args):
            return self._number(OPERATORS[op](*(arg.detail for arg in args)))
        match op:
            case "input":
                shape = self._shapes.get(value.detail) or (self.old.inputs.get(value.detail) or value).shape
                return self.graph.add(op, (), value.detail, shape)
            case "number" | "dloss":
                return self._number(value.detail if op == "number" else self._dloss)
            case "batch":
                return self._number(self.old.inputs["x"].shape[0])
            case "row" | "reshape":
                return args[0]
            case "dropout" if self._dloss is None:
                return args[0]
            case "dropout":
                site, rate = value.detail
                keep = self.graph.add("dropout_keep", (), (site, dropout.threshold(rate)), value.shape)
                return add("if_positive", keep, add("*", args[0], 1 / (1 - rate)), 0)
            case "one_hot":
                return self._one_hot(args[0], value.detail)
            case "mean_sum" | "mean_squares":
                return add("row_sum", args[0] if op == "mean_sum" else add("*", args[0], args[0]))
            case "cross_entropy":
                shifted = add("-", args[0], add("row_max", args[0]))
                right = add("row_sum", add("*", shifted, self._one_hot(args[1], shifted.shape[1])))
                return add("-", add("log", add("row_sum", add("exp", shifted))), right)
        return super().rule(value, args)

    def _add(self, op: str, *operands: Any) -> Value:
        return self.graph.add(op, tuple(a if isinstance(a, Value) else self._number(a) for a in operands))

    def _number(self, number: Any) -> Value:
        """A small whole number is written without a point in generated code."""
        is_whole = isinstance(number, float) and number.is_integer() and abs(number) < 2**24
        return self.graph.add("number", (), int(number) if is_whole else number)

    def _one_hot(self, labels: Value, classes: Any) -> Value:
        distance = self._add("abs", self._add("-", self.graph.add("column_index", shape=(1, classes)), labels))
        return self._add("if_positive", distance, 0, 1)
