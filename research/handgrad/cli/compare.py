"""`compare`: the load tests of several machines, side by side."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import Json
from handgrad.cli.output import listed, print_json, print_parts, save

_THREE_YEARS = 3 * 365 * 24


def compare(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="The --out folders of stress.")],
    buy: Annotated[
        list[str] | None, typer.Option(metavar="DIR=PRICE", help="A machine's price. Repeat it for others.")
    ] = None,
    rent: Annotated[list[str] | None, typer.Option(metavar="DIR=PRICE", help="A machine's rent for an hour.")] = None,
    electricity: Annotated[float, typer.Option(metavar="PRICE", help="Of a kWh, for bought machines.")] = 0,
    hours: Annotated[float, typer.Option(help="Of work, over which a price is spread.")] = _THREE_YEARS,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the page.")] = Path("comparison"),
    as_json: Json = False,
) -> None:
    """Set the results of stress from several machines side by side, with what their work costs.

    Example: handgrad compare my-pc cloud --buy my-pc=1800 --rent cloud=2.5 --electricity 0.2
    """
    from handgrad.report.compare.machines import read_machines
    from handgrad.report.compare.page import PAGE, MachineComparison
    from handgrad.report.compare.prices import Prices

    machines = read_machines(folders)
    found = MachineComparison(machines, Prices(machines, buy or [], rent or [], electricity, hours))
    save(found.files(), out)
    if as_json:
        print_json(found.document() | {"report": str(out / PAGE)})
    else:
        print_parts([*found.rate_tables(), *found.cost_tables(), *listed("Warnings:", found.warnings)])
        print(f"The page is {out / PAGE}")
    raise typer.Exit(0 if found.passed else 1)
