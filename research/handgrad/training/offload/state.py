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

from handgrad.compiler.offload.passes import block_width
from handgrad.compiler.offload.windows import blocks_of
from handgrad.model import DTYPES, Network, Precision
from handgrad.system.hardware.host import cpu_count
from handgrad.training.offload.prefetcher import Blocks, Key, Prefetcher
from handgrad.training.update import State, Weights
from handgrad.vram.plan import COPIES, OPTIMIZER, WEIGHTS

BLOCK = "block"  # optax sees each block as the only parameter, under this name, and gives it a count of its own
_MOST_THREADS = 8  # each holds a block's temporaries
_HALF_UNIT = np.uint32(2**15)  # of a bf16 value's last place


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


class BlockStore:
    def __init__(self, net: Network, precision: Precision, columns: int, prefetcher: Prefetcher) -> None:
        self._net, self._precision, self._prefetcher = net, precision, prefetcher
        self.places = {  # the columns of each block, by its parameter and its number within that
            (name, index): slice(block.start, block.stop)
            for name, shape in net.matrix_shapes.items()
            for index, block in enumerate(blocks_of(shape[1], block_width(shape, columns)))
        }

    def _for_each(self, job: Callable[[str, int], None]) -> None:
        """Runs the jobs in a thread pool, with at most half of a matrix's blocks under way at a time."""
        names, indices = zip(*self.places, strict=True)
        with ThreadPoolExecutor(max(1, min(cpu_count(), _MOST_THREADS, max(indices) // 2))) as pool:
            list(pool.map(job, names, indices))

    def cut(self, whole: State) -> Blocks:
        """Cuts a state of host arrays into blocks, and places each where it lives."""
        state: Blocks = {}
        one_copy = threading.Lock()

        def add(name: str, index: int) -> None:
            def block_of(by_name: dict[str, np.ndarray]) -> np.ndarray:
                return by_name[name].reshape(self._net.matrix_shapes[name])[:, self.places[name, index]].copy()

            def own(node: Any) -> Any:
                return {BLOCK: block_of(node)} if _is_by_parameter(node) else np.array(node)

            moments = jax.tree.map(own, whole.optimizer, is_leaf=_is_by_parameter)
            for kind, values in {**parted(block_of(whole.params), self._precision), OPTIMIZER: moments}.items():
                key = Key(kind, name, index)
                with one_copy:
                    state[key] = jax.block_until_ready(self._prefetcher.put(key, values))

        self._for_each(add)
        return state

    def weights(self, state: Blocks) -> Weights:
        kinds = needed_kinds(self._precision)
        return self._assembled(lambda *at: rejoined(*(np.asarray(state[Key(kind, *at)]) for kind in kinds)))

    def whole(self, state: Blocks) -> State:
        """Joins the blocks into host arrays, in the form that a run without blocks has."""

        def joined(*nodes: Any) -> Any:
            if not _is_by_parameter(nodes[0]):
                return np.array(nodes[0])
            by_place = dict(zip(self.places, nodes, strict=True))
            return self._assembled(lambda *at: by_place[at][BLOCK])

        moments = (state[Key(OPTIMIZER, *at)] for at in self.places)
        return State(self.weights(state), jax.tree.map(joined, *moments, is_leaf=_is_by_parameter))

    def _assembled(self, block_at: Callable[[str, int], Any]) -> Weights:
        whole = {name: np.empty(shape, np.float32) for name, shape in self._net.matrix_shapes.items()}

        def fill(name: str, index: int) -> None:
            whole[name][:, self.places[name, index]] = block_at(name, index)

        self._for_each(fill)
        return {name: whole[name].reshape(shape) for name, shape in self._net.shapes.items()}
