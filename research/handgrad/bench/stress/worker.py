"""A worker's side of a trial. The first process imports this too, to name its functions, so it must not start JAX."""

from typing import Any

from handgrad.backends import out_of_memory_as_error
from handgrad.bench.stress.log import Setup
from handgrad.bench.stress.request import Assignment

_loads: list[Any] = []  # a process has one


def begin(assignment: Assignment) -> Setup:
    from handgrad.bench.stress.load import Load

    _loads.append(Load(assignment))
    return ask("warm_up")


def ask(method: str, *args: Any) -> Any:
    """Calls a method of the `Load`."""
    (load,) = _loads
    with out_of_memory_as_error(load.start.problem.net, load.schedule.batch):
        return getattr(load, method)(*args)
