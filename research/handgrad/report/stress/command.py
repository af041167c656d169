"""The log of a user's own job as tables and sentences, and as the document of --json."""

import shlex
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from handgrad.bench.stress.command_verdict import CAUSES, JobRun, stages_of_command, usage_of
from handgrad.bench.stress.log import Header, Log, Trial, contention_in
from handgrad.report.document import Bullets, Paragraph, Part, Table
from handgrad.report.stress.summary import UNKNOWN, shown, taken_by_others
from handgrad.system.words import count, figure, printable
from handgrad.vram.amounts import GIB, MIB, in_gib

ONE_RUN_EACH = "Each time is that of one run, so it has no confidence interval."
_MARGIN, _WORTH_TELLING = 1.1, 0.05


def command_text(header: Header) -> str:
    return " ".join(printable(shlex.join(header.command or [])).splitlines())


def size(nbytes: float | None) -> str:
    return UNKNOWN if nbytes is None else in_gib(nbytes) if nbytes >= GIB else f"{nbytes / MIB:,.0f} MiB"


def title_of(run: JobRun) -> str:
    if run.exit and run.exit.status and not run.exit.was_stopped:
        return "FAILED"
    return CAUSES[run.bottleneck][0] if run.bottleneck else "no verdict"


def noise_of(runs: Sequence[JobRun]) -> str | None:
    spoilt = [sample for run in runs if run.is_noisy for sample in run.samples if sample.noisy]
    return taken_by_others(contention_in(spoilt)) if spoilt else None


def outcome(log: Log) -> str:
    if failures := log.failures():
        return f"FAILED: {count(len(failures), 'fault')}." if log.is_whole or failures[1:] else "NOT FINISHED."
    runs = [*stages_of_command(log).values()][-1]
    if not all(run.is_finished for run in runs):
        return f"The job was still running after {log.header.seconds or 0:g} s, and was stopped as you asked."
    return f"The job ended well after {figure(max(run.seconds for run in runs))} s."


def live_table(trials: Sequence[Trial]) -> Table:
    on_gpus, rows = any(trial.device.is_card for trial in trials), []
    header = ["", "cores", "RAM", *["GPU memory", "busy", "°C", "W"] * on_gpus]
    for trial in (trial for trial in trials if trial.stages):
        now, usage = (last := trial.full_load[-1]).reading, usage_of(last)
        row = [trial.device.name, f"{last.cpu_seconds / last.seconds:.1f}", size(usage.resident_bytes)]
        row += [
            size(usage.gpu_bytes),
            shown(now.utilisation, ".0%"),
            shown(now.celsius, ".0f"),
            shown(now.watts, ".0f"),
        ]
        rows.append(row[: len(header)])
    return Table(header, rows, 1)


def run_table(log: Log) -> Table:
    on_gpus = log.header.devices[0].is_card
    rows = [
        [
            *(str(copies), run.trial.device.name, title_of(run), figure(run.seconds), f"{run.cores:.1f}"),
            size(run.resident_bytes),
            *[size(run.gpu_bytes), shown(run.utilisation, ".0%")] * on_gpus,
            *(size(run.total(lambda s: s.disk_bytes)), size(run.total(lambda s: usage_of(s).written_bytes))),
        ]
        for copies, runs in stages_of_command(log).items()
        for run in runs
    ]
    header = ["copies", "device", "bottleneck", "seconds", "cores", "peak RAM"]
    return Table([*header, *["peak GPU memory", "GPU busy"] * on_gpus, "disk read", "written"], rows, 3)


def evidence_of(run: JobRun) -> list[str]:
    if noise := noise_of([run]):
        found = [f"No verdict is given, because {noise}; close them, and run it again."]
    elif not run.bottleneck:
        found = ["No verdict is given, because the job ended too soon."]
    else:
        told = {cause: share for cause, share in run.shares.items() if share >= _WORTH_TELLING}
        found = [f"For {share:.0%} of the time, {CAUSES[cause][1]}." for cause, share in told.items()]
        found += run.clock.evidence()
    ram = f"At its peak it took {size(run.resident_bytes)} of RAM"
    if run.uses_gpu:
        found.append(
            f"{ram}, and {size(run.gpu_bytes)} of GPU memory, which includes CUDA's context and cached blocks."
        )
    else:
        found.append(f"{ram}." + " The sensors saw no use of the GPU." * run.trial.device.is_card)
    if run.exit and (left := run.exit.left_running):
        found.append(f"It left {left:,} of its processes running, and handgrad ended them.")
    return found


def evidence(log: Log) -> list[Part]:
    """Of the slowest copy in the first stage, and in the last."""
    parts: list[Part] = []
    stages = stages_of_command(log)
    for copies in sorted({min(stages), max(stages)} if stages else ()):
        run = max(stages[copies], key=lambda run: run.seconds)
        stage = "The job" if copies == 1 else f"The slowest of {copies} copies"
        parts += [Paragraph(f"{stage}, on {run.trial.device.name}: {title_of(run)}."), Bullets(evidence_of(run))]
    return parts


def slowdowns(log: Log) -> dict[int, float | None]:
    """The first copy's time among others ÷ its time alone, or None if the two cannot be compared."""
    stages = stages_of_command(log)
    whole = {k: runs[0] for k, runs in stages.items() if all(run.is_finished for run in runs)}  # a failure frees cores
    known = {copies: run.seconds for copies, run in whole.items() if not run.is_noisy}
    return {k: known[k] / known[1] if {1, k} <= known.keys() else None for k in stages if k > 1}


def scaling(log: Log) -> list[Part]:
    stages, found = stages_of_command(log), []
    for copies, slowdown in slowdowns(log).items():
        alone, among = pair = stages[min(stages)][0], stages[copies][0]
        if slowdown and slowdown > _MARGIN:
            found.append(
                f"With {copies} copies, the job slowed down: it took {figure(slowdown)} times as long as alone."
            )
        elif slowdown:
            found.append(f"With {copies} copies, the job did not slow down: it took {slowdown:.0%} of its time alone.")
        elif noise := noise_of(pair):
            found.append(f"The time with {copies} copies cannot be compared, because {noise}.")
        elif alone.uses_gpu and alone.utilisation is not None and among.utilisation is not None:
            busy = f"its GPU was busy {among.utilisation:.0%} of the time, and alone {alone.utilisation:.0%}"
            found.append(f"The job did not run to its end, so it has no time to compare. With {copies} copies, {busy}.")
        else:
            used = f"it used {among.cores:.1f} cores, and alone {alone.cores:.1f}"
            found.append(f"The job did not run to its end, so it has no time to compare. With {copies} copies, {used}.")
    return [Bullets(found), *[Paragraph(ONE_RUN_EACH)] * any(slowdowns(log).values())]


def _run_document(run: JobRun) -> dict[str, Any]:
    return {
        "copies": run.copies,
        "device": run.trial.device.name,
        "status": run.exit and run.exit.status,
        "finished": run.is_finished,
        "seconds": run.seconds,
        "bottleneck": run.bottleneck or "unknown",
        "title": title_of(run),
        "shares": run.shares if run.bottleneck else {},
        "evidence": evidence_of(run),
        "noisy": run.is_noisy,
        "cpu_cores": run.cores,
        "peak_ram_bytes": run.resident_bytes,
        "peak_gpu_bytes": run.gpu_bytes,
        "utilisation": run.utilisation,
        "watts": run.mean(lambda sample: sample.reading.watts),
        "read_bytes": run.total(lambda sample: sample.disk_bytes),
        "written_bytes": run.total(lambda sample: usage_of(sample).written_bytes),
    }


def document(log: Log) -> dict[str, Any]:
    return {
        "passed": not log.failures(),
        "failures": log.failures(),
        "results": [_run_document(run) for runs in stages_of_command(log).values() for run in runs],
        "scaling": [{"copies": copies, "slowdown": slowdown} for copies, slowdown in slowdowns(log).items()],
        "run": asdict(log.header),
    }
