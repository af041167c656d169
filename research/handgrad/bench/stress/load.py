"""One workload on this process's device, from its set-up to its controls."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import psutil

from handgrad.backends.base import is_out_of_memory
from handgrad.bench.pool import Fields
from handgrad.bench.stress import controls
from handgrad.bench.stress.driving import run_for
from handgrad.bench.stress.memory_test import PIECE_BYTES, MemoryTest
from handgrad.bench.stress.presets import back_end_for, preset_for, preset_options
from handgrad.bench.stress.records import Checks, Setup
from handgrad.bench.stress.reference import ReferenceCheck
from handgrad.bench.stress.request import OWN, Assignment
from handgrad.bench.stress.rounds import Rounds
from handgrad.compiler.cost import step_cost
from handgrad.errors import DoesNotFitError
from handgrad.model.precision import ITEMSIZES
from handgrad.system.hardware.gpu import require_gpu
from handgrad.system.hardware.host import require_memory
from handgrad.training import feed
from handgrad.training.display import Display
from handgrad.training.start import prepare
from handgrad.training.trainer import trainer_of
from handgrad.vram.footprint import update_traffic

_GAPS = 0.25  # of the run's peak, left unfilled for the gaps that open in XLA's pool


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
        | {"backend": backend, "precision": precision, "device": "gpu" if gpu else "cpu", "held_out": 0}
    )


def _disk_bytes() -> int | None:
    """Returns what this process has read from the disk, through mapped files too, if the system counts that."""
    with contextlib.suppress(psutil.Error, AttributeError, OSError, RuntimeError, ValueError):
        return psutil.Process().io_counters().read_bytes
    return None


class Load:
    """Call `warm_up`, `work` any number of times, `catch_up` until it is done, `finish`, and then `control`."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._trial = assignment, (assignment.workload, assignment.device.name)
        self.start = prepare(options_for(assignment), None, 1, Display(quiet=True))
        if self.start.fit.plan.block_columns:
            raise DoesNotFitError(
                f"{self.start.problem.net} fits only in blocks, and the checks need its weights on the GPU twice; "
                f"choose a smaller network{', or a larger --fill' * bool(assignment.request.fill)}"
            )
        self.schedule, self._trainer = self.start.schedule, trainer_of(self.start)

    def warm_up(self) -> Setup:
        """A round and a call compile all that the load will run, and show how much memory that takes."""
        self._reference = ReferenceCheck(self.start, self.schedule.batch)
        self._cold_error = self._reference.error()
        self.rounds = Rounds(self.start, self.schedule, self._trainer)
        self._deliveries = self.start.deliveries(self.schedule, self.rounds.orders())
        self._train(0, self.rounds.calls + 1)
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
        cost, operand = step_cost(net, batch, precision), ITEMSIZES[precision.operand]
        row_bytes = feed.row_bytes(self.start.problem.data)
        cast_bytes = 6 * (operand == 2)  # in 16 bits, each weight is also read and written as a copy
        update_bytes = net.parameter_count * (update_traffic(settings.optimizer) + cast_bytes)
        return Setup(
            *self._trial,
            network=str(net),
            batch=batch,
            backend=settings.backend,
            precision=precision.name,
            optimizer=settings.optimizer,
            data=self.start.problem.data.fingerprint if settings.data else "synthetic",
            streams=settings.plan.streams,
            step_flops=cost.flops,
            step_bytes=cost.value_bytes + update_bytes + batch * (row_bytes + operand * net.n),
            row_bytes=row_bytes,
            filled_bytes=self.memory_test.nbytes,
        )

    def _train(self, seconds: float, least_calls: int = 1) -> tuple[int, float]:
        done = run_for(self.rounds.loop, self._deliveries, seconds, least_calls)
        self.rounds.verify()
        return done

    def work(self, seconds: float, goes_on: bool) -> Fields:
        """Returns fields of a `Sample`. If it `goes_on` from the last stretch, the time between the two counts too."""
        if not goes_on:
            self._clocks = time.perf_counter(), time.process_time(), _disk_bytes()
        samples, waited = self._train(seconds)
        self.memory_test.check_some()
        before, self._clocks = self._clocks, (time.perf_counter(), time.process_time(), _disk_bytes())
        wall, cpu, disk = self._clocks
        read = None if disk is None or before[2] is None else disk - before[2]
        times = {"seconds": wall - before[0], "cpu_seconds": cpu - before[1], "waited": waited}
        return times | {"samples": samples, "disk_bytes": read}

    def catch_up(self, seconds: float) -> bool:
        """Repeats the steps that have had one run only. Returns whether there may be more."""
        self.rounds.close()
        return self._train(seconds)[0] > 0

    def finish(self) -> Checks:
        """Checks against the reference again, now that the device is hot."""
        self.memory_test.release()
        error, rounds = max(self._cold_error, self._reference.error()), self.rounds
        return Checks(
            *self._trial,
            steps=rounds.steps,
            repeats=rounds.repeats,
            reference_network=str(self._reference.net),
            reference_error=error,
            reference_bound=self._reference.bound,
            checked_bytes=self.memory_test.checked_bytes,
        )

    def control(self, name: str) -> float | None:
        """`name` is a field of `Controls`. Returns None if the control does not fit in memory."""
        start, schedule = self.start, self.schedule
        runs: dict[str, Callable[[], float]] = {
            "flops_per_second": lambda: controls.matmul_rate(start),
            "bytes_per_second": lambda: controls.memory_rate(start),
            "empty_step_seconds": lambda: controls.empty_step_seconds(start, schedule),
            "fed_rate": lambda: controls.fed_rate(start, schedule, self._trainer, self.rounds.loop.state),
            "loader_rate": lambda: controls.loader_rate(start, schedule, self.rounds.steps),
            "bus_bytes_per_second": lambda: controls.bus_rate(start),
        }
        try:
            return runs[name]()
        except Exception as error:
            if is_out_of_memory(error) or isinstance(error, DoesNotFitError):
                return None
            raise
