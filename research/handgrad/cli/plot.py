"""`plot`: a folder of timings, as figures."""

from pathlib import Path
from typing import Annotated

from handgrad.cli.options import Json, Results, option
from handgrad.cli.output import listed, note, print_json, print_parts, save


def plot(
    folder: Results,
    out: Annotated[Path | None, option("The folder to write.  [default: DIR/plots]", metavar="DIR")] = None,
    as_json: Json = False,
) -> None:
    """Draw the records as PNG and SVG: time against size, a roofline, who wins where, backward ÷ forward, and error.

    Example: handgrad plot experiments/batch --out figures
    """
    from handgrad.bench.sweep.results import results_file, timed_results
    from handgrad.report.plots.job import figures, with_ceilings
    from handgrad.system.folders import require_writable

    records, out = timed_results(folder), out or results_file(folder).with_name("plots")
    require_writable(out)
    files, not_drawn = figures(with_ceilings(records, note))
    save(files, out)
    if as_json:
        return print_json({"files": [str(out / name) for name in files], "not_drawn": not_drawn})
    print_parts(listed("Not drawn:", not_drawn))
    return print(f"Wrote {', '.join(name[:-4] for name in files if name.endswith('.png'))} into {out}")
