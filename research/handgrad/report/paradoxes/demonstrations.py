"""The paradoxes that need measurements of their own, each on the record that suits it best."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.backends import BACKENDS
from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.noise import clearly_exceeds, ratio
from handgrad.compiler.cost import step_cost
from handgrad.model import PRECISIONS
from handgrad.report.paradoxes import methods
from handgrad.report.paradoxes.controls import MOST_COPIES, library, matmul_time, without_call_cost
from handgrad.report.paradoxes.methods import PAST_ANY_CACHE
from handgrad.report.paradoxes.probes import Reading, reading, timed
from handgrad.report.paradoxes.surprise import Control, Measure, Records, Surprise, is_cheap

_THIN_UNITS = 8
_MOST_ROWS, _MOST_K = 256, 1024


@dataclass(frozen=True)
class Bench:
    """The records, and a way to take new measurements, for one paradox."""

    paradox: str
    records: Records
    measure: Measure

    def best(self, suits: Callable[[SweepRecord], bool], strength: Callable[[SweepRecord], Any]) -> Records:
        """At most one record. Those that are cheap to experiment on come first."""
        return sorted(filter(suits, self.records), key=lambda record: (is_cheap(record), strength(record)))[-1:]

    def probe(
        self, cell: Cell, slow: Reading, fast: Reading, controls: Sequence[Control], times: float = 1, **facts: Any
    ) -> Iterator[Surprise]:
        """It is a surprise if `slow` clearly takes over `times` as long as `fast`."""
        greater, less = self.measure([slow, fast])
        if clearly_exceeds(greater, [times * sample for sample in less]):
            yield Surprise(self.paradox, cell, (greater, less), slow, fast, facts, controls=controls)


def _has_tf32(record: SweepRecord) -> bool:
    return record.device == "gpu" and float(record.hardware.get("capability") or 0) >= 8


def _memory_time(cell: Cell, nbytes: int) -> Reading:
    """The time to read that many bytes from the device's main memory."""
    return nbytes / PAST_ANY_CACHE * reading(methods.large_sum, replace(library(cell, "torch"), precision="fp32"))


def _first_call(bench: Bench) -> Iterator[Surprise]:
    """JAX is preferred, since the others take far longer to compile with an empty cache."""
    for record in bench.best(
        lambda r: (r.first_call_ms or 0) >= max(10, 10 * max(r.samples("step"))),
        lambda r: (r.backend.startswith("jax"), (r.first_call_ms or 0) / r.median()),
    ):
        cell, seen = record.cell, ([record.first_call_ms or 0.0], record.samples("step"))
        control = Control("set-up", reading(methods.first_on_new_inputs, cell, True), timed(cell))
        cold = reading(methods.first_on_new_inputs, cell, False, in_new_process=True)
        yield Surprise(bench.paradox, cell, seen, cold, timed(cell), controls=[control])


def _no_synchronise(bench: Bench) -> Iterator[Surprise]:
    for record in bench.best(lambda r: r.backend.startswith("jax") or r.device == "gpu", SweepRecord.median):
        waited, bare = (reading(methods.single_calls, record.cell, waits) for waits in (True, False))
        step = timed(record.cell)
        yield from bench.probe(record.cell, step, bare, [Control("queued", step, waited)], times=2)


def _copy_to_gpu(bench: Bench) -> Iterator[Surprise]:
    for record in bench.best(lambda r: r.device == "gpu", lambda r: r.batch * r.n / r.median()):
        fed, resident = (reading(methods.feeding, record.cell, copies, True) for copies in (True, False))
        control = Control("copy", fed - reading(methods.feeding, record.cell, True, False), resident)
        yield from bench.probe(record.cell, fed, resident, [control], times=2)


def _is_thin(record: SweepRecord) -> bool:
    """Its matmuls come to less than those of a layer of so many units, forward and backward."""
    cost = step_cost(record.cell.net, record.batch, PRECISIONS["fp32"])
    return cost.matmul_flops < 4 * record.batch * record.n * _THIN_UNITS


def _idle_tensor_cores(bench: Bench) -> Iterator[Surprise]:
    """Tensor cores do nothing for the networks that have no large matmul. TF32 against fp32 changes only them."""
    for record in bench.best(
        lambda r: _has_tf32(r) and "tf32" in BACKENDS[r.backend].precisions and _is_thin(r),
        lambda r: r.batch * r.n / r.median(),
    ):
        plain, cell = (replace(record.cell, precision=name) for name in ("fp32", "tf32"))
        rates = [matmul_time(each, 1, "torch") for each in (plain, cell)]
        matmul, on_tensor_cores, step, step_in_tf32 = bench.measure([*rates, timed(plain), timed(cell)])
        found = ratio(matmul, on_tensor_cores)
        if found.is_swallowed or not clearly_exceeds(matmul, on_tensor_cores) or clearly_exceeds(step, step_in_tf32):
            return
        hoped, seen = 1 / found.value * timed(plain), (step_in_tf32, [ms / found.value for ms in step])
        tests = [
            Control("memory", timed(cell) - _memory_time(cell, 4 * cell.batch * cell.n), hoped),
            Control("call-cost", without_call_cost(cell), hoped),
        ]
        facts = {"gain": found.value, "plain": statistics.median(step)}
        yield Surprise(bench.paradox, cell, seen, timed(cell), hoped, facts, controls=tests)


def _hidden_tf32(bench: Bench) -> Iterator[Surprise]:
    """A matmul of fp32 arrays is faster in JAX than in PyTorch, since JAX does not keep to fp32 unless asked."""
    for record in bench.best(lambda r: _has_tf32(r) and r.backend.startswith("jax"), lambda r: r.step_flops or 0):
        cell, flops = replace(record.cell, precision="fp32"), record.step_flops or 1
        true = matmul_time(cell, flops, "torch")
        control = Control("default-accuracy", true, matmul_time(cell, flops, "jax"))
        yield from bench.probe(cell, true, matmul_time(cell, flops, "jax", as_asked=False), [control])


def _cached_input(bench: Bench) -> Iterator[Surprise]:
    """A step ends sooner than its inputs could be read from memory."""
    for record in bench.best(
        lambda r: PAST_ANY_CACHE / MOST_COPIES <= (r.step_bytes or 0) < PAST_ANY_CACHE,
        lambda r: (r.step_bytes or 0) / r.median(),
    ):
        cell, nbytes = record.cell, record.step_bytes or 1
        read, copies = _memory_time(cell, nbytes), math.ceil(PAST_ANY_CACHE / nbytes)
        control = Control("cache", read, reading(methods.on_many_copies, cell, copies), {"copies": copies})
        yield from bench.probe(cell, read, timed(cell), [control], megabytes=nbytes / 1e6)


def _triple_loop(bench: Bench) -> Iterator[Surprise]:
    """All sides have one thread. A record of `cpp` shows that there is a compiler."""
    for record in bench.best(lambda r: r.backend == "cpp", lambda r: r.batch * r.n):
        cell, sizes = replace(record.cell, threads=1), (min(record.batch, _MOST_ROWS), min(record.n, _MOST_K))
        ways = ("numpy", "ijk", "ikj", "blocked")
        blas, ijk, ikj, blocked = (reading(methods.matmul_by, library(cell, "numpy"), way, *sizes) for way in ways)
        tests = [Control("loop-order", ikj, blas), Control("blocking", blocked, blas)]
        yield from bench.probe(cell, ijk, blas, tests, sizes=" × ".join(map(str, (*sizes, methods.COLUMNS))))


DEMONSTRATIONS = {
    "first-call": _first_call,
    "no-synchronise": _no_synchronise,
    "copy-to-card": _copy_to_gpu,
    "idle-tensor-cores": _idle_tensor_cores,
    "hidden-tf32": _hidden_tf32,
    "cached-input": _cached_input,
    "triple-loop": _triple_loop,
}
GENERAL = ("backward-ratio", *DEMONSTRATIONS)  # the paradoxes that nearly any cell shows
