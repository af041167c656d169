"""Finds which part of a derivation is wrong, in float64.

If forward's loss is not the plain loss, the plain gradient says nothing about backward. Then backward is judged
against `jax.grad` of forward itself, so that each of the two is blamed for its own mistakes only.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from handgrad.backends import open_backend
from handgrad.backends.step import value_and_grad
from handgrad.bench.check.agreement import Reference, compute_reference, reference_with
from handgrad.bench.check.cases import Case, draw_case
from handgrad.bench.check.patterns import Draws, Finding, pattern
from handgrad.model.network import Network
from handgrad.model.precision import PRECISIONS

_BATCHES = (24, 37, 53)
_HALF_THE_DIGITS = 1e-8
_FP64 = PRECISIONS["fp64"]
Tensors = dict[str, Any]  # "loss", and each parameter's gradient


def diagnose(net: Network) -> list[Finding]:
    """One for the loss, and then one for each parameter. There are none if nothing is clearly wrong."""
    cases = [draw_case(net, batch, _FP64, seed=seed) for seed, batch in enumerate(_BATCHES)]
    step = value_and_grad(net, "numpy", "fp64")
    results = [step(case.params, case.x, case.y, case.seed) for case in cases]
    references = [compute_reference(net, case, "torch") for case in cases]
    (loss,) = _findings(["loss"], results, references)
    if loss.kind in ("undefined", "not-finite"):
        return [loss]
    if loss.kind != "right":
        references = [_of_forward(net, case) for case in cases]
    findings = [loss, *_findings(list(net.shapes), results, references)]
    return findings if any(map(_is_clear, findings)) else []


def _is_clear(finding: Finding) -> bool:
    """A right formula can lose half its digits, as 1 − σ(z) does at a large z."""
    may_be_rounding = finding.kind == "unknown" and (finding.error or 1) < _HALF_THE_DIGITS
    return finding.kind != "right" and not may_be_rounding


def _of_forward(net: Network, case: Case) -> Reference:
    import jax

    backend: Any = open_backend("jax", net, "fp64", "cpu")
    keys = backend.dropout_keys(case.seed)
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        inputs = backend.place(case.params, case.x, case.y)
        step = jax.jit(jax.value_and_grad(lambda params: backend.pure_forward(params, inputs.x, inputs.y, keys)[0]))
        return reference_with(net, case, *step(inputs.params))


def _draws(tensors: Sequence[Tensors], name: str) -> Draws:
    return np.stack([np.atleast_2d(each[name]) for each in tensors])


def _findings(
    names: list[str], results: Sequence[tuple[Any, Tensors]], references: Sequence[Reference]
) -> list[Finding]:
    got = [{"loss": loss, **grads} for loss, grads in results]
    right = {name: _draws([reference.values for reference in references], name) for name in names}
    errors = [reference.errors(*result) for result, reference in zip(results, references, strict=True)]
    worst = {name: max(each[name] for each in errors) for name in names}
    return [
        Finding(name, "right", error)
        if error <= _FP64.bound
        else pattern(name, _draws(got, name), right, _BATCHES, error)
        for name, error in worst.items()
    ]
