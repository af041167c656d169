"""Traces a user's JAX step, and finds which of its arguments are the batch."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from handgrad.vram import jax_kernels
from handgrad.vram.jaxpr_bound import bytes_made

_MOST_GUESSES = 8  # for each number of rows. Each takes a trace


@jax.tree_util.register_static
@dataclass(frozen=True, eq=False)
class _Static:
    value: Any


def _is_array(leaf: Any) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def arrays_of(tree: Any) -> list[Any]:
    return [*filter(_is_array, jax.tree.leaves(tree))]


def jitted(function: Callable[..., Any], arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """If the user has not jitted it, then as with Equinox's `filter_jit`, only the arrays are traced."""
    if hasattr(function, "trace"):
        return function, arguments

    def of_arrays(*given: Any) -> list[Any]:
        def is_static(node: Any) -> bool:
            return isinstance(node, _Static)

        return arrays_of(function(*jax.tree.map(lambda a: a.value if is_static(a) else a, given, is_leaf=is_static)))

    return jax.jit(of_arrays), jax.tree.map(lambda leaf: leaf if _is_array(leaf) else _Static(leaf), arguments)


def traced(function: Any, arguments: Sequence[Any], has_flash_attention: bool = True) -> Any:
    with jax_kernels.as_on_gpu(has_flash_attention):
        found = function.trace(*arguments)
    return getattr(found, "traced", found)  # Flax's `nnx.jit` wraps it


def _has_rows(leaf: Any) -> bool:
    """A scalar has none, and nor has a random key."""
    return _is_array(leaf) and bool(leaf.shape) and (leaf.shape, leaf.dtype) != ((2,), np.dtype(np.uint32))


@dataclass(frozen=True)
class Batch:
    rows: int
    places: set[int]  # among the arguments

    def resized(self, arguments: Sequence[Any], rows: int) -> list[Any]:
        def resized(a: Any) -> Any:
            if not _has_rows(a):
                return a
            return jax.ShapeDtypeStruct((rows, *a.shape[1:]), jax.dtypes.canonicalize_dtype(a.dtype))

        return [jax.tree.map(resized, each) if k in self.places else each for k, each in enumerate(arguments)]


def find_batch(function: Any, arguments: Sequence[Any], program: Any) -> Batch | None:
    """The batch is a first axis that the step lets grow.

    Of several, it is the one with labels or tokens, or else with the most arrays, or else that takes the most memory.
    An argument that looks like a result is probably state, but may be the targets of predictions that are returned.
    If no axis can grow, the batch is the last argument that is not returned.
    """
    returned = {(result.shape, result.dtype) for result in program.out_avals}
    fresh, alike = defaultdict[int, list[int]](list), defaultdict[int, list[int]](list)
    for place, argument in reversed([*enumerate(arguments)]):
        arrays = [*filter(_has_rows, jax.tree.leaves(argument))]
        if len({a.shape[0] for a in arrays}) == 1 and (rows := arrays[0].shape[0]):
            (alike if {(a.shape, a.dtype) for a in arrays} <= returned else fresh)[rows].append(place)

    def guesses(rows: int) -> Iterator[Batch]:
        sure = fresh.get(rows, [])
        for count in range(not sure, len(alike[rows]) + 1):
            yield from (Batch(rows, {*sure, *more}) for more in itertools.combinations(alike[rows], count))

    def doubled(rows: int) -> tuple[tuple[bool, int, int], Batch] | None:
        for guess in itertools.islice(guesses(rows), _MOST_GUESSES):
            try:
                larger = traced(function, guess.resized(arguments, 2 * rows)).jaxpr
            except Exception:
                continue
            arrays = [a for place in guess.places for a in filter(_has_rows, jax.tree.leaves(arguments[place]))]
            return (any(a.dtype in (np.int32, np.int64) for a in arrays), len(arrays), bytes_made(larger.jaxpr)), guess
        return None

    if grown := [*filter(None, map(doubled, [*(fresh or alike)]))]:
        return max(grown, key=lambda pair: pair[0])[1]
    return next((Batch(rows, {*places}) for rows, places in fresh.items()), None)
