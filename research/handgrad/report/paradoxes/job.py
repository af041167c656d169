"""Finds the surprises in a folder's records, and tests them on the machine that they are from."""

import collections
from collections.abc import Sequence
from dataclasses import replace

from handgrad.bench.pool import ProgressBar
from handgrad.bench.sweep.record import SweepRecord, differences, is_from
from handgrad.bench.timing.record import TimingRecord, machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.errors import HandgradError
from handgrad.report.paradoxes.demonstrations import DEMONSTRATIONS, GENERAL
from handgrad.report.paradoxes.finding import ParadoxFinding, listed, withheld
from handgrad.report.paradoxes.search import search
from handgrad.report.paradoxes.tester import Tester
from handgrad.system.hardware.host import cpu_count
from handgrad.system.words import Note, count


def investigate_here(
    records: Sequence[TimingRecord], timeout: float, note: Note, progress: ProgressBar, each: int = 3
) -> list[ParadoxFinding]:
    with Timer(timeout, note, at_once=cpu_count()) as timer:
        return investigate_with(timer, records, note, progress, each, is_thorough=True)


def investigate_with(
    timer: Timer,
    records: Sequence[TimingRecord],
    note: Note,
    progress: ProgressBar,
    each: int = 1,
    is_thorough: bool = False,
) -> list[ParadoxFinding]:
    """Tests `each` surprises of every kind, and lists the rest. A kind that only disturbed records show is named.

    The timer that took the records still has their workers and their references.
    """
    machine = machine_fields()
    ours = [SweepRecord(**vars(record)) for record in records if is_from(record, machine)]
    if not ours:
        raise HandgradError(
            f"the records are from another machine ({'; '.join(differences(vars(records[0]), machine))}), "
            "and a cause can only be tested where it was seen; run explain there, or time the same here"
        )
    if others := len(records) - len(ours):
        note(f"Leaving out {count(others, 'record')} from other machines.")
    if disturbed := sum(record.is_disturbed for record in ours):
        note(
            f"Other programs disturbed {count(disturbed, 'record')}, whose surprises are not judged; time those again."
        )
    counts, chosen, findings = collections.Counter[str](), [], []
    for surprise in search([record for record in ours if not record.is_disturbed]):
        counts[surprise.paradox] += 1
        if counts[surprise.paradox] <= each:
            chosen.append(surprise)
        else:
            findings.append(listed(surprise))
    doubtful = {each.paradox: each for each in reversed(search(ours) if disturbed else [])}
    findings += [withheld(listed(surprise)) for paradox, surprise in doubtful.items() if paradox not in counts]
    tester = Tester(timer, is_thorough)
    with progress("Investigating", len(chosen) + len(DEMONSTRATIONS)) as advance:
        for finding in tester.test(chosen):
            findings.append(finding)
            advance(f"{finding.paradox}: {finding.verdict}")
        for name in DEMONSTRATIONS:
            findings += (shown := tester.demonstrate(name, ours))
            advance(f"{name}: {shown[0].verdict}" if shown else "")
    return [replace(finding, **machine) for finding in sorted(findings, key=_rank)]


def _rank(finding: ParadoxFinding) -> tuple[bool, bool, float]:
    """The largest first, but what holds for nearly any cell comes after what is peculiar to these."""
    return finding.paradox in GENERAL, finding.verdict == "not repeated", -finding.size
