"""Times one large matmul of `wmma` beside that of `cublas`, with fp32 results, and prints JSON lines."""

import itertools
import json
import math
import statistics
import sys

import torch

import handgrad
from handgrad.backends import arrays, open_backend
from handgrad.backends.cuda import CudaBackend
from handgrad.bench.timing.clock import take_samples
from handgrad.compiler.offload.windows import Factor, matmul_program
from handgrad.system.hardware import summary

ROWS, SIZE_K, COLUMNS = SIZES = 8192, 8192, 1024


def samples_of(name: str, precision: str, transposed: bool) -> list[float]:
    backend = open_backend(name, handgrad.mlp([1, 1]), precision)
    assert isinstance(backend, CudaBackend)
    torch.manual_seed(0)
    a, b = (torch.randn(shape, device="cuda").to(arrays.torch_dtype(precision)) for shape in (SIZES[:2], SIZES[1:]))
    plan = backend.plan_program(matmul_program(Factor(SIZES[:2], transposed), Factor(SIZES[1:], False)))
    arena, out = torch.empty(plan.arena_bytes // 4, device="cuda"), torch.zeros(ROWS, COLUMNS, device="cuda")
    program = backend.programs(plan)["step"]
    program.bind([tensor.data_ptr() for tensor in (arena, out, a, b)])
    program.run(0)
    expected = (a.T if transposed else a).double() @ b.double()
    error = float((out - expected).norm() / expected.norm())
    assert error < 1e-4, f"{name} is off by {error:.1e}"
    return take_samples(lambda: program.run(0), lambda _: torch.cuda.synchronize())[0]


def main() -> None:
    machine = {"hardware": summary.hardware(), "versions": summary.versions()}
    for precision, (title, transposed) in itertools.product(("fp16", "bf16"), (("x w", False), ("xᵀ dz", True))):
        samples = {name: samples_of(name, precision, transposed) for name in ("wmma", "cublas")}
        case = {"matmul": title, "sizes": SIZES, "precision": precision}
        print(json.dumps({"format_version": 1, **case, "ms": samples, **machine}), flush=True)
        rates = (f"{name} {2e-9 * math.prod(SIZES) / statistics.median(ms):.0f}" for name, ms in samples.items())
        print(f"{title} in {precision}: {', '.join(rates)} TFLOP/s", file=sys.stderr)


if __name__ == "__main__":
    main()
