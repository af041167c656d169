"""Repeats a short training run many times, to look for a hang. It prints the stacks of any run that does not end.

python experiments/scripts/repeat_run.py [COUNT [BACKEND [DEVICE]]]
"""

import sys
import tempfile
from collections import Counter

from handgrad.bench.estimate.measuring import take_steps
from handgrad.bench.pool import Pool
from handgrad.errors import HandgradError
from handgrad.model import PRECISIONS, parse_network
from handgrad.system.hardware.gpu import require_gpu
from handgrad.system.hardware.host import cpu_count
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, Job
from handgrad.vram.run import Run

_RUNS_OF_A_PROCESS = 5  # the first of them compiles the kernels from nothing
_TIMEOUT_SECONDS = 60


def main(count: str = "200", backend: str = "triton", device: str = "gpu") -> int:
    net = parse_network("48-13")
    job = Job(net, 11_760, "sgd", PRECISIONS["bf16"], backend, require_gpu().limits if device == "gpu" else H100)
    run, outcomes = Run(job, DataSize.of(net)), list[str]()

    def run_process(first: int) -> None:
        with tempfile.TemporaryDirectory() as cache, pool.worker({"TRITON_CACHE_DIR": cache}) as worker:
            for number in range(first, min(first + _RUNS_OF_A_PROCESS, int(count))):
                try:
                    worker.call(take_steps, run, None, device)
                    outcomes.append("ok")
                except HandgradError as error:
                    outcomes.append(type(error).__name__)
                    print(f"Run {number}: {error}", *getattr(error, "__notes__", []), sep="\n", flush=True)

    with Pool(_TIMEOUT_SECONDS, max(1, cpu_count() - 2)) as pool:
        list(pool.map(run_process, range(0, int(count), _RUNS_OF_A_PROCESS)))
    print(dict(Counter(outcomes)))
    return int(set(outcomes) != {"ok"})


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
