"""Readings and controls that several paradoxes use."""

import functools
from dataclasses import replace

from handgrad.bench.config import Cell, spec_of
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.measure import make_workload
from handgrad.model.networks import network
from handgrad.report.language import Text
from handgrad.report.paradoxes.probes import Fixture, Reading, Sampler, as_recorded, reading, timed
from handgrad.report.paradoxes.surprise import LONGEST_STEP_MS, Cause

_SIDES = {"cpu": 1024, "gpu": 4096}
_MOST_ELEMENTS = 2**26  # of x in a control

CALL_COST = Cause(
    "call-cost",
    Text("the cost of dispatching and launching the operations", "накладные расходы на вызов операций и запуск ядер"),
    Text(
        "take away the time of this network at its smallest size, on one row",
        "вычитаем время той же сети минимального размера на батче из одной строки",
    ),
)
FIXED_COST = Cause(
    "fixed-cost",
    Text(
        "a cost for each call, which does not grow with the rows",
        "постоянные накладные расходы на вызов, не зависящие от размера батча",
    ),
    Text(
        "do {merged} batches in one call, and divide by {merged}",
        "обрабатываем {merged:батч/батча/батчей} за один вызов и делим время на {merged}",
    ),
)
DROPOUT = Cause(
    "dropout",
    Text("drawing and applying the dropout masks", "генерация и наложение масок dropout"),
    Text("set the dropout rate to 0", "обнуляем вероятность dropout"),
)


def smallest(cell: Cell) -> Cell:
    """The same derivation with next to no work in it. A planner may make fewer or more launches of that."""
    if (net := cell.net).family != "mlp" and net.source:
        least = net.source.near(1, net, {"m": 1})
        return replace(cell, **vars(spec_of(net.source.near(2 * least.n, least))), batch=1)
    sizes = [min(int(size), 2) for size in cell.network.split("-")]
    return replace(cell, network="-".join(map(str, sizes)), n=sizes[0], batch=1)


def library(cell: Cell, backend: str | None = None) -> Cell:
    """Returns the cell for a probe that needs only the library, and so is the same for every network."""
    name = backend or cell.backend.partition("-")[0]
    return replace(cell, network="2-2", n=2, m=None, sizes={}, batch=1, backend=name)


def square_matmul(fixture: Fixture, side: int, as_asked: bool) -> Sampler:
    """Without `as_asked`, JAX is left to choose the accuracy."""
    a = fixture.random(side, side)
    if fixture.cell.backend != "jax":
        return fixture.repeating(lambda: a @ a)
    import jax

    from handgrad.backends.jax import matmul

    exact = functools.partial(matmul, precision=fixture.unchecked.precision, device=fixture.cell.device)
    multiply = jax.jit(exact if as_asked else jax.numpy.matmul)
    own_precision = functools.partial(jax.enable_x64, fixture.cell.precision == "fp64")
    with own_precision():
        sample = fixture.repeating(lambda: multiply(a, a))

    def in_own_precision(count: int) -> list[float]:
        with own_precision():
            return sample(count)

    return in_own_precision


def matmul_time(cell: Cell, flops: float, backend: str | None = None, as_asked: bool = True) -> Reading:
    """The time of that much arithmetic, at the rate that NumPy, JAX or PyTorch reaches in a large matmul."""
    side = _SIDES[cell.device]
    return flops / (2 * side**3) * reading(square_matmul, library(cell, backend), side, as_asked)


def without_call_cost(cell: Cell, phase: str = "step") -> Reading:
    return timed(cell, phase) - timed(smallest(cell), phase)


def batches_to_merge(record: SweepRecord) -> int:
    """Returns as many batches as fit the limits on time and memory, up to 64."""
    return int(max(1, min(64, LONGEST_STEP_MS / record.median(), _MOST_ELEMENTS / (record.batch * record.n))))


def merged(cell: Cell, batches: int) -> Reading:
    return 1 / batches * timed(replace(cell, batch=batches * cell.batch))


def at_rate_zero(fixture: Fixture, phase: str) -> Sampler:
    """The cell's variant with a dropout rate of 0, which has a reference of its own."""
    cell = fixture.cell
    net = network(int(cell.network), cell.n, dropout=0)
    return as_recorded(Fixture(cell, make_workload(net, cell.batch, cell.precision, cell.reference), net), phase)


def without_dropout(cell: Cell, phase: str = "step") -> Reading:
    return reading(at_rate_zero, cell, phase)
