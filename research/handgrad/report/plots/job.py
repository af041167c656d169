"""Every figure that a folder's records allow, as PNG and SVG."""

import dataclasses
import functools
import io
import itertools
from collections.abc import Callable, Iterator

import matplotlib
from matplotlib.figure import Figure as Canvas

from handgrad.bench.sweep.record import SweepRecord, is_from
from handgrad.bench.timing.record import machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.compiler.identifiers import identifier
from handgrad.report.plots import kinds
from handgrad.report.plots.panels import NothingToDrawError, Records, own_sizes, varying
from handgrad.system.figures import png_of
from handgrad.system.words import Note

_KINDS: dict[str, Callable[[Records], Iterator[Canvas]]] = {
    "time-against-n": functools.partial(kinds.time_against, "n"),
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
    files: dict[str, bytes] = {}
    not_drawn = []
    own = {
        f"time-against-{identifier(key.removeprefix('sizes.'))}": functools.partial(kinds.time_against, key)
        for key in varying(records, own_sizes(records))
    }
    for kind, draw in (own | _KINDS).items():
        try:
            pages = draw(records)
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
