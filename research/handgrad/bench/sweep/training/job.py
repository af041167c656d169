"""One job of a training sweep: a run of `train` in a worker, which has the GPU and the cores to itself."""

import dataclasses
import socket
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handgrad.backends import backend_named
from handgrad.bench.config import default_runner
from handgrad.bench.pool import Fields, outcome
from handgrad.bench.sweep.training.grid import RENAMED, train_arguments
from handgrad.bench.sweep.training.record import Epoch, Options, RunCell, RunRecord
from handgrad.bench.timing.timer import Timer
from handgrad.errors import DivergedError, HandgradError
from handgrad.model import Network, NetworkSource, parse_network
from handgrad.system.hardware.contention import ContentionMeter
from handgrad.system.hardware.gpu import bus_address, cuda_devices, find_gpu
from handgrad.system.hardware.sensors import Sensors
from handgrad.system.workers import job_environment
from handgrad.training.settings import COLUMNS, DIALECT, FILES, Settings, settled

if TYPE_CHECKING:
    from handgrad.training.problem import Problem

MOST_SECONDS = 7 * 24 * 3600  # of a run. --timeout is for a run that makes no progress
_CHOSEN = ("batch", "optimizer", "lr", "schedule", "weight_decay", "seed", "backend", "precision", "device", "loss")
_READING = (*FILES, *RENAMED.values(), *COLUMNS, *DIALECT)  # the options that a fingerprint depends on
_PATHS = (*FILES, "network")  # only in a cell do these know their folder
_SET_AT_START = ("vram", "devices")  # JAX takes these only in a new process
_HUNG = "training hung"


def _epochs(history: Sequence[dict[str, Any]]) -> Fields:
    epochs = [Epoch(**{each.name: row[each.name] for each in dataclasses.fields(Epoch)}) for row in history]
    return {"history": epochs, "seconds": sum(epoch.seconds for epoch in epochs) if epochs else None}


def _posed(options: Options) -> "Problem":
    """Reads the data, and makes the choices that depend on it."""
    from handgrad.training.problem import pose

    arguments = train_arguments(options)
    return pose(settled(arguments), {name: Path(arguments[name]) for name in FILES if name in arguments}, note=len)


def _described(cell: RunCell, settings: Settings, rows: int, fingerprint: str, own: Network | None) -> Fields:
    """`rows` are the training rows, and `own` is the network if it is the user's."""
    chosen = {name: getattr(settings, name) for name in _CHOSEN if name not in cell.options}
    if (settings.batch or 0) > rows:
        chosen["batch"] = rows
    return {
        "chosen": {name: value for name, value in chosen.items() if value is not None},
        "fingerprint": fingerprint if "data" in cell.options else None,
        "network_digest": own.digest if own else None,
        "network_sizes": own.sizes if own else None,
    }


def train_cell(cell: RunCell, timeout: float) -> Fields:
    """Runs in the worker. A run that was cut off goes on from its checkpoint."""
    import jax

    from handgrad.training.folder import RunFolder
    from handgrad.training.job import train
    from handgrad.training.problem import network_of

    folder, arguments, ended = RunFolder(cell.sweep_folder / cell.folder), train_arguments(cell.options), list[Any]()
    arguments |= {"resume" if folder.has_checkpoint else "overwrite": True, "on_epoch": ended.append}
    try:
        result = train(arguments.pop("network"), out=folder.path, quiet=True, timeout=timeout, **arguments)
    except DivergedError as error:  # its folder may have no description yet
        problem = _posed(cell.options)
        runner = default_runner(backend_named(problem.settings.backend), cell.device, problem.settings.precision, True)
        settings = dataclasses.replace(problem.settings, device=runner.device, precision=runner.precision)
        own = problem.net if problem.net.digest else None
        described = _described(cell, settings, problem.split.training, problem.fingerprint, own)
        return {"status": "diverged", "reason": str(error), **_epochs(ended), **described}
    finally:
        jax.clear_caches()  # or the worker would keep the programs of all its runs
    saved = folder.description()[0]
    own = network_of(dataclasses.replace(saved, network=cell.network)) if saved.network_digest else None
    scores = ("loss", "accuracy", "rmse", "r2", "scored_on", "epochs_scored_on", "kept_epoch")
    return {
        **{name: getattr(result, name) for name in scores},
        **_epochs(result.history),
        **_described(cell, saved, result.training_rows, saved.fingerprint, own),
        "steps_per_epoch": -(-result.training_rows // result.batch),
    }


def run_cell(timer: Timer, cell: RunCell) -> RunRecord:
    """The runs of one back end share a worker, unless one has failed."""
    environment, on_gpu = job_environment(len(timer.cores), cell.device), cell.device == "gpu" and bool(find_gpu())
    worker = timer.worker(environment, timer.cores, cell.options.get("backend", "jax"))
    timer.keep(0 if (is_own := any(name in cell.options for name in _SET_AT_START)) else 1)
    with timer.alone(cell.device):
        started, meter = time.time(), ContentionMeter(Sensors(bus_address(cuda_devices()[0])) if on_gpu else None)
        fields = outcome(lambda: worker.call(train_cell, cell, timer.timeout, timeout=MOST_SECONDS))
        fields |= {"host": socket.gethostname(), "card": timer.gpu if on_gpu else None}
        fields |= {"started": started, "finished": time.time(), "noisy": meter.lap(timer.cores).disturbs(cell.device)}
    if _HUNG in fields.get("reason", ""):
        fields |= {"status": "timeout", "reason": f"its steps made no progress for {timer.timeout:g} s"}
    if is_own or fields["status"] == "oom":
        worker.close()
    return RunRecord.of(cell, fields)


def require_same_networks(records: Sequence[RunRecord], names: Sequence[str], remedy: str) -> list[RunRecord]:
    sources = {str(name): name for name in names if isinstance(name, NetworkSource)}
    for record in records:
        if record.network_sizes and (source := sources.get(record.cell.network)):
            sizes = {k: v for k, v in record.network_sizes.items() if k == "n" or k in source.defaults}
            if parse_network(source, sizes=sizes).digest != record.network_digest:
                raise HandgradError(f"{source.file} has changed since it was trained; {remedy}")
    return list(records)


def _reading(record: RunRecord) -> tuple[Any, ...]:
    """The loss, or else the network, decides whether the targets are read as classes."""
    return *map(record.options.get, _READING), (record.options | record.chosen).get("loss") or record.cell.network


def _changed(record: RunRecord, remedy: str) -> HandgradError:
    return HandgradError(f"{record.options['data']} has changed since the earlier runs of this sweep; {remedy}")


def require_same_data(new: RunRecord, earlier: Sequence[RunRecord], remedy: str) -> None:
    """Scores on two versions of a file must not meet in one figure."""
    for record in earlier:
        if new.fingerprint and record.fingerprint not in (None, new.fingerprint) and _reading(record) == _reading(new):
            raise _changed(new, remedy)


def require_current_data(cells: Sequence[RunCell], records: Sequence[RunRecord], remedy: str) -> None:
    """Reads the data of the runs that are done, whose scores must not pass for those of a file that has changed.

    That includes the runs of another grid on the same files, since a figure shows them too.
    """
    located = {str(cell.options[name]): cell.options[name] for cell in cells for name in _PATHS if name in cell.options}

    def can_be_read(record: RunRecord) -> bool:
        names = _PATHS if record.network_digest else FILES
        return all(record.options[name] in located for name in names if name in record.options)

    for record in {_reading(each): each for each in records if each.fingerprint and can_be_read(each)}.values():
        paths = {name: located.get(str(path), path) for name, path in record.options.items() if name in _PATHS}
        try:
            is_same = _posed(record.options | paths).fingerprint == record.fingerprint
        except HandgradError as error:
            raise HandgradError(f"the earlier runs' data can no longer be read as it was ({error}); {remedy}") from None
        if not is_same:
            raise _changed(record, remedy)
