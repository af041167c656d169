"""The commands that make a folder of timings and study it."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import TIMEOUT, Json, Language, Timeout
from handgrad.cli.output import listed, note, print_json, print_parts, progress, save

_MOST_LISTED = 20
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a sweep or a report.")]


def sweep(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A YAML file, such as: {network: [7, 13], n: [256, 1024]}")
    ],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Replaces that key.")] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder of the records.")] = Path("sweep"),
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the cells, and run none.")] = False,
    retry: Annotated[bool, typer.Option("--retry", help="Run again the cells that have failed.")] = False,
    mix: Annotated[bool, typer.Option("--mix", help="Accept unlike machines or versions in one folder.")] = False,
    ray: Annotated[str | None, typer.Option(metavar="ADDRESS", help="Spread the cells over this Ray cluster.")] = None,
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
        records = run_sweep(cells, site, out, retry, mix, note, lambda total: progress("Sweeping", total, True))
    passed = summary.has_passed(records, grid.names_backends)
    if as_json:
        print_json({"passed": passed, "results": list(map(storage.as_json, records)), "left_out": left_out})
    else:
        print_parts(listed("Left out:", left_out, _MOST_LISTED) + listed("Skipped:", summary.skips(records)))
        print_parts(listed("Failed (--retry runs these again):", summary.failures(records)))
        print(f"{summary.tally(records)} The records are in {out}")
    raise typer.Exit(0 if passed else 1)


def plot(
    folder: Folder,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="The folder to write.  [default: DIR/plots]")] = None,
    as_json: Json = False,
) -> None:
    """Draw the records as PNG and SVG: time against size, a roofline, who wins where, backward ÷ forward, and error.

    Example: handgrad plot experiments/batch --out figures
    """
    from handgrad.bench.sweep.results import timed_results
    from handgrad.report.plots.job import figures, with_ceilings
    from handgrad.system.folders import require_writable

    records, out = timed_results(folder), out or _beside(folder, "plots")
    require_writable(out)
    files, not_drawn = figures(with_ceilings(records, note))
    save(files, out)
    if as_json:
        return print_json({"files": [str(out / name) for name in files], "not_drawn": not_drawn})
    print_parts(listed("Not drawn:", not_drawn))
    return print(f"Wrote {', '.join(name[:-4] for name in files if name.endswith('.png'))} into {out}")


def explain(
    folder: Folder,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The folder to write.  [default: DIR/explain]")
    ] = None,
    network: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="A network's .py file that the records are of.")
    ] = None,
    lang: Language = "en",
    timeout: Timeout = TIMEOUT,
    as_json: Json = False,
) -> None:
    """Find the surprises in the records, test their causes on this machine, and write explain.html and explain.md.

    Example: handgrad explain report --lang ru
    """
    from handgrad.bench.sweep.results import runnable_results
    from handgrad.cli import jobs
    from handgrad.errors import one_of
    from handgrad.report.language import LANGUAGES
    from handgrad.report.paradoxes import page
    from handgrad.system import storage
    from handgrad.system.folders import require_writable

    language = one_of("language", lang, LANGUAGES)
    records, out = runnable_results(folder, network or []), out or _beside(folder, "explain")
    require_writable(out)
    findings = jobs.run_explain(records, timeout)
    save(page.files(findings, language), out)
    if as_json:
        print_json({"findings": list(map(storage.as_json, findings)), "report": str(out / "explain.html")})
    else:
        print_parts(page.overview(findings, language))
        print(out / "explain.html")
    raise typer.Exit(1 if any(finding.verdict == "untested" for finding in findings) else 0)


def _beside(records: Path, name: str) -> Path:
    return (records.parent if records.is_file() else records) / name
