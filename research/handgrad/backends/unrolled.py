"""Several steps of one program as one call inside JAX. On a GPU they are one CUDA graph, with no gap between them."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import jax.numpy as jnp

from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.inside_jax import for_xla, script_call
from handgrad.compiler.gpu.arena import aligned
from handgrad.compiler.gpu.plan import Buffer, Plan, Slots, Unrolling
from handgrad.model import ITEMSIZES


def unrolled_call(
    engine: CompiledBackend[Any], planned: Plan[Any], steps: int, stacked: Collection[str], dropout_sites: int
) -> Callable[..., dict[str, Any]]:
    """Returns `call(inputs, keys)`, as `script_call` does. It uses up the plan.

    The `stacked` inputs, the keys, and the outputs that overwrite no input have a first axis of `steps`. Every other
    input passes from one step to the next. Each output that is stacked comes as [steps, its elements].
    """
    planned = for_xla(planned)
    slots, inputs = Slots(planned), {name: buffer for name, buffer in planned.inputs.items() if name in stacked}
    outputs = {name: buffer for name, buffer in planned.results.items() if buffer.home in planned.output_homes}

    def pitch(buffer: Buffer) -> int:
        return aligned(buffer.nbytes) // ITEMSIZES[buffer.dtype] if steps > 1 else buffer.elements

    strides = {slots.address(buffer).index: aligned(buffer.nbytes) for buffer in (inputs | outputs).values()}
    unrolling = Unrolling(steps, strides | {slots.key(0).index: 8 * dropout_sites})
    script = engine.build(replace(planned, unrolling=unrolling))["step"].script()
    given, made = ({k: replace(b, elements=steps * pitch(b)) for k, b in ends.items()} for ends in (inputs, outputs))
    stacks = replace(planned, inputs=planned.inputs | given, results=planned.results | made)
    run = script_call(script, stacks, {}, engine.joins_command_buffers)

    def call(arrays: Mapping[str, Any], keys: Any) -> dict[str, Any]:
        padded = {
            name: jnp.pad(arrays[name].reshape(steps, -1), ((0, 0), (0, pitch(buffer) - buffer.elements)))
            for name, buffer in inputs.items()
        }
        results = run({**arrays, **padded}, keys)
        return results | {name: results[name].reshape(steps, -1)[:, : b.elements] for name, b in outputs.items()}

    return call
