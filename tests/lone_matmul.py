"""One GPU matmul kernel, on operands cut from NaN-filled buffers and with guards around the output."""

import numpy as np

from handgrad.backends import arrays
from handgrad.compiler.gpu.plan import Buffer, Factors, Plan, Stage, Tensor, Write
from handgrad.model.ir import Value

GUARD = -12345.0
LAYOUTS = [(False, False), (True, False), (False, True)]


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
    value = Value("matmul", (), (rows, columns))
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
