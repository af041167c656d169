"""One workload on this process's device, from its set-up to its controls."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np
import psutil

from handgrad.backends.base import is_out_of_memory
from handgrad.backends.jax import matmul
from handgrad.bench.pool import Fields
from handgrad.bench.stress.checks import PIECE_BYTES, MemoryTest, ReferenceCheck, Rounds, narrowed
from handgrad.bench.stress.driving import first_calls, loop_of, run_for, whole_batches
from handgrad.bench.stress.log import Checks, Setup
from handgrad.bench.stress.presets import back_end_for, preset_for, preset_options
from handgrad.bench.stress.request import OWN, Assignment
from handgrad.bench.stress.traffic import least_traffic
from handgrad.bench.timing.clock import take_samples
from handgrad.compiler.cost import step_cost
from handgrad.errors import DoesNotFitError
from handgrad.model import DTYPES
from handgrad.system.hardware.gpu import require_gpu
from handgrad.system.hardware.host import require_memory
from handgrad.training import feed
from handgrad.training.display import Display
from handgrad.training.feed import Delivery
from handgrad.training.loop import TrainingLoop
from handgrad.training.mesh import SAME_BITS
from handgrad.training.problem import options_of
from handgrad.training.schedule import Schedule
from handgrad.training.start import Start, prepare
from handgrad.training.trainer import Trainer, is_fused, trainer_of
from handgrad.vram.footprint import Job

_GAPS = 0.25  # of the run's peak, left unfilled for the gaps that open in XLA's pool
_SAMPLES, _SAMPLE_SECONDS = 5, 0.1  # of a control that trains or loads
_TILE = 1024
_PAST_CACHES, _SENT = 3 * 2**27, 2**26  # bytes
_EMPTY_WIDTH, _EMPTY_ROWS = 16, {"gpu": 16, "cpu": 1}  # a GPU's least tile; a CPU works on each row
_LANES = 2  # the feed loads two chunks at once

_Sampler = Callable[[], list[float]]


def options_for(assignment: Assignment) -> dict[str, Any]:
    """Returns the options of `train`. On a GPU, the share to fill is the budget, so that XLA's pool ends there."""
    given, fill = assignment.request.options, assignment.request.fill
    gpu = require_gpu() if assignment.device.is_card else None
    backend, precision = back_end_for(gpu, given.get("backend"), given.get("precision"), assignment.has_triton)
    workload = given if assignment.workload == OWN else preset_options(preset_for(assignment.workload, gpu, precision))
    budget = {"vram": int(fill * gpu.memory_bytes)} if fill and gpu else {}
    return (
        workload
        | budget
        | {"backend": backend, "precision": precision, "device": "gpu" if gpu else "cpu"}
        | {"held_out": 0, "epochs": 1}  # nothing is scored, and the clock ends the run
    )


def _counters() -> dict[str, float]:
    """They are named as in `Sample`. Reads from the disk, through mapped files too, are left out where not counted."""
    counters = {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}
    with contextlib.suppress(psutil.Error, AttributeError, OSError, RuntimeError, ValueError):
        counters["disk_bytes"] = psutil.Process().io_counters().read_bytes
    return counters


class Load:
    """Call `warm_up`, `work` any number of times, `catch_up` until it is done, `finish`, and then the controls."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._trial = assignment, (assignment.workload, assignment.device.name)
        self.start = prepare(options_for(assignment), None, 1, Display(quiet=True))
        if self.start.fit.plan.block_columns:
            raise DoesNotFitError(
                f"{self.start.problem.net} fits only in blocks, and the checks need its weights on the GPU twice; "
                f"choose a smaller network{', or a larger --fill' * bool(assignment.request.fill)}"
            )
        self.schedule, self._trainer = self.start.schedule, trainer_of(self.start)
        self._control: _Sampler | None = None
        self._control_needs = contextlib.ExitStack()

    def warm_up(self) -> Setup:
        """A round and a call compile all that the load will run, and show how much memory that takes."""
        self._reference = ReferenceCheck(self.start)
        self._cold_verdict = self._reference.verdict()
        self.rounds = Rounds(self.start, self.schedule, self._trainer)
        self.rounds.train(0, self.rounds.calls + 1)
        self.memory_test = MemoryTest(self.start.mesh, self._room())
        return self._setup()

    def _room(self) -> int:
        if self.start.mesh.device == "cpu":
            require_memory(self._assignment.host_fill_bytes, "--fill")
            return self._assignment.host_fill_bytes
        if not self._assignment.request.fill:
            return 0
        pool = self.start.mesh.local[0].memory_stats()
        return max(0, int(pool["bytes_limit"] - (1 + _GAPS) * pool["peak_bytes_in_use"] - 2 * PIECE_BYTES))

    def _setup(self) -> Setup:
        settings, net, batch = self.start.description, self.start.problem.net, self.schedule.batch
        precision = self.start.engine.precision
        job = Job(net, batch, settings.optimizer, precision, settings.backend)
        row_bytes = feed.row_bytes(self.start.problem.data)
        return Setup(
            *self._trial,
            network=str(net),
            batch=batch,
            backend=settings.backend,
            precision=precision.name,
            optimizer=settings.optimizer,
            data=self.start.problem.data.fingerprint if settings.data else "synthetic",
            streams=settings.plan.streams,
            step_flops=step_cost(net, batch, precision).flops,
            step_bytes=least_traffic(job, row_bytes, is_fused(self.start)),
            row_bytes=row_bytes,
            filled_bytes=self.memory_test.nbytes,
        )

    def work(self, seconds: float, goes_on: bool) -> Fields:
        """Returns fields of a `Sample`. If it `goes_on` from the last stretch, the time between the two counts too."""
        if not goes_on:
            self._counters = _counters()
        samples, waited = self.rounds.train(seconds)
        self.memory_test.check_some()
        before, self._counters = self._counters, _counters()
        spent = {name: now - before[name] for name, now in self._counters.items() if name in before}
        return {"samples": samples, "waited": waited, "disk_bytes": None} | spent

    def catch_up(self, seconds: float) -> bool:
        """Repeats the steps that have had one run only. Returns whether there may be more."""
        self.rounds.is_closing = True
        return self.rounds.train(seconds)[0] > 0

    def finish(self) -> Checks:
        """Checks against the reference again, now that the device is hot."""
        self.memory_test.release()
        worst, rounds = max(self._cold_verdict, self._reference.verdict(), key=lambda each: each.error), self.rounds
        return Checks(
            *self._trial,
            steps=rounds.steps,
            repeats=rounds.repeats,
            reference_network=str(self._reference.net),
            reference_error=worst.error,
            reference_bound=worst.bound,
            checked_bytes=self.memory_test.checked_bytes,
        )

    def prepare_control(self, name: str) -> bool:
        """Compiles and warms up one of CONTROLS. Returns False if it does not fit in memory."""
        self._control_needs.close()
        self._control = None  # which frees the memory of the one before
        runs = _ControlRuns(self.start, self.schedule, self._trainer, self.rounds, self._control_needs)
        with _unless_out_of_memory():
            self._control = getattr(runs, name)()
        return self._control is not None

    def control(self) -> list[float]:
        """Times the control that was prepared, as often as it is asked. There are no samples if it does not fit."""
        assert self._control
        with _unless_out_of_memory():
            return self._control()
        return []


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (is_out_of_memory(error) or isinstance(error, DoesNotFitError)):
            raise


def _training_rates(loop: TrainingLoop, deliveries: Iterator[Delivery]) -> _Sampler:
    def rate() -> float:
        began = time.perf_counter()
        return run_for(loop, deliveries, _SAMPLE_SECONDS)[0] / (time.perf_counter() - began)

    run_for(loop, deliveries, 0)
    return lambda: [rate() for _ in range(_SAMPLES)]


def _call_rates(amount: float, call: Callable[[], Any], wait: Callable[[Any], object]) -> _Sampler:
    """Each call does `amount` of work."""
    wait(call())
    return lambda: [1000 * amount / ms for ms in take_samples(call, wait)[0]]


@dataclass(frozen=True)
class _ControlRuns:
    """Short runs of one part of a step alone, for what no sensor tells. Each is named after its field of `Controls`."""

    start: Start
    schedule: Schedule
    trainer: Trainer
    rounds: Rounds
    needs: contextlib.ExitStack  # what stays open while the control is timed

    def flops_per_second(self) -> _Sampler:
        """A large matmul. It uses JAX, since XLA holds the GPU's memory and the GPU may be too old for PyTorch."""
        precision, device = self.start.engine.precision, self.start.mesh.device
        tiles = 1 if device == "cpu" else 4 if precision.name == "fp32" else 8
        tile = np.random.default_rng(0).standard_normal((_TILE, _TILE), np.float32).astype(DTYPES[precision.operand])
        square = self.start.mesh.put(np.tile(tile, (tiles, tiles)))
        multiply = jax.jit(lambda a: matmul(a, a, precision, device), compiler_options=SAME_BITS)
        return _call_rates(2 * len(square) ** 3, lambda: multiply(square), jax.block_until_ready)

    def bytes_per_second(self) -> _Sampler:
        """A pass over a large array. It counts the bytes that are read and those that are written."""
        held, add = [self.start.mesh.zeros((_PAST_CACHES // 4,))], jax.jit(lambda a: a + 1, donate_argnums=0)

        def one_pass() -> Any:
            held[0] = add(held[0])
            return held[0]

        return _call_rates(2 * _PAST_CACHES, one_pass, jax.block_until_ready)

    def bus_bytes_per_second(self) -> _Sampler:
        """The bytes a second that reach the GPU, by the same copies that training makes."""
        from handgrad_native.pinned import PinnedRows

        host, twin = PinnedRows((1, _SENT), np.dtype(np.uint8)), self.start.mesh.zeros((1, _SENT), np.uint8)
        address = twin.unsafe_buffer_pointer()
        self.needs.callback(twin.delete)  # until then the copies write into it
        return _call_rates(_SENT, lambda: host.send(address, 0, 1), lambda _: host.wait())

    def loader_rate(self) -> _Sampler:
        """Samples a second. It starts where training ended, since the rows before that may be cached by now."""
        schedule, first_step = self.schedule, self.rounds.steps
        matrices, steps = feed.matrices(self.start.problem.data), schedule.split.training // schedule.batch

        def lane(number: int) -> Iterator[float]:
            buffers = [np.ones((schedule.rows_per_call, rows.width), rows.dtype) for rows in matrices]
            place = first_step + number * (steps - first_step if first_step < steps else steps) // _LANES
            samples, began = 0, time.perf_counter()
            for order in whole_batches(schedule, place % steps):
                for rows, buffer in zip(matrices, buffers, strict=True):
                    feed.gather(rows, order.rows.ravel(), buffer, pool)
                samples += order.count
                if (seconds := time.perf_counter() - began) >= _SAMPLE_SECONDS:
                    yield samples / seconds
                    samples, began = 0, time.perf_counter()

        def sample() -> list[float]:
            each = threads.map(lambda rates: list(itertools.islice(rates, _SAMPLES)), lanes)
            return [sum(rates) for rates in zip(*each, strict=True)]

        pool, threads = map(self.needs.enter_context, (feed.gather_pool(), ThreadPoolExecutor(_LANES)))
        lanes = list(map(lane, range(_LANES)))
        list(threads.map(next, lanes))
        return sample

    def fed_rate(self) -> _Sampler:
        """Samples a second when one call's rows stay on the device. It uses up the state of the rounds."""
        held, schedule = [], self.schedule
        for order, delivery in self.start.deliveries(schedule, first_calls(whole_batches(schedule), 1)):
            delivery.result()
            held.append((order, delivery))
        loop = loop_of(schedule, self.trainer, self.rounds.loop.state)
        return _training_rates(loop, itertools.cycle(held))

    def empty_step_seconds(self) -> _Sampler:
        """Times the same layers and optimizer at a tiny size, so that only the cost of the launches is left."""
        schedule, settings = self.schedule, self.start.description
        batch, steps = min(schedule.batch, _EMPTY_ROWS[self.start.mesh.device]), schedule.steps_per_call
        options = {name: getattr(settings, name) for name in ("backend", "precision", "device", "optimizer", "lr")}
        options |= options_of(narrowed(self.start.problem.net, _EMPTY_WIDTH))
        options |= {"batch": batch, "samples": 64 * steps * batch, "held_out": 0, "stream": False}
        empty = prepare(options, None, 1, Display(quiet=True))
        trainer, course = trainer_of(empty), replace(empty.schedule, steps_per_call=steps)
        deliveries = self.needs.enter_context(contextlib.closing(empty.deliveries(course, whole_batches(course))))
        rates = _training_rates(loop_of(course, trainer, trainer.first_state()), deliveries)
        return lambda: [batch / rate for rate in rates()]
