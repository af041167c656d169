"""A back end's matmul alone, as a function that JAX can trace."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from handgrad.backends.base import Backend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.jax_common import matmul
from handgrad.backends.xla_call import as_jax_function
from handgrad.compiler.offload.lone_matmul import Factor, matmul_program

Operand = tuple[Any, bool]  # a matrix in the type of operands, and whether to transpose it
Multiply = Callable[[Operand, Operand], Any]


def multiplier(engine: Backend) -> Multiply:
    """Its results are fp32."""

    def by_xla(*operands: Operand) -> Any:
        a, b = (matrix.T if is_transposed else matrix for matrix, is_transposed in operands)
        return matmul(a, b, engine.precision, engine.device, jnp.float32)

    @functools.cache
    def built(left: Factor, right: Factor) -> Callable[[Any, Any], Any]:
        assert isinstance(engine, CompiledBackend)
        program = matmul_program(left, right)
        planned, script = engine.script_of(engine.plan_program(program), "step")
        call = as_jax_function(script, planned.arena_bytes, planned.results_bytes)
        start, (rows, columns) = planned.results["out"].offset // 4, program.outputs["out"].shape
        return lambda a, b: call(a, b)[start : start + rows * columns].reshape(rows, columns)

    def by_kernels(*operands: Operand) -> Any:
        call = built(*(Factor(matrix.shape, is_transposed) for matrix, is_transposed in operands))
        return call(*(matrix for matrix, _ in operands))

    return by_kernels if isinstance(engine, CompiledBackend) else by_xla
