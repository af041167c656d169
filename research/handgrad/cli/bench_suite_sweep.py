"""The commands that time: `bench` one network, `suite` the benchmark, and `sweep` a grid from a YAML file."""

import contextlib
import functools
from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import BATCH, TIMEOUT, named_sizes, option
from handgrad.cli.output import listed, note, print_json, print_parts, progress, save
from handgrad.errors import whole_number
from handgrad.report.document import Paragraph

_MOST_LISTED = 20


def bench(
    net: options.Net,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    batch: options.Batch = BATCH,
    backends: options.Backends = None,
    device: options.Device = None,
    precision: options.Precision = None,
    threads: options.Threads = None,
    timeout: options.Timeout = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Time forward, backward and step. Unless told otherwise, a back end uses the GPU if it can, in fp32 (wmma: fp16).

    Example: handgrad bench 7 --n 4096 --batch 1024 --backends torch,cpp --device cpu
    """
    from handgrad.bench.config import chosen_backends, default_runner
    from handgrad.bench.timing.bench import run_bench
    from handgrad.model import open_network
    from handgrad.report import timing_summary as summary
    from handgrad.system.hardware.gpu import find_gpu
    from handgrad.system.hardware.host import keep_to_cores

    if threads:
        keep_to_cores(threads)
    network = open_network(net, n, m, sizes=named_sizes(size), layers=True)
    chosen, device = chosen_backends(backends, device, precision)
    runners = [default_runner(info, device, precision, bool(find_gpu())) for info in chosen]
    records = run_bench(network, whole_number("batch", batch), runners, timeout, note, progress)
    if as_json:
        print_json({"results": records})
    else:
        print_parts([Paragraph(f"{network}, batch {batch}"), *summary.overview(records)])
        print_parts(listed("Not timed:", summary.missing_rows(records)))
    tolerated = ("ok",) if backends else ("ok", "skipped")
    raise typer.Exit(0 if summary.timed(records) and all(record.status in tolerated for record in records) else 1)


_SHAPES_HELP = "small, tall, wide, random or BATCHxN, separated by commas.  [default: all four; with NET, three]"
_WAYS_HELP = (
    "What to time, separated by commas: train, scan, graph, call, call-fp32 or step; for a layer, module-graph, "
    "module or layer-fn.  [default: all; with NET or --shapes, all but train and scan]"
)


def suite(
    nets: options.Nets = None,
    shapes: Annotated[str | None, option(_SHAPES_HELP)] = None,
    ways: Annotated[str | None, option(_WAYS_HELP)] = None,
    seed: Annotated[int | None, option("Draws the random shapes.  [default: 0]")] = None,
    size: options.Size = None,
    backends: Annotated[str | None, option("Ours to time.  [default: triton; cpp on a CPU; in train, jax too]")] = None,
    device: options.Device = None,
    precision: Annotated[str | None, option("[default: bf16; fp32 on a CPU]")] = None,
    out: Annotated[Path | None, option("A folder for the records and the figures.", metavar="DIR")] = None,
    threads: options.Threads = None,
    timeout: options.Timeout = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """The benchmark: train, loss_fn and value_and_grad against the best that PyTorch or JAX can do.

    NET may be a layer, and `layers` stands for the standard cases of the built-in ones.

    Example: handgrad suite 7 13 --shapes tall,4096x4096
    """
    from handgrad.bench.suite.job import plan_suite, run_plan
    from handgrad.bench.suite.record import SuiteRecord
    from handgrad.report import suite_summary as summary
    from handgrad.system.folders import alone_in
    from handgrad.system.hardware.host import keep_to_cores
    from handgrad.system.storage import as_lines

    if threads:
        keep_to_cores(threads)
    plan = plan_suite(nets or [], shapes, ways, seed, named_sizes(size), backends, device, precision)
    records, left_out = list[SuiteRecord](), plan.left_out
    with alone_in(out, "suite") if out else contextlib.nullcontext():
        try:
            records.extend(run_plan(plan, timeout, note, progress))
        finally:  # what has been timed is saved even if the run is interrupted
            if out and records:
                from handgrad.report.suite_plot import figures

                save({"suite.jsonl": as_lines(records).encode(), **figures(records)}, out)
    missing = summary.missing(records)
    if as_json:
        print_json({"passed": not missing, "results": records, "not_run": left_out})
    else:
        print_parts([*summary.tables(records), *listed("Not run:", left_out), *listed("Not timed:", missing)])
    raise typer.Exit(1 if missing else 0)


def sweep(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A YAML file, such as: {network: [7, 13], n: [256, 1024]}")
    ],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Replaces that key.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of the records.")] = Path("sweep"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells, and run none.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="Run again the failed and the noisy cells.")] = False,
    mix: Annotated[bool, typer.Option("--mix", help="Accept unlike machines or versions in one folder.")] = False,
    ray: Annotated[str | None, option("Spread the cells over this Ray cluster.", metavar="ADDRESS")] = None,
    timeout: options.Timeout = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Time a grid of cells, or train a grid of runs, into DIR/results.jsonl and results.csv. The same command resumes.

    Example: handgrad sweep experiments/batch/sweep.yaml backend=numpy,cpp --out batch
    """
    from handgrad.bench.sweep.config import read_grid
    from handgrad.bench.sweep.record import SweepRecord
    from handgrad.bench.sweep.run import open_site, run_sweep
    from handgrad.bench.sweep.tasks import task_of
    from handgrad.bench.sweep.training.grid import TrainingGrid
    from handgrad.bench.sweep.training.record import RunCell, RunRecord
    from handgrad.report import run_summary
    from handgrad.report import sweep_summary as summary
    from handgrad.report.timing_summary import noise_notes
    from handgrad.system.words import count

    grid = read_grid(file, overrides or [])
    if isinstance(grid, TrainingGrid) and ray is None:
        grid.require_data()
    with open_site(grid, ray, timeout, note) as site:
        cells, left_out = grid.cells(site.has_gpu, site.cores)
        if dry_run and as_json:
            described = [cell.options if isinstance(cell, RunCell) else vars(cell) for cell in cells]
            return print_json({"cells": described, "left_out": left_out})
        if dry_run:
            print(*cells, "", sep="\n")
            print_parts(listed("Left out:", left_out))
            return print(f"{count(len(cells), task_of(cells[0]).noun)}.")
        records = run_sweep(cells, site, out, retry, mix, note, functools.partial(progress, estimates=True))
    passed = summary.has_passed(records, grid.names_backends)
    if as_json:
        print_json({"passed": passed, "results": records, "left_out": left_out})
    else:
        print_parts(listed("Left out:", left_out, _MOST_LISTED) + listed("Skipped:", summary.skips(records)))
        print_parts(listed("Failed (--retry runs these again):", summary.failures(records), _MOST_LISTED))
        timings = [record for record in records if isinstance(record, SweepRecord)]
        print_parts(listed("Noisy (--retry runs these again):", noise_notes(timings)))
        print_parts(run_summary.findings([record for record in records if isinstance(record, RunRecord)], out))
        print(f"{summary.tally(records)} The records are in {out}")
    raise typer.Exit(0 if passed else 1)
