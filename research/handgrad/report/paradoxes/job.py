"""Looks for every known paradox in a folder's records, on the machine that they are from."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from handgrad.bench.pool import ProgressBar
from handgrad.bench.sweep.record import SweepRecord, differences, is_from
from handgrad.bench.timing.record import TimingRecord, machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.finding import ParadoxFinding, investigate
from handgrad.report.paradoxes.known import PARADOXES
from handgrad.report.paradoxes.measuring import measure
from handgrad.system.words import Note, count


def investigate_here(
    records: Sequence[TimingRecord], timeout: float, note: Note, progress: ProgressBar
) -> list[ParadoxFinding]:
    """Returns one finding for each paradox."""
    machine = machine_fields()
    ours = [SweepRecord(**vars(record)) for record in records if is_from(record, machine)]
    if not ours:
        raise HandgradError(
            f"the records are from another machine ({'; '.join(differences(vars(records[0]), machine))}), "
            "and a cause can only be tested where it was seen; run explain there, or time the same here"
        )
    if others := len(records) - len(ours):
        note(f"Leaving out {count(others, 'record')} from other machines.")
    findings = []
    with Timer(timeout, note) as timer, progress("Investigating", len(PARADOXES)) as advance:
        for paradox in PARADOXES.values():
            findings.append(replace(investigate(paradox, ours, functools.partial(measure, timer)), **machine))
            advance(f"{paradox.name}: {findings[-1].verdict}")
    return findings
