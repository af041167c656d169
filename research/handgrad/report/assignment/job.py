"""Chooses the report's rows, and writes its folder."""

from collections.abc import Sequence
from pathlib import Path

from handgrad.bench.check.run import CheckRecord
from handgrad.bench.check.schedule import Comparison, Runner, schedule, subjects_like
from handgrad.bench.timing.record import TimingRecord
from handgrad.model import Network
from handgrad.report import render
from handgrad.report.assignment.sections import sections
from handgrad.report.language import Text, title_in
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.system.folders import write_files
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.storage import as_lines

_TITLE = Text("handgrad: {net}, batch {batch}", "handgrad: {net}, пакет {batch}")
_FRAMEWORKS = ("torch", "torch-compile", "jax-autodiff", "jax")


def report_runners(precision: str | None = None) -> list[Runner]:
    """The CPU in fp32, PyTorch on the GPU in fp32, and the GPU at the tensor cores' precision."""
    narrow = precision or ("fp16" if (gpu := find_gpu()) and gpu.capability < 80 else "bf16")
    return [
        *(Runner(name, "cpu", "fp32") for name in ("numpy", *_FRAMEWORKS, "cpp")),
        Runner("torch", "gpu", "fp32"),
        *(Runner(name, "gpu", narrow) for name in (*_FRAMEWORKS, "triton", "wmma", "cublas")),
    ]


def report_comparisons(net: Network, runners: Sequence[Runner]) -> list[Comparison]:
    """torch-compile is left to the check that comes before its timing, since it compiles anew for every size."""
    return schedule(subjects_like(net), [runner for runner in runners if runner.backend != "torch-compile"], False)[0]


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
