"""Gathers the commands. Exit status: 0 success; 1 a check or run failed, or does not fit; 2 bad input."""

import atexit
import gc
import inspect
import sys
from typing import Annotated, Any

import typer

from handgrad import __version__
from handgrad.cli import learning, loads, machines, steps, studies
from handgrad.cli.encoding import tolerate_any_encoding
from handgrad.cli.output import note
from handgrad.errors import BackendUnavailableError, DivergedError, DoesNotFitError, HandgradError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)

_UsageError: Any = typer.BadParameter.__base__  # Typer does not export it, and its module differs by version


def _print_version(asked: bool) -> None:
    if asked:
        print(f"handgrad {__version__}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Neural networks with hand-derived gradients, checked and timed against PyTorch and JAX.

    Start with: handgrad report 7
    """


app.command("list")(steps.list_networks)
for command in (
    *(steps.show, steps.check, steps.bench, steps.report, steps.export, steps.suite),
    *(studies.sweep, studies.plot, studies.explain, learning.train, learning.predict),
    *(machines.memory, machines.doctor, loads.stress, loads.compare),
):
    app.command()(command)
for info in app.registered_commands:  # the list of commands cuts no summary short, and \b keeps an example on one line
    text = inspect.getdoc(info.callback) or ""
    info.short_help, info.help = text.partition("\n\n")[0], text.replace("\n\nExample:", "\n\n\b\nExample:")


def main() -> None:
    atexit.register(gc.freeze)  # collecting on the way out would add a tenth of a second to every command
    tolerate_any_encoding()
    try:
        sys.exit(app(prog_name="handgrad", standalone_mode=False))
    except typer.Abort:
        sys.exit(130)
    except _UsageError as error:
        note(f"handgrad: {error.format_message()}" if sys.argv[1:] else error.format_message())
        sys.exit(2)
    except (HandgradError, OSError) as error:
        note(f"handgrad: {error}")
        sys.exit(1 if isinstance(error, DoesNotFitError | DivergedError | BackendUnavailableError | OSError) else 2)
