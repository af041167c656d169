"""How figures and tables name and colour the back ends. A back end looks the same in all of them."""

from handgrad.backends import BACKENDS
from handgrad.bench.check.schedule import PROGRAM, is_program
from handgrad.report.language import Text

# Okabe and Ito's colours, which suit colour-blind readers, with purple for their yellow, which is lost on white.
_PALETTE = ("#999999", "#009E73", "#E69F00", "#D55E00", "#CC79A7", "#000000", "#6A3D9A", "#56B4E9", "#0072B2")
COLOURS = dict(zip(BACKENDS, _PALETTE, strict=True))
SERIES_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
_LONGEST_COMMAND = 32  # characters


def backend_label(backend: str, language: str = "en") -> str:
    """A reader would take a bare "jax" for JAX's autodiff."""
    if is_program(backend):
        command = backend.removeprefix(PROGRAM)
        shown = command if len(command) <= _LONGEST_COMMAND else f"…{command[-_LONGEST_COMMAND:]}"
        return Text("program {command}", "программа {command}")(language, {"command": shown})
    return Text("jax (hand-derived)", "jax (ручной градиент)")(language) if backend == "jax" else backend


def backend_colour(backend: str) -> str:
    return "#FFFFFF" if is_program(backend) else COLOURS[backend]


def series_colour(index: int) -> str:
    """The colour of a series that is not a back end, such as a device or a machine."""
    return SERIES_COLOURS[index % len(SERIES_COLOURS)]
