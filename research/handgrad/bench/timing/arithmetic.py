"""The arithmetic of a step by autodiff, which follows the formula as written. It counts as `compiler.cost` does."""

import math
from typing import Any

import jax
import jax.extend
import numpy as np

from handgrad.backends.baselines.jax_autodiff import JaxFormulaOps
from handgrad.model import PRECISIONS, Network

_ELEMENTWISE = {
    *("add", "add_any", "sub", "mul", "div", "neg", "square", "integer_pow"),
    *("max", "select_n", "abs", "exp", "log", "tanh", "logistic"),
}


def _count(jaxpr: Any) -> int:
    flops = 0
    for equation in jaxpr.eqns:
        name, result = equation.primitive.name, equation.outvars[0].aval
        flops += sum(map(_count, jax.extend.core.jaxprs_in_params(equation.params)))
        if name == "dot_general":
            summed_axes = equation.params["dimension_numbers"][0][0]
            flops += 2 * result.size * math.prod(equation.invars[0].aval.shape[axis] for axis in summed_axes)
        elif name in ("reduce_sum", "reduce_max"):
            flops += equation.invars[0].aval.size
        elif name in _ELEMENTWISE and result.dtype == np.float32:
            flops += result.size
    return flops


def autodiff_flops(net: Network, batch: int) -> int:
    def floats(*shape: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, np.float32)

    plain = JaxFormulaOps(PRECISIONS["fp32"], "cpu", np.zeros((net.dropout_sites, 2), np.uint32))
    y = jax.ShapeDtypeStruct((batch,), np.int32) if net.target == "labels" else floats(batch, net.outputs)
    inputs = {name: floats(*shape) for name, shape in net.shapes.items()} | {"x": floats(batch, net.n)}

    def loss(varied: Any, inputs: Any, y: Any) -> Any:
        return net.run_loss(plain, given := inputs | varied, given["x"], y)

    varied = {name: inputs[name] for name in net.differentiable}
    return _count(jax.make_jaxpr(jax.value_and_grad(loss))(varied, inputs, y).jaxpr)
