"""`stress` is the load test, and `compare` sets its results from several machines side by side."""

import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console, Group
from rich.live import Live
from typer.core import TyperCommand

from handgrad.cli import options
from handgrad.cli.options import TIMEOUT, named_sizes, option
from handgrad.cli.output import listed, note, print_json, print_parts, rich_table, save
from handgrad.errors import HandgradError
from handgrad.report.document import Table

if TYPE_CHECKING:
    from handgrad.bench.stress.devices import Place
    from handgrad.bench.stress.log import Header, LogWriter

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


class TakesCommand(TyperCommand):
    """Keeps what follows `--` apart from NET, as a command of the user's."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if "--" in args:
            ctx.meta["command"], args = args[args.index("--") + 1 :], args[: args.index("--")]
        ctx.allow_extra_args = True
        if extra := super().parse_args(ctx, args):
            raise HandgradError(f"{extra[0]!r} is one word too many; to watch a command, put -- before it")
        return extra

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def stress(
    context: typer.Context,
    net: Annotated[
        str | None, typer.Argument(metavar="[NET]", help="A network of your own, as for train.  [default: the presets]")
    ] = None,
    seconds: Annotated[
        float | None,
        option("Under load, shared among the workloads. Retakes are extra.  [default: 60; a COMMAND has no limit]"),
    ] = None,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the log and the page.")] = Path("stress"),
    presets: Annotated[
        str | None,
        option("Of compute, memory, launch and input, with commas.  [default: all]", "--presets", "--preset"),
    ] = None,
    cards: Annotated[
        str | None, option("By nvidia-smi's numbers, with commas, or all. Each gets a copy of COMMAND.  [default: all]")
    ] = None,
    device: options.Device = None,
    workers: Annotated[int | None, option("Load the CPU, with this many processes, or copies of COMMAND.")] = None,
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

    After --, name a job of your own to watch that instead, as in: handgrad stress -- python train.py

    Example: handgrad stress --seconds 600 --fill 90% --out my-pc
    """
    given = {"network": net} | {name: value for name, value in locals().items() if name in _OF_TRAINING}
    given["size"] = named_sizes(size) or None
    from handgrad.bench.stress import command, job
    from handgrad.bench.stress.devices import choose_places
    from handgrad.bench.stress.request import request_of
    from handgrad.report.stress import command as of_command
    from handgrad.report.stress import page, summary

    if (words := context.meta.get("command")) is None:
        places = choose_places(device, cards, workers, cores, backend)
        devices = [place.device for place in places]
        request = request_of(60 if seconds is None else seconds, presets, fill, timeout, given, devices, note)
        with _logged(job.header_of(request, places), places, out) as log, _live() as show:
            job.stress(request, places, log, lambda activity, trials: show(activity, summary.live_table(trials)))
        document, outcome = summary.document, summary.outcome(log)
        parts = [*summary.evidence(log), summary.verdict_table(log), *summary.scaling(log)]
    else:
        given |= {"presets": presets, "fill": fill, "timeout": None if timeout == TIMEOUT else timeout}
        if stray := [name for name, value in given.items() if value is not None]:
            name = "NET" if stray[0] == "network" else f"--{stray[0]}"
            raise HandgradError(f"{name} is for handgrad's own load, and has no effect on a command after --")
        is_confined = cards is not None or workers is not None or device == "cpu"
        wish = command.CommandRequest(words, seconds, is_confined, sys.__stderr__ if as_json else None)
        places = choose_places(device, cards, workers, cores, None)
        # A lone copy prints on the terminal, where a table would be in its way.
        display = _live() if is_confined and places[1:] else nullcontext(lambda activity, table: None)
        with _logged(command.command_header(wish, places), places, out) as log, display as show:
            command.watch_command(
                wish, places, log, out, lambda doing, trials: show(doing, of_command.live_table(trials))
            )
        document, outcome = of_command.document, of_command.outcome(log)
        parts = [*of_command.evidence(log), of_command.run_table(log), *of_command.scaling(log)]
    if as_json:
        print_json(document(log) | {"report": str(out / page.PAGE)})
    else:
        print_parts([*parts, *listed("Failed:", log.failures())])
        print(f"{outcome} The page is {out / page.PAGE}")
    raise typer.Exit(130 if not log.is_whole else 1 if log.failures() else 0)


@contextmanager
def _logged(header: "Header", places: "list[Place]", out: Path) -> "Iterator[LogWriter]":
    """Takes the folder and the devices. However the run ends, the folder gets the page so far."""
    from handgrad.bench.stress.command import OUTPUTS
    from handgrad.bench.stress.log import LOG, LogWriter
    from handgrad.bench.timing.locks import alone_on
    from handgrad.report.stress import page
    from handgrad.system.folders import alone_in, set_aside

    def interrupt(number: int, _: object) -> None:
        raise KeyboardInterrupt(number)

    for number in signal.Signals:  # a scheduler's stop, or a closed terminal without nohup, leaves the page too
        if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    gpus = [place.environment["CUDA_VISIBLE_DEVICES"] for place in places if place.device.is_card]
    with alone_in(out, "stress"), alone_on([core for place in places for core in place.cores], gpus, note):
        outputs = [path.name for path in out.glob(OUTPUTS.replace("*", "[0-9]*-of-[0-9]*"))]
        if earlier := set_aside([LOG, *page.FILES, *outputs], out):
            note(f"The run that was there has moved to {earlier}")
        log = LogWriter(out / LOG, header)
        try:
            yield log
        finally:
            save(page.files(log), out)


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
