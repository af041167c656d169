"""The GPU matrix kernels alone, on operands cut from NaN-filled buffers and with guards around the output."""

import numpy as np
import pytest

import handgrad
from handgrad.backends import arrays, open_backend
from handgrad.backends.cuda import CudaTarget
from handgrad.bench.check.schedule import Runner
from handgrad.compiler.gpu.plan import Buffer, Factors, Plan, Stage, Tensor, Write
from handgrad.model.recorder import Recorder
from handgrad_native.blocks import Limits
from support import as_param, runners

GUARD = -12345.0
LAYOUTS = [(False, False), (True, False), (False, True)]
every_kernel = pytest.mark.parametrize("runner", runners("triton", "wmma"))


def embed(name, matrix, transposed, dtype, offset, padding):
    """A buffer of NaN with `matrix` inside it, and the tensor that finds it there."""
    stored = matrix.T if transposed else matrix
    pitch = stored.shape[1] + padding
    flat = np.full(offset + (stored.shape[0] + 2) * pitch, np.nan, np.float32)
    flat[offset:].reshape(-1, pitch)[: stored.shape[0], : stored.shape[1]] = stored
    tensor = Tensor(Buffer(name, name, dtype, flat.size), stored.shape, (pitch, 1), offset)
    return flat, tensor.T if transposed else tensor


def multiply(backend, a, b, layout, offset, padding):
    """`a @ b` by the back end's kernel, run twice."""
    (rows, size_k), columns, dtype = a.shape, b.shape[1], backend.precision.operand
    flat_a, tensor_a = embed("a", a, layout[0], dtype, offset, padding)
    flat_b, tensor_b = embed("b", b, layout[1], dtype, offset, padding)
    tiling = backend.target.tile("matmul", (rows, columns), size_k, Factors())
    guarded = np.full((tiling.split_k, rows + 2, columns + 2), GUARD, np.float32)
    buffer = Buffer("out", "results", "fp32", guarded.size)
    out = Tensor(buffer, (rows, columns), (columns + 2, 1), columns + 3, len(guarded), guarded[0].size, "sum")
    ops = Recorder()
    value = ops.matmul(ops.call("input", (), a.shape, "a"), ops.call("input", (), b.shape, "b"))
    stage = Stage("matmul", 0, value.shape, size_k, tiling, {value: (tensor_a, tensor_b)}, body=[value])
    stage.writes.append(Write("store", value, out))
    plan = Plan({"step": [stage]}, {"a": tensor_a.buffer, "b": tensor_b.buffer}, {"out": buffer}, 0, buffer.nbytes)

    program, memory = backend.programs(plan)["step"], backend.memory(a)
    held = [memory.empty(1), memory.convert(guarded.ravel(), "fp32")]
    held += [memory.convert(flat, dtype) for flat in (flat_a, flat_b)]
    program.bind([backend.reference(memory, array) for array in held])
    for _ in range(2):
        program.run(memory.stream())
    memory.wait()
    guarded = arrays.to_numpy(held[1]).reshape(guarded.shape).copy()
    result = guarded[:, 1:-1, 1:-1].sum(0)
    guarded[:, 1:-1, 1:-1] = GUARD
    assert (guarded == GUARD).all()
    return result


def assert_exact(backend, rows, size_k, columns, layout, offset=0, padding=0):
    """Small integers, whose matmuls and sums every precision holds exactly."""
    random = np.random.default_rng(0)
    a, b = (random.integers(-99, 100, shape).astype(np.float32) for shape in ((rows, size_k), (size_k, columns)))
    np.testing.assert_array_equal(multiply(backend, a, b, layout, offset, padding), a @ b)


def opened(runner):
    return open_backend(runner.backend, handgrad.mlp([1, 1]), runner.precision, runner.device)


@every_kernel
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_tails_are_masked(runner, layout):
    assert_exact(opened(runner), 33, 17, 65, layout, offset=16, padding=7)


@every_kernel
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_sizes_under_a_tile(runner, layout):
    for sizes in [(1, 1, 1), (5, 1, 9), (7, 16, 1), (48, 16, 80)]:
        assert_exact(opened(runner), *sizes, layout)


@pytest.mark.parametrize("runner", runners("triton", "wmma", device="gpu"))
@pytest.mark.parametrize("size_k", [500, 504, 129])
def test_rows_that_are_not_aligned(runner, size_k):
    for layout, offset in [((False, False), 0), ((False, True), 1), ((True, False), 1)]:
        assert_exact(opened(runner), 200, size_k, 136, layout, offset)


@pytest.mark.parametrize("runner", [as_param(Runner("wmma", "gpu", "fp16"))])
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_the_wmma_path_for_capability_7_5(runner, layout):
    backend = opened(runner)
    backend.target = CudaTarget(Limits(75, 40, 65_536))
    for sizes in [(33, 17, 65), (200, 504, 136), (600, 1000, 520), (5000, 1000, 24)]:
        assert_exact(backend, *sizes, layout)
