"""Changed copies of a step's program, and running them in NumPy."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from handgrad.bench.check.cases import Case
from handgrad.model import ArrayOps, Network, Program, Routine, Value, dropout, walk


def rebuilt(program: Program, new: Mapping[Value, Value]) -> Program:
    """Returns the program with a new value for each old one. A new value may be made of further ones."""
    renewed = program.renewed(new)
    return replace(renewed, values=tuple(walk(renewed.values, lambda _: False)))


@functools.lru_cache(16)
def _sized(program: Program, batch: int) -> tuple[Program, Routine]:
    sized = program.with_sizes({"batch": batch})
    return sized, Routine(sized, sized.outputs.values())


def run_step(
    net: Network, program: Program, case: Case, ops: Callable[[Any, Any], ArrayOps], dtype: Any
) -> dict[str, np.ndarray]:
    """Returns the loss and the gradients, as matrices. `program` is for any batch, and `ops` takes keys and a dtype."""
    (sized, routine), given = _sized(program, len(case.x)), case.params | {"x": case.x, "y": case.y}
    inputs = {name: np.asarray(given[name], dtype).reshape(value.shape) for name, value in sized.inputs.items()}
    with np.errstate(all="ignore"):
        results = routine.run(ops(dropout.key_array(case.seed, net.dropout_sites), dtype), inputs)
    return dict(zip(sized.outputs, results, strict=True))
