"""The optimizers in our own ops, so that an update can be the epilogue of its gradient. They are optax's rules.

g = gradient + decay w                  except in adamw
sgd         w ← w − rate g
momentum    trace ← g + 0.9 trace       w ← w − rate trace
adam        mu ← 0.9 mu + 0.1 g         nu ← 0.999 nu + 0.001 g²
            w ← w − rate (mu / (1 − 0.9ᵗ)) / (√(nu / (1 − 0.999ᵗ)) + 1e-8)      at step t = 1, 2, …
adamw       as adam, less rate decay w
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

from handgrad.model import Cut, Program, Rewriter, Value

MOMENTUM, BETA_1, BETA_2, EPSILON = 0.9, 0.9, 0.999, 1e-8
MOMENTS = {"sgd": (), "momentum": ("trace",), "adam": ("mu", "nu"), "adamw": ("mu", "nu")}  # by optax's names
SCALARS = "step\tscalars"  # the input that holds a row of `step_scalars`. No parameter's name has a tab


@dataclass(frozen=True)
class Optimizer:
    name: str
    weight_decay: float = 0.0


def step_scalars(xp: Any, rate: Any, count: Any) -> Any:
    """Returns a row for each step. `count` is t, as a float32 vector, and `xp` is NumPy or jax.numpy."""
    first, second = (-xp.expm1(count * xp.log1p(beta - 1)) for beta in (BETA_1, BETA_2))  # 1 − βᵗ
    rate = xp.broadcast_to(rate, count.shape)
    return xp.stack([rate, rate / first, 1 / xp.sqrt(second), xp.zeros_like(count)], 1).astype(xp.float32)


def state_name(kind: str, parameter: str, operand: str) -> str:
    """`kind` is a moment, or "weights" for those in fp32. The parameter's own name is that of what the step reads."""
    return parameter if (kind, operand) == ("weights", "fp32") else f"{kind}\t{parameter}"


def with_update(step: Program, optimizer: Optimizer, operand: str) -> Program:
    """Turns a step's gradients into updates in place. The outputs are the loss, and then the new state.

    After the step's own inputs come SCALARS, and each parameter's fp32 weights and moments, by `state_name`.
    """
    return _Updater(step, optimizer, operand).program()


class _Updater:
    def __init__(self, step: Program, optimizer: Optimizer, operand: str) -> None:
        rewriter = Rewriter(step)
        self._step, self._graph = rewriter.run(), rewriter.graph
        self._optimizer, self._operand = optimizer, operand
        self._inputs: dict[str, Value] = {}
        scalars = self._input(SCALARS, (1, 4))
        self._rate, self._corrected_rate, self._root_correction = (
            self._graph.add("slice", (scalars,), (None, Cut(place, 1))) for place in range(3)
        )

    def program(self) -> Program:
        step = self._step
        parameters = [name for name in step.outputs if name != "loss"]
        state = {name: new for parameter in parameters for name, new in self._new_state(parameter).items()}
        return replace(
            step,
            values=tuple(self._graph.values),
            inputs=step.inputs | self._inputs,
            outputs={"loss": step.outputs["loss"], **state},
            dtypes={**step.dtypes, **dict.fromkeys(self._inputs, "fp32")},
            output_dtypes={name: self._operand for name in state if name in step.inputs},
            aliases={name: name for name in state},
        ).pruned()

    def _input(self, name: str, shape: Any) -> Value:
        return self._step.inputs.get(name) or self._inputs.setdefault(name, self._graph.add("input", (), name, shape))

    def _op(self, op: str, *operands: Value | float) -> Value:
        number = functools.partial(self._graph.add, "number", ())
        return self._graph.add(op, tuple(a if isinstance(a, Value) else number(a) for a in operands))

    def _new_state(self, parameter: str) -> dict[str, Value]:
        op, rule, decay = self._op, self._optimizer.name, self._optimizer.weight_decay
        grad, shape = self._gradient(parameter), self._step.inputs[parameter].shape
        kinds = ("weights", *MOMENTS[rule])
        weights, *moments = (self._input(state_name(kind, parameter, self._operand), shape) for kind in kinds)
        if decay and rule != "adamw":
            grad = op("+", grad, op("*", weights, decay))
        if rule in ("sgd", "momentum"):
            new = [op("+", grad, op("*", trace, MOMENTUM)) for trace in moments]
            change = op("*", new[0] if new else grad, self._rate)
        else:
            terms = zip(moments, (grad, op("*", grad, grad)), (BETA_1, BETA_2), strict=True)
            mu, nu = new = [op("+", op("*", old, beta), op("*", term, 1 - beta)) for old, term, beta in terms]
            root = op("+", op("*", op("sqrt", nu), self._root_correction), EPSILON)
            change = op("/", op("*", mu, self._corrected_rate), root)
        if decay and rule == "adamw":
            change = op("+", change, op("*", weights, op("*", self._rate, decay)))
        updated = op("-", weights, change)
        names = [old.detail for old in (*moments, weights)]
        return dict(zip([*names, parameter], [*new, updated, updated], strict=True))

    def _gradient(self, parameter: str) -> Value:
        """(a b)ᵀ is taken as bᵀ aᵀ, since an epilogue works on the matmul's own layout."""
        grad = self._step.outputs[parameter]
        if grad.op == "transpose" and grad.args[0].op == "matmul":
            return self._graph.add("matmul", tuple(map(self._graph.transposed, grad.args[0].args[::-1])))
        return grad
