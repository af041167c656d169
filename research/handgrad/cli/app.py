"""Gathers the commands. Exit status: 0 success; 1 a check or run failed, or does not fit; 2 bad input."""

import atexit
import codecs
import gc
import inspect
import io
import sys
from typing import Annotated, Any

import typer

from handgrad import __version__
from handgrad.cli.bench_suite_sweep import bench, suite, sweep
from handgrad.cli.check_report import check, report
from handgrad.cli.doctor_memory import doctor, memory
from handgrad.cli.output import note
from handgrad.cli.plot_explain import explain, plot
from handgrad.cli.show_export import export, list_networks, show
from handgrad.cli.stress_compare import TakesCommand, compare, stress
from handgrad.cli.train_predict import predict, train
from handgrad.errors import BackendUnavailableError, DivergedError, DoesNotFitError, HandgradError

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None, no_args_is_help=True)

# With anyascii's spelling of these, a formula would change its meaning.
_MATHS = {"σ": "sigma", "Σ": "sum", "ᵀ": "^T", "ᵏ": "^k", "²": "^2", "³": "^3", "⊙": "*", "·": "*"}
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


app.command("list")(list_networks)
for command in (
    *(show, check, bench, report, export, suite, sweep, plot, explain, train, predict),
    *(memory, doctor, stress, compare),
):
    app.command(cls=TakesCommand if command is stress else None)(command)
for info in app.registered_commands:  # the list of commands cuts no summary short, and \b keeps an example on one line
    text = inspect.getdoc(info.callback) or ""
    info.short_help, info.help = text.partition("\n\n")[0], text.replace("\n\nExample:", "\n\n\b\nExample:")


def _transliterate(error: Any) -> tuple[str | bytes, int]:
    """Spells in ASCII a character that the terminal's encoding lacks. A byte of a path goes back as it came."""
    from anyascii import anyascii

    character = error.object[error.start]
    if "\udc80" <= character <= "\udcff":
        return character.encode("ascii", "surrogateescape" if error.encoding == "ascii" else "replace"), error.start + 1
    return _MATHS.get(character) or anyascii(character), error.start + 1


def _skip_last_collection() -> None:
    """It would add a tenth of a second to every command. But without it, Triton prints a list of its leaked objects."""
    if "triton" not in sys.modules:
        gc.freeze()


def main() -> None:
    atexit.register(_skip_last_collection)
    codecs.register_error("anyascii", _transliterate)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="anyascii")
    try:
        sys.exit(app(prog_name="handgrad", standalone_mode=False))
    except typer.Abort:
        sys.exit(130)
    except _UsageError as error:
        note(f"handgrad: {error.format_message()}" if sys.argv[1:] else error.format_message())
        sys.exit(2)
    except MemoryError as error:
        note(f"handgrad: the job does not fit in memory; choose a smaller size. {error}".strip())
        sys.exit(1)
    except (HandgradError, OSError) as error:
        note(f"handgrad: {error}")
        sys.exit(1 if isinstance(error, DoesNotFitError | DivergedError | BackendUnavailableError | OSError) else 2)
