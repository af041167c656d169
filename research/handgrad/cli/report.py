"""`report`: check, bench and explain for one network, as one page."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import BATCH, TIMEOUT, Batch, Json, Language, M, N, Net, Size, Timeout, named_sizes
from handgrad.cli.output import listed, note, print_json, print_parts, progress
from handgrad.errors import one_of, whole_number


def report(
    net: Net,
    n: N = None,
    m: M = None,
    size: Size = None,
    batch: Batch = BATCH,
    precision: Annotated[
        str | None, typer.Option(help="For tensor cores: fp16 or bf16.  [default: bf16 if it can]")
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("report"),
    lang: Language = "en",
    explain: Annotated[bool, typer.Option(help="Find paradoxes and test their causes, in about a minute.")] = True,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """The main job: check and time a network on every back end, explain the timings, and write report.html.

    Example: handgrad report 7 --n 8192 --batch 8192 --out variant-7
    """
    from handgrad.bench.check.agreement import require_room_for_reference
    from handgrad.bench.check.run import run_comparisons
    from handgrad.bench.timing.bench import run_bench
    from handgrad.model.networks import open_network
    from handgrad.report import check_summary
    from handgrad.report import timing_summary as summary
    from handgrad.report.assignment import job
    from handgrad.report.language import LANGUAGES
    from handgrad.report.paradoxes.job import investigate_here
    from handgrad.system import storage
    from handgrad.system.folders import require_writable

    network, language = open_network(net, n, m, sizes=named_sizes(size)), one_of("language", lang, LANGUAGES)
    runners = job.report_runners(precision and one_of("tensor-core precision", precision, ("fp16", "bf16")))
    require_room_for_reference(network, whole_number("batch", batch))
    require_writable(out)
    checks = run_comparisons(job.report_comparisons(network, runners), timeout, progress)
    timings = run_bench(network, batch, runners, timeout, progress)
    findings = []
    try:
        if explain and (timed := summary.timed(timings)):
            findings = investigate_here(timed, timeout, note, progress)
    finally:  # the timings outlast an interruption of the controls
        if earlier := job.write_report(network, checks, timings, out, language, findings):
            note(f"The report that was there has moved to {earlier}")
    passed = not check_summary.has_failed(checks) and all(record.status in ("ok", "skipped") for record in timings)
    if as_json:
        print_json(
            {"passed": passed, "report": str(out / "report.html"), "results": list(map(storage.as_json, timings))}
        )
    else:
        print_parts([summary.overview_table(timings), *listed("Not timed:", summary.missing_rows(timings))])
        print_parts([*listed("Failed:", check_summary.failures(checks)), *check_summary.diagnoses(checks)])
        print(f"{check_summary.verdict(checks)} The report is {out / 'report.html'}")
    raise typer.Exit(0 if passed else 1)
