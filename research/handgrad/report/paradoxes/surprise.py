"""What a paradox consists of, and how its detector chooses among records."""

import functools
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
    "A step takes {slow} ms in {on}, and {fast} ms in {other}.",
    "В {on} итерация занимает {slow} мс, а в {other} — {fast} мс.",
)


class NotSeenError(Exception):
    """A detector raises this where the evidence does not show its paradox."""


@dataclass(frozen=True)
class Cause:
    name: str  # it is stored, and no other cause has it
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
    seen: Sequence[Sequence[float]]  # the samples of the slow side and of the fast one
    slow: Reading
    fast: Reading
    controls: Sequence[Control]  # a narrower cause before one that includes it
    facts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Evidence:
    """What a detector looks at: the records, and new measurements."""

    records: Records
    measure: Measure

    def strongest(self, suits: Callable[[SweepRecord], bool], strength: Callable[[SweepRecord], float]) -> SweepRecord:
        return strongest(((record,) for record in self.records if suits(record)), strength)[0]

    def slower_pair(self, apart_from: str, is_odd: Callable[[SweepRecord, SweepRecord], bool]) -> Pair:
        """Finds the strongest odd pair of records that differ in one field."""
        return strongest(slower_pairs(alike(self.records, apart_from), is_odd))

    def probe(
        self, cell: Cell, slow: Reading, fast: Reading, controls: Sequence[Control], times: float = 1, **facts: Any
    ) -> Surprise:
        """Measures what no record shows. It is a surprise if `slow` clearly takes over `times` as long as `fast`."""
        greater, less = self.measure([slow, fast])
        if not clearly_exceeds(greater, [times * sample for sample in less]):
            raise NotSeenError
        return Surprise(cell, (greater, less), slow, fast, controls, facts)


@dataclass(frozen=True)
class Paradox:
    """Its texts may use the surprise's facts, `slow` and `fast` in ms, and `on` for the back end."""

    name: str
    title: Text
    observation: Text
    sides: tuple[Text, Text]  # the slow one and the fast one, in the table and the plot
    detect: Callable[[Evidence], Surprise]


def paradox(name: str, title: Text, observation: Text, sides: tuple[Text, Text]) -> Callable[..., Paradox]:
    """Decorates a detector with its words."""
    return functools.partial(Paradox, name, title, observation, sides)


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


def strongest(candidates: Iterable[RecordsT], strength: Callable[..., float] | None = None) -> RecordsT:
    """Prefers candidates that are cheap to experiment on. By default, the strength of a pair is its ratio."""
    measure = strength or (lambda slow, fast: slow.median() / fast.median())
    if not (found := list(candidates)):
        raise NotSeenError
    return max(found, key=lambda each: (all(map(_is_cheap, each)), measure(*each)))


def between(slow: SweepRecord, fast: SweepRecord, controls: Sequence[Control], **facts: Any) -> Surprise:
    """One record's step against another's, which the texts call `other`."""
    facts |= {"other": where(fast), "precisions_differ": slow.precision != fast.precision}
    seen = slow.samples("step"), fast.samples("step")
    return Surprise(slow.cell, seen, timed(slow.cell), timed(fast.cell), controls, facts)
