"""What a paradox's file provides, and how its detector chooses among records."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from handgrad.bench.config import Cell
from handgrad.bench.sweep.record import SweepRecord, grouped
from handgrad.bench.timing.noise import clearly_exceeds
from handgrad.report.language import Text
from handgrad.report.paradoxes.probes import Reading, timed

Records = Sequence[SweepRecord]
Measure = Callable[[Sequence[Reading]], list[list[float]]]  # the samples of each, taken in turns
Pair = tuple[SweepRecord, SweepRecord]  # the slower first
RecordsT = TypeVar("RecordsT", bound=tuple[SweepRecord, ...])
LONGEST_STEP_MS = 250  # of a case that is cheap to experiment on
TWO_STEPS = Text(
    "A step takes {slow} ms in {on}, and {fast} ms in {other}.", "Шаг занимает {slow} мс в {on} и {fast} мс в {other}."
)


@dataclass(frozen=True)
class Cause:
    name: str
    words: Text
    control: Text  # what is changed, in the imperative


@dataclass(frozen=True)
class Control:
    """Both sides of a surprise, with one cause changed."""

    cause: Cause
    slow: Reading
    fast: Reading
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Surprise:
    cell: Cell
    seen: tuple[Sequence[float], Sequence[float]]  # the samples of the slow side and of the fast one
    slow: Reading
    fast: Reading
    controls: Sequence[Control]  # a narrower cause before one that includes it
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Evidence:
    """What a detector looks at: the records, and new measurements."""

    records: Records
    measure: Measure

    def slower_pair(self, apart_from: str, is_odd: Callable[[SweepRecord, SweepRecord], bool]) -> Pair | None:
        """Finds the strongest odd pair of records that differ in one field."""
        return strongest(slower_pairs(alike(self.records, apart_from), is_odd))

    def probe(
        self, cell: Cell, slow: Reading, fast: Reading, controls: Sequence[Control], times: float = 1, **facts: Any
    ) -> Surprise | None:
        """Measures what no record shows. It is a surprise if `slow` clearly takes over `times` as long as `fast`."""
        greater, less = self.measure([slow, fast])
        is_surprising = clearly_exceeds(greater, [times * sample for sample in less])
        return Surprise(cell, (greater, less), slow, fast, controls, facts) if is_surprising else None


@dataclass(frozen=True)
class Paradox:
    """Its texts may use the surprise's facts, `slow` and `fast` in ms, and `on` for the back end."""

    name: str
    title: Text
    observation: Text
    sides: tuple[Text, Text]  # the slow one and the fast one, in the table and the plot
    causes: Sequence[Cause]
    detect: Callable[[Evidence], Surprise | None]


def where(cell: Cell) -> str:
    return f"{cell.backend} ({cell.setting})"


def alike(records: Records, *apart_from: str) -> list[list[SweepRecord]]:
    """Groups the records whose cells differ only in these fields."""
    blanks: dict[str, Any] = dict.fromkeys(apart_from)
    return grouped(records, lambda record: replace(record.cell, **blanks))


def slower_pairs(groups: Iterable[Records], is_odd: Callable[[SweepRecord, SweepRecord], bool]) -> Iterator[Pair]:
    """Pairs within a group whose first is clearly the slower, where `is_odd` says that it should not be."""
    for slow, fast in (pair for group in groups for pair in itertools.permutations(group, 2)):
        if is_odd(slow, fast) and clearly_exceeds(slow.samples("step"), fast.samples("step")):
            yield slow, fast


def _is_cheap(record: SweepRecord) -> bool:
    return record.median() <= LONGEST_STEP_MS and record.backend != "torch-compile"  # it compiles for every size


def strongest(candidates: Iterable[RecordsT], strength: Callable[..., float] | None = None) -> RecordsT | None:
    """Prefers candidates that are cheap to experiment on. By default, the strength of a pair is its ratio."""
    measure = strength or (lambda slow, fast: slow.median() / fast.median())
    return max(candidates, key=lambda each: (all(map(_is_cheap, each)), measure(*each)), default=None)


def strongest_record(records: Iterable[SweepRecord], strength: Callable[[SweepRecord], float]) -> SweepRecord | None:
    found = strongest(((record,) for record in records), strength)
    return found[0] if found else None


def between(pair: Pair, controls: Sequence[Control], **facts: Any) -> Surprise:
    """One record's step against another's, which the texts call `other`."""
    slow, fast = pair
    facts |= {"other": where(fast), "precisions_differ": slow.precision != fast.precision}
    seen = slow.samples("step"), fast.samples("step")
    return Surprise(slow.cell, seen, timed(slow.cell), timed(fast.cell), controls, facts)
