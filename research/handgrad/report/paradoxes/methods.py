"""The methods of the probes. Each runs in a worker, prepares what it needs, and returns a function that samples."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from handgrad.backends.compiled import compiler_needed
from handgrad.bench.timing.profiles.operations import Matmul
from handgrad.bench.timing.sampling import copies_of, in_turn, phase_sampler
from handgrad.model import DTYPES
from handgrad.report.paradoxes.probes import Fixture, Sampler
from handgrad_native import multiply

PAST_ANY_CACHE = 2**29  # bytes
# A call of JAX takes longer than a GPU needs for this little arithmetic, so it then does the matmuls several times.
_FEW_FLOPS, _ROUNDS = 1e11, 8
COLUMNS = 128  # of the matmul by three loops


def matmuls_alone(fixture: Fixture, matmuls: Sequence[Matmul], as_asked: bool = True) -> Sampler:
    """All in one call, by the back end's own library. Without `as_asked`, JAX is left to choose the accuracy."""
    lefts, rights = functools.cache(fixture.random), functools.cache(fixture.random)  # a step reuses its operands too

    def products(times: Any, pairs: Any) -> list[Any]:
        views = zip(pairs, matmuls, strict=True)
        return [times(a.T if m.left_is_transposed else a, b.T if m.right_is_transposed else b) for (a, b), m in views]

    cell, backend = fixture.cell, fixture.unchecked
    pairs = [(lefts(*m.left_shape), rights(*m.right_shape)) for m in matmuls]
    if cell.backend == "cpp":
        outs = {(m.rows, m.columns): np.empty((m.rows, m.columns), np.float32) for m in matmuls}
        with compiler_needed():
            return fixture.repeating(
                lambda: products(lambda a, b: multiply.multiply(a, b, outs[len(a), b.shape[1]], cell.threads), pairs)
            )
    if not cell.backend.startswith("jax"):
        call: Any = functools.partial(products, lambda a, b: a @ b, pairs)
        if cell.device == "gpu":  # or small matmuls would be timed by their launches
            from handgrad.backends.baselines.torch import capture

            with fixture.phases.settings():
                call = capture(call)
        return fixture.repeating(call)
    import jax

    from handgrad.backends.jax import matmul

    sums = DTYPES[backend.precision.sums] if backend.by_hand else None
    exact = functools.partial(matmul, precision=backend.precision, device=cell.device, result_type=sums)
    times = exact if as_asked else jax.numpy.matmul
    jitted = jax.jit(lambda rounds: [products(times, each) for each in rounds])
    flops = sum(2 * math.prod(each[:3]) for each in matmuls)
    rounds = [pairs] * (_ROUNDS if cell.device == "gpu" and flops < _FEW_FLOPS else 1)

    def in_fp64() -> Any:
        with jax.enable_x64(True):
            return jitted(rounds)

    sample = fixture.repeating(in_fp64 if cell.precision == "fp64" else functools.partial(jitted, rounds))
    return lambda count: [ms / len(rounds) for ms in sample(count)]


def replayed(fixture: Fixture, phase: str) -> Sampler:
    """Eager PyTorch's kernels, from a CUDA graph."""
    backend = copy.copy(fixture.checked(phase))
    backend.replays_graphs = True
    sample = phase_sampler(backend, fixture.case, [phase])
    return lambda count: sample(count)[f"{phase}_ms"]


def passes_in_turn(fixture: Fixture) -> Sampler:
    backend, copies = fixture.checked("backward"), range(copies_of(fixture.case, fixture.cell.device))
    phases = [backend.phases(fixture.new_inputs(), None) for _ in copies]
    steps = [functools.partial(lambda each: (each.forward(), each.backward())[1], each) for each in phases]
    for step in steps:
        fixture.one_call(step)
    return fixture.repeating(in_turn(steps))


def large_sum(fixture: Fixture) -> Sampler:
    piece = fixture.random(2**20)
    return fixture.repeating(piece.repeat(PAST_ANY_CACHE // piece.nbytes).sum)


def backward_to_x(fixture: Fixture) -> Sampler:
    import torch

    from handgrad.backends.baselines.torch import TorchBackend

    backend = fixture.checked("backward")
    assert isinstance(backend, TorchBackend)
    with backend.settings():
        params, x, *rest = backend.arguments(fixture.new_inputs(), None)
        loss = backend.loss_function(len(x))(params, x.requires_grad_(), *rest)
    return fixture.repeating(lambda: torch.autograd.grad(loss, [x, *params.values()], retain_graph=True))


def on_many_copies(fixture: Fixture, copies: int) -> Sampler:
    backend = fixture.checked()
    steps = [backend.phases(fixture.new_inputs(), None).step for _ in range(copies)]
    for step in steps:
        fixture.one_call(step)
    return fixture.repeating(in_turn(steps))


def first_on_new_inputs(fixture: Fixture, is_warm: bool) -> Sampler:
    backend = fixture.checked() if is_warm else fixture.unchecked

    def first_call() -> float:
        inputs = fixture.new_inputs()
        fixture.phases.wait(inputs.x)
        return fixture.one_call(lambda: backend.step(inputs, 0))

    if is_warm:
        first_call()
    return lambda count: [first_call() for _ in range(count)]


def single_calls(fixture: Fixture, waits: bool) -> Sampler:
    step = fixture.checked().phases(fixture.new_inputs(), None).step
    fixture.one_call(step)
    return lambda count: [fixture.one_call(step, waits) for _ in range(count)]


def feeding(fixture: Fixture, copies: bool, steps: bool) -> Sampler:
    backend, inputs = fixture.checked(), fixture.new_inputs()

    def call() -> Any:
        x = backend.convert(fixture.case.x, backend.precision.operand, fixture.case.x) if copies else inputs.x
        return backend.step(replace(inputs, x=x), 0) if steps else x

    return fixture.repeating(call)


def matmul_by(fixture: Fixture, way: str, rows: int, size_k: int) -> Sampler:
    a, b, out = fixture.random(rows, size_k), fixture.random(size_k, COLUMNS), np.zeros((rows, COLUMNS), np.float32)
    call = {
        "numpy": functools.partial(np.matmul, a, b, out),
        "ijk": functools.partial(multiply.by_triple_loop, a, b, out, swapped=False),
        "ikj": functools.partial(multiply.by_triple_loop, a, b, out, swapped=True),
        "blocked": functools.partial(multiply.multiply, a, b, out, 1),
    }[way]
    with compiler_needed():
        call()
    np.testing.assert_allclose(out, a.astype(float) @ b, atol=1e-2)
    return fixture.repeating(call)
