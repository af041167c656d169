"""`stress` is the load test, and `compare` sets its results from several machines side by side."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console, Group
from rich.live import Live

from handgrad.cli import options
from handgrad.cli.options import TIMEOUT, named_sizes, option
from handgrad.cli.output import listed, note, print_json, print_parts, rich_table, save
from handgrad.report.document import Table

_OF_TRAINING = (
    *("backend", "precision", "data", "labels", "target", "ignore", "categorical", "header", "separator", "decimal"),
    *("encoding", "batch", "optimizer", "lr", "stream", "n", "m"),
)
_LOG_SECONDS = 10
_THREE_YEARS = 3 * 365 * 24


@contextmanager
def _live() -> Iterator[Callable[[str, Table], None]]:
    """A terminal gets a table that keeps changing. A log gets it when the activity changes, and now and then."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    began = logged_at = time.monotonic()
    last = ""

    def log(activity: str, table: Table) -> None:
        nonlocal last, logged_at
        if activity != last:
            last, logged_at = activity, time.monotonic()
            note(activity)
        elif time.monotonic() - logged_at >= _LOG_SECONDS and any(row[1] for row in table.rows):
            logged_at = time.monotonic()
            console.print(rich_table(table))

    if not console.is_terminal:
        yield log
        return
    with Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False) as live:
        yield lambda activity, table: live.update(
            Group(f"{time.monotonic() - began:,.0f} s, {activity}", rich_table(table)), refresh=True
        )


def stress(
    net: Annotated[
        str | None, typer.Argument(metavar="[NET]", help="A network of your own, as for train.  [default: the presets]")
    ] = None,
    seconds: Annotated[float, typer.Option(help="Under load, shared among the workloads. Retakes are extra.")] = 60,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the log and the page.")] = Path("stress"),
    presets: Annotated[
        str | None,
        option("Of compute, memory, launch and input, with commas.  [default: all]", "--presets", "--preset"),
    ] = None,
    cards: Annotated[str | None, option("By nvidia-smi's numbers, with commas.  [default: all]")] = None,
    device: options.Device = None,
    workers: Annotated[int | None, option("Load the CPU, with this many processes.")] = None,
    cores: Annotated[int | None, option("For all the workers and their loaders.  [default: all]")] = None,
    fill: Annotated[str | None, option("Fill and check this much of the memory, such as 90%.", metavar="SHARE")] = None,
    backend: Annotated[str | None, option("[default: triton from capability 8.0, else jax]")] = None,
    precision: Annotated[str | None, option("[default: 16 bits on tensor cores, else fp32]")] = None,
    data: Annotated[Path | None, option("For NET, as for train.  [default: synthetic data]")] = None,
    labels: Annotated[Path | None, option("The targets, if they are in a file of their own.")] = None,
    target: Annotated[str | None, option("The column to predict.", metavar="COLUMN")] = None,
    ignore: Annotated[str | None, option("Columns to leave out.", metavar="COLUMNS")] = None,
    categorical: Annotated[str | None, option("Columns of numbers to one-hot.", metavar="COLUMNS")] = None,
    header: options.Header = None,
    separator: options.Separator = None,
    decimal: options.Decimal = None,
    encoding: options.Encoding = None,
    batch: Annotated[int | None, option("Rows in a batch of NET.  [default: 256]")] = None,
    optimizer: Annotated[str | None, option("For NET.  [default: adam]")] = None,
    lr: Annotated[float | None, option("For NET.  [default: as for train]")] = None,
    stream: Annotated[
        bool | None, option("Stream NET's data, or keep it on the device.", "--stream/--no-stream")
    ] = None,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    timeout: Annotated[
        int, typer.Option(min=1, max=10**6, help="Seconds after which a worker counts as hung.")
    ] = TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Load every GPU with real training, check its results, and say what holds it back. With no GPU, load the CPU.

    Example: handgrad stress --seconds 600 --fill 90% --out my-pc
    """
    given = {"network": net} | {name: value for name, value in locals().items() if name in _OF_TRAINING}
    given["size"] = named_sizes(size) or None
    from handgrad.bench.stress import job
    from handgrad.bench.stress.devices import choose_places
    from handgrad.bench.stress.log import LOG, LogWriter
    from handgrad.bench.stress.request import request_of
    from handgrad.bench.timing.locks import alone_on
    from handgrad.report.stress import page, summary
    from handgrad.system.folders import alone_in, set_aside

    places = choose_places(device, cards, workers, cores, backend)
    request = request_of(seconds, presets, fill, timeout, given, [place.device for place in places], note)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a scheduler's stop leaves the page too
    gpus = [place.environment["CUDA_VISIBLE_DEVICES"] for place in places if place.device.is_card]
    with alone_in(out, "stress"), alone_on([core for place in places for core in place.cores], gpus, note):
        if earlier := set_aside([LOG, *page.FILES], out):
            note(f"The run that was there has moved to {earlier}")
        log = LogWriter(out / LOG, job.header_of(request, places))
        try:
            with _live() as show:
                job.stress(request, places, log, lambda activity, trials: show(activity, summary.live_table(trials)))
        finally:  # however the run ends, the folder gets the page so far
            save(page.files(log), out)
    if as_json:
        print_json(summary.document(log) | {"report": str(out / page.PAGE)})
    else:
        table = summary.verdict_table(log)
        print_parts([*summary.evidence(log), table, *summary.scaling(log), *listed("Failed:", log.failures())])
        print(f"{summary.outcome(log)} The page is {out / page.PAGE}")
    raise typer.Exit(130 if not log.is_whole else 1 if log.failures() else 0)


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The --out folders of stress.")],
    buy: Annotated[
        list[str] | None, typer.Option(metavar="DIR=PRICE", help="A machine's price. Repeat it for others.")
    ] = None,
    rent: Annotated[list[str] | None, typer.Option(metavar="DIR=PRICE", help="A machine's rent for an hour.")] = None,
    electricity: Annotated[float, typer.Option(metavar="PRICE", help="Of a kWh, for bought machines.")] = 0,
    hours: Annotated[float, typer.Option(help="Of work, over which a price is spread.")] = _THREE_YEARS,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the page.")] = Path("comparison"),
    as_json: options.Json = False,
) -> None:
    """Set the results of stress from several machines side by side, with what their work costs.

    Example: handgrad compare my-pc cloud --buy my-pc=1800 --rent cloud=2.5 --electricity 0.2
    """
    from handgrad.report.compare.machines import read_machines
    from handgrad.report.compare.page import PAGE, MachineComparison
    from handgrad.report.compare.prices import Prices
    from handgrad.system.folders import alone_in

    machines = read_machines(folders)
    found = MachineComparison(machines, Prices(machines, buy or [], rent or [], electricity, hours))
    with alone_in(out, "compare"):
        save(found.files(), out)
    if as_json:
        print_json(found.document() | {"report": str(out / PAGE)})
    else:
        print_parts([*found.rate_tables(), *found.cost_tables(), *listed("Warnings:", found.warnings)])
        print(f"The page is {out / PAGE}")
    raise typer.Exit(0 if found.passed else 1)
