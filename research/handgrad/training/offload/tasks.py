"""A pass as one XLA program, which is called for a few blocks at a time. It compiles for each list of their widths."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from handgrad.backends import Backend
from handgrad.backends.inside_jax import Multiply
from handgrad.backends.jax import JaxOps
from handgrad.compiler.offload.passes import Pass, Passes
from handgrad.compiler.offload.windows import OUTPUTS, SUMMED, Axis, Window, factor_windows, operand_axes
from handgrad.model import DTYPES, base, step_detail
from handgrad.training.mesh import SAME_BITS

# The arrays have new addresses at every call, so a CUDA graph would have to be updated each time, which is slower.
_OPTIONS = SAME_BITS | {"xla_gpu_enable_command_buffer": ""}


def pass_program(
    engine: Backend, multiply: Multiply, program: Passes, own: Pass, weight: float
) -> Callable[..., tuple[list[Any], Any]]:
    """Returns a function from (widths, checks, start, reads, targets, loss, dropout keys) to (targets, loss).

    Each read and each target is a list, with an entry for each block or one that they share. A read's entry lists the
    arrays that are needed side by side. A target's is None until something has been written to it.
    Totals and the loss gain `weight` times the mean over the rows. With `checks`, a total that is not finite makes the
    loss NaN. Without, and with a weight of 1, nothing else reads or scales a matmul, so cuBLAS adds it in place.
    """
    operand = DTYPES[engine.precision.operand]
    rounded_first = _summed_factors(own) if operand != DTYPES["fp32"] else set()
    rounded_first = {window for window in rounded_first if base(window[0]) not in program.rescaled}

    def run(widths: tuple[int, ...], checks: bool, start: Any, reads: Any, targets: Any, loss: Any, keys: Any) -> Any:
        def of_block(lists: list[list[Any]], k: int) -> list[Any]:
            return [entries[k % len(entries)] for entries in lists]

        def replace(lists: list[list[Any]], k: int, values: list[Any]) -> None:
            for entries, value in zip(lists, values, strict=True):
                entries[k % len(entries)] = value

        for k, width in enumerate(widths):
            first = start + k * program.columns
            after, loss = on_block(width, checks, first, of_block(reads, k), of_block(targets, k), loss, keys)
            if k + 1 < len(widths):  # or XLA might hold the temporaries of several blocks at once
                after, loss, keys, later = jax.lax.optimization_barrier((after, loss, keys, of_block(reads, k + 1)))
                replace(reads, k + 1, later)
            replace(targets, k, after)
        return targets, loss

    def on_block(width: int, checks: bool, start: Any, reads: Any, targets: Any, loss: Any, keys: Any) -> Any:
        ops, found = JaxOps(engine.precision, engine.device, keys), dict[Window, Any]()

        def window(whole: Any, axis: Axis) -> Any:
            return whole if axis is None else jax.lax.dynamic_slice_in_dim(whole, start, width, axis)

        def placed(whole: Any, part: Any, axis: int) -> Any:
            return jax.lax.dynamic_update_slice_in_dim(whole, part, start, axis)

        for (value, axis), blocks in zip(own.reads, reads, strict=True):
            read = jnp.concatenate(blocks, 1)
            found[value, axis] = window(read, None if program.is_block(value, axis) else axis).astype(jnp.float32)
        for value, axis in own.body:
            if (axes := operand_axes(value, axis)) is None:
                found[value, axis] = window(found[value, None], axis)
            elif value.op == "matmul":
                factors = factor_windows(value, axis)
                scales = {w: _scale_for_fp16(found[w]) for w, _ in factors if base(w[0]) in program.rescaled}
                held = {w: found[w] * scales[w] if w in scales else found[w] for w, _ in factors}
                result = multiply(*((held[w].astype(operand), flips) for w, flips in factors))
                divisors = (scales[w] for w, _ in factors if w in scales)
                found[value, axis] = functools.reduce(jnp.divide, divisors, result)
            else:
                args = [found[w] for w in zip(value.args, axes, strict=True)]
                found[value, axis] = args[0] if value.op in OUTPUTS else ops.apply(value.op, args, step_detail(value))
            if (value, axis) in rounded_first:
                rounded = jax.lax.optimization_barrier(found[value, axis].astype(operand))
                found[value, axis] = rounded.astype(jnp.float32)

        written = []
        for (value, axis), before in zip(own.targets, targets, strict=True):
            part = found[value, axis].astype(operand if value in program.narrow else jnp.float32)
            if value.op == "total" and value.detail == "loss":
                loss, part = loss + weight * part.reshape(()), None
            elif value.op == "total":
                within = None if program.is_block(value, axis) else axis
                part = weight * part + window(before, within)
                loss = jnp.where(jnp.isfinite(part.sum()), loss, jnp.nan) if checks else loss
                part = part if within is None else placed(before, part, within)
            elif axis == SUMMED:
                part = jnp.maximum(before, part) if value.op == "row_max" else before + part
            elif axis is not None:
                part = placed(before, part, axis)
            written.append(part)
        return written, loss

    return jax.jit(run, static_argnums=(0, 1), donate_argnums=4, compiler_options=_OPTIONS)


def _scale_for_fp16(matrix: Any) -> Any:
    """Returns the power of two that brings the largest value just under 2¹⁵. A task cannot be tried again."""
    _, exponent = jnp.frexp(jnp.abs(matrix).max())
    return jnp.ldexp(jnp.float32(1), jnp.minimum(15 - exponent, 120))


def _summed_factors(own: Pass) -> set[Window]:
    """The matmul operands that are also summed over rows. XLA stores them in fp32 too, unless the sum rounds them."""
    factors, summed = set[Window](), set[Window]()
    for value, axis in own.body:
        if (axes := operand_axes(value, axis)) and value.op == "matmul":
            factors.update(window for window, _ in factor_windows(value, axis))
        elif axes and value.op == "column_sum":
            summed.update(zip(value.args, axes, strict=True))
    return factors & summed
