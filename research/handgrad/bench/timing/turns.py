"""Times contenders in turns, so that a slow spell falls on all of them alike, and retakes spoilt turns."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

from handgrad.bench.pool import Fields, outcome
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.noise import is_steady
from handgrad.system.hardware.contention import Contention, ContentionMeter, overall

Key = TypeVar("Key")
ROUNDS = 5
_PATIENCE_SECONDS = 5  # a load that has lasted this long without a break is not waited for
_RETAKE_SHARE = 0.5  # of the rest of a run's time, which waits and retakes may add, besides those seconds
_MOST_RETAKE_SECONDS = 60  # for one comparison
_MOST_RETAKES = 10  # turns of one contender
_MOST_QUIET_TURNS = ROUNDS + 3  # samples that still spread after these do so by their nature
_LOOK_SECONDS = 0.2


class Job(NamedTuple):
    device: str
    threads: int
    sample: Callable[[int], Fields]  # takes a number of samples, and returns lists of them, or a failure


@dataclass(frozen=True)
class _Turn:
    fields: Fields
    contention: Contention
    is_disturbed: bool


def _series(turns: Sequence[_Turn]) -> dict[str, list[float]]:
    names = (name for name, value in turns[0].fields.items() if isinstance(value, list))
    return {name: [sample for turn in turns for sample in turn.fields[name]] for name in names}


class _Tally:
    """The turns that one contender keeps, a turn for each round."""

    def __init__(self) -> None:
        self.turns: list[_Turn] = []
        self.failure: Fields | None = None
        self._retakes = self._quiet_turns = 0

    def add(self, turn: _Turn) -> None:
        """A retaken turn takes the place of the worst, unless it is itself the worst."""
        self._quiet_turns += not turn.is_disturbed
        if turn.fields["status"] != "ok":
            self.failure = turn.fields
        elif len(self.turns) < ROUNDS:
            self.turns.append(turn)
        else:
            self._retakes += 1
            worst = self._worst([turn, *self.turns])
            self.turns = [turn if kept is worst else kept for kept in self.turns]

    @staticmethod
    def _worst(turns: Sequence[_Turn]) -> _Turn:
        """A disturbed turn, or else the one furthest from the median. Being fast is no merit, so no bias comes in."""
        quiet = [turn for turn in turns if not turn.is_disturbed] or turns
        medians = {name: statistics.median(samples) for name, samples in _series(quiet).items()}

        def distance(turn: _Turn) -> float:
            return max(abs(math.log(ms / median)) for name, median in medians.items() for ms in turn.fields[name])

        return max(turns, key=lambda turn: (turn.is_disturbed, distance(turn)))

    @property
    def is_noisy(self) -> bool:
        return any(turn.is_disturbed for turn in self.turns) or not all(map(is_steady, _series(self.turns).values()))

    def wants_retake(self, device: str) -> bool:
        """A CPU quota that pauses every turn would pause the next too."""
        if self.failure or self._quiet_turns >= _MOST_QUIET_TURNS:
            return False
        by_quota = (replace(turn.contention, programs=0, stolen=0, gpu=0).disturbs(device) for turn in self.turns)
        return self.is_noisy and not all(by_quota)

    def fields(self) -> Fields:
        if self.failure:
            return self.failure
        fields, each = self.turns[0].fields | _series(self.turns), SAMPLES // ROUNDS
        if calls := [turn.fields["calls_per_sample"] for turn in self.turns if "calls_per_sample" in turn.fields]:
            fields["calls_per_sample"] = {phase: min(counts[phase] for counts in calls) for phase in calls[0]}
        return fields | {
            "noisy": self.is_noisy,
            "disturbed_samples": each * sum(turn.is_disturbed for turn in self.turns),
            "retaken_samples": each * self._retakes,
            "contention": overall([turn.contention for turn in self.turns]),
        }


class TurnTaker:
    """A job's worker runs on the first `threads` of `cores`."""

    def __init__(self, meter: ContentionMeter, cores: Sequence[int]) -> None:
        self._meter, self._cores = meter, cores
        self._started = self._last_quiet = time.monotonic()
        self._is_busy, self._retake_seconds = False, 0.0

    def take_turns(self, jobs: Mapping[Key, Job]) -> dict[Key, Fields]:
        """The k-th samples of all jobs are from one round, unless they were retaken. A job that fails loses all."""
        tallies = {key: _Tally() for key in jobs}

        def take(key: Key) -> None:
            fields = outcome(jobs[key].sample, SAMPLES // ROUNDS)
            tallies[key].add(_Turn(fields, self._lap(jobs[key], rests=len(jobs) > 1), self._is_busy))

        if jobs:
            self._begin(next(iter(jobs.values())))
        for key in ROUNDS * list(jobs):
            if not tallies[key].failure:
                take(key)
        with self._retaking() as deadline:
            for key in _MOST_RETAKES * list(jobs):
                if tallies[key].wants_retake(jobs[key].device) and self._await_quiet(jobs[key], deadline):
                    take(key)
        return {key: tally.fields() for key, tally in tallies.items()}

    def take_once(self, job: Job) -> tuple[Fields, bool]:
        """The result of a job that takes no turns, and whether it was disturbed even when it was repeated."""
        self._begin(job)
        fields = job.sample(1)
        self._lap(job)
        is_disturbed = self._is_busy
        with self._retaking() as deadline:
            if is_disturbed and self._await_quiet(job, deadline):
                fields = job.sample(1)
                self._lap(job)
                is_disturbed = self._is_busy
        return fields, is_disturbed

    @contextlib.contextmanager
    def _retaking(self) -> Iterator[float]:
        """Yields the time at which retaking must stop."""
        start = time.monotonic()
        allowed = _PATIENCE_SECONDS + _RETAKE_SHARE * (start - self._started - self._retake_seconds)
        yield start + min(_MOST_RETAKE_SECONDS, allowed - self._retake_seconds)
        self._retake_seconds += time.monotonic() - start

    def _begin(self, job: Job) -> None:
        """Ends the lap of the preparations, which may have used any of the cores."""
        self._lap(job._replace(threads=len(self._cores)), rests=True)

    def _lap(self, job: Job, rests: bool = False) -> Contention:
        """With `rests`, it first lets our threads stop spinning, or they would slow the next contender."""
        if rests and job.device == "cpu":
            self._meter.await_rest()
        contention = self._meter.lap(self._cores[: job.threads])
        self._is_busy = contention.disturbs(job.device)
        if not self._is_busy:
            self._last_quiet = time.monotonic()
        return contention

    def _await_quiet(self, job: Job, deadline: float) -> bool:
        """Returns whether other programs have left the machine free before the deadline."""
        while self._is_busy and time.monotonic() < min(deadline, self._last_quiet + _PATIENCE_SECONDS):
            time.sleep(_LOOK_SECONDS)
            if job.device == "gpu":
                self._meter.look_at_idle_gpu()
            self._lap(job)
        return not self._is_busy and time.monotonic() < deadline
