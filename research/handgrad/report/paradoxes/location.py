"""Which operations hold a gap, by the profiles of its two sides."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from handgrad.bench.config import Cell
from handgrad.bench.timing.profiles.operations import Operation, Profile
from handgrad.report.paradoxes.probes import Reading
from handgrad.report.paradoxes.surprise import Surprise

Profiler = Callable[[Cell, str], Profile | None]  # of a phase; None if the profiler failed
KINDS = ("matmul", "other", "copy", "idle")
_SUSPECT = 0.2  # of the gap


def total(operations: Iterable[Operation], *kinds: str) -> float:
    return sum(each.ms for each in operations if each.kind in kinds or not kinds)


@dataclass(frozen=True)
class Location:
    """Each side's operations add up to its time in the records. A side with no profile is one of kind "whole"."""

    slow: Sequence[Operation]
    fast: Sequence[Operation]

    @property
    def is_known(self) -> bool:
        return not total(self.slow, "whole") + total(self.fast, "whole")

    @property
    def has_a_profile(self) -> bool:
        return not (total(self.slow, "whole") and total(self.fast, "whole"))

    def share(self, *kinds: str) -> float:
        return (total(self.slow, *kinds) - total(self.fast, *kinds)) / (total(self.slow) - total(self.fast))

    def may_be_in(self, *kinds: str) -> bool:
        return bool(total(self.slow, "whole")) or self.share(*kinds) >= _SUSPECT

    def twin(self, operation: Operation) -> Operation | None:
        """The fast side's matmul of the nearest shape, or its other operation of that name and the nearest time.

        A launch of several matmuls, or of one whose shape is unknown, is set only beside another such launch.
        """

        def distance(other: Operation) -> tuple[float, float]:
            if not (ours := operation.matmul) or not (theirs := other.matmul):
                return math.inf, abs(other.ms - operation.ms)
            sizes = sum(abs(math.log(a / b)) for a, b in zip(sorted(ours[:3]), sorted(theirs[:3]), strict=True))
            turn = abs(math.log(ours.rows / theirs.rows)) + (ours.left_is_transposed != theirs.left_is_transposed)
            return sizes + min(turn, 1) / 10, abs(other.ms - operation.ms)

        of_its_kind = [each for each in self.fast if each.kind == operation.kind]
        if operation.kind == "matmul":
            alike = [each for each in of_its_kind if bool(each.matmul) == bool(operation.matmul)]
        else:
            alike = [each for each in of_its_kind if each.name == operation.name]
        found = min(alike, key=distance, default=None)
        if found and found.kind == "matmul":  # PyTorch's profile adds up like launches, and XLA's does not
            return replace(found, ms=found.ms * operation.launches / found.launches)
        return found

    @property
    def guilty(self) -> Operation | None:
        """Of the kind that holds most of the gap, the operation that is furthest above its twin."""
        if not self.is_known:
            return None
        kind = max(KINDS, key=self.share)

        def excess(operation: Operation) -> float:
            if twin := self.twin(operation):
                return operation.ms - twin.ms
            # The fast side does a matmul's work too, in launches that cannot be matched with it.
            return operation.ms * (1 - total(self.fast, kind) / total(self.slow, kind) if kind == "matmul" else 1)

        return max((each for each in self.slow if each.kind == kind != "idle"), key=excess, default=None)


def _side(side: Reading, samples: Sequence[float], profiler: Profiler) -> list[Operation]:
    """Operations overlap and a profiler slows them, so they are scaled down if they exceed the whole.

    A CPU's speed varies, so there the whole is a call that was timed with the profile, and is scaled to the record.
    """
    ms, found, now = statistics.median(samples), list[Operation](), 0.0
    for weight, probe in side.terms:
        profile = profiler(probe.cell, *probe.options)
        if not profile or not profile.operations or total(profile.operations, "whole"):
            return [Operation(probe.cell.backend, "whole", "", ms, 0)]
        found += [replace(each, ms=weight * each.ms) for each in profile.operations]
        now += weight * profile.ms * (probe.cell.device == "cpu")
    scale = ms / max(now or ms, total(found))
    found = sorted((replace(each, ms=scale * each.ms) for each in found), key=lambda each: -each.ms)
    return [*found, Operation("idle", "idle", "", max(0.0, round(ms - total(found), 9)), 0)]


def locate(surprise: Surprise, profiler: Profiler) -> Location:
    return Location(_side(surprise.slow, surprise.seen[0], profiler), _side(surprise.fast, surprise.seen[1], profiler))
