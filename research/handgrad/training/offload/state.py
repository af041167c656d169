"""The weights and the optimizer's state in blocks of columns, and whole again for a checkpoint.

Matmuls read a 16-bit copy of the weights. A bf16 copy is the upper half of each fp32 word, rounded. So only the lower
half is kept with it, and the two give back every bit. That spares two bytes a weight on the GPU, or on the bus at every
step. Unlike a cast, it rounds a weight exactly between two bf16 values to the larger in size, and not to the even one.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from handgrad.compiler.offload.passes import parameter_blocks
from handgrad.model.network import Network
from handgrad.model.precision import DTYPES, Precision
from handgrad.system.hardware.host import cpu_count
from handgrad.training.offload.prefetcher import Blocks, Key, Prefetcher
from handgrad.training.update import State
from handgrad.vram.plan import COPIES, OPTIMIZER, WEIGHTS

BLOCK = "block"  # optax sees each block as the only parameter, under this name, and gives it a count of its own
_MOST_THREADS = 8  # each holds a block's temporaries
_HALF_UNIT = np.uint32(2**15)  # of a bf16 value's last place

Place = tuple[str, int, range]  # a block's parameter, its number within that, and its columns


def parted(weights: Any, precision: Precision) -> dict[str, Any]:
    """Splits a NumPy or JAX array of fp32 weights into what is stored, by the kind of state."""
    if precision.operand == "fp32":
        return {WEIGHTS: weights}
    if precision.operand == "fp16":
        return {WEIGHTS: weights, COPIES: weights.astype(DTYPES["fp16"])}
    words = weights.view(np.uint32) + _HALF_UNIT
    return {WEIGHTS: words.astype(np.uint16), COPIES: (words >> 16).astype(np.uint16).view(DTYPES["bf16"])}


def needed_kinds(precision: Precision) -> tuple[str, ...]:
    """The arguments of `rejoined`."""
    return (WEIGHTS, COPIES) if precision.operand == "bf16" else (WEIGHTS,)


def rejoined(weights: Any, upper: Any = None) -> Any:
    if upper is None:
        return weights
    return ((upper.view(np.uint16).astype(np.uint32) << 16 | weights) - _HALF_UNIT).view(np.float32)


def _is_by_parameter(node: Any) -> bool:
    return isinstance(node, dict)


def every_block(net: Network, columns: int) -> list[Place]:
    return [
        (name, index, block)
        for name, shape in net.matrix_shapes.items()
        for index, block in enumerate(parameter_blocks(shape, columns))
    ]


def _for_each(places: list[Place], job: Callable[[str, int, range], None]) -> None:
    """Runs the jobs in a thread pool, with at most half of a matrix's blocks under way at a time."""
    with ThreadPoolExecutor(max(1, min(cpu_count(), _MOST_THREADS, max(index for _, index, _ in places) // 2))) as pool:
        list(pool.map(job, *zip(*places, strict=True)))


def in_blocks(whole: State, net: Network, precision: Precision, columns: int, prefetcher: Prefetcher) -> Blocks:
    """Cuts a state of host arrays into blocks, and places each where it lives."""
    state: Blocks = {}
    one_copy = threading.Lock()

    def add(name: str, index: int, block: range) -> None:
        def cut(by_name: dict[str, np.ndarray]) -> np.ndarray:
            return by_name[name].reshape(net.matrix_shapes[name])[:, block.start : block.stop].copy()

        def own(node: Any) -> Any:
            return {BLOCK: cut(node)} if _is_by_parameter(node) else np.array(node)

        moments = jax.tree.map(own, whole.optimizer, is_leaf=_is_by_parameter)
        for kind, values in {**parted(cut(whole.params), precision), OPTIMIZER: moments}.items():
            with one_copy:
                state[Key(kind, name, index)] = jax.block_until_ready(prefetcher.put(Key(kind, name, index), values))

    _for_each(every_block(net, columns), add)
    return state


def made_whole(state: Blocks, net: Network, precision: Precision, columns: int) -> State:
    """Joins the blocks into host arrays, in the form that a run without blocks has."""
    places, kinds = every_block(net, columns), needed_kinds(precision)

    def assembled(block_at: Callable[[str, int], Any]) -> dict[str, np.ndarray]:
        whole = {name: np.empty(shape, np.float32) for name, shape in net.matrix_shapes.items()}

        def fill(name: str, index: int, block: range) -> None:
            whole[name][:, block.start : block.stop] = block_at(name, index)

        _for_each(places, fill)
        return {name: whole[name].reshape(shape) for name, shape in net.shapes.items()}

    def joined(*nodes: Any) -> Any:
        by_place = {place[:2]: node for place, node in zip(places, nodes, strict=True)}
        return assembled(lambda *place: by_place[place][BLOCK]) if _is_by_parameter(nodes[0]) else np.array(nodes[0])

    params = assembled(lambda *place: rejoined(*(np.asarray(state[Key(kind, *place)]) for kind in kinds)))
    moments = (state[Key(OPTIMIZER, name, index)] for name, index, _ in places)
    return State(params, jax.tree.map(joined, *moments, is_leaf=_is_by_parameter))
