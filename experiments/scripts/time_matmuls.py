"""Times our fp32 matmul beside those of NumPy, PyTorch and JAX, and prints the samples as JSON lines.

Each library has a process of its own, and they take turns, so that a busy moment on the machine slows them all.
"""

import contextlib
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from handgrad.bench.timing.clock import take_samples
from handgrad.system.hardware import summary
from handgrad.system.hardware.host import cpu_count
from handgrad.system.workers import Worker, job_environment

LIBRARIES = ("cpp", "numpy", "torch", "jax")
ROUNDS, SAMPLES_A_ROUND = 25, 2
Matmul = tuple[int, int, int, str]  # M, K, N, and which operand is transposed
MATMULS: dict[str, Matmul] = {
    "square": (2048, 2048, 2048, ""),
    **{f"x w, {hidden} units": (1024, 4096, hidden, "") for hidden in (256, 512, 1024)},
    **{f"xᵀ dz, {hidden} units": (4096, 1024, hidden, "a") for hidden in (256, 512, 1024)},
    "variant 1: h w2": (1024, 256, 4096, ""),
    "variant 1: hᵀ dout": (256, 1024, 4096, "a"),
    "variant 1: dout w2ᵀ": (1024, 4096, 256, "b"),
}


@functools.lru_cache(1)
def checked_call(library: str, matmul: Matmul) -> Callable[[], Any]:
    rows, size_k, columns, transposed = matmul
    random = np.random.default_rng(0)
    shapes = {"a": (rows, size_k), "b": (size_k, columns)}
    stored = [random.standard_normal(s[::-1] if k == transposed else s, np.float32) for k, s in shapes.items()]
    out = np.empty((rows, columns), np.float32)

    def operands(a: Any, b: Any) -> tuple[Any, Any]:
        return a.T if transposed == "a" else a, b.T if transposed == "b" else b

    call: Callable[[], Any]
    if library == "cpp":
        from handgrad_native.multiply import multiply

        call = functools.partial(multiply, *operands(*stored), out, cpu_count())
    elif library == "numpy":
        call = functools.partial(np.matmul, *operands(*stored), out=out)
    elif library == "torch":
        import torch

        call = functools.partial(torch.mm, *operands(*map(torch.tensor, stored)), out=torch.from_numpy(out))
    else:
        import jax

        jitted = jax.jit(lambda a, b: jax.numpy.matmul(*operands(a, b), precision="highest"))
        held = [jax.numpy.array(matrix) for matrix in stored]
        call = lambda: jitted(*held).block_until_ready()  # noqa: E731
    result = call()
    expected = np.matmul(*operands(*(matrix.astype(np.float64) for matrix in stored)))
    error = np.linalg.norm((out if result is None else np.asarray(result)) - expected) / np.linalg.norm(expected)
    assert error < 1e-5, f"{library} is off by {error:.1e}"
    return call


def sample(library: str, matmul: Matmul) -> list[float]:
    call = checked_call(library, matmul)
    time.sleep(0.2)  # the last library's threads may still be spinning
    return take_samples(call, lambda _: None, SAMPLES_A_ROUND)[0]


def main() -> None:
    import time_matmuls  # a worker finds a function by the name of its module, which __main__ is not

    machine = {"threads": cpu_count(), "hardware": summary.hardware(), "versions": summary.versions()}
    with contextlib.ExitStack() as stack:
        workers = {name: stack.enter_context(Worker(job_environment(cpu_count(), "cpu"))) for name in LIBRARIES}
        for title, matmul in MATMULS.items():
            samples: dict[str, list[float]] = {name: [] for name in LIBRARIES}
            for name in ROUNDS * LIBRARIES:
                samples[name] += workers[name].call(time_matmuls.sample, name, matmul)
            record = {"format_version": 1, "matmul": title, "sizes": matmul[:3], "ms": samples, **machine}
            print(json.dumps(record), flush=True)
            rates = {name: 2e-6 * np.prod(matmul[:3]) / statistics.median(ms) for name, ms in samples.items()}
            ratio = rates["cpp"] / max(rates[name] for name in LIBRARIES[1:])
            figures = ", ".join(f"{name} {rate:.0f}" for name, rate in rates.items())
            print(f"{title}: {figures} GFLOP/s; ours is {ratio:.2f} times the fastest other", file=sys.stderr)


if __name__ == "__main__":
    main()
