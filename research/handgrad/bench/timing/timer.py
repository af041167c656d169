"""Drives the timing workers: the pool of one GPU and its cores, and as many contenders at once as the memory holds."""

import collections
import contextlib
import functools
import os
import queue
import re
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.bench.check.agreement import reference_bytes, require_room_for_reference
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields, Pool, outcome
from handgrad.bench.timing.ceilings import measure_ceilings
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.locks import alone_on, first_gpu
from handgrad.bench.timing.measure import Workload, make_workload, require_backend
from handgrad.bench.timing.sampling import LOST, Prepared, hold, rehearse, release, sample_held
from handgrad.bench.timing.turns import Job, TurnTaker
from handgrad.compiler.cost import step_cost
from handgrad.errors import HandgradError
from handgrad.model import PRECISIONS
from handgrad.system.hardware.contention import ContentionMeter
from handgrad.system.hardware.gpu import bus_address, cuda_devices, find_gpu
from handgrad.system.hardware.host import allowed_cores, cpu_count, free_memory
from handgrad.system.hardware.sensors import Sensors
from handgrad.system.words import Note
from handgrad.system.workers import Worker, job_environment

_MOST_KEPT_BYTES = 2**32  # of workloads, which the next back end would otherwise compute again
_CEILINGS_SECONDS = 120
_CORES_TO_COMPILE = 2  # for each worker that compiles or computes a reference beside others
_MOST_HELPERS = 4  # of one back end
_NEVER_COMPILE = ("numpy", "torch")
# BLAS's threads then sleep at once. Otherwise they would still be spinning when the timing starts.
_NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4", "OMP_WAIT_POLICY": "passive"}
_PROCESS_BYTES = {"cpu": 2**30, "gpu": 2**29}  # of a new worker's libraries, in the host's memory and in the GPU's
_COPIES = 4  # of a step's values that a sampler on a GPU holds: two sets of inputs, each for the step and the passes
# Besides running out of memory: being killed for it, a library that cannot allocate, or a GPU in exclusive mode.
_CROWDED_OUT = re.compile(f"signal 9|alloc|busy or unavailable|DEVICE_UNAVAILABLE|{LOST}", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class Entrant:
    """A contender before it is timed. `prepare(cell, *arguments())` runs in the worker, and `arguments` runs here."""

    cell: Cell
    worker: Worker
    prepare: Callable[..., Prepared]
    arguments: Callable[[], Sequence[Any]]
    has_its_memory: bool = False  # whether its worker, while that runs, already holds all that the timing needs
    afterwards: Callable[..., Fields] | None = None  # called like `prepare` after all the turns; it may fail at no cost
    takes_turns: bool = True  # if not, it is prepared only for `afterwards`, which then has the machine to itself
    helper: Worker | None = None  # it compiles into the caches on the disk, so that `worker` has only to load the code


def is_crowded_out(fields: Fields) -> bool:
    """Whether a job may have failed only because of what other workers hold."""
    return fields["status"] == "oom" or bool(_CROWDED_OUT.search(fields.get("reason", "")))


def _arguments(entrant: Entrant) -> Fields:
    return outcome(lambda: {"arguments": entrant.arguments()})


def _started(entrant: Entrant) -> Fields:
    if entrant.helper and not entrant.helper.is_running:
        with contextlib.suppress(HandgradError):  # its rehearsal meets that again
            entrant.helper.call(require_backend, entrant.cell)
    return _arguments(entrant)


def workers_of(*entrants: Entrant) -> dict[Worker, Cell]:
    return {worker: each.cell for each in entrants for worker in (each.worker, each.helper) if worker}


def _side_by_side(cores: int) -> int:
    return max(1, min(cpu_count(), cores) // _CORES_TO_COMPILE)


class Timer(Pool):
    """A pool that times on the first visible GPU and on `cores`, which by default are all."""

    def __init__(
        self, timeout: float = 600, note: Note = lambda _: None, cores: Sequence[int] = (), at_once: int = 1
    ) -> None:
        super().__init__(timeout, at_once)
        self.cores = list(cores or allowed_cores())
        self.gpu = first_gpu()
        environment, count = job_environment(len(self.cores), "cpu") | _NO_SPINNING, _side_by_side(len(self.cores))
        *_, self.reference_worker = self._references = [Worker(environment, self.cores, timeout) for _ in range(count)]
        self._idle_references = queue.LifoQueue[Worker]()  # so a second one starts only while the first is busy
        for worker in self._references:
            self._idle_references.put(worker)
        self._xla_caches = tempfile.TemporaryDirectory(prefix="handgrad-", ignore_cleanup_errors=True)
        self._note_once = functools.cache(note)
        self._workloads: dict[tuple[Cell, str], Workload | HandgradError] = {}
        self._computing: dict[tuple[Cell, str], threading.Lock] = {}
        self._room = min(_MOST_KEPT_BYTES, free_memory() // 16)
        self.ceilings = functools.cache(self._measure_ceilings)
        self._sensors = Sensors(bus_address(cuda_devices()[0]) if find_gpu() else None)
        self._turns = TurnTaker(ContentionMeter(self._sensors), self.cores)

    def __exit__(self, *_: object) -> None:
        for worker in self._references:
            worker.is_retired = True
            worker.close()
        super().__exit__()
        self._xla_caches.cleanup()

    def worker_for(self, cell: Cell, name: str | None = None, **environment: str) -> Worker:
        """Unless a `name` is given, the cells of one back end share a worker."""
        environment |= job_environment(cell.threads, cell.device)
        if cell.backend.startswith("jax") and _side_by_side(cell.threads) > 1:  # XLA alone has no cache by default
            own = f"{self._xla_caches.name}/{cell.backend}-{cell.device}-{cell.threads}"
            folder = os.environ.get("JAX_COMPILATION_CACHE_DIR", own)
            cache = {"JAX_COMPILATION_CACHE_DIR": folder, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
            environment = cache | environment
        return self.worker(environment, self.cores[: cell.threads], name or cell.backend)

    def with_helpers(self, entrants: Sequence[Entrant]) -> list[Entrant]:
        """Lets the entrants of one worker compile side by side. They are still timed in that one process, since JAX's
        calls to a GPU can take 60 µs in one process and 110 µs in another."""
        helped, before = [], collections.Counter[Worker]()
        for each in entrants:
            count, helper = min(_MOST_HELPERS, _side_by_side(each.cell.threads)), None
            if before[each.worker] and count > 1 and each.cell.backend not in _NEVER_COMPILE:
                helper = self.worker_for(each.cell, f"{each.cell.backend} {(before[each.worker] - 1) % count}")
            helped.append(replace(each, helper=helper))
            before[each.worker] += 1
        return helped

    def workload(self, cell: Cell, against: str) -> Workload:
        """Workloads are kept while there is room. After that, each new one takes the place of the last."""
        key = replace(cell, backend="", device="", threads=0), against
        with self._computing.setdefault(key, threading.Lock()):
            if (found := self._workloads.get(key)) is None:
                with self._lock:
                    if sum(each.nbytes for each in self._workloads.values() if isinstance(each, Workload)) > self._room:
                        self._workloads.popitem()
                found = self._new_workload(cell, against)
                with self._lock:
                    self._workloads[key] = found
        if isinstance(found, HandgradError):
            raise found
        return found

    def _new_workload(self, cell: Cell, against: str) -> Workload | HandgradError:
        require_room_for_reference(cell.net, cell.batch)
        worker = self._idle_references.get()
        try:
            return worker.call(make_workload, cell.net, cell.batch, cell.precision, against)
        except HandgradError as error:
            return type(error)(f"the reference could not be computed: {error}")
        finally:
            self._idle_references.put(worker)

    def _measure_ceilings(self, device: str, precision: str, threads: int) -> dict[str, float] | None:
        """Returns None where PyTorch cannot measure them, which costs only the roofline plot."""
        with (
            self.worker(job_environment(threads, device), self.cores[:threads]) as worker,
            contextlib.suppress(HandgradError),
        ):
            return self.ceilings_in(worker, device, precision, threads, _CEILINGS_SECONDS)
        return None

    def ceilings_in(
        self, worker: Worker, device: str, precision: str, threads: int, timeout: float | None = None
    ) -> dict[str, float]:
        """The two rates, and `noisy` as 1 if other programs have lowered them."""
        job = Job(device, threads, lambda _: vars(worker.call(measure_ceilings, device, precision, timeout=timeout)))
        rates, is_disturbed = self._turns.take_once(job)
        return rates | ({"noisy": 1.0} if is_disturbed else {})

    def once(self, device: str, job: Callable[[], Fields]) -> Fields:
        """For a job that takes all its samples itself. They are noisy if other programs disturbed a second try too."""
        fields, is_disturbed = self._turns.take_once(Job(device, len(self.cores), lambda _: job()))
        return fields | ({"noisy": True, "disturbed_samples": SAMPLES} if is_disturbed and "noisy" in fields else {})

    def alone(self, device: str) -> contextlib.AbstractContextManager[None]:
        return alone_on(self.cores, [self.gpu] * (device == "gpu"), self._note_once)

    @contextlib.contextmanager
    def starting(self, entrants: Sequence[Entrant]) -> Iterator[None]:
        """Finds the entrants' arguments, which starts their processes, during the `with` block, if there is room.

        They compile only afterwards, since a first call is timed.
        """
        has_room = self._has_room(*entrants, share=0.5)
        begun = self.map(_arguments, entrants if has_room else [])
        yield
        list(begun)

    def time_in_turns(
        self, entrants: Sequence[Entrant], on_ready: Note = lambda _: None, side_by_side: bool = False
    ) -> dict[Entrant, Fields]:
        """The fields of each. If the memory does not hold them all, they take turns in smaller groups.

        One that the others, or what its worker did before, may have crowded out is then timed alone. Those whose
        process another has ended take turns again. With `side_by_side`, the pool's threads prepare them, if the memory
        holds them all.
        """
        is_crowded = len(entrants) > 1 or any(entrant.worker.is_running for entrant in entrants)
        results: dict[Entrant, Fields] = {}
        group: dict[Entrant, Fields] = {}
        if side_by_side and len(entrants) > 1 and self._has_room(*entrants):
            group = self._prepare_side_by_side(entrants, on_ready)
        for entrant in entrants[len(group) :]:
            if not self._has_room(unaided := replace(entrant, helper=None)):
                results |= self._time_group(group)
                group = {}
                if not self._has_room(unaided):
                    self.keep(0)
            group[entrant] = outcome(self._prepare, entrant)
            on_ready(f"{entrant.cell}: check {group[entrant]['status']}")
        results |= self._time_group(group)
        lost = [entrant for entrant, fields in results.items() if fields.get("reason") == LOST]
        lost *= len(lost) < len(entrants)
        for entrant, fields in results.items():
            if is_crowded and is_crowded_out(fields) and entrant not in lost:
                self.keep(0)
                results[entrant] = self._time_group({entrant: outcome(self._prepare, entrant)})[entrant]
        return results | self.time_in_turns(lost, side_by_side=side_by_side) if lost else results

    def _has_room(self, *entrants: Entrant, share: float = 1) -> bool:
        """Whether they fit in that share of the free memory, by a rough estimate.

        It must not be left to failure: Linux kills any process, and WSL silently swaps.
        """
        cells = [each.cell for each in entrants if not (each.has_its_memory and each.worker.is_running)]
        starting = {worker: cell.device for worker, cell in workers_of(*entrants).items() if not worker.is_running}
        on_host = sum(reference_bytes(cell.net, cell.batch) for cell in cells) + len(starting) * _PROCESS_BYTES["cpu"]
        if on_host > share * free_memory():
            return False
        if not (on_gpu := [cell for cell in cells if cell.device == "gpu"]) or not (gpu := find_gpu()):
            return True
        needed = _COPIES * sum(step_cost(c.net, c.batch, PRECISIONS[c.precision]).value_bytes for c in on_gpu)
        needed += list(starting.values()).count("gpu") * _PROCESS_BYTES["gpu"]
        return needed <= share * (gpu.memory_bytes - (self._sensors.read().used_bytes or 0))

    @staticmethod
    def _prepare(entrant: Entrant) -> Fields:
        return entrant.worker.call(hold, id(entrant), entrant.prepare, entrant.cell, *entrant.arguments())

    def _prepare_side_by_side(self, entrants: Sequence[Entrant], on_ready: Note) -> dict[Entrant, Fields]:
        """First all the processes start. Then they compile, with two cores for each, since a first call is timed."""
        begun = list(self.map(_started, entrants))
        free_cores = threading.Semaphore(_side_by_side(max(each.cell.threads for each in entrants)))
        free_workers = {worker: threading.Lock() for worker in workers_of(*entrants)}

        def call(worker: Worker, *request: Any) -> Fields:
            with free_workers[worker], free_cores:  # no cores are held while a worker is awaited
                return outcome(worker.call, *request)

        def prepare(each: Entrant, fields: Fields) -> Fields:
            if (arguments := fields.get("arguments")) is not None:
                job = each.prepare, each.cell, *arguments
                fields = call(each.helper, rehearse, *job) if each.helper else {"status": "ok"}
                if fields["status"] == "ok":  # the helper's first call is the one that compiled
                    held = call(each.worker, hold, id(each), *job)
                    fields = held | fields if held["status"] == "ok" else held
            on_ready(f"{each.cell}: check {fields['status']}")
            return fields

        return dict(zip(entrants, self.map(prepare, entrants, begun), strict=True))

    def _time_group(self, prepared: dict[Entrant, Fields]) -> dict[Entrant, Fields]:
        jobs = {
            each: Job(each.cell.device, each.cell.threads, functools.partial(each.worker.call, sample_held, id(each)))
            for each, fields in prepared.items()
            if fields["status"] == "ok" and each.takes_turns
        }
        taken = self._turns.take_turns(jobs) | {each: prepared[each] for each in prepared if not each.takes_turns}

        def finish(each: Entrant) -> None:
            if each.afterwards and taken[each]["status"] == "ok":
                with contextlib.suppress(HandgradError):
                    taken[each] |= each.worker.call(each.afterwards, each.cell, *each.arguments())

        list((self.map if all(each.takes_turns for each in taken) else map)(finish, taken))
        for worker in {each.worker for each in prepared if each.worker.is_running}:
            with contextlib.suppress(HandgradError):  # a worker that fails is ended, which frees its memory too
                worker.call(release)
        return prepared | {
            each: prepared[each] | fields if fields["status"] == "ok" else fields for each, fields in taken.items()
        }
