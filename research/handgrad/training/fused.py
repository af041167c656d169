"""Steps whose update runs in the back end's own kernels, in the epilogues of the gradients.

XLA gathers, standardises and casts the rows of several steps at once, and one call of the back end takes those steps.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, GetAttrKey

from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.inside_jax import plan_call
from handgrad.backends.unrolled import unrolled_call
from handgrad.compiler.optimizers import SCALARS, Optimizer, state_name, step_scalars
from handgrad.model import DTYPES
from handgrad.training.feed import Chunk
from handgrad.training.scaling import Scaling
from handgrad.training.update import Rate, State, batch_of, dropout_keys, scan_steps
from handgrad.vram.feeding import unrolled_steps


def copies_of(params: dict[str, Any], operand: str) -> dict[str, Any]:
    """The 16-bit copies of the weights, which each update then keeps current."""
    return {name: weights.astype(DTYPES[operand]) for name, weights in params.items() if operand != "fp32"}


def _input_name(path: tuple[Any, ...], operand: str) -> str:
    """The program's name for a leaf of a `State`. Adam's count has no input, and keeps the name of its field."""
    field = [key.name for key in path if isinstance(key, GetAttrKey)][-1]
    if not isinstance(path[-1], DictKey):
        return f"\t{field}"
    parameter = str(path[-1].key)
    return parameter if field == "copies" else state_name("weights" if field == "params" else field, parameter, operand)


def _batch_of(engine: CompiledBackend[Any], scaling: Scaling, chunk: Chunk, places: Any) -> tuple[Any, Any]:
    """Works like `batch_of`. A back end that can gather the rows of x does so, on the threads that then read them."""
    (x, y), picks = batch_of(engine.net, scaling, chunk, places), chunk.picks[places].ravel()
    dtype = {1: "u8", 2: "fp16", 4: "fp32"}[chunk.x.dtype.itemsize]
    if planned := engine.plan_gather(chunk.x.shape, dtype, len(picks)):
        vectors = {"fill": scaling.x_fill, "shift": scaling.x_shift, "factor": 1 / scaling.x_scale}
        x = plan_call(engine, planned, {"x": x.shape})({"data": chunk.x, "picks": picks, **vectors})["x"]
    return x, y


def fused_program(
    engine: CompiledBackend[Any], optimizer: Optimizer, rate_at: Rate, seed: int, is_sharded: bool = False
) -> Callable[..., Any]:
    """Works like `update.steps_program`, on one device."""
    net, operand = engine.net, engine.precision.operand

    @functools.cache
    def built(batch: int, steps: int) -> Callable[..., dict[str, Any]]:
        planned = engine.plan_update(batch, optimizer)
        return unrolled_call(engine, planned, steps, ("x", "y", SCALARS), net.dropout_sites)

    def take_steps(state: State, scaling: Scaling, chunk: Chunk, first: Any, factor: Any) -> Any:
        def several(state: State, places: Any) -> tuple[State, Any]:
            held = {_input_name(path, operand): leaf for path, leaf in jax.tree.leaves_with_path(state)}
            steps, count = len(places), held.get("\tcount", 0)
            x, y = _batch_of(engine, scaling, chunk, places)
            counts = (count + 1 + jnp.arange(steps)).astype(jnp.float32)
            scalars = step_scalars(jnp, rate_at(first + places, factor), counts)
            keys = jax.vmap(lambda step: dropout_keys(net, seed, step, 0))(first + places)
            new = built(chunk.picks.shape[1], steps)(held | {"x": x, "y": y, SCALARS: scalars}, keys)
            new["\tcount"] = count + steps
            return jax.tree.map_with_path(lambda path, _: new[_input_name(path, operand)], state), new["loss"][:, 0]

        steps, batch = chunk.picks.shape
        at_once = unrolled_steps(net, batch, steps) if engine.unrolls else 1
        return *scan_steps(several, state, steps, at_once), first + steps

    return take_steps
