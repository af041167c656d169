"""`suite`: the benchmark against the best baseline."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import TIMEOUT, Device, Json, Nets, Size, Threads, Timeout, named_sizes, option
from handgrad.cli.output import listed, print_json, print_parts, progress, save


def suite(
    nets: Nets = None,
    shapes: Annotated[str, typer.Option(help="By name or as BATCHxN, separated by commas.")] = "small,tall,wide",
    size: Size = None,
    backends: Annotated[str | None, option("Ours to time.  [default: triton; cpp on a CPU]")] = None,
    device: Device = None,
    precision: Annotated[str | None, option("[default: bf16; fp32 on a CPU]")] = None,
    out: Annotated[Path | None, option("A folder for the records and a figure.", metavar="DIR")] = None,
    threads: Threads = None,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """The benchmark: our step against the best that PyTorch or JAX can do, for each network at each shape.

    Example: handgrad suite 7 13 --shapes tall,4096x4096
    """
    from handgrad.bench.suite import entries, run
    from handgrad.report import suite_summary as summary
    from handgrad.system import storage
    from handgrad.system.folders import require_writable
    from handgrad.system.hardware.host import keep_to_cores

    if threads:
        keep_to_cores(threads)
    contenders = entries.chosen_contenders(backends, device, precision)
    names = [shape.strip() for shape in shapes.split(",")]
    subjects, left_out = entries.cases(nets or [], names, contenders[0].runner.device, named_sizes(size))
    if out:
        require_writable(out)
    records: list[run.SuiteRecord] = []
    try:
        records.extend(run.run_suite(subjects, contenders, timeout, progress))
    finally:  # what has been timed is saved even if the run is interrupted
        if out and records:
            from handgrad.report.suite_plot import speed_ups

            figures = {"speed-ups.png": speed_ups(records)} if summary.matches(records) else {}
            save({"suite.jsonl": storage.as_lines(records).encode(), **figures}, out)
    missing = summary.missing(records)
    if as_json:
        print_json({"passed": not missing, "results": list(map(storage.as_json, records)), "not_run": left_out})
    else:
        print_parts([*summary.tables(records), *listed("Not run:", left_out), *listed("Not timed:", missing)])
    raise typer.Exit(1 if missing else 0)
