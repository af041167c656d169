"""Times back ends one after another, each in a process of its own. Whatever goes wrong with one becomes its record."""

import functools
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from handgrad import __version__
from handgrad.backends import BACKENDS, BackendInfo, check_support
from handgrad.bench.check.agreement import require_room_for_reference
from handgrad.bench.check.schedule import Runner
from handgrad.bench.pool import ProgressBar
from handgrad.bench.timing import measure as in_worker
from handgrad.bench.timing.record import TimingRecord
from handgrad.errors import BackendUnavailableError, DoesNotFitError, HandgradError
from handgrad.model.networks.base import Network
from handgrad.model.networks.variant import Variant
from handgrad.system.hardware import summary
from handgrad.system.hardware.host import cpu_count
from handgrad.system.words import figure
from handgrad.system.workers import Worker, WorkerTimeoutError, job_environment

_STATUSES = {BackendUnavailableError: "skipped", DoesNotFitError: "oom", WorkerTimeoutError: "timeout"}


def default_runner(info: BackendInfo, device: str | None, precision: str | None, has_gpu: bool) -> Runner:
    on_gpu = "gpu" in info.devices and (has_gpu or "cpu" not in info.devices or info.interpreted_on_cpu)
    return Runner(info.name, device or ("gpu" if on_gpu else "cpu"), precision or info.precisions[0])


def require_timeable(runner: Runner) -> None:
    info = BACKENDS[runner.backend]
    try:
        check_support(info, runner.precision, runner.device)
    except HandgradError as error:
        raise BackendUnavailableError(str(error)) from None
    if info.interpreted_on_cpu and runner.device == "cpu":
        raise BackendUnavailableError(f"{info.name} on the CPU is an interpreter, for checks only; time it on a GPU")


@functools.cache
def machine_fields() -> dict[str, Any]:
    return {"hardware": summary.hardware(), "versions": summary.versions(), "handgrad_version": __version__}


def shared_fields(net: Network, batch: int) -> dict[str, Any]:
    """Those of a TimingRecord that do not depend on the back end."""
    m = net.m if isinstance(net, Variant) and net.uses_m else None
    subject = {"network": net.name, "network_digest": net.digest, "n": net.n, "m": m, "batch": batch}
    return {**subject, "threads": cpu_count(), **machine_fields()}


def failure_fields(error: HandgradError) -> dict[str, Any]:
    return {"status": _STATUSES.get(type(error), "failed"), "reason": str(error)}


def bench(
    net: Network,
    batch: int,
    runners: Sequence[Runner],
    timeout: float,
    measure: Callable[[Network, Runner, Path], dict[str, Any]] = in_worker.measure,
) -> Iterator[TimingRecord]:
    """One record for each runner, as it finishes. `timeout` is for each one, in seconds."""
    require_room_for_reference(net, batch)
    record = functools.partial(TimingRecord, **shared_fields(net, batch))
    with tempfile.TemporaryDirectory(prefix="handgrad-") as folder:

        @functools.cache
        def workload(precision: str) -> Path | HandgradError:
            path = Path(folder) / precision
            try:
                with Worker(job_environment(cpu_count(), "cpu")) as worker:
                    worker.call(in_worker.save_workload, net, batch, precision, path, timeout=timeout)
            except HandgradError as error:
                return type(error)(f"the reference could not be computed: {error}")
            return path

        for runner in runners:
            try:
                require_timeable(runner)
                with Worker(job_environment(cpu_count(), runner.device)) as worker:
                    worker.call(in_worker.require_backend, net, runner, timeout=timeout)
                    if isinstance(path := workload(runner.precision), HandgradError):
                        raise path
                    outcome = {"status": "ok", **worker.call(measure, net, runner, path, timeout=timeout)}
            except HandgradError as error:
                outcome = failure_fields(error)
            yield record(**vars(runner), **outcome)


def run_bench(
    net: Network, batch: int, runners: Sequence[Runner], timeout: float, progress: ProgressBar
) -> list[TimingRecord]:
    records = []
    with progress("Timing", len(runners)) as advance:
        for record in bench(net, batch, runners, timeout):
            outcome = f"{figure(record.median())} ms a step" if record.status == "ok" else record.status
            advance(f"{record.backend}, {record.setting}: {outcome}")
            records.append(record)
    return records
