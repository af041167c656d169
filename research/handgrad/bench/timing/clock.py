"""One clock for every back end: the host's, around calls that are waited for."""

import functools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any

SAMPLES = 10
_SAMPLE_SECONDS = 0.02  # a thousand times what waiting for a GPU costs
_LONGEST_WARMED_SECONDS = 0.05  # in a longer call, filling the caches and waking the threads are a small part


def time_calls(call: Callable[[], Any], wait: Callable[[Any], object], calls: int) -> float:
    """Seconds from the first call until the work of the last has finished."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return time.perf_counter() - start


class RepeatedCall:
    """A call that is timed in several turns. It remembers how many calls fill a sample."""

    def __init__(self, call: Callable[[], Any], wait: Callable[[Any], object]) -> None:
        self._time = functools.partial(time_calls, call, wait)
        self._calls, self._fastest_seconds = 1, math.inf

    def take_samples(self, count: int) -> tuple[list[float], int]:
        """Times of a call in ms, and how many calls each is the mean of. Finding that number is the first warm-up."""
        if self._fastest_seconds == math.inf:
            while (seconds := self._time(self._calls)) < _SAMPLE_SECONDS:
                self._calls = math.ceil(self._calls * min(10, 1.2 * _SAMPLE_SECONDS / max(seconds, 1e-9)))
        elif self._fastest_seconds < _LONGEST_WARMED_SECONDS:
            # The first count is too low if the process was interrupted while it was being found.
            self._calls = max(self._calls, math.ceil(_SAMPLE_SECONDS / self._fastest_seconds))
            self._time(math.ceil(self._calls / 4))
        samples = [self._time(self._calls) / self._calls for _ in range(count)]
        self._fastest_seconds = min(self._fastest_seconds, *samples)
        return [1000 * seconds for seconds in samples], self._calls


def take_samples(
    call: Callable[[], Any], wait: Callable[[Any], object], count: int = SAMPLES
) -> tuple[list[float], int]:
    """All the samples in one turn."""
    return RepeatedCall(call, wait).take_samples(count)


def median_seconds(call: Callable[[], Any], wait: Callable[[Any], object]) -> float:
    """Returns the median time of a call, after a first call that compiles it."""
    wait(call())
    return statistics.median(take_samples(call, wait)[0]) / 1000
