"""Adam's steps on one batch in a jitted `lax.scan`. Only the gradient differs: it is `loss_fn`'s, or autodiff's."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from handgrad.backends import BACKENDS, arrays
from handgrad.backends.baselines.jax_autodiff import JaxAutodiffBackend
from handgrad.backends.jax import gpu_device
from handgrad.backends.loss import loss_fn
from handgrad.bench.check.bounds import Trial
from handgrad.bench.check.cases import Case
from handgrad.bench.config import Cell
from handgrad.bench.pool import Fields
from handgrad.bench.suite.entries import steps_within
from handgrad.bench.timing.clock import RepeatedCall
from handgrad.bench.timing.measure import open_cell
from handgrad.bench.timing.sampling import Prepared
from handgrad.model import PRECISIONS

_SCAN_SECONDS, _FEWEST_STEPS, _MOST_STEPS = 0.01, 4, 256
_RATE, _DECAY = 1e-4, 0.9  # Adam's, and that of its first moment


def _steps(cell: Cell) -> int:
    return min(max(steps_within(_SCAN_SECONDS, cell.net, cell.batch, cell.runner), _FEWEST_STEPS), _MOST_STEPS)


def _gradient(cell: Cell, seed: int | None) -> Callable[..., Any]:
    """A function of (params, x, y, the step's number). With a seed, every step has that seed's dropout masks."""
    if BACKENDS[cell.backend].by_hand:
        ours = jax.value_and_grad(loss_fn(cell.net, cell.backend, cell.precision, cell.device))
        return lambda params, x, y, k: ours(params, x, y, k if seed is None else seed)
    backend = open_cell(cell)
    assert isinstance(backend, JaxAutodiffBackend)

    def keys(k: Any) -> Any:
        return jax.random.key(k) if seed is None else jnp.asarray(backend.dropout_keys(seed))

    return lambda params, x, y, k: backend.mixed_step(params, x, y, keys(k) if backend.net.dropout_sites else None)


@functools.cache
def _program(cell: Cell, seed: int | None) -> Callable[..., Any]:
    """The rate is an argument, so that the check runs the very program that is timed."""
    jax.config.update("jax_enable_x64", cell.precision == "fp64")
    gradient = _gradient(cell, seed)

    def take_steps(params: Any, x: Any, y: Any, rate: Any) -> Any:
        adam = optax.adam(rate, _DECAY)

        def step(state: Any, k: Any) -> Any:
            params, moments = state
            loss, grads = gradient(params, x, y, k)
            updates, moments = adam.update(grads, moments)
            return (optax.apply_updates(params, updates), moments), loss

        return jax.lax.scan(step, (params, adam.init(params)), jnp.arange(_steps(cell)))

    return jax.jit(take_steps)


def _placed(cell: Cell, case: Case) -> tuple[Any, Any, Any]:
    """The weights are in float32, as people train, and the batch is in the run's precision."""
    precision, device = PRECISIONS[cell.precision], gpu_device() if cell.device == "gpu" else jax.devices("cpu")[0]
    params = {name: arrays.to_jax(values, device, precision.sums) for name, values in case.params.items()}
    y_type = "labels" if cell.net.target == "labels" else precision.sums
    y = None if case.y is None else arrays.to_jax(case.y, device, y_type)
    return params, arrays.to_jax(case.x, device, precision.operand), y


def check(cell: Cell, trial: Trial) -> Fields:
    """At a rate of 0 every step has the same gradient, which Adam's first moment then holds."""
    seed = trial.case.seed if cell.net.dropout_sites else None
    program, inputs = _program(cell, seed), _placed(cell, trial.case)
    (_, moments), losses = program(*inputs, 0.0)
    grads = {name: np.asarray(mean) / (1 - _DECAY ** len(losses)) for name, mean in moments[0].mu.items()}
    verdict = trial.require_agreement(BACKENDS[cell.backend].by_hand, np.asarray(losses)[-1], grads, "in the scan, ")
    if seed is not None:
        jax.block_until_ready(_program(cell, None)(*inputs, 0.0))  # so that it compiles beside the other workers
    return {"max_error": verdict.error, "error_bound": verdict.bound}


def prepare(cell: Cell, case: Case) -> Prepared:
    """Every call starts from the same weights. Steps without end on one batch would leave only zero gradients."""
    call, steps = functools.partial(_program(cell, None), *_placed(cell, case), _RATE), _steps(cell)
    jax.block_until_ready(call())
    scans = RepeatedCall(call, jax.block_until_ready)

    def sample(count: int) -> Fields:
        scan_ms, calls = scans.take_samples(count)
        return {"step_ms": [ms / steps for ms in scan_ms], "calls_per_sample": {"step": calls * steps}}

    return {"steps_per_call": steps}, sample
