"""The checker has to reject what is wrong, and survive what crashes."""

import dataclasses
import os
import signal

import numpy as np
import pytest

import handgrad
from handgrad.bench.check import run, schedule
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.bounds import Verdict
from handgrad.bench.check.cases import PROBES, draw_case
from handgrad.errors import DoesNotFitError
from handgrad.model.precision import PRECISIONS
from handgrad.model.variants.v07_tied_branches import TiedBranches
from handgrad.report import check_summary as summary
from support import build

FP32, BF16 = PRECISIONS["fp32"], PRECISIONS["bf16"]


def result_of(net, case):
    return handgrad.value_and_grad(net, "numpy")(case.params, case.x, case.y, case.seed)


@pytest.mark.parametrize("fault", [np.nan, np.inf])
def test_one_value_that_is_not_finite_fails(fault):
    net = build("7")
    case = draw_case(net, 37, FP32)
    loss, grads = result_of(net, case)
    grads["w2"][3] = fault
    assert compute_reference(net, case).worst(loss, grads) == ("w2", np.inf)


def test_a_missing_or_misshapen_gradient_fails():
    net = build("7")
    case = draw_case(net, 37, FP32)
    loss, grads = result_of(net, case)
    errors = compute_reference(net, case).errors(loss, {"w1": grads["w1"].T, "w2": grads["w2"], "b2": grads["b2"]})
    assert [name for name, error in errors.items() if error == np.inf] == ["w1", "b1"]


class UntiedBranches(TiedBranches):
    def backward(self, ops, p, x, saved, dloss):
        u, v, s, h, error = saved
        without_second_use = super().backward(ops, p, x, (u, v, 0 * s, h, error), dloss)
        return super().backward(ops, p, x, saved, dloss) | {"w1": without_second_use["w1"]}


class SteeperBranches(TiedBranches):
    def backward(self, ops, p, x, saved, dloss):
        u, _, _, h, error = saved
        excess = 0.01 * (2 * dloss * error) @ u.T * h * (1 - h)
        grads = super().backward(ops, p, x, saved, dloss)
        return grads | {"w1": grads["w1"] + x.T @ excess}


@pytest.mark.parametrize(("wrong", "precision"), [(UntiedBranches, BF16), (SteeperBranches, FP32)])
@pytest.mark.parametrize("autodiff", ["torch", "jax-autodiff"])
def test_a_wrong_derivation_fails(wrong, precision, autodiff):
    net = handgrad.network(wrong, 135)
    case = draw_case(net, 37, precision)
    tensor, error = compute_reference(net, case, autodiff).worst(*result_of(net, case))
    assert tensor == "w1" and error > precision.bound


@pytest.mark.parametrize("name", ["1", "7", "8", "mlp"])
@pytest.mark.parametrize("probe", PROBES[:2])
def test_one_dropped_tile_of_65536_rows_fails_in_bf16(name, probe):
    net, batch = build(name, 32, 4), 65536
    case = draw_case(net, batch, BF16, probe)
    kept = slice(128, None) if probe == "first" else slice(-128)
    short = dataclasses.replace(case, x=case.x[kept], y=None if case.y is None else case.y[kept])
    reference = compute_reference(net, case)
    assert reference.errors(*result_of(net, short))["w1"] > 10 * BF16.bound
    assert reference.worst(*result_of(net, case))[1] < BF16.bound


@pytest.mark.parametrize("seed", range(8))
def test_right_code_passes_when_one_row_and_one_relu_carry_the_error(seed):
    net = build("18")
    case = draw_case(net, 129, FP32, "last", seed)
    assert compute_reference(net, case).worst(*result_of(net, case))[1] <= FP32.bound


def misbehave(comparison):
    match comparison.runner.backend:
        case "cpp":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "jax":
            raise DoesNotFitError("no room")
        case "torch":
            return Verdict("w1", 2e-4, 1e-4)
        case "jax-autodiff":
            return Verdict("b1", np.inf, 1e-4)
    return run.measure(comparison)


def test_a_crash_or_an_error_costs_its_own_row(monkeypatch):
    monkeypatch.setattr(run, "measure", misbehave)
    subject = schedule.Subject("7", "small", build("7"), 5)
    backends = ["cpp", "jax", "torch", "jax-autodiff", "numpy"]
    comparisons = [schedule.Comparison(subject, schedule.Runner(name, "cpu", "fp32"), "numpy") for name in backends]
    records = run.run_comparisons(comparisons, timeout=300)
    assert [record.status for record in records] == ["failed"] * 4 + ["ok"]
    causes = ["killed by signal 11", "no room", "w1 is off by 2.0e-04", "b1 is NaN"]
    for line, cause in zip(summary.failures(records), causes, strict=True):
        assert cause in line
    assert summary.verdict(records) == "4 of 5 comparisons FAILED."


def test_a_perceptron_keeps_its_depth_and_dropout_in_the_check_of_its_branches():
    subject = schedule.Subject("mlp", "given", handgrad.mlp([100, 80, 3], dropout=0.2), 8)
    comparisons, _ = schedule.schedule([subject], [], thorough=False)
    (small,) = (each.subject.net for each in comparisons if each.subject.size == schedule.GRADCHECK)
    assert small == handgrad.mlp([64, 64, 3], dropout=0.2)
