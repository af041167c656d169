"""`plot` and `explain`: a folder of timings as figures, and the causes of its surprises."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import TIMEOUT, option
from handgrad.cli.output import listed, note, print_json, print_parts, progress, save
from handgrad.errors import one_of


def plot(
    folder: options.Results,
    out: Annotated[Path | None, option("The folder to write.  [default: DIR/plots]", metavar="DIR")] = None,
    as_json: options.Json = False,
) -> None:
    """Draw the records as PNG and SVG: time against size, a roofline, who wins where, backward ÷ forward, and error.

    Example: handgrad plot experiments/batch --out figures
    """
    from handgrad.bench.sweep.results import results_file, timed_results
    from handgrad.report.plots.job import figures, with_ceilings
    from handgrad.system.folders import alone_in

    records, out = timed_results(folder), out or results_file(folder).with_name("plots")
    with alone_in(out, "plot"):
        files, not_drawn = figures(with_ceilings(records, note))
        save(files, out)
    if as_json:
        return print_json({"files": [str(out / name) for name in files], "not_drawn": not_drawn})
    print_parts(listed("Not drawn:", not_drawn))
    return print(f"Wrote {', '.join(name[:-4] for name in files if name.endswith('.png'))} into {out}")


def explain(
    folder: options.Results,
    out: Annotated[Path | None, option("The folder to write.  [default: DIR/explain]", metavar="DIR")] = None,
    network: Annotated[
        list[str] | None, option("A network's .py file that the records are of.", metavar="FILE")
    ] = None,
    lang: options.Language = "en",
    timeout: options.Timeout = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Find the surprises in the records, test their causes on this machine, and write explain.html and explain.md.

    Example: handgrad explain report --lang ru
    """
    from handgrad.bench.sweep.results import results_file, runnable_results
    from handgrad.report.language import LANGUAGES
    from handgrad.report.paradoxes import page
    from handgrad.report.paradoxes.job import investigate_here
    from handgrad.system.folders import alone_in

    language = one_of("language", lang, LANGUAGES)
    records, out = runnable_results(folder, network or []), out or results_file(folder).with_name("explain")
    with alone_in(out, "explain"):
        findings = investigate_here(records, timeout, note, progress)
        save(page.files(findings, language), out)
    if as_json:
        print_json({"findings": findings, "report": str(out / "explain.html")})
    else:
        print_parts(page.overview(findings, language))
        print(out / "explain.html")
    raise typer.Exit(1 if any(finding.verdict == "untested" for finding in findings) else 0)
