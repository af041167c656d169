"""`export`: a network as standalone programs."""

from pathlib import Path
from typing import Annotated

import typer

from handgrad.cli.options import BATCH, Batch, Json, M, N, Net, Size, named_sizes
from handgrad.cli.output import print_json, save
from handgrad.errors import whole_number


def export(
    net: Net,
    n: N = None,
    m: M = None,
    size: Size = None,
    batch: Batch = BATCH,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")] = Path("export"),
    as_json: Json = False,
) -> None:
    """Write a network as three standalone programs: nn.py, nn.cpp and nn_tensor.cu. The sizes are their defaults.

    Example: handgrad export 7 --out variant-7
    """
    from handgrad.compiler.export.programs import programs
    from handgrad.model.networks import open_network

    files = programs(open_network(net, n, m, sizes=named_sizes(size)), whole_number("batch", batch))
    save({name: text.encode() for name, text in files.items()}, out)
    if as_json:
        return print_json({"files": [str(out / name) for name in files]})
    return print(f"Wrote {', '.join(files)} into {out}. Each begins with how to build and run it.")
