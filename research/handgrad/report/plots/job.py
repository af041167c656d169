"""Every figure that a folder's records allow, as PNG and SVG."""

import dataclasses
import functools
import io
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence

import matplotlib
from matplotlib.figure import Figure as Canvas

from handgrad.bench.sweep.named_sizes import family, layer_sizes
from handgrad.bench.sweep.record import SweepRecord, is_from
from handgrad.bench.sweep.training.record import RunRecord
from handgrad.bench.sweep.training.tuning import studies
from handgrad.bench.timing.record import machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.compiler.identifiers import identifier
from handgrad.errors import HandgradError
from handgrad.report.plots import kinds, runs
from handgrad.report.plots.panels import NothingToDrawError, Records, own_sizes, varying
from handgrad.system.figures import png_of
from handgrad.system.words import Note

_KINDS: dict[str, Callable[[Records], Iterator[Canvas]]] = {
    "time-against-batch": functools.partial(kinds.time_against, "batch"),
    "roofline": kinds.roofline,
    "winners": kinds.winners,
    "backward-over-forward": kinds.backward_over_forward,
    "error-against-speed": kinds.error_against_speed,
}
_MOST_PAGES = 10


def with_ceilings(records: Records, note: Note) -> list[SweepRecord]:
    """A report's records lack the roofline's ceilings. They are measured now, if the records are from this machine."""
    if all(record.ceilings for record in records):
        return list(records)
    with Timer(note=note) as timer:

        @functools.cache
        def measured(device: str, precision: str, threads: int) -> dict[str, float] | None:
            note(f"Measuring the ceilings of the {device.upper()} in {precision}")
            with timer.alone(device):
                return timer.ceilings(device, precision, threads)

        return [
            dataclasses.replace(record, ceilings=measured(record.device, record.precision, record.threads))
            if not record.ceilings and is_from(record, machine_fields())
            else record
            for record in records
        ]


def figures(records: Records) -> tuple[dict[str, bytes], list[str]]:
    """Returns the files, and why any kind of figure is missing. All of `records` must have the status ok."""
    sized = list(map(_with_named_sizes, records))
    drawings = {
        f"time-against-{identifier(key.removeprefix('sizes.'))}": functools.partial(kinds.time_against, key, sized)
        for key in (*varying(sized, ["m", *own_sizes(sized)]), "n")
    }
    return _drawn(drawings | {name: functools.partial(draw, records) for name, draw in _KINDS.items()})


def _with_named_sizes(record: SweepRecord) -> SweepRecord:
    """Perceptrons such as 784-255-10 and 784-256-10 become one network, with an axis for each layer."""
    layers = {name: size for name, size in layer_sizes(record).items() if name != "n"}
    return dataclasses.replace(record, network=family(record), sizes=record.sizes | layers)


def run_figures(records: Sequence[RunRecord], target: float | None) -> tuple[dict[str, bytes], list[str]]:
    """The same for a sweep of training runs. `target` is an accuracy from 0 to 1, or an RMS error."""
    if not (found := studies(records)):
        raise HandgradError("no run of this sweep has finished, so there is no score to draw")
    if not (axes := dict.fromkeys(axis for study in found for axis in study.axes)):
        raise HandgradError("the runs on each data set differ in no option but the seed, so there is no axis to draw")
    if target is not None and target > 1 and all(study.metric == "accuracy" for study in found):
        raise HandgradError(f"an accuracy is from 0 to 1, so --target-score cannot be {target:g}")
    drawings: dict[str, Callable[[], Iterator[Canvas]]] = {}
    for axis in axes:
        name = re.sub(r"[\W_]", "-", axis)
        drawings[f"score-against-{name}"] = functools.partial(runs.score_against, axis, found)
        drawings[f"cost-against-{name}"] = functools.partial(runs.cost_against, axis, target, found)
    return _drawn(drawings)


def _drawn(drawings: Mapping[str, Callable[[], Iterator[Canvas]]]) -> tuple[dict[str, bytes], list[str]]:
    files: dict[str, bytes] = {}
    not_drawn = []
    for kind, draw in drawings.items():
        try:
            pages = draw()
        except NothingToDrawError as error:
            not_drawn.append(f"{kind}: {error}.")
            continue
        for number, canvas in enumerate(itertools.islice(pages, _MOST_PAGES), start=1):
            name = kind if number == 1 else f"{kind}-{number}"
            files |= {f"{name}.png": png_of(canvas), f"{name}.svg": _svg_of(canvas)}
        if next(pages, None):
            not_drawn.append(f"{kind}: the pages past the first {_MOST_PAGES}; handgrad.load_results has every record.")
    return files, not_drawn


def _svg_of(canvas: Canvas) -> bytes:
    """With its text as text, and the same bytes for the same records."""
    svg = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "handgrad"}):
        canvas.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return svg.getvalue()
