"""The commands that show a network, and check, time and export its step."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import (
    BATCH,
    TIMEOUT,
    Backends,
    Batch,
    Device,
    Json,
    Language,
    M,
    N,
    Net,
    Nets,
    Precision,
    Threads,
    Timeout,
)
from handgrad.cli.output import listed, note, print_json, print_parts, save
from handgrad.errors import one_of, whole_number
from handgrad.report.document import Paragraph, Table


def list_networks(as_json: Json = False) -> None:
    """List the networks.

    Example: handgrad list
    """
    from handgrad.report.description import catalogue

    rows = catalogue()
    if as_json:
        return print_json({"networks": rows})
    return print_parts([Table(["NET", "sizes", "out"], [[r["network"], r["sizes"], r["formula"]] for r in rows], 3)])


def show(net: Net, n: N = None, m: M = None, as_json: Json = False) -> None:
    """Print a network's formula, shapes and derivation.

    Example: handgrad show 13 --n 512
    """
    from handgrad.model.networks import open_network
    from handgrad.report.description import describe, description_parts

    about = describe(open_network(net, n, m))
    if as_json:
        return print_json(dataclasses.asdict(about))
    return print_parts([Paragraph(about.title), *description_parts(about)])


def check(
    nets: Nets = None,
    n: Annotated[int | None, typer.Option("--n", help="With --m and --batch: one size, in place of the usual.")] = None,
    m: M = None,
    batch: Annotated[int | None, typer.Option(help=f"Rows in that one size.  [default: {BATCH}]")] = None,
    backends: Backends = None,
    device: Device = None,
    precision: Precision = None,
    thorough: Annotated[
        bool, typer.Option("--thorough", help="Run torch-compile at every size and precision.")
    ] = False,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Compare every back end's gradients with jax.grad and torch autograd, at small, awkward and large sizes.

    For a network of your own that disagrees, it says which parameter's gradient is wrong, and how.

    Example: handgrad check 7 13 --backends cpp,triton
    """
    from handgrad.bench.check import schedule
    from handgrad.cli import jobs
    from handgrad.report import check_summary as summary
    from handgrad.system import storage

    chosen, device = jobs.chosen_backends(backends, device, precision)
    given = (
        None
        if (n, m, batch) == (None, None, None)
        else (whole_number("batch", BATCH if batch is None else batch), n, m)
    )
    subjects = schedule.subjects_named(nets or [], given)
    comparisons, left_out = schedule.schedule(subjects, schedule.runners_of(chosen, device, precision), thorough)
    records = jobs.run_check(comparisons, timeout)
    not_run = summary.not_run(records) + left_out
    absent = summary.never_ran(records, [info.name for info in chosen]) if backends else []
    failures = summary.failures(records) + [f"{name} was asked for, and did not run." for name in absent]
    passed = not (absent or summary.has_failed(records))
    if as_json:
        print_json({"passed": passed, "results": list(map(storage.as_json, records)), "not_run": not_run})
    else:
        print_parts([*summary.error_tables(records), *listed("Not run:", not_run), *listed("Failed:", failures)])
        print_parts(summary.diagnoses(records))
        print(summary.verdict(records))
    raise typer.Exit(0 if passed else 1)


def bench(
    net: Net,
    n: N = None,
    m: M = None,
    batch: Batch = BATCH,
    backends: Backends = None,
    device: Device = None,
    precision: Precision = None,
    threads: Threads = None,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Time forward, backward and step. Unless told otherwise, a back end uses the GPU if it can, in fp32 (wmma: fp16).

    Example: handgrad bench 7 --n 4096 --batch 1024 --backends torch,cpp --device cpu
    """
    from handgrad.bench.timing.bench import default_runner
    from handgrad.cli import jobs
    from handgrad.model.networks import open_network
    from handgrad.report import timing_summary as summary
    from handgrad.system import storage
    from handgrad.system.hardware.gpu import find_gpu

    jobs.use_threads(threads)
    network = open_network(net, n, m)
    chosen, device = jobs.chosen_backends(backends, device, precision)
    runners = [default_runner(info, device, precision, bool(find_gpu())) for info in chosen]
    records = jobs.run_bench(network, whole_number("batch", batch), runners, timeout)
    if as_json:
        print_json({"results": list(map(storage.as_json, records))})
    else:
        table = [summary.overview_table(records)] if summary.timed(records) else []
        print_parts(
            [Paragraph(f"{network}, batch {batch}"), *table, *listed("Not timed:", summary.missing_rows(records))]
        )
    tolerated = ("ok",) if backends else ("ok", "skipped")
    raise typer.Exit(0 if summary.timed(records) and all(record.status in tolerated for record in records) else 1)


def report(
    net: Net,
    n: N = None,
    m: M = None,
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
    from handgrad.cli import jobs
    from handgrad.model.networks import open_network
    from handgrad.report import check_summary
    from handgrad.report import timing_summary as summary
    from handgrad.report.assignment import job
    from handgrad.report.language import LANGUAGES
    from handgrad.system import storage
    from handgrad.system.folders import require_writable

    network, language = open_network(net, n, m), one_of("language", lang, LANGUAGES)
    runners = job.report_runners(precision and one_of("tensor-core precision", precision, ("fp16", "bf16")))
    require_room_for_reference(network, whole_number("batch", batch))
    require_writable(out)
    checks = jobs.run_check(job.report_comparisons(network, runners), timeout)
    timings = jobs.run_bench(network, batch, runners, timeout)
    findings = []
    try:
        if explain and (timed := summary.timed(timings)):
            findings = jobs.run_explain(timed, timeout)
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


def export(
    net: Net,
    n: N = None,
    m: M = None,
    batch: Batch = BATCH,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("export"),
    as_json: Json = False,
) -> None:
    """Write a network as three standalone programs: nn.py, nn.cpp and nn_tensor.cu. The sizes are their defaults.

    Example: handgrad export 7 --out variant-7
    """
    from handgrad.compiler.export.programs import programs
    from handgrad.model.networks import open_network

    files = programs(open_network(net, n, m), whole_number("batch", batch))
    save({name: text.encode() for name, text in files.items()}, out)
    if as_json:
        return print_json({"files": [str(out / name) for name in files]})
    return print(f"Wrote {', '.join(files)} into {out}. Each begins with how to build and run it.")


def suite(
    nets: Nets = None,
    shapes: Annotated[str, typer.Option(help="By name or as BATCHxN, separated by commas.")] = "small,tall,wide",
    backends: Annotated[str | None, typer.Option(help="Ours to time.  [default: triton; cpp on a CPU]")] = None,
    device: Device = None,
    precision: Annotated[str | None, typer.Option(help="[default: bf16; fp32 on a CPU]")] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder for the records and a figure.")] = None,
    threads: Threads = None,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """The benchmark: our step against the best that PyTorch or JAX can do, for each network at each shape.

    Example: handgrad suite 7 13 --shapes tall,4096x4096
    """
    from handgrad.bench.suite import entries
    from handgrad.cli import jobs
    from handgrad.report import suite_summary as summary
    from handgrad.system import storage
    from handgrad.system.folders import require_writable

    jobs.use_threads(threads)
    contenders = jobs.suite_contenders(backends, device, precision)
    names = [shape.strip() for shape in shapes.split(",")]
    subjects, left_out = entries.cases(nets or [], names, contenders[0].runner.device)
    if out:
        require_writable(out)
    records = jobs.run_suite(subjects, contenders, timeout, out)
    missing = summary.missing(records)
    if as_json:
        print_json({"passed": not missing, "results": list(map(storage.as_json, records)), "not_run": left_out})
    else:
        print_parts([*summary.tables(records), *listed("Not run:", left_out), *listed("Not timed:", missing)])
    raise typer.Exit(1 if missing else 0)
