"""`explain`: the surprises in a folder of timings, and their causes."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import TIMEOUT, Json, Language, Results, Timeout
from handgrad.cli.output import note, print_json, print_parts, progress, save
from handgrad.errors import one_of


def explain(
    folder: Results,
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
    from handgrad.bench.sweep.results import results_file, runnable_results
    from handgrad.report.language import LANGUAGES
    from handgrad.report.paradoxes import page
    from handgrad.report.paradoxes.job import investigate_here
    from handgrad.system import storage
    from handgrad.system.folders import require_writable

    language = one_of("language", lang, LANGUAGES)
    records, out = runnable_results(folder, network or []), out or results_file(folder).with_name("explain")
    require_writable(out)
    findings = investigate_here(records, timeout, note, progress)
    save(page.files(findings, language), out)
    if as_json:
        print_json({"findings": list(map(storage.as_json, findings)), "report": str(out / "explain.html")})
    else:
        print_parts(page.overview(findings, language))
        print(out / "explain.html")
    raise typer.Exit(1 if any(finding.verdict == "untested" for finding in findings) else 0)
