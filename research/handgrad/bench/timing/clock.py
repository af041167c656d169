"""One clock for every back end: the host's, around calls that are waited for."""

import math
import statistics
import time
from collections.abc import Callable
from typing import Any

SAMPLES = 10
_SAMPLE_SECONDS = 0.02  # a thousand times what waiting for a GPU costs


def time_calls(call: Callable[[], Any], wait: Callable[[Any], object], calls: int) -> float:
    """Seconds from the first call until the work of the last has finished."""
    start = time.perf_counter()
    for _ in range(calls - 1):
        call()
    wait(call())
    return time.perf_counter() - start


def take_samples(
    call: Callable[[], Any], wait: Callable[[Any], object], count: int = SAMPLES
) -> tuple[list[float], int]:
    """Times of a call in ms, and how many calls each is the mean of. Finding that number is the warm-up."""
    calls = 1
    while (seconds := time_calls(call, wait, calls)) < _SAMPLE_SECONDS:
        calls = math.ceil(calls * min(10, 1.2 * _SAMPLE_SECONDS / max(seconds, 1e-9)))
    return [1000 * time_calls(call, wait, calls) / calls for _ in range(count)], calls


def median_seconds(call: Callable[[], Any], wait: Callable[[Any], object]) -> float:
    """Returns the median time of a call, after a first call that compiles it."""
    wait(call())
    return statistics.median(take_samples(call, wait)[0]) / 1000
