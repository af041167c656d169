"""Calls made side by side, each in a fresh process."""

from collections.abc import Callable, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, TypeVar

from handgrad.system.workers import Worker

T = TypeVar("T")


class Crew(ThreadPoolExecutor):
    """Its threads use `call`. Leaving its `with` ends the processes, so Ctrl-C does not wait for one that hangs."""

    def __init__(self, size: int, timeout: float) -> None:
        super().__init__(size)
        self._timeout, self._is_dismissed = timeout, False
        self._workers: list[Worker] = []

    def call(self, function: Callable[..., T], *args: Any, environment: Mapping[str, str] | None = None) -> T:
        with Worker(environment) as worker:
            self._workers.append(worker)
            if self._is_dismissed:
                raise CancelledError
            return worker.call(function, *args, timeout=self._timeout)

    def __exit__(self, *_: object) -> None:
        self._is_dismissed = True
        for worker in self._workers:
            worker.close()
        self.shutdown(cancel_futures=True)
