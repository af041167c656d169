"""`stress -- COMMAND`: runs a user's own job to its end, and logs what it takes of the machine.

Several copies run in stages: one alone, then 2, 4 and so on, and at last all. So a job that fails does so once, and
what it downloads or compiles at its first start is there before the copies could race for it.
"""

import contextlib
import json
import math
import os
import select
import shutil
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import psutil

from handgrad.bench.stress import keeper
from handgrad.bench.stress.devices import Place
from handgrad.bench.stress.job import Show, header_of
from handgrad.bench.stress.log import COMMAND, End, Exit, Failure, Header, LogWriter, Sample
from handgrad.bench.stress.request import Request, require_seconds
from handgrad.bench.stress.usage import TreeMeter
from handgrad.bench.stress.watch import Watch, disturbs
from handgrad.errors import HandgradError
from handgrad.system.words import printable
from handgrad_native.processes import end_process, exit_status

OUTPUTS = "output-*.txt"
# Left to themselves, JAX and TensorFlow take most of a GPU at their start, which hides what the job needs.
_GROW_AS_NEEDED = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "TF_FORCE_GPU_ALLOW_GROWTH": "true"}
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_DELAYED = 0.1  # of the time. Other programs do no harm to a job that waits less for a core
_START_SECONDS, _STOP_SECONDS = 120, 4 * keeper.GRACE_SECONDS


@dataclass(frozen=True)
class CommandRequest:
    command: list[str]
    seconds: float | None  # after which it is stopped
    is_confined: bool  # whether each place gets a copy of its own; else one copy sees them all, as it would unwatched
    output: IO[Any] | int | None = None  # for a lone copy, in place of standard output

    def __post_init__(self) -> None:
        if not self.command:
            raise HandgradError("name a command after --, as in: handgrad stress -- python train.py")
        if os.name != "posix":
            raise HandgradError("stress watches a command only under Linux or macOS; on Windows, use WSL 2")
        if not shutil.which(name := self.command[0]):
            is_script = Path(name).is_file() and name.endswith(".py")
            remedy = f"write python {name}" if is_script else "no shell runs it, so for pipes or variables use sh -c"
            raise HandgradError(f"{name!r} is not a program that can be run; {remedy}")
        if self.seconds is not None:
            require_seconds(self.seconds)


def command_header(request: CommandRequest, places: Sequence[Place]) -> Header:
    words = [word.encode(errors="replace").decode() for word in request.command]  # a log must be Unicode
    return replace(header_of(Request(1, [COMMAND]), places), seconds=request.seconds, command=words)


def watch_command(request: CommandRequest, places: Sequence[Place], log: LogWriter, folder: Path, show: Show) -> None:
    """Ctrl-C is not raised again: the log tells of it. A `KeyboardInterrupt` may hold another signal to pass on."""
    groups = [[place] for place in places] if request.is_confined else [list(places)]
    try:
        for copies in (k for k in range(1, len(groups) + 1) if k.bit_count() == 1 or k == len(groups)):
            if not any(trial.failures for trial in log.trials):
                _Stage(request, groups[:copies], log, folder if len(groups) > 1 else None).run(show)
        log.add(End(interrupted=False))
    except KeyboardInterrupt:
        log.add(End(interrupted=True))


class _Copy:
    """One run of the command under its keeper. With an `output` file it has no input, and else it has ours."""

    def __init__(self, request: CommandRequest, places: list[Place], number: int, output: Path | None) -> None:
        self.places, self.output, self.is_stopped = places, output, False
        self.meter: TreeMeter | None = None
        self._gpu_bytes_before = {place.device.name: place.sensors.read().used_bytes for place in places}
        self._locks = tempfile.TemporaryDirectory(prefix="handgrad-")  # a job that is handgrad would wait for ours
        own = {_VISIBLE: places[0].environment[_VISIBLE]} if request.is_confined else {}
        own |= {"HANDGRAD_COPY": str(number), "HANDGRAD_LOCKS": self._locks.name}
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(_START_SECONDS)
        arguments = [keeper.__file__, str(theirs.fileno()), json.dumps(places[0].cores), *request.command]
        with theirs, output.open("xb") if output else contextlib.nullcontext() as file:
            self._keeper = subprocess.Popen(
                [sys.executable, "-P", *arguments],
                stdin=subprocess.DEVNULL if file else None,
                stdout=file or request.output,
                stderr=file,
                env=_GROW_AS_NEEDED | dict(os.environ) | own,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C reaches only handgrad, which passes it on
            )

    def await_start(self) -> str | None:
        """Returns why the command did not start."""
        if (report := self.report()) != {}:
            return report["error"] if report else "its keeper has ended"
        self.meter = TreeMeter(self._keeper.pid)
        return None

    def report(self) -> dict[str, Any] | None:
        """The keeper's next line, or None if the keeper was killed."""
        line = b""
        with contextlib.suppress(OSError):
            while not line.endswith(b"\n") and (byte := self.channel.recv(1)):
                line += byte
        return json.loads(line) if line.endswith(b"\n") else None

    def stop(self, number: int) -> None:
        self.is_stopped = True
        with contextlib.suppress(OSError):
            self.channel.sendall(bytes([number]))

    def processes(self) -> list[psutil.Process]:
        return psutil.Process(self._keeper.pid).children(recursive=True)

    def gpu_bytes(self, place: Place, used: int | None) -> int | None:
        """In a container or under WSL, NVML does not know our processes. Then it is what the GPU has gained."""
        assert self.meter
        held, before = place.sensors.memory_by_process(), self._gpu_bytes_before[place.device.name]
        if ours := [held[process.pid] for process in self.meter.processes if process.pid in held]:
            return sum(ours)
        return None if used is None or before is None else max(0, used - before)

    def close(self) -> None:
        self.channel.close()
        try:
            exit_status(self._keeper)
        finally:  # after a second Ctrl-C, or if the keeper was killed
            end_process(self._keeper)
            keeper.send(self.meter.processes if self.meter else (), signal.SIGKILL)
            self._locks.cleanup()


class _Stage:
    """Some copies at once, each from its start to its end."""

    def __init__(self, request: CommandRequest, groups: list[list[Place]], log: LogWriter, folder: Path | None) -> None:
        self._request, self._groups, self._log, self._folder = request, groups, log, folder
        places = [place for group in groups for place in group]
        self._cores, self._watch = {core for place in places for core in place.cores}, Watch(places)
        self._running: list[_Copy] = []
        self._paused = self._paused_at_last_sample = 0.0  # seconds

    def run(self, show: Show) -> None:
        with contextlib.ExitStack() as stack:
            copies = []
            for number, places in enumerate(self._groups):
                output = self._folder and self._folder / OUTPUTS.replace("*", f"{number}-of-{len(self._groups)}")
                copies.append(_Copy(self._request, places, number, output))
                stack.callback(copies[-1].close)
            for copy in copies:
                if cause := copy.await_start():
                    self._fail(copy, f"it failed to start: {cause}")
                else:
                    self._running.append(copy)
            stack.callback(signal.signal, signal.SIGTSTP, signal.signal(signal.SIGTSTP, self._suspend))
            self._watch.restart()
            psutil.cpu_percent(percpu=True)  # the next answer counts from here
            try:
                self._follow(show, self._request.seconds or math.inf)
                self._stop(signal.SIGTERM, show)
            except KeyboardInterrupt as interrupt:
                self._stop(interrupt.args[0] if interrupt.args else signal.SIGINT, show)
                raise

    def _suspend(self, *_: object) -> None:
        """Ctrl-Z stops the job with handgrad, and `fg` lets both go on. The pause is no part of the job's time."""
        processes = [each for copy in self._running for each in copy.processes()]
        keeper.send(processes, signal.SIGSTOP)
        began = time.monotonic()
        try:
            signal.raise_signal(signal.SIGSTOP)
        finally:
            self._paused += time.monotonic() - began
            keeper.send(processes, signal.SIGCONT)

    def _stop(self, number: int, show: Show) -> None:
        for copy in self._running:
            copy.stop(number)
        self._follow(show, _STOP_SECONDS)
        for copy in self._running:
            self._fail(copy, "it could not be stopped")

    def _follow(self, show: Show, limit: float) -> None:
        """A stretch grows from 0.2 s to a second, and in a long job to a thousandth of its time so far."""
        began = time.monotonic() - self._paused
        while self._running and (elapsed := time.monotonic() - self._paused - began) < limit:
            tick = min(max(min(1, elapsed / 20), 0.2, elapsed / 1000), limit - elapsed)
            ended, _, _ = select.select([copy.channel for copy in self._running], [], [], tick)
            self._sample()
            for copy in [copy for copy in self._running if copy.channel in ended]:
                self._running.remove(copy)
                self._record_end(copy)
            activity = "running the command" if len(self._groups) == 1 else f"running {len(self._groups)} copies"
            show(activity, self._log.trials)

    def _sample(self) -> None:
        percents = [percent for core, percent in enumerate(psutil.cpu_percent(percpu=True)) if core in self._cores]
        busy = statistics.fmean(percents) / 100 if percents else None
        laps = {copy: copy.meter.lap() for copy in self._running if copy.meter}
        if self._paused > self._paused_at_last_sample:
            self._paused_at_last_sample = self._paused
            return
        if quota := self._log.header.cpu_quota:  # the cores look idle while the job is kept off them
            busy = max(busy or 0, min(1, sum(lap.cpu_seconds / lap.seconds for lap in laps.values()) / quota))
        for copy, lap in laps.items():
            is_delayed = lap.usage.queued_seconds is None or lap.usage.queued_seconds > _DELAYED * lap.seconds
            for place in copy.places:
                reading, contention = place.sensors.read(), self._watch.during(place, lap.seconds)
                felt = contention if is_delayed else replace(contention, programs=None)
                sample = Sample(
                    *(COMMAND, place.device.name, len(self._groups), self._log.now, lap.seconds),
                    samples=0,
                    waited=0,
                    cpu_seconds=lap.cpu_seconds,
                    disk_bytes=lap.read_bytes,
                    cores_busy=busy,
                    reading=reading,
                    contention=contention,
                    noisy=disturbs(felt, True, busy),  # as for a GPU, since a job may leave cores to spare
                    usage=replace(
                        lap.usage, gpu_bytes=copy.gpu_bytes(place, reading.used_bytes), cores=len(place.cores)
                    ),
                )
                self._log.add(sample)

    def _record_end(self, copy: _Copy) -> None:
        if not (report := copy.report()):
            return self._fail(copy, "the process that watched it was killed")
        report["seconds"] = max(0, report["seconds"] - self._paused)
        for place in copy.places:
            self._log.add(Exit(COMMAND, place.device.name, len(self._groups), was_stopped=copy.is_stopped, **report))
        if (status := report["status"]) and not copy.is_stopped:
            return self._fail(copy, _ending(status))
        return None

    def _fail(self, copy: _Copy, reason: str) -> None:
        if copy.output:
            with copy.output.open("rb") as file:
                file.seek(max(0, copy.output.stat().st_size - 300))
                last = printable(file.read().decode(errors="replace")).strip().rpartition("\n")[2]
            reason += f"; its output is in {copy.output.name}" + f", and ends with: {last}" * bool(last)
        self._log.add(Failure(COMMAND, copy.places[0].device.name, reason))


def _ending(status: int) -> str:
    if status > 0:
        return f"it exited with status {status}"
    hint = ", as the system does when memory runs out" * (-status == signal.SIGKILL)
    return f"it was killed by signal {-status} ({signal.strsignal(-status)}){hint}"
