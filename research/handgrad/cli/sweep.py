"""`sweep`: a grid of timings from a YAML file."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import TIMEOUT, Json, Timeout, option
from handgrad.cli.output import listed, note, print_json, print_parts, progress

_MOST_LISTED = 20


def sweep(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A YAML file, such as: {network: [7, 13], n: [256, 1024]}")
    ],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Replaces that key.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of the records.")] = Path("sweep"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells, and run none.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="Run again the cells that have failed.")] = False,
    mix: Annotated[bool, typer.Option("--mix", help="Accept unlike machines or versions in one folder.")] = False,
    ray: Annotated[str | None, option("Spread the cells over this Ray cluster.", metavar="ADDRESS")] = None,
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Check and time a grid of cells into DIR/results.jsonl and results.csv. The same command resumes.

    Example: handgrad sweep experiments/batch/sweep.yaml backend=numpy,cpp --out batch
    """
    from handgrad.bench.sweep.config import read_grid
    from handgrad.bench.sweep.run import open_site, run_sweep
    from handgrad.report import sweep_summary as summary
    from handgrad.system import storage
    from handgrad.system.words import count

    grid = read_grid(file, overrides or [])
    with open_site(grid, ray, timeout, note) as site:
        cells, left_out = grid.cells(site.has_gpu, site.cores)
        if dry_run and as_json:
            return print_json({"cells": list(map(vars, cells)), "left_out": left_out})
        if dry_run:
            print(*cells, "", sep="\n")
            print_parts(listed("Left out:", left_out))
            return print(f"{count(len(cells), 'cell')}.")
        records = run_sweep(cells, site, out, retry, mix, note, functools.partial(progress, estimates=True))
    passed = summary.has_passed(records, grid.names_backends)
    if as_json:
        print_json({"passed": passed, "results": list(map(storage.as_json, records)), "left_out": left_out})
    else:
        print_parts(listed("Left out:", left_out, _MOST_LISTED) + listed("Skipped:", summary.skips(records)))
        print_parts(listed("Failed (--retry runs these again):", summary.failures(records)))
        print(f"{summary.tally(records)} The records are in {out}")
    raise typer.Exit(0 if passed else 1)
