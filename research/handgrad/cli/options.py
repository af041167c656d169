"""The arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated, Any

import typer

from handgrad.errors import HandgradError


def option(help: str, *flags: str, metavar: str | None = None) -> Any:
    """An option whose help text states the default itself."""
    return typer.Option(*flags, help=help, metavar=metavar, show_default=False)


_NET_HELP = "A variant from 1 to 18, layer sizes such as 784-256-10, a layer's name, or a .py file of your own."
Net = Annotated[str, typer.Argument(metavar="NET", help=_NET_HELP)]
Nets = Annotated[list[str] | None, typer.Argument(metavar="[NET]...", help=f"{_NET_HELP}  [default: all]")]
N = Annotated[int | None, typer.Option("--n", help="The input width of a variant or a .py file.  [default: 1024]")]
M = Annotated[int | None, typer.Option("--m", help="Groups or shifts, in variants 6, 8, 11 and 14.  [default: 32]")]
Size = Annotated[
    list[str] | None,
    option("Another size of the network, such as hidden=256. It can be repeated.", "--size", metavar="NAME=VALUE"),
]
Batch = Annotated[int, typer.Option(help="Rows in a batch.")]
Backends = Annotated[str | None, typer.Option(help="Back ends, separated by commas.  [default: all]")]
Device = Annotated[str | None, typer.Option(help="cpu or gpu.")]
Precision = Annotated[str | None, typer.Option(help="fp64, fp32, tf32, fp16 or bf16.")]
Threads = Annotated[int | None, typer.Option(min=1, help="CPU cores for every back end.  [default: all]")]
Timeout = Annotated[int, typer.Option(min=1, max=10**6, help="Seconds after which a back end counts as hung.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
Language = Annotated[str, typer.Option("--lang", help="The language of the text that is written: en or ru.")]
TrainingPrecision = Annotated[str | None, option("fp32, tf32, fp16 or bf16.  [default: fp32; fp16 for wmma]")]
Loss = Annotated[str | None, option("cross-entropy or squared.  [default: by the target, or the outputs]")]
Header = Annotated[
    bool | None, option("Whether a table's first row holds the names of its columns.", "--header/--no-header")
]
Separator = Annotated[str | None, option("A table's separator: comma, semicolon, tab, bar or space.")]
Decimal = Annotated[str | None, option("A table's decimal mark: . or ,")]
DateOrder = Annotated[str | None, option("dmy or mdy, for dates such as 03/04/2024.")]
Encoding = Annotated[str | None, option("The encoding of text files, such as cp1252.  [default: UTF-8]")]
Out = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write.")]
Results = Annotated[Path, typer.Argument(metavar="DIR", help="The --out folder of a sweep or a report.")]
BATCH, TIMEOUT = 256, 600


def named_sizes(texts: list[str] | None) -> dict[str, float]:
    """What was given with --size."""
    sizes: dict[str, float] = {}
    for text in texts or []:
        name, _, value = (part.strip() for part in text.partition("="))
        if name in sizes:
            raise HandgradError(f"--size gives {name} twice")
        try:
            sizes[name] = int(value) if value.isdecimal() else float(value)
        except ValueError:
            raise HandgradError(f"--size takes a name and a number, such as hidden=256, not {text!r}") from None
    return sizes
