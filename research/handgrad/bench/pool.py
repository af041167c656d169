"""The job runner.

A job is a config, a function that a worker process runs on it, and a record. A command is a grid of jobs: it takes
workers from a `Pool`, and passes each job through `outcome`, so that a failure costs only that job's record.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any

from handgrad.errors import BackendUnavailableError, DoesNotFitError, HandgradError, InconclusiveError
from handgrad.system.words import Note
from handgrad.system.workers import Worker, WorkerTimeoutError

Fields = dict[str, Any]  # some of the fields of a record
# Takes a title and a number of jobs, and gives the function to call as each job ends.
ProgressBar = Callable[[str, int], contextlib.AbstractContextManager[Note]]
_STATUSES = {
    BackendUnavailableError: "skipped",
    InconclusiveError: "skipped",
    DoesNotFitError: "oom",
    WorkerTimeoutError: "timeout",
}


def no_progress(title: str, total: int) -> contextlib.AbstractContextManager[Note]:
    return contextlib.nullcontext(lambda _: None)


def outcome(job: Callable[..., Fields], *args: Any) -> Fields:
    """The fields that `job(*args)` returns, with a `status`. If it fails, they are the `status` and the `reason`."""
    try:
        return {"status": "ok"} | job(*args)
    except HandgradError as error:
        return {"status": _STATUSES.get(type(error), "failed"), "reason": str(error)}


class Pool(ThreadPoolExecutor):
    """Reusable workers, and threads that drive up to `at_once` of them. `timeout` is for one call, in seconds.

    Leaving its `with` block ends the processes first, so Ctrl-C does not wait for a job that hangs.
    """

    def __init__(self, timeout: float, at_once: int = 1) -> None:
        super().__init__(at_once)
        self.timeout, self._is_closed, self._lock = timeout, False, threading.Lock()
        self._workers: dict[Hashable, Worker] = {}  # the most recently used is last

    def worker(
        self, environment: Mapping[str, str] | None = None, cores: Sequence[int] = (), name: Hashable = None
    ) -> Worker:
        """The same arguments give the same worker. Without a `name`, each thread has its own.

        Use it in a `with` block to end its process afterwards, so that the next job gets a fresh one.
        """
        key = name or threading.get_ident(), *(environment or {}).items(), *cores
        with self._lock:
            if self._is_closed:
                raise CancelledError
            self._workers[key] = self._workers.pop(key, Worker(environment, cores, self.timeout))
            return self._workers[key]

    def keep(self, count: int) -> None:
        """Ends the processes of all but the `count` most recently used workers, which frees their memory."""
        for worker in list(reversed(self._workers.values()))[count:]:
            worker.close()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._is_closed = True
        for worker in self._workers.values():
            worker.is_retired = True
        self.keep(0)
        self.shutdown(cancel_futures=True)
