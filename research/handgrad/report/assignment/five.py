"""The five implementations that the assignment asks for, under its own letters and names, and a user's programs."""

from collections.abc import Sequence
from typing import NamedTuple

from handgrad.bench.check.schedule import is_program
from handgrad.bench.timing.record import PHASES, TimingRecord
from handgrad.report.document import Table
from handgrad.report.language import Text, scientific, with_local_digits
from handgrad.report.style import backend_label
from handgrad.report.timing_summary import PHASE_NAMES, marked
from handgrad.system.words import figure


class Implementation(NamedTuple):
    backend: str
    device: str
    letter: Text
    name: Text
    short_name: str

    def rows(self, records: Sequence[TimingRecord]) -> list[TimingRecord]:
        """PyTorch on the GPU has two: in fp32, and in the precision of the tensor cores."""
        return [record for record in records if (record.backend, record.device) == (self.backend, self.device)]


PYTHON, TORCH_CPU, TORCH_GPU, CPP, CUDA = FIVE = (
    Implementation(
        "numpy", "cpu", Text("(a)", "а)"), Text("low-level Python", "низкоуровневая реализация на Python"), "Python"
    ),
    Implementation("torch", "cpu", Text("(b)", "б)"), Text("PyTorch for the CPU", "PyTorch для CPU"), "PyTorch"),
    Implementation("torch", "gpu", Text("(c)", "в)"), Text("PyTorch for the GPU", "PyTorch для GPU"), "PyTorch"),
    Implementation(
        "cpp",
        "cpu",
        Text("(d)", "г)"),
        Text("C++ for the CPU, with no libraries", "C++ для CPU без использования библиотек"),
        "C++",
    ),
    Implementation(
        "wmma", "gpu", Text("(e)", "д)"), Text("CUDA with tensor cores", "CUDA с тензорными ядрами"), "CUDA"
    ),
)
_HEADER = Text("implementation|back end|on|error", "реализация|в handgrad|устройство|погрешность")
_CAPTION = Text("The medians of ten timings, in ms", "Медиана десяти замеров, мс")


def _implementation(record: TimingRecord) -> Implementation | None:
    return next((each for each in FIVE if each.rows([record])), None)


def first_rows(records: Sequence[TimingRecord]) -> list[TimingRecord]:
    """The five in the assignment's order, and then the programs."""
    return [row for each in FIVE for row in each.rows(records)] + [r for r in records if is_program(r.backend)]


def back_ends(records: Sequence[TimingRecord]) -> list[TimingRecord]:
    return [record for record in records if not is_program(record.backend)]


def other_rows(records: Sequence[TimingRecord]) -> list[TimingRecord]:
    return [record for record in back_ends(records) if not _implementation(record)]


def short_name(record: TimingRecord, language: str) -> str:
    """Such as "(d) C++, CPU fp32"."""
    if found := _implementation(record):
        return f"{found.letter(language)} {found.short_name}, {record.setting}"
    return f"{backend_label(record.backend, language)}, {record.setting}"


def name_in_sentence(record: TimingRecord, language: str) -> str:
    """Such as "PyTorch for the GPU in bf16"."""
    name = found.name(language) if (found := _implementation(record)) else backend_label(record.backend, language)
    return name + Text(" in {precision}", " в {precision}")(language, vars(record)) * (record.device == "gpu")


def table(records: Sequence[TimingRecord], language: str) -> Table:
    """Each of the five has a row, even if it could not be timed."""

    def cells(record: TimingRecord) -> list[str]:
        if record.status != "ok":
            return [record.setting, *"––––"]
        medians = (figure(record.median(phase)) for phase in PHASES)
        return [marked(record.setting, record.noisy, language), *medians, scientific(record.max_error or 0)]

    rows = []
    for each in FIVE:
        timed = [cells(record) for record in each.rows(records) if record.status == "ok"]
        for place, rest in enumerate(timed or [[each.device.upper(), *"––––"]]):
            rows.append(["" if place else f"{each.letter(language)} {each.name(language)}", each.backend, *rest])
    rows += [[backend_label(r.backend, language), "", *cells(r)] for r in records if is_program(r.backend)]
    *names, error = _HEADER.split(language)
    header = [*names, *(PHASE_NAMES[phase](language) for phase in PHASES), error]
    return with_local_digits(Table(header, rows, 3, _CAPTION(language)), language)
