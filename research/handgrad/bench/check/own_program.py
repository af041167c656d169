"""Checks a user's own program, in any language, as a back end is checked: against float64, at several sizes."""

import collections
import functools
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from handgrad.bench.check import agreement
from handgrad.bench.check.bounds import WIDEST, Scales, Trial, Verdict, draw_trial
from handgrad.bench.check.case_files import Answer, ProgramError, read_answer, result_stems, write_arrays, write_case
from handgrad.bench.check.cases import Probe
from handgrad.bench.check.gradcheck.finding import Finding
from handgrad.bench.check.run import CheckRecord
from handgrad.bench.check.schedule import GRADCHECK, PROGRAM, Subject
from handgrad.bench.check.sides import rare_sides
from handgrad.bench.pool import ProgressBar, no_progress
from handgrad.errors import HandgradError
from handgrad.model import PRECISIONS, Network
from handgrad.system.words import printable
from handgrad_native.processes import end_process

STEP = "A program of your own"
_SMALL_SECONDS, _LARGE_SECONDS = 60, 600  # for one run, unless the user sets a limit
_LARGE_ELEMENTS = 2**17  # of x and the parameters
_CLEAR = 10  # bounds; in a smaller error, the wrong places are only those where rounding happens to be largest
_MORE_ROWS = (16, 48)  # in the other draws of a diagnosis; a program that needs whole tiles still gets them


class ProgramTimeoutError(ProgramError):
    """The program has been stopped."""


@dataclass(frozen=True)
class Result:
    trial: Trial
    answer: Answer

    @functools.cached_property
    def verdicts(self) -> dict[str, Verdict]:
        """A program may round where the derivation does, or where the plain formula does."""
        grads = dict(self.answer.tensors)
        errors = self.trial.reference.errors(grads.pop("loss"), grads)
        bounds = self.trial.bounds.values()
        return {name: Verdict(name, error, max(each[name] for each in bounds)) for name, error in errors.items()}

    @property
    def agrees(self) -> bool:
        return all(verdict.share <= 1 for verdict in self.verdicts.values())

    @property
    def worst(self) -> Verdict:
        return max(self.verdicts.values(), key=lambda each: each.error if self.agrees else each.share)


@dataclass
class OwnProgram:
    """`precision` and `device` are what the user has said of it, or else what it has said itself."""

    command: str
    timeout: float | None = None
    precision: str | None = None
    device: str | None = None
    kept_case: str = field(default="", init=False)  # the folder of the first case on which it failed
    hang: ProgramTimeoutError | None = field(default=None, init=False)  # after that, it is not run again

    def __post_init__(self) -> None:
        try:
            self._words = shlex.split(self.command)
        except ValueError as error:
            raise HandgradError(f"--program {self.command!r} cannot be split into words: {error}") from None
        if not self._words:
            raise HandgradError("--program takes a command, such as ./a.out or 'python nn.py'")
        first = self._words[0] = os.path.expanduser(self._words[0])
        if not shutil.which(first):
            remedy = "give its path, or build it first"
            if shutil.which(os.path.join(".", first)):
                remedy = f"write ./{first}"
            elif os.path.isfile(first):
                remedy = (
                    f"write --program 'python {first}'" if first.endswith(".py") else "compile it, or name what runs it"
                )
            raise HandgradError(f"--program: {first} is not a command that can be run; {remedy}")

    @property
    def name(self) -> str:
        """As the `backend` of its records."""
        return PROGRAM + " ".join(printable(self.command).split())

    @property
    def judged_in(self) -> str:
        """The files hold float32, so a program in fp64 can show no more."""
        return "fp32" if self.precision in (None, "fp64") else str(self.precision)

    def trial(self, net: Network, batch: int, probe: Probe | None = None, scales: Scales | None = None) -> Trial:
        return _trial(net, batch, self.judged_in, probe, scales)

    def run(self, net: Network, batch: int, probe: Probe | None = None, scales: Scales | None = None) -> Result:
        """A program that turns out to have fewer bits is run again, on inputs that it can hold exactly."""
        assumed = self.judged_in
        trial = self.trial(net, batch, probe, scales)
        with tempfile.TemporaryDirectory(prefix="handgrad-", ignore_cleanup_errors=True) as name:
            write_case(Path(name), net, trial.case)
            try:
                self._execute(name, self.timeout or _seconds_for(net, batch))
                result = Result(trial, read_answer(Path(name), net))
            except ProgramError:
                self._keep(trial)
                raise
        self.precision, self.device = self.precision or result.answer.precision, self.device or result.answer.device
        if self.judged_in != assumed:
            return self.run(net, batch, probe, scales)
        if not result.agrees:
            self._keep(trial)
        return result

    def _keep(self, trial: Trial) -> None:
        """Leaves the inputs for a debugger, with the right results in `expected`."""
        if not self.kept_case:
            self.kept_case, stems = tempfile.mkdtemp(prefix="handgrad-case-"), result_stems(trial.net)
            write_case(Path(self.kept_case), trial.net, trial.case)
            write_arrays(Path(self.kept_case, "expected"), {stems[k]: v for k, v in trial.reference.values.items()})

    def _execute(self, folder: str, seconds: float) -> None:
        """Only the end of what it prints is kept, since it may print without end."""
        if self.hang:
            raise self.hang
        pipe, tail = subprocess.PIPE, collections.deque[bytes](maxlen=4)
        try:
            command = [*self._words, "--case", folder]
            process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.DEVNULL, stdout=pipe, stderr=subprocess.STDOUT
            )
        except OSError as error:
            raise ProgramError(f"it cannot be started: {error.strerror}") from None

        def read() -> None:
            assert process.stdout is not None
            with process.stdout as stream:
                tail.extend(iter(functools.partial(stream.read, 4096), b""))

        (reader := threading.Thread(target=read, daemon=True)).start()
        try:
            status = process.wait(timeout=seconds)
        except subprocess.TimeoutExpired:
            self.hang = ProgramTimeoutError(f"it hung: it had not finished after {seconds:g} s, and was stopped")
            raise self.hang from None
        finally:
            end_process(process)
        if status:
            reader.join(1)  # a process that it has left behind may still hold the pipe
            lines = printable(b"".join(tail.copy()).decode(errors="replace")).strip().splitlines()
            said = f"; its last line was: {lines[-1].strip()[-200:]}" if lines else ""
            if status < 0:
                raise ProgramError(f"it crashed with signal {-status} ({signal.strsignal(-status)}){said}")
            raise ProgramError(f"it exited with status {status}{said}")


def _seconds_for(net: Network, batch: int) -> int:
    return _LARGE_SECONDS if batch * net.n + net.parameter_count > _LARGE_ELEMENTS else _SMALL_SECONDS


def _reference_for(net: Network) -> str:
    """A user's own derivation may be wrong too."""
    return "torch" if net.family == "own" else "numpy"


@functools.lru_cache(6)
def _trial(net: Network, batch: int, precision: str, probe: Probe | None, scales: Scales | None) -> Trial:
    agreement.require_room_for_reference(net, batch)
    return draw_trial(net, batch, PRECISIONS[precision], (True, False), probe, _reference_for(net), scales)


def diagnose(program: OwnProgram, failed: Result, scales: Scales | None) -> list[Finding]:
    """One finding for the loss, and one for each gradient. Other batch sizes tell a factor of B from a constant."""
    from handgrad.bench.check.gradcheck.diagnosis import pattern

    net, batch, results = failed.trial.net, len(failed.trial.case.x), [failed]
    for more in _MORE_ROWS if _seconds_for(net, batch) == _SMALL_SECONDS else ():
        try:
            results.append(program.run(net, batch + more, None, scales))
        except ProgramError:
            break

    def found(name: str, draws: Sequence[Result]) -> Finding:
        others = ["loss"] if name == "loss" else net.shapes
        right = {k: np.stack([np.atleast_2d(each.trial.reference.values[k]) for each in draws]) for k in others}
        got = np.stack([np.atleast_2d(each.answer.tensors[name]) for each in draws]).astype(float)
        verdict, batches = failed.verdicts[name], [len(each.trial.case.x) for each in draws]
        if verdict.share <= 1 or got.size == 1:  # any one number is a multiple of another
            return Finding(name, "right" if verdict.share <= 1 else "unknown", min(verdict.error, 1e300))
        finding = pattern(name, got, right, batches, verdict.error, verdict.bound)
        if verdict.share < _CLEAR and finding.kind == "unknown":
            return Finding(name, "unknown", verdict.error)
        has_clue = finding.kind != "unknown" or finding.rows or finding.columns
        return finding if has_clue or len(draws) == 1 else found(name, draws[:1])  # it may be wrong at one size alone

    return [found(name, results) for name in failed.verdicts]


def _fields(result: Result) -> dict[str, Any]:
    worst, stems = result.worst, result_stems(result.trial.net)
    fields = {name: value for name, value in worst._asdict().items() if value != np.inf}
    if not result.agrees:
        return fields | {"status": "failed", "reason": str(worst._replace(tensor=stems[worst.tensor]))}
    if max(verdict.bound for verdict in result.verdicts.values()) > WIDEST:
        return {"status": "failed", "reason": "rounding alone may change the result too much for a comparison"}
    return fields | {"status": "ok"}


def check_program(
    program: OwnProgram, subjects: Sequence[Subject], progress: ProgressBar = no_progress
) -> list[CheckRecord]:
    """Returns a record for each size that was tried. The first wrong result is diagnosed, and a hang ends the check.

    If it is right at the first size, it also gets cases that take the other sides of the formula's branches. In a large
    batch, the last rows are also checked alone, since a tile that is dropped would hide in the rounding.
    """
    cases: list[tuple[Subject, Probe | None]] = [(subject, None) for subject in subjects]
    cases += [(subject, "last") for subject in subjects if subject.batch > 1024]
    records: list[CheckRecord] = []

    def add(subject: Subject, probe: Probe | None, **fields: Any) -> None:
        known = (STEP, subject.label, str(subject.net), subject.size, subject.batch, probe, program.name)
        records.append(CheckRecord(*known, "", "", agreement.REFERENCES[_reference_for(subject.net)], **fields))

    def check(subject: Subject, probe: Probe | None, scales: Scales | None = None, lines: Sequence[int] = ()) -> None:
        try:
            fields = _fields(result := program.run(subject.net, subject.batch, probe, scales))
            if not result.agrees and not any(record.diagnosis for record in records):
                loss, *gradients = diagnose(program, result, scales)
                fields["diagnosis"] = [replace(loss, lines=[*lines]), *gradients]
        except ProgramError as error:
            fields = {"status": "failed", "reason": str(error)}
        add(subject, probe, **fields)

    def check_branches(subject: Subject) -> None:
        net, usual = subject.net, program.trial(subject.net, subject.batch).case
        for scales, sides in rare_sides(net, usual, PRECISIONS[program.judged_in], _reference_for(net)).items():
            lines = sorted({side.line for side in sides})
            if not scales:
                reason = f"{program.name} on one side of the branch on line {', '.join(map(str, lines))} of {net.name}"
                add(subject, None, status="skipped", reason=f"{reason}: no input that was tried takes it often")
            elif not program.hang:
                check(subject, None, scales, lines)

    with progress("Checking", len(cases)) as advance:
        for subject, probe in cases:
            check(subject, probe)
            if [record.status for record in records] == ["ok"]:
                check_branches(replace(subject, size=GRADCHECK))
            advance(f"{subject.net}, {program.name}")
            if program.hang:
                break
    return [replace(record, device=program.device or "cpu", precision=program.judged_in) for record in records]
