"""`check` compares the gradients. `report` also times one network and explains the timings, on one page."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import BATCH, TIMEOUT, named_sizes, option
from handgrad.cli.output import listed, note, print_json, print_parts, progress
from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.report.document import Code, Paragraph, Part

if TYPE_CHECKING:
    from handgrad.bench.check.own_program import OwnProgram


Programs = Annotated[
    list[str] | None,
    option("A program of your own, which is run with --case DIR. It can be repeated.", "--program", metavar="CMD"),
]
Timeout = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=10**6,
        help=f"Seconds after which a run counts as hung.  [default: {TIMEOUT}; 60 for a program at a small size]",
    ),
]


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
    program: Programs = None,
    timeout: Timeout = None,
    as_json: options.Json = False,
) -> None:
    """Compare every back end's gradients with jax.grad and torch autograd, at small, awkward and large sizes.

    For a network of your own that disagrees, it says which parameter's gradient is wrong, and how. With --program,
    it does that for your program, and checks only those back ends that --backends names.

    Example: handgrad check 7 13 --backends cpp,triton
    """
    from handgrad.bench.check import run, schedule
    from handgrad.bench.check.own_program import check_program
    from handgrad.bench.config import chosen_backends
    from handgrad.model import Layer
    from handgrad.report import check_summary as summary

    if program and len(nets or []) != 1:
        raise HandgradError(
            "--program needs the one network that the program computes, as in: check 7 --program ./a.out"
        )
    chosen, device = chosen_backends(backends, device, precision)
    rows = whole_number("batch", BATCH if batch is None else batch)
    given = None if (n, m, batch) == (None, None, None) else (rows, n, m)
    subjects = schedule.subjects_named(nets or [], given, named_sizes(size))
    programs, records, left_out = _programs(program, timeout, precision, device), [], list[str]()
    if programs and len({subject.label for subject in subjects}) > 1:
        raise HandgradError("--program needs the perceptron's layer sizes, such as 784-256-10")
    if programs and isinstance(subjects[0].net, Layer):
        raise HandgradError(f"--program needs a whole network with its loss, and {subjects[0].label} is a layer")
    if backends or not programs:
        comparisons, left_out = schedule.schedule(subjects, schedule.runners_of(chosen, device, precision), thorough)
        if not comparisons and left_out:
            raise HandgradError(f"{left_out[0]} Write them, or name an autodiff back end.")
        records = run.run_comparisons(comparisons, timeout or TIMEOUT, progress)
    records += [record for each in programs for record in check_program(each, subjects, progress)]
    not_run = summary.not_run(records) + left_out
    absent = summary.never_ran(records, [info.name for info in chosen]) if backends else []
    failures = summary.failures(records) + [f"{name} was asked for, and did not run." for name in absent]
    passed = not (absent or summary.has_failed(records))
    if as_json:
        print_json({"passed": passed, "results": records, "not_run": not_run, "kept_cases": _kept_cases(programs)})
    else:
        print_parts([*summary.error_tables(records), *listed("Not run:", not_run), *listed("Failed:", failures)])
        print_parts([*summary.diagnoses(records), *_how_to_repeat(programs)])
        print(summary.verdict(records))
    raise typer.Exit(0 if passed else 1)


def report(
    net: options.Net,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    batch: options.Batch = BATCH,
    precision: Annotated[str | None, option("For tensor cores: fp16 or bf16.  [default: bf16 if it can]")] = None,
    backends: Annotated[
        str | None, option("Back ends, separated by commas.  [default: all, but torch-compile only on a GPU]")
    ] = None,
    program: Programs = None,
    out: options.Out = Path("report"),
    lang: options.Language = "en",
    explain: Annotated[bool, typer.Option(help="Find paradoxes and test their causes.")] = True,
    timeout: Timeout = None,
    as_json: options.Json = False,
) -> None:
    """The main job: check and time a network on every back end, explain the timings, and write report.html.

    Example: handgrad report 7 --n 8192 --batch 8192 --out variant-7
    """
    from handgrad.bench.check.agreement import require_room_for_reference
    from handgrad.bench.config import chosen_backends
    from handgrad.model import open_network
    from handgrad.report import check_summary
    from handgrad.report import timing_summary as summary
    from handgrad.report.assignment import five, job
    from handgrad.report.language import LANGUAGES
    from handgrad.system.folders import alone_in

    network, language = open_network(net, n, m, sizes=named_sizes(size)), one_of("language", lang, LANGUAGES)
    named = None if backends is None else [info.name for info in chosen_backends(backends, None, None)[0]]
    runners = job.report_runners(precision and one_of("tensor-core precision", precision, ("fp16", "bf16")), named)
    programs = _programs(program, timeout)
    require_room_for_reference(network, whole_number("batch", batch))
    with alone_in(out, "report"):
        work = job.ReportJob(network, batch, runners, programs, explain, out, language)
        checks, timings = work.run(timeout or TIMEOUT, note, progress)
    ran = {record.backend for record in timings if record.status != "skipped"}
    absent = [f"{name} was asked for, and did not run." for name in named or [] if name not in ran]
    is_timed = all(record.status in ("ok", "skipped") for record in timings)
    passed = is_timed and not (absent or check_summary.has_failed(checks))
    if as_json:
        print_json({"passed": passed, "report": str(out / "report.html"), "results": timings})
    else:
        print_parts([five.table(timings, "en"), *summary.overview(five.back_ends(timings))])
        print_parts(
            [
                *listed("Not timed:", summary.missing_rows(timings)),
                *listed("Failed:", check_summary.failures(checks) + absent),
            ]
        )
        print_parts([*check_summary.diagnoses(checks), *_how_to_repeat(programs)])
        if five.CUDA.rows(summary.timed(timings)) and (n, batch) == (None, BATCH) and network.family == "variant":
            print("The default size is small for a GPU. To see the tensor cores at work, add --n 8192 --batch 8192.")
        print(f"{check_summary.verdict(checks)} The report is {out / 'report.html'}")
    raise typer.Exit(0 if passed else 1)


def _programs(
    commands: list[str] | None, timeout: int | None, precision: str | None = None, device: str | None = None
) -> list["OwnProgram"]:
    from handgrad.bench.check.own_program import OwnProgram

    return [OwnProgram(command, timeout, precision, device) for command in dict.fromkeys(commands or [])]


def _kept_cases(programs: list["OwnProgram"]) -> dict[str, str]:
    return {program.command: program.kept_case for program in programs if program.kept_case}


def _how_to_repeat(programs: list["OwnProgram"]) -> list[Part]:
    words = "To repeat the first failure, run this. The right results are in that folder's `expected`."
    return [
        part
        for command, folder in _kept_cases(programs).items()
        for part in (Paragraph(words), Code(f"{command} --case {shlex.quote(folder)}"))
    ]
