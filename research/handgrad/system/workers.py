"""A child process that runs functions, so that a crash or a hang there costs one call and nothing else.

The child is a fresh interpreter, since forking after JAX has started hangs. It exits when its parent does.
"""

import contextlib
import faulthandler
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import IO, Any, TypeVar

from handgrad.errors import HandgradError
from handgrad_native.cache import cache_folder
from handgrad_native.processes import end_process, exit_status, kill_children

T = TypeVar("T")

# LLVM takes both user signals once Triton has compiled. Windows has none of the three.
_SHOW_STACKS: int | None = getattr(signal, "SIGURG", None)
_LOOKS, _LOOK_SECONDS = 20, 0.05  # at the log, for those stacks
_CALL_SECONDS = 3600  # for a caller that names no limit of its own


class WorkerError(HandgradError):
    """The call raised something other than a HandgradError, or its process died."""


class WorkerTimeoutError(WorkerError):
    """The call did not return in time. A note says where each thread was, if the process could tell."""


class Worker(contextlib.AbstractContextManager["Worker"]):
    """Starts its process on the first call, and again after a WorkerError: a failed GPU context stays failed.

    On Linux, `cores` are the only ones that it and its threads run on. `timeout` is the default of a call, in seconds.
    """

    def __init__(
        self, environment: Mapping[str, str] | None = None, cores: Sequence[int] = (), timeout: float = _CALL_SECONDS
    ) -> None:
        self._environment, self._cores, self._timeout = dict(environment or {}), cores, timeout
        self.is_retired = False  # then it starts no other process
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()

    def call(self, function: Callable[..., T], *args: Any, timeout: float | None = None) -> T:
        """`function(*args)`, run in the child. Both are pickled, so the function must be importable."""
        with self._lock:
            try:
                return self._exchange(pickle.dumps((function, args)), timeout or self._timeout)
            except BaseException as error:
                if isinstance(error, WorkerError) or not isinstance(error, HandgradError):
                    self.close()
                raise

    def _exchange(self, request: bytes, timeout: float) -> Any:
        process = self._process or self._start()
        if self.is_retired:
            raise CancelledError
        self._requests.put(request)  # a thread writes it, since a child that is stuck leaves the pipe full
        try:
            reply = self._replies.get(timeout=timeout)
        except queue.Empty:
            late = WorkerTimeoutError(f"no answer in {timeout:g} s")
            if stacks := self._stacks(process):
                late.add_note(stacks)
            raise late from None
        if self.is_retired:
            raise CancelledError
        if reply is None:
            raise WorkerError(self._cause_of_death(exit_status(process)))
        succeeded, result = pickle.loads(reply)
        if not succeeded:
            raise result
        return result

    def _start(self) -> subprocess.Popen[bytes]:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        self._requests: queue.Queue[bytes | None] = queue.Queue()
        self._replies: queue.Queue[bytes | None] = queue.Queue()
        # A temporary cache must be the parent's: a child that is killed could not remove its own.
        shared = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HANDGRAD_CACHE": str(cache_folder())}
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", "-c", "from handgrad.system.workers import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | shared | self._environment,
        )
        if self._cores and hasattr(os, "sched_setaffinity"):  # libraries start their threads after the first request
            os.sched_setaffinity(process.pid, self._cores)
        threading.Thread(target=_write_all, args=(process.stdin, self._requests), daemon=True).start()
        threading.Thread(target=_read_all, args=(process.stdout, self._replies), daemon=True).start()
        return process

    def _stacks(self, process: subprocess.Popen[bytes]) -> str:
        """The child shares the log's position, so reading must not move it."""
        if _SHOW_STACKS is None:
            return ""
        log, written = self._log.fileno(), b""
        start = os.fstat(log).st_size
        process.send_signal(_SHOW_STACKS)
        for _ in range(_LOOKS):
            time.sleep(_LOOK_SECONDS)
            earlier, written = written, os.pread(log, os.fstat(log).st_size - start, start)
            if written and written == earlier:
                break
        return written.decode(errors="replace")

    def _cause_of_death(self, status: int | None) -> str:
        if status is None:
            return "its process has closed its pipe, and has not exited"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        end = f"was killed by signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exited with {status}"
        return ": ".join([f"its process {end}", *last_words])

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            end_process(process)
            self._replies.put(None)  # another thread may be waiting for a reply
            self._requests.put(None)
            self._log.close()

    def __exit__(self, *_: object) -> None:
        self.close()


def _write_all(stream: IO[bytes], messages: queue.Queue[bytes | None]) -> None:
    """Sends each message, up to None. If the other side has gone, its reader tells of that."""
    with contextlib.suppress(OSError), stream:
        while (message := messages.get()) is not None:
            pickle.dump(message, stream)
            stream.flush()
            del message  # it may hold gigabytes


def _read_all(stream: IO[bytes], messages: queue.Queue[bytes | None]) -> None:
    """Queues each message, and None once the other side has gone."""
    with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(stream))
    messages.put(None)


def serve() -> None:
    """The child's loop."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    if _SHOW_STACKS is not None:
        faulthandler.register(_SHOW_STACKS)  # it needs no Python to run, so it also answers from inside a library
    # The pipes move to private descriptors, so that no library can read a request or print into a reply.
    requests_in, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    requests: queue.Queue[bytes | None] = queue.Queue()

    def follow_parent() -> None:
        _read_all(requests_in, requests)
        kill_children(os.getpid())
        os._exit(0)

    threading.Thread(target=follow_parent, daemon=True).start()
    while (request := requests.get()) is not None:
        pickle.dump(_answer(request), replies)
        replies.flush()
    threading.Event().wait()  # follow_parent ends the process


def _answer(request: bytes) -> bytes:
    try:
        function, args = pickle.loads(request)
        return pickle.dumps((True, function(*args)))
    except HandgradError as error:
        return pickle.dumps((False, error))
    except Exception as error:
        lines = str(error).strip().splitlines()
        failure = WorkerError(f"{type(error).__name__}: {lines[0] if lines else ''}"[:500])
        failure.add_note(traceback.format_exc())
        return pickle.dumps((False, failure))


def job_environment(threads: int, device: str = "gpu") -> dict[str, str]:
    """For a worker that opens back ends. Left to itself, JAX takes most of the GPU at once, and starves the others."""
    counts = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS")
    platforms = {"JAX_PLATFORMS": "cpu"} if device == "cpu" else {}
    return dict.fromkeys(counts, str(threads)) | platforms | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
