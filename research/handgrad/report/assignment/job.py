"""Chooses the report's rows, takes its records, and writes its folder."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from handgrad.bench.check.own_program import OwnProgram, check_program
from handgrad.bench.check.run import CheckRecord, run_comparisons
from handgrad.bench.check.schedule import Comparison, Runner, schedule, subjects_like
from handgrad.bench.pool import ProgressBar
from handgrad.bench.timing.bench import time_runners
from handgrad.bench.timing.own_program import time_program
from handgrad.bench.timing.record import TimingRecord
from handgrad.bench.timing.timer import Timer
from handgrad.model import Network
from handgrad.report import render
from handgrad.report.assignment import five
from handgrad.report.assignment.sections import sections
from handgrad.report.language import Text, title_in
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.paradoxes.job import investigate_with
from handgrad.report.timing_summary import timed
from handgrad.system.folders import write_files
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count
from handgrad.system.storage import as_lines
from handgrad.system.words import Note

_TITLE = Text(
    "Training a neural network on tensor cores: {net}, batch {batch}",
    "Обучение нейронной сети на тензорных ядрах: {net}, батч {batch}",
)
_FRAMEWORKS = ("torch", "torch-compile", "jax-autodiff", "jax")


def report_runners(precision: str | None = None, backends: Collection[str] | None = None) -> list[Runner]:
    """The CPU in fp32, PyTorch on the GPU in fp32, and the GPU at the tensor cores' precision.

    torch-compile takes longer to compile for the CPU than all the others together, so it runs there only if named.
    """
    narrow = precision or ("fp16" if (gpu := find_gpu()) and gpu.capability < 80 else "bf16")
    runners = [
        *(Runner(name, "cpu", "fp32") for name in ("numpy", *_FRAMEWORKS, "cpp")),
        Runner("torch", "gpu", "fp32"),
        *(Runner(name, "gpu", narrow) for name in (*_FRAMEWORKS, "triton", "wmma", "cublas")),
    ]
    if backends is None:
        return [runner for runner in runners if (runner.backend, runner.device) != ("torch-compile", "cpu")]
    return [runner for runner in runners if runner.backend in backends]


def report_comparisons(net: Network, runners: Sequence[Runner]) -> list[Comparison]:
    """The assignment's three steps: NumPy against PyTorch, and the hand-written kernels against NumPy, at every size.

    A framework's kernels are not ours, so it is left to the check that comes before its timing.
    """
    is_derived = bool(net.traced.derivation)
    ours = [runner for runner in runners if runner.backend not in (_FRAMEWORKS if is_derived else ["torch-compile"])]
    comparisons, _ = schedule(subjects_like(net), [each for each in ours if each.device == "cpu" or find_gpu()], False)
    return [each for each in comparisons if each.against != "jax-autodiff" or not is_derived]


@dataclass(frozen=True)
class ReportJob:
    net: Network
    batch: int
    runners: Sequence[Runner]
    programs: Sequence[OwnProgram]
    explains: bool
    folder: Path
    language: str

    def run(self, timeout: float, note: Note, progress: ProgressBar) -> tuple[list[CheckRecord], list[TimingRecord]]:
        """Writes the report, even if the controls of the paradoxes are interrupted.

        Its paradoxes are those among the assignment's five implementations, if any of those was timed.
        """
        checks: list[CheckRecord] = []

        def check() -> None:
            if comparisons := report_comparisons(self.net, self.runners):
                checks.extend(run_comparisons(comparisons, timeout, progress))
            for program in self.programs:
                checks.extend(check_program(program, subjects_like(self.net), progress))

        with Timer(timeout, note, at_once=cpu_count()) as timer:
            ours, findings = time_runners(timer, self.net, self.batch, self.runners, progress, check), []
            own = [time_program(timer, program, self.net, self.batch) for program in self.programs]
            try:
                if self.explains and (compared := five.first_rows(timed(ours)) or timed(ours)):
                    findings = investigate_with(timer, compared, note, progress)
            finally:
                if earlier := write_report(self.net, checks, [*ours, *own], self.folder, self.language, findings):
                    note(f"The report that was there has moved to {earlier}")
        return checks, [*ours, *own]


def write_report(
    net: Network,
    checks: Sequence[CheckRecord],
    timings: Sequence[TimingRecord],
    folder: Path,
    language: str = "en",
    paradoxes: Sequence[ParadoxFinding] = (),
) -> Path | None:
    """Returns the subfolder that an earlier report has moved to, if there was one."""
    title = _TITLE(language, {"net": title_in(language, str(net)), "batch": timings[0].batch})
    body = sections(net, checks, timings, paradoxes, language)
    files = {"results.jsonl": as_lines(timings).encode(), "checks.jsonl": as_lines(checks).encode()}
    if paradoxes:
        files["findings.jsonl"] = as_lines(paradoxes).encode()
    return write_files(files | render.files("report", title, body, language), folder)
