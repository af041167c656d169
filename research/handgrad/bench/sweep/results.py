"""A folder's timing records, for pandas and for a spreadsheet."""

import contextlib
import csv
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from handgrad.backends import backend_named, check_support
from handgrad.bench.check.schedule import is_program
from handgrad.bench.sweep.record import Item, SweepRecord, attached
from handgrad.bench.sweep.training.record import RunRecord
from handgrad.bench.timing.record import PHASES
from handgrad.errors import HandgradError, whole_number
from handgrad.model import opened_all, parse_network
from handgrad.system.storage import as_json, read_records
from handgrad.system.words import as_text

if TYPE_CHECKING:
    import pandas

_CEILINGS = ("bytes_per_second", "flops_per_second")


def results_file(folder: Path) -> Path:
    """A sweep's table stands for the records beside it."""
    if folder.is_file():
        return folder.with_suffix(".jsonl") if folder.suffix == ".csv" else folder
    return folder / "results.jsonl"


def holds_runs(folder: Path) -> bool:
    """Whether the folder's records are those of a sweep with `task: train`."""
    with contextlib.suppress(OSError, ValueError, RecursionError), results_file(folder).open("rb") as file:
        return isinstance(first := json.loads(file.readline()), dict) and first.get("task") == "train"
    return False


def read_results(folder: Path) -> list[SweepRecord]:
    """The folder is that of a report, or of a sweep, which may be running or may have been killed."""
    if holds_runs(folder):
        raise HandgradError(f"{folder} holds training runs, and no timings of a step; `handgrad plot` draws those")
    return _read(folder, SweepRecord)


def read_runs(folder: Path) -> list[RunRecord]:
    return _read(folder, RunRecord)


def _read(folder: Path, kind: type[Item]) -> list[Item]:
    path = results_file(folder)
    try:
        records = read_records(path, kind)
    except OSError as error:
        raise HandgradError(
            f"cannot read {path}: {error.strerror}; name the --out folder of a sweep or a report"
        ) from None
    if not records:
        raise HandgradError(f"{path} holds no record")
    return records


def timed_results(folder: Path) -> list[SweepRecord]:
    """Returns the back ends' records that have timings, checked for what a figure or a control will take from it."""
    records = [record for record in read_results(folder) if record.status == "ok" and not is_program(record.backend)]
    if not records:
        raise HandgradError(f"no record in {folder} has timings")
    for record in records:
        try:
            check_support(backend_named(record.backend), record.precision, record.device)
            if record.network_digest is None:
                parse_network(record.network, record.n, record.m, sizes=record.sizes)
            whole_number("n", record.n)
            whole_number("batch", record.batch), whole_number("threads", record.threads)
            if any(min(record.samples(phase) or [0]) <= 0 for phase in PHASES):
                raise HandgradError("it lacks a positive time for forward, backward or the step")
            if record.ceilings and min(record.ceilings.get(rate, 0) for rate in _CEILINGS) <= 0:
                raise HandgradError(f"its ceilings must be a positive {' and '.join(_CEILINGS)}")
        except HandgradError as error:
            raise HandgradError(f"a record in {folder} cannot be used: {error}") from None
    return records


def runnable_results(folder: Path, files: Sequence[str]) -> list[SweepRecord]:
    """Returns the records that can be timed again. Of users' network files, only those in `files` are run."""
    records, sources = timed_results(folder), opened_all(files, layers=True)
    timed = {record.network for record in records if record.network_digest is not None}
    if stray := [name for name in sources if name not in timed]:
        raise HandgradError(f"{folder} has no timings of a file called {stray[0]}")
    if unnamed := sorted(timed - set(sources)):
        raise HandgradError(
            f"{folder} has timings of the network in {unnamed[0]!r}, and records never run code by themselves; "
            "add --network with that file's path"
        )
    return attached(records, sources, "time it again, or name the file as it was")


def _row(record: SweepRecord) -> dict[str, Any]:
    """What was run and its medians come first. A field that is a mapping becomes columns such as `hardware.gpu`."""
    fields = as_json(record)
    first = ("network", "n", "m", "batch", "backend", "device", "precision", "threads", "status", "noisy")
    sizes = {f"sizes.{name}" if name in fields else name: size for name, size in fields.pop("sizes").items()}
    row = {name: fields.pop(name) for name in first} | sizes
    row |= {f"{phase}_median_ms": record.median(phase) if record.samples(phase) else None for phase in PHASES}
    for name, value in fields.items():
        if isinstance(value, dict):
            row |= {f"{name}.{key}": inner for key, inner in value.items()}
        elif name not in ("ceilings", "contention"):
            row[name] = value
    return row


def load_results(folder: str | os.PathLike[str]) -> "pandas.DataFrame":
    """One row for each timing record in the `--out` folder of a sweep or a report, failures included.

    The columns are the records' fields, and `forward_median_ms`, `backward_median_ms` and `step_median_ms`. Samples
    stay lists, `network` stays text, and nested fields are named like `hardware.gpu`. `noisy` marks the timings that
    other programs disturbed, or whose samples did not settle.

    A sweep with `task: train` has a row for each run: its options, `status`, `loss`, `accuracy` or `rmse`, `seconds`
    and `folder`. The option `loss` is in the column `loss_function`, and `history` holds the rows of its curve.csv.
    """
    import pandas

    if not isinstance(folder, str | os.PathLike):
        raise HandgradError(f"folder must be a path, not {folder!r}")
    if holds_runs(Path(folder)):
        runs = pandas.DataFrame(record.row() for record in read_runs(Path(folder)))
        return runs.astype(dict.fromkeys(("loss", "accuracy", "rmse", "r2", "seconds"), float))
    frame = pandas.DataFrame(map(_row, read_results(Path(folder))))
    return frame.astype({"m": "Int64", "noisy": "boolean", **{f"{phase}_median_ms": float for phase in PHASES}})


def as_csv(records: Sequence[SweepRecord]) -> bytes:
    """Each sample has a column of its own."""
    rows = []
    for record in records:
        row = _row(record) | {"cores": " ".join(map(str, record.cores or []))}
        for phase in PHASES:
            row |= {f"{phase}_ms.{k}": sample for k, sample in enumerate(row.pop(f"{phase}_ms") or [], start=1)}
        rows.append(row)
    return _csv_of(rows)


def runs_as_csv(records: Sequence[RunRecord]) -> bytes:
    """Each run's history is in its own curve.csv."""
    return _csv_of([{name: value for name, value in record.row().items() if name != "history"} for record in records])


def _csv_of(rows: Sequence[dict[str, Any]]) -> bytes:
    """The byte-order mark is how Excel knows UTF-8."""
    rows = [{name: as_text(value) if isinstance(value, str) else value for name, value in row.items()} for row in rows]
    text = io.StringIO()
    writer = csv.DictWriter(text, list({name: None for row in sorted(rows, key=len, reverse=True) for name in row}))
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue().encode("utf-8-sig")
