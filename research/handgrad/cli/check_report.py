"""`check` compares the gradients. `report` also times one network and explains the timings, on one page."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import BATCH, TIMEOUT, named_sizes, option
from handgrad.cli.output import listed, note, print_json, print_parts, progress
from handgrad.errors import one_of, whole_number


def check(
    nets: options.Nets = None,
    n: Annotated[int | None, typer.Option("--n", help="With --m and --batch: one size, in place of the usual.")] = None,
    m: options.M = None,
    size: options.Size = None,
    batch: Annotated[int | None, option(f"Rows in that one size.  [default: {BATCH}]")] = None,
    backends: options.Backends = None,
    device: options.Device = None,
    precision: options.Precision = None,
    thorough: Annotated[bool, option("Run torch-compile at every size and precision.", "--thorough")] = False,
    timeout: options.Timeout = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Compare every back end's gradients with jax.grad and torch autograd, at small, awkward and large sizes.

    For a network of your own that disagrees, it says which parameter's gradient is wrong, and how.

    Example: handgrad check 7 13 --backends cpp,triton
    """
    from handgrad.bench.check import run, schedule
    from handgrad.bench.config import chosen_backends
    from handgrad.report import check_summary as summary

    chosen, device = chosen_backends(backends, device, precision)
    rows = whole_number("batch", BATCH if batch is None else batch)
    given = None if (n, m, batch) == (None, None, None) else (rows, n, m)
    subjects = schedule.subjects_named(nets or [], given, named_sizes(size))
    comparisons, left_out = schedule.schedule(subjects, schedule.runners_of(chosen, device, precision), thorough)
    records = run.run_comparisons(comparisons, timeout, progress)
    not_run = summary.not_run(records) + left_out
    absent = summary.never_ran(records, [info.name for info in chosen]) if backends else []
    failures = summary.failures(records) + [f"{name} was asked for, and did not run." for name in absent]
    passed = not (absent or summary.has_failed(records))
    if as_json:
        print_json({"passed": passed, "results": records, "not_run": not_run})
    else:
        print_parts([*summary.error_tables(records), *listed("Not run:", not_run), *listed("Failed:", failures)])
        print_parts(summary.diagnoses(records))
        print(summary.verdict(records))
    raise typer.Exit(0 if passed else 1)


def report(
    net: options.Net,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    batch: options.Batch = BATCH,
    precision: Annotated[str | None, option("For tensor cores: fp16 or bf16.  [default: bf16 if it can]")] = None,
    out: options.Out = Path("report"),
    lang: options.Language = "en",
    explain: Annotated[bool, typer.Option(help="Find paradoxes and test their causes, in about a minute.")] = True,
    timeout: options.Timeout = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """The main job: check and time a network on every back end, explain the timings, and write report.html.

    Example: handgrad report 7 --n 8192 --batch 8192 --out variant-7
    """
    from handgrad.bench.check.agreement import require_room_for_reference
    from handgrad.bench.check.run import run_comparisons
    from handgrad.bench.timing.bench import run_bench
    from handgrad.bench.timing.locks import alone_on, first_gpu
    from handgrad.model import open_network
    from handgrad.report import check_summary
    from handgrad.report import timing_summary as summary
    from handgrad.report.assignment import job
    from handgrad.report.language import LANGUAGES
    from handgrad.report.paradoxes.job import investigate_here
    from handgrad.system.folders import alone_in
    from handgrad.system.hardware.host import allowed_cores

    network, language = open_network(net, n, m, sizes=named_sizes(size)), one_of("language", lang, LANGUAGES)
    runners = job.report_runners(precision and one_of("tensor-core precision", precision, ("fp16", "bf16")))
    require_room_for_reference(network, whole_number("batch", batch))
    with alone_in(out, "report"):
        with alone_on(allowed_cores(), [first_gpu()], note):  # the checks would disturb another job's timings
            checks = run_comparisons(job.report_comparisons(network, runners), timeout, progress)
        timings = run_bench(network, batch, runners, timeout, note, progress)
        findings = []
        try:
            if explain and (timed := summary.timed(timings)):
                findings = investigate_here(timed, timeout, note, progress)
        finally:  # the timings outlast an interruption of the controls
            if earlier := job.write_report(network, checks, timings, out, language, findings):
                note(f"The report that was there has moved to {earlier}")
    passed = not check_summary.has_failed(checks) and all(record.status in ("ok", "skipped") for record in timings)
    if as_json:
        print_json({"passed": passed, "report": str(out / "report.html"), "results": timings})
    else:
        print_parts([*summary.overview(timings), *listed("Not timed:", summary.missing_rows(timings))])
        print_parts([*listed("Failed:", check_summary.failures(checks)), *check_summary.diagnoses(checks)])
        print(f"{check_summary.verdict(checks)} The report is {out / 'report.html'}")
    raise typer.Exit(0 if passed else 1)
