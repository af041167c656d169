"""Sets the compute preset of `stress` beside a loop of cuBLAS matmuls that runs as long, on the first GPU.

python experiments/scripts/time_stress_load.py SECONDS OUT_FOLDER [OPTIONS OF STRESS ...]

It prints one JSON document. The exit status is 1 if the load test fails, or sustains under 90% of the loop.
"""

import json
import subprocess
import sys
import time
from pathlib import Path

from handgrad.bench.stress.devices import choose_places
from handgrad.bench.stress.log import read_log
from handgrad.bench.stress.verdict import verdict_of
from handgrad.system.workers import Worker

SIDE, GOAL = 8192, 0.9
QUEUED = 100  # matmuls between two waits


def cublas_rate(precision: str, seconds: float) -> float:
    """FLOP a second. The operands are random, since zeros draw less power and so run faster."""
    import torch

    from handgrad.backends import arrays
    from handgrad.model import PRECISIONS

    torch.set_float32_matmul_precision("high" if precision == "tf32" else "highest")
    dtype = arrays.torch_dtype(PRECISIONS[precision].operand)
    a, b, out = (torch.randn(SIDE, SIDE, device="cuda", dtype=dtype) for _ in range(3))
    torch.mm(a, b, out=out)
    torch.cuda.synchronize()
    matmuls, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        for _ in range(QUEUED):
            torch.mm(a, b, out=out)
        torch.cuda.synchronize()
        matmuls += QUEUED
    return 2 * SIDE**3 * matmuls / (time.perf_counter() - began)


def main(seconds: str, folder: str, *options: str) -> int:
    import time_stress_load  # a worker cannot find a function by the name __main__

    place = choose_places("gpu", None, None, None, None)[0]
    asked = ["--presets", "compute", "--cards", place.device.name.split()[-1], "--seconds", seconds, "--out", folder]
    command = [sys.executable, "-m", "handgrad", "stress", *asked, *options]
    if subprocess.run(command, stdout=sys.stderr, timeout=3600 + 3 * float(seconds)).returncode:
        return 1
    log = read_log(Path(folder))
    (trial,) = log.trials
    assert trial.setup
    with Worker(place.environment) as worker:
        precision, limit = trial.setup.precision, 600 + float(seconds)
        loop = worker.call(time_stress_load.cublas_rate, precision, float(seconds), timeout=limit)
    ratio = trial.flops_per_second / loop
    rates = {"stress_flops_per_second": trial.flops_per_second, "cublas_flops_per_second": loop, "ratio": ratio}
    facts = {name: getattr(log.header, name) for name in ("seconds", "fill", "hardware", "versions")}
    print(json.dumps({"format_version": 1, **rates, "bottleneck": verdict_of(trial).bottleneck, **facts}))
    return int(ratio < GOAL)


if __name__ == "__main__":
    raise SystemExit(main(*sys.argv[1:]) if sys.argv[2:] else __doc__)
