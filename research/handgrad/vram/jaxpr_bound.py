"""What can be said of a JAX program's memory without compiling it."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from jax.extend.core import Var, jaxprs_in_params

from handgrad.compiler.gpu.arena import aligned


def nbytes(array: Any) -> int:
    """Of anything with a shape and a type. A token has neither."""
    return aligned(math.prod(array.shape) * array.dtype.itemsize) if hasattr(array, "dtype") else 0


def _bytes_of(variables: Iterable[Any]) -> int:
    return sum(nbytes(variable.aval) for variable in variables)


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in jaxprs_in_params(equation.params):
            yield from _equations(inner)


def primitives_of(jaxpr: Any) -> set[str]:
    return {each.primitive.name for each in _equations(jaxpr)}


def bytes_made(jaxpr: Any) -> int:
    return sum(_bytes_of(each.outvars) for each in _equations(jaxpr))


def largest_operation(jaxpr: Any, primitive: str | None = None) -> int:
    """The bytes of its operands and its results."""
    chosen = (each for each in _equations(jaxpr) if primitive in (None, each.primitive.name))
    plain = (each for each in chosen if not any(True for _ in jaxprs_in_params(each.params)))
    return max((_bytes_of((*each.invars, *each.outvars)) for each in plain), default=0)


def upper_bound(jaxpr: Any, donated: Sequence[int]) -> int:
    """The bytes beyond the arguments if nothing is fused, with room to copy the largest operation to another layout."""
    spare = Counter((aval.shape, aval.dtype) for aval in (jaxpr.invars[place].aval for place in donated))
    in_place = set()
    for result in jaxpr.outvars:
        if isinstance(result, Var) and spare[form := (result.aval.shape, result.aval.dtype)]:  # type: ignore[attr-defined]
            spare[form] -= 1
            in_place.add(result)
    return _peak(jaxpr, in_place) + largest_operation(jaxpr)


def _peak(jaxpr: Any, in_place: set[Var]) -> int:
    """A value lives from its equation to its last reader."""
    last = {each: place for place, eqn in enumerate(jaxpr.eqns) for each in eqn.invars if isinstance(each, Var)}
    last |= {each: len(jaxpr.eqns) for each in jaxpr.outvars if isinstance(each, Var)}
    alive, peak, freed = 0, 0, Counter[int]()
    for place, equation in enumerate(jaxpr.eqns):
        for result in equation.outvars:
            size = nbytes(result.aval) * (result not in in_place)
            alive += size
            freed[last.get(result, place)] += size
        within = max((_peak(inner, set()) for inner in jaxprs_in_params(equation.params)), default=0)
        peak = max(peak, alive + within)
        alive -= freed.pop(place, 0)
    return peak
