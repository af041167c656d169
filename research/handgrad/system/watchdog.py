"""Ends a process that has stopped making progress. A wait for a GPU or a disk can be ended in no other way."""

import faulthandler
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_TICKS = 100  # time is counted in ticks, so that Ctrl-Z or a laptop's sleep costs only one


@contextmanager
def watchdog(seconds: float | None, last_words: str) -> Iterator[Callable[[], None]]:
    """Yields a function to call at each sign of progress. With none in `seconds`, the process exits with status 1."""
    is_done, ticks = threading.Event(), [0]

    def watch(tick: float) -> None:
        while not is_done.wait(tick):
            ticks[0] += 1
            if ticks[0] > _TICKS:
                faulthandler.dump_traceback(2)
                os.write(2, f"{last_words}\n".encode())
                os._exit(1)

    def progress() -> None:
        ticks[0] = 0

    if seconds:
        threading.Thread(target=watch, args=(seconds / _TICKS,), daemon=True).start()
    try:
        yield progress
    finally:
        is_done.set()
