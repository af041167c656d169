"""`list`, `show` and `export`: the networks, and one of them as a derivation or as standalone programs."""

import dataclasses
from pathlib import Path

from handgrad.cli import options
from handgrad.cli.options import BATCH, named_sizes
from handgrad.cli.output import print_json, print_parts, save
from handgrad.errors import one_of, whole_number
from handgrad.report.document import Code, Paragraph, Table
from handgrad.report.language import LANGUAGES, Text

_WRITTEN = Text(
    "Wrote {files} into {out}. Open the notebook, or run the programs:",
    "В папку {out} записаны файлы {files}. Откройте ноутбук или запустите программы:",
)


def list_networks(as_json: options.Json = False) -> None:
    """List the networks and the layers.

    Example: handgrad list
    """
    from handgrad.model.layers import FORMULAS
    from handgrad.model.networks import size_defaults
    from handgrad.model.variants import SUMMARIES

    rows = [{"network": name, "formula": formula, "sizes": sizes} for name, (formula, sizes) in SUMMARIES.items()]
    layers = [
        {"layer": name, "formula": formula, "sizes": ", ".join(["n", *size_defaults(name)])}
        for name, formula in FORMULAS.items()
    ]
    if as_json:
        return print_json({"networks": rows, "layers": layers})
    return print_parts(
        [
            Table(["NET", "sizes", "out"], [[r["network"], r["sizes"], r["formula"]] for r in rows], 3),
            Table(["layer", "sizes", "out"], [[r["layer"], r["sizes"], r["formula"]] for r in layers], 3),
        ]
    )


def show(
    net: options.Net,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    language: options.Language = "en",
    as_json: options.Json = False,
) -> None:
    """Print a network's or a layer's formula, shapes and derivation.

    Example: handgrad show 13 --n 512
    """
    from handgrad.model import open_network
    from handgrad.report.description import describe, description_parts

    language = one_of("--lang", language, LANGUAGES)
    about = describe(open_network(net, n, m, sizes=named_sizes(size), layers=True), language)
    if as_json:
        return print_json(dataclasses.asdict(about))
    return print_parts([Paragraph(about.title), *description_parts(about, language)])


def export(
    net: options.Net,
    n: options.N = None,
    m: options.M = None,
    size: options.Size = None,
    batch: options.Batch = BATCH,
    out: options.Out = Path("export"),
    language: options.Language = "en",
    as_json: options.Json = False,
) -> None:
    """Write a network as standalone programs and a notebook: nn.py, nn.cpp, nn_tensor.cu and nn.ipynb.

    The sizes that you give are the programs' defaults.

    Example: handgrad export 7 --lang ru --out variant-7
    """
    from handgrad.model import open_network
    from handgrad.report.export.commands import commands
    from handgrad.report.export.notebook import notebook
    from handgrad.report.export.programs import programs
    from handgrad.system.folders import alone_in

    language, batch = one_of("--lang", language, LANGUAGES), whole_number("batch", batch)
    network = open_network(net, n, m, sizes=named_sizes(size))
    files = programs(network, batch, language) | {"nn.ipynb": notebook(network, batch, language)}
    with alone_in(out, "export"):
        save({name: text.encode() for name, text in files.items()}, out)
    if as_json:
        return print_json({"files": [str(out / name) for name in files], "commands": commands(out)})
    opening = _WRITTEN(language, {"files": ", ".join(files), "out": out})
    return print_parts([Code(opening), Code("\n".join(f"    {command}" for command in commands(out)))])
