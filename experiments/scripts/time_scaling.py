"""Times a `cpp` step on 1, 2, 4, … threads, and writes the samples and their curves into the folder that is named.

python experiments/scripts/time_scaling.py FOLDER [VARIANT ...]
"""

import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from records import json_lines

from handgrad.backends import open_backend
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.check.cases import Case, draw_case
from handgrad.bench.check.schedule import Subject
from handgrad.bench.suite.entries import cases
from handgrad.bench.timing.clock import SAMPLES
from handgrad.bench.timing.measure import check_phases
from handgrad.bench.timing.sampling import phase_sampler
from handgrad.model import PRECISIONS
from handgrad.system.figures import png_of
from handgrad.system.folders import require_writable, write_files
from handgrad.system.hardware import summary
from handgrad.system.hardware.host import cpu_count

SHAPES, FP32 = ("tall", "wide"), PRECISIONS["fp32"]
ONE_OF_EACH_KIND = ("1", "7", "8", "12", "17", "18")
THREADS = sorted({*(2**power for power in range(cpu_count().bit_length())), cpu_count()})


def build(subject: Subject) -> None:
    case = draw_case(subject.net, 1, FP32)
    backend = open_backend("cpp", subject.net, threads=1)
    backend.step(backend.place(case.params, case.x, case.y), 0)


def samples_of(subject: Subject) -> dict[int, list[float]]:
    checked = draw_trial(subject.net, subject.batch, FP32)
    timed = Case(checked.case.params, *subject.net.sample(subject.batch))
    time.sleep(0.2)  # NumPy's threads may still be spinning
    samples = {}
    for threads in THREADS:
        backend = open_backend("cpp", subject.net, threads=threads)
        check_phases(backend, checked, passes=False)
        samples[threads] = phase_sampler(backend, timed, ("step",))(SAMPLES)["step_ms"]
    return samples


def curves(records: list[dict[str, Any]]) -> bytes:
    canvas = Figure(figsize=(9, 4), layout="constrained")
    for panel, shape in zip(canvas.subplots(1, 2, sharey=True), SHAPES, strict=True):
        panel.plot(THREADS, THREADS, color="0.6", linestyle=":", label="in proportion")
        for record, marker in zip((r for r in records if r["shape"] == shape), 3 * "os^vDP", strict=False):
            medians = [statistics.median(record["ms"][threads]) for threads in THREADS]
            panel.plot(
                THREADS, [medians[0] / ms for ms in medians], marker=marker, label=f"variant {record['network']}"
            )
        panel.set(title=shape, xlabel="threads", xscale="log", yscale="log")
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_ticks(THREADS, map(str, THREADS))
        panel.minorticks_off()
    canvas.axes[0].set_ylabel("speed-up over one thread")
    canvas.axes[0].legend(frameon=False)
    return png_of(canvas)


def main(folder: str, *variants: str) -> None:
    require_writable(Path(folder))
    subjects = cases(variants or ONE_OF_EACH_KIND, SHAPES, "cpu")[0]
    with ThreadPoolExecutor(cpu_count()) as pool:
        list(pool.map(build, subjects))
    machine, records = {"hardware": summary.hardware(), "versions": summary.versions()}, []
    for subject in subjects:
        samples = samples_of(subject)
        records.append(
            {"format_version": 1, "network": subject.net.name, "shape": subject.size, "ms": samples, **machine}
        )
        figures = ", ".join(f"{statistics.median(ms):.3g} on {threads}" for threads, ms in samples.items())
        print(f"{subject.net}, {subject.size}, ms: {figures}", flush=True)
    write_files({"scaling.jsonl": json_lines(records), "scaling.png": curves(records)}, Path(folder))


if __name__ == "__main__":
    main(*sys.argv[1:])
