"""A cell's sizes by name, whatever its network, and the same cell at another size."""

import re
from dataclasses import replace

from handgrad.bench.config import Cell
from handgrad.errors import HandgradError


def layer_sizes(cell: Cell) -> dict[str, int]:
    """A perceptron's sizes are in its name."""
    if not re.fullmatch(r"\d+(-\d+)+", cell.network):
        return {}
    first, *hidden, last = map(int, cell.network.split("-"))
    names = ["hidden"] if len(hidden) == 1 else [f"hidden{k + 1}" for k in range(len(hidden))]
    return {"n": first, **dict(zip(names, hidden, strict=True)), "outputs": last}


def family(cell: Cell) -> str:
    return "mlp" if layer_sizes(cell) else cell.network


def sizes_of(cell: Cell) -> dict[str, int]:
    named = {"n": cell.n, "m": cell.m, **cell.sizes, **layer_sizes(cell), "batch": cell.batch}
    return {name: size for name, size in named.items() if isinstance(size, int)}


def resized(cell: Cell, **sizes: int) -> Cell | None:
    """Returns None if the network does not work at these sizes."""
    if min(sizes.values()) < 1:
        return None
    new = sizes_of(cell) | sizes
    name = "-".join(str(new[layer]) for layer in layer_sizes(cell)) or cell.network
    named = {key: new.get(key, size) for key, size in cell.sizes.items()}
    cell = replace(cell, network=name, n=new["n"], m=new.get("m"), sizes=named, batch=new["batch"])
    try:
        return cell if cell.net else None
    except HandgradError:
        return None
