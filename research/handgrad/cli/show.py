"""`list` and `show`: the networks, and the formula and derivation of one."""

import dataclasses

from handgrad.cli.options import Json, M, N, Net, Size, named_sizes
from handgrad.cli.output import print_json, print_parts
from handgrad.report.document import Paragraph, Table


def list_networks(as_json: Json = False) -> None:
    """List the networks.

    Example: handgrad list
    """
    from handgrad.report.description import catalogue

    rows = catalogue()
    if as_json:
        return print_json({"networks": rows})
    return print_parts([Table(["NET", "sizes", "out"], [[r["network"], r["sizes"], r["formula"]] for r in rows], 3)])


def show(net: Net, n: N = None, m: M = None, size: Size = None, as_json: Json = False) -> None:
    """Print a network's formula, shapes and derivation.

    Example: handgrad show 13 --n 512
    """
    from handgrad.model.networks import open_network
    from handgrad.report.description import describe, description_parts

    about = describe(open_network(net, n, m, sizes=named_sizes(size)))
    if as_json:
        return print_json(dataclasses.asdict(about))
    return print_parts([Paragraph(about.title), *description_parts(about)])
