"""A surprise, and a control for one of its possible causes."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import SweepRecord
from handgrad.report.paradoxes.probes import Reading

Records = Sequence[SweepRecord]
Measure = Callable[[Sequence[Reading]], list[list[float]]]  # the samples of each, taken in turns
LONGEST_STEP_MS = 250  # of a case that is cheap to experiment on


@dataclass(frozen=True)
class Control:
    """Both sides of a surprise, with one cause changed."""

    cause: str  # a key of CAUSES
    slow: Reading
    fast: Reading
    facts: Mapping[str, Any] = field(default_factory=dict)
    is_last_resort: bool = False  # it is slow or unlikely, so it is timed only if no other control explains the gap


@dataclass(frozen=True)
class Surprise:
    paradox: str  # a key of PARADOXES
    cell: Cell
    seen: Sequence[Sequence[float]]  # the samples of the slow side and of the fast one
    slow: Reading
    fast: Reading
    facts: Mapping[str, Any] = field(default_factory=dict)
    other: Cell | None = None  # that of the fast side, if it is another
    controls: Sequence[Control] | None = None  # by default, they follow from where the profiles put the gap

    @property
    def size(self) -> float:
        return statistics.median(self.seen[0]) / statistics.median(self.seen[1])


def is_cheap(record: SweepRecord) -> bool:
    return record.median() <= LONGEST_STEP_MS and record.backend != "torch-compile"  # it compiles for every size


def where(cell: Cell) -> str:
    return f"{cell.backend} ({cell.setting})"
