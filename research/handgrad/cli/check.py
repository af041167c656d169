"""`check`: do the gradients of every back end agree with autodiff?"""

from typing import Annotated

import typer

from handgrad.cli.options import BATCH, TIMEOUT, Backends, Device, Json, M, Nets, Precision, Size, Timeout, named_sizes
from handgrad.cli.output import listed, print_json, print_parts, progress
from handgrad.errors import whole_number


def check(
    nets: Nets = None,
    n: Annotated[int | None, typer.Option("--n", help="With --m and --batch: one size, in place of the usual.")] = None,
    m: M = None,
    size: Size = None,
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
    from handgrad.bench.check import run, schedule
    from handgrad.bench.config import chosen_backends
    from handgrad.report import check_summary as summary
    from handgrad.system import storage

    chosen, device = chosen_backends(backends, device, precision)
    given = (
        None
        if (n, m, batch) == (None, None, None)
        else (whole_number("batch", BATCH if batch is None else batch), n, m)
    )
    subjects = schedule.subjects_named(nets or [], given, named_sizes(size))
    comparisons, left_out = schedule.schedule(subjects, schedule.runners_of(chosen, device, precision), thorough)
    records = run.run_comparisons(comparisons, timeout, progress)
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
