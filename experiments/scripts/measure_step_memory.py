"""Prints, as JSON lines, the memory that a step needs besides its inputs and its results, for each cell of a sweep.

python experiments/scripts/measure_step_memory.py FILE [KEY=VALUE ...]

The back ends must be JAX's or PyTorch's. JAX's figure is the compiled step's temporary buffer, and PyTorch's is the
peak of what its profiler sees allocated.
"""

import itertools
import json
import sys
from pathlib import Path

import jax
import torch

from handgrad.backends import open_backend
from handgrad.backends.jax import JittedBackend
from handgrad.bench.config import Cell
from handgrad.bench.sweep.config import read_grid
from handgrad.bench.timing.record import machine_fields
from handgrad.system.hardware.gpu import find_gpu
from handgrad.system.hardware.host import cpu_count


def workspace_bytes(cell: Cell) -> int:
    net = cell.net
    backend = open_backend(cell.backend, net, cell.precision, cell.device)
    inputs = backend.place(net.init(), *net.sample(cell.batch))
    if isinstance(backend, JittedBackend):
        lowered = jax.jit(backend.pure_step).lower(inputs.params, inputs.x, inputs.y, backend.dropout_keys(0))
        analysis = lowered.compile().memory_analysis()
        assert analysis is not None
        return analysis.temp_size_in_bytes
    if cell.backend != "torch":
        raise SystemExit(f"{cell.backend} is not measured here; name jax, jax-autodiff or torch")
    backend.step(inputs, 0)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        _, grads = backend.step(inputs, 0)
    assert profile.profiler is not None and profile.profiler.kineto_results is not None
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(itertools.accumulate(changes)) - sum(grad.nbytes for grad in grads.values())


def main(file: str, *overrides: str) -> None:
    for cell in read_grid(Path(file), overrides).cells(bool(find_gpu()), cpu_count())[0]:
        assert isinstance(cell, Cell), "the sweep's task must be time"
        print(
            json.dumps(
                {"format_version": 1, **vars(cell), "workspace_bytes": workspace_bytes(cell), **machine_fields()}
            )
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
