"""The long jobs, with their progress shown."""

from collections.abc import Sequence

from handgrad.backends import BACKENDS, BackendInfo, backend_named, check_support, device_named
from handgrad.checking.run import CheckRecord, run_comparisons
from handgrad.checking.schedule import Comparison, Runner
from handgrad.cli.output import progress
from handgrad.errors import HandgradError
from handgrad.networks.base import Network
from handgrad.precision import precision_named
from handgrad.timing.bench import bench
from handgrad.timing.record import TimingRecord
from handgrad.timing.summary import figure


def chosen_backends(
    names: str | None, device: str | None, precision: str | None
) -> tuple[list[BackendInfo], str | None]:
    """The back ends, and the device in its usual spelling. A back end that is named must suit the other options."""
    device = None if device is None else device_named(device)
    if precision is not None:
        precision_named(precision)
    if names is None:
        return list(BACKENDS.values()), device
    backends = [backend_named(name) for name in dict.fromkeys(name.strip() for name in names.split(",")) if name]
    if not backends:
        raise HandgradError(f"--backends names no back end; choose from {', '.join(BACKENDS)}")
    for info in backends:
        check_support(info, precision, device)
    return backends, device


def run_check(comparisons: Sequence[Comparison], timeout: float) -> list[CheckRecord]:
    with progress("Checking", len(comparisons)) as advance:
        return run_comparisons(comparisons, timeout, lambda r: advance(f"{r.title}, {r.backend}, {r.precision}"))


def run_bench(net: Network, batch: int, runners: Sequence[Runner], timeout: float) -> list[TimingRecord]:
    records = []
    with progress("Timing", len(runners)) as advance:
        for record in bench(net, batch, runners, timeout):
            outcome = f"{figure(record.median())} ms a step" if record.status == "ok" else record.status
            advance(f"{record.backend}, {record.setting}: {outcome}")
            records.append(record)
    return records
