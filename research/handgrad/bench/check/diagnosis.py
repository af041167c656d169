"""Finds which part of a derivation is wrong, and how it differs from the right one, in float64.

If forward's loss is not the plain loss, the plain gradient says nothing about backward. Then backward is judged
against `jax.grad` of forward itself, so that each of the two is blamed for its own mistakes only.

A pattern is named only if it reproduces every draw to rounding. There are several draws, of other parameters and other
batch sizes, since any one number is a multiple of another.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.backends import open_backend
from handgrad.backends.step import value_and_grad
from handgrad.bench.check.agreement import Reference, compute_reference, reference_with
from handgrad.bench.check.cases import Case, draw_case
from handgrad.model import PRECISIONS, Network

_ROUNDING = 1e-9  # relative, in float64
_MOST_RUNS = 3  # a region in more pieces than these is no clue
_BATCHES = (24, 37, 53)
_HALF_THE_DIGITS = 1e-8
_FP64 = PRECISIONS["fp64"]
Tensors = dict[str, Any]  # "loss", and each parameter's gradient
Draws = np.ndarray  # [draws, rows, columns]


@dataclass(frozen=True)
class Finding:
    """A stored format. Within `rows` and `columns`, or everywhere, got = factor × Bᵖᵒʷᵉʳ × what `kind` names."""

    tensor: str  # "loss", or a parameter
    kind: str  # right, multiple, transpose, swap (with `other`), unknown, not-finite, or undefined (the reference)
    error: float | None = None
    factor: float = 1.0
    power: int = 0
    other: str = ""
    rows: str = ""  # as Python's slices; a vector has only columns
    columns: str = ""


def _multiple(got: Draws, model: Draws, right: Draws, batches: Sequence[int]) -> tuple[float, int] | None:
    """The factor and the power of the batch size that make `model` into `got`."""
    for power in (0, -1, 1):
        scaled = model * np.array(batches, float)[:, None, None] ** power
        if not (size := np.vdot(scaled, scaled)):
            return None
        factor = float(np.vdot(scaled, got) / size)
        left = np.linalg.norm(got - factor * scaled)
        if left <= min(_ROUNDING * np.linalg.norm(got), 1e-3 * np.linalg.norm(got - right)):
            return float(f"{factor:.11g}"), power
    return None


def _slices(wrong: np.ndarray) -> str | None:
    """Of the true places: "" for all, and None if they are scattered."""
    if wrong.all():
        return ""
    places = np.flatnonzero(wrong)
    steps = np.diff(places)
    if len(places) > _MOST_RUNS and steps[0] > 1 and (steps == steps[0]).all():
        return f"{places[0]}:{places[-1] + 1}:{steps[0]}"
    runs = np.split(places, 1 + np.flatnonzero(steps > 1))
    return ", ".join(f"{run[0]}:{run[-1] + 1}" for run in runs) if len(runs) <= _MOST_RUNS else None


def _region(got: Draws, right: Draws) -> tuple[tuple[np.ndarray, ...], str, str] | None:
    """Rows and columns within which nearly all is wrong, and outside which something other than zeros is right."""
    noise = _ROUNDING * abs(right).max()
    wrong, is_live = (abs(got - right) > noise / 1000).any(0), (abs(right) > noise).any(0)
    inside = np.outer(wrong.any(1), wrong.any(0))
    if not wrong.any() or not is_live[~inside].any() or wrong.sum() < 0.9 * (inside & (is_live | wrong)).sum():
        return None
    rows, columns = _slices(wrong.any(1)), _slices(wrong.any(0))
    if rows is None or columns is None:
        return None
    return np.ix_(np.ones(len(got), bool), wrong.any(1), wrong.any(0)), rows, columns


def pattern(name: str, got: Draws, references: Mapping[str, Draws], batches: Sequence[int], error: float) -> Finding:
    """For a tensor that is off by `error`. `references` has its right value, and those that it may be mistaken for."""
    right = references[name]
    if not np.isfinite(right).all():
        return Finding(name, "undefined")
    if not np.isfinite(got).all():
        return Finding(name, "not-finite")
    size = error if math.isfinite(error) else None
    models = [("multiple", "", right), ("transpose", "", right.swapaxes(1, 2))]
    models += [("swap", other, values) for other, values in references.items() if other != name]
    for kind, other, model in models:
        if model.shape == got.shape and (fit := _multiple(got, model, right, batches)):
            return Finding(name, kind, size, *fit, other)
    if not (region := _region(got, right)):
        return Finding(name, "unknown", size)
    places, rows, columns = region
    fit = _multiple(got[places], right[places], right[places], batches)
    return Finding(name, "multiple" if fit else "unknown", size, *(fit or (1.0, 0)), "", rows, columns)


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
