"""`plot` and `explain`: a folder of timings as figures, and the causes of its surprises."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli import options
from handgrad.cli.options import TIMEOUT, option
from handgrad.cli.output import listed, note, print_json, print_parts, progress, save
from handgrad.errors import HandgradError, finite_number, one_of, whole_number


def plot(
    folder: options.Results,
    out: Annotated[Path | None, option("The folder to write.  [default: DIR/plots]", metavar="DIR")] = None,
    target_score: Annotated[
        float | None,
        option("For training runs: the accuracy, from 0 to 1, or the RMS error to reach.  [default: what half reach]"),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Draw the records as PNG and SVG: time against size, a roofline and who wins where, or the scores of training.

    Example: handgrad plot experiments/batch --out figures
    """
    from handgrad.bench.sweep.results import holds_runs, read_runs, results_file, timed_results
    from handgrad.bench.sweep.training.tuning import studies
    from handgrad.report.plots.job import figures, run_figures, with_ceilings
    from handgrad.report.run_summary import edge_notes
    from handgrad.system.folders import alone_in

    runs = read_runs(folder) if holds_runs(folder) else []
    records, out = [] if runs else timed_results(folder), out or results_file(folder).with_name("plots")
    if target_score is not None and not runs:
        raise HandgradError(f"--target-score is for a sweep with `task: train`, and {folder} holds timings")
    if target_score is not None and finite_number("--target-score", target_score) < 0:
        raise HandgradError(f"--target-score must be at least 0, not {target_score:g}")
    with alone_in(out, "plot"):
        files, not_drawn = run_figures(runs, target_score) if runs else figures(with_ceilings(records, note))
        save(files, out)
    edges = [text for study in studies(runs) for text in edge_notes(study)]
    if as_json:
        return print_json({"files": [str(out / name) for name in files], "not_drawn": not_drawn, "edges": edges})
    print_parts(listed("Not drawn:", not_drawn) + listed("At the edge of the range:", edges))
    return print(f"Wrote {', '.join(name[:-4] for name in files if name.endswith('.png'))} into {out}")


def explain(
    folder: options.Results,
    out: Annotated[Path | None, option("The folder to write.  [default: DIR/explain]", metavar="DIR")] = None,
    network: Annotated[
        list[str] | None, option("A network's .py file that the records are of.", metavar="FILE")
    ] = None,
    each: Annotated[int, option("How many surprises of each kind to test. The rest are listed.")] = 3,
    lang: options.Language = "en",
    timeout: options.Timeout = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Find the surprises in the records, profile them, test their causes here, and write explain.html and explain.md.

    Example: handgrad explain report --lang ru
    """
    from handgrad.bench.sweep.results import results_file, runnable_results
    from handgrad.report.language import LANGUAGES
    from handgrad.report.paradoxes import page
    from handgrad.report.paradoxes.job import investigate_here
    from handgrad.system.folders import alone_in

    language, each = one_of("language", lang, LANGUAGES), whole_number("--each", each)
    records, out = runnable_results(folder, network or []), out or results_file(folder).with_name("explain")
    with alone_in(out, "explain"):
        findings = investigate_here(records, timeout, note, progress, each)
        save(page.files(findings, language), out)
    if as_json:
        print_json({"findings": findings, "report": str(out / "explain.html")})
    else:
        print_parts(page.overview(findings, language))
        print(out / "explain.html")
    raise typer.Exit(1 if any(finding.verdict == "untested" for finding in findings) else 0)
