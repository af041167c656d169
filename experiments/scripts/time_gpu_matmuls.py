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
from handgrad.compiler.gpu.plan import Buffer, Factors, Plan, Stage, Tensor, Write
from handgrad.model.recorder import Recorder
from handgrad.system.hardware import summary
from handgrad_native.tiling import Grid

ROWS, SIZE_K, COLUMNS = SIZES = 8192, 8192, 1024
WORKSPACE_BYTES = 2**25


def one_matmul(backend: CudaBackend, transposed: bool) -> Plan[Grid]:
    """out = a b, where a lies transposed as x does in a weight gradient."""
    operand = backend.precision.operand
    a = Tensor(Buffer("a", "a", operand, ROWS * SIZE_K), (ROWS, SIZE_K), (1, ROWS) if transposed else (SIZE_K, 1))
    b = Tensor(Buffer("b", "b", operand, SIZE_K * COLUMNS), (SIZE_K, COLUMNS), (COLUMNS, 1))
    out = Tensor(Buffer("out", "results", "fp32", ROWS * COLUMNS), (ROWS, COLUMNS), (COLUMNS, 1))
    ops = Recorder()
    value = ops.matmul(ops.call("input", (), a.shape, "a"), ops.call("input", (), b.shape, "b"))
    tiling = backend.target.tile("matmul", out.shape, SIZE_K, Factors())
    assert tiling.split_k == 1, "this GPU would use split-K, and `out` has room for one partial sum"
    stage = Stage("matmul", 0, out.shape, SIZE_K, tiling, {value: (a, b)}, body=[value])
    stage.writes.append(Write("store", value, out))
    return Plan({"step": [stage]}, {"a": a.buffer, "b": b.buffer}, {}, WORKSPACE_BYTES, out.buffer.nbytes)


def samples_of(name: str, precision: str, transposed: bool) -> list[float]:
    backend = open_backend(name, handgrad.mlp([1, 1]), precision)
    assert isinstance(backend, CudaBackend)
    torch.manual_seed(0)
    a, b = (torch.randn(shape, device="cuda").to(arrays.torch_dtype(precision)) for shape in (SIZES[:2], SIZES[1:]))
    arena, out = torch.empty(WORKSPACE_BYTES // 4, device="cuda"), torch.zeros(ROWS, COLUMNS, device="cuda")
    program = backend.programs(one_matmul(backend, transposed))["step"]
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
