import json

import jax
import numpy as np
import pytest
import torch

import handgrad
from handgrad.bench.check.run import gradcheck, measure
from handgrad.bench.check.schedule import Comparison, Runner, Subject
from handgrad.model.layers import FORMULAS
from handgrad.report.diagnosis import sentences
from plain_layers import SIZES, assert_close, built, drawn
from support import cli_in_process, exhaustive, sampled


def edited(folder, name, old="", new=""):
    """Returns the path of a copy of a built-in layer."""
    text = built(name).source.text
    assert old in text
    (path := folder / "mine.py").write_text(text.replace(old, new, 1))
    return path


def test_the_built_in_layers_have_their_shapes_and_starting_values():
    assert list(SIZES) == list(FORMULAS)
    block = handgrad.layer("gelu_mlp", n=8, hidden=5).init(seed=1)
    assert {name: a.shape for name, a in block.items()} == handgrad.layer("gelu_mlp", 8, hidden=5).shapes
    assert (block["g"] == 1).all() and not any(block[name].any() for name in ("b", "b1", "b2")) and block["w1"].all()
    lora = handgrad.layer("lora", n=8, rank=2)
    assert lora.shapes == {"w": (8, 8), "a": (8, 2), "b": (2, 8)} and not lora.init()["b"].any()
    widths = handgrad.layer("narrow_mlp", n=3, hidden=7).shapes
    assert widths == {"w1": (3, 7), "w2": (7, 7), "w3": (7, 7), "w4": (7, 7), "w5": (7, 16)}


@sampled("swiglu", "linear_cross_entropy", names=list(SIZES))
def test_each_derivation_passes_the_check(name):
    assert "status" not in gradcheck(built(name, 8))


def assert_within_bounds(layer, rows, runner):
    verdict = measure(Comparison(Subject(layer.name, "given", layer, rows), runner, "numpy"))
    assert verdict.share <= 1 and verdict.bound <= 4e-2, verdict


@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("name", ["lora", "narrow_mlp"])
def test_back_ends_are_within_their_bounds(name, backend):
    assert_within_bounds(built(name, 72), 400, Runner(backend, "cpu", "bf16"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "name", "rows", "sizes"),
    [
        ("triton", "layer_norm", 1000, {"n": 1100}),
        ("triton", "swiglu", 12288, {"n": 256, "hidden": 704}),
        ("triton", "gelu_mlp", 8192, {"n": 96, "hidden": 384}),
        ("triton", "gelu_mlp", 4096, {"n": 576, "hidden": 4608}),
        ("triton", "lora", 2048, {"n": 1024}),
        ("triton", "narrow_mlp", 32768, {"n": 64}),
        ("triton", "linear_cross_entropy", 1024, {"n": 256, "classes": 5001}),
        ("wmma", "gelu_mlp", 8192, {"n": 96, "hidden": 384}),
    ],
)
def test_the_kernels_for_large_sizes_are_within_their_bounds(backend, name, rows, sizes):
    assert_within_bounds(handgrad.layer(name, **sizes), rows, Runner(backend, "gpu", "bf16"))


@pytest.mark.parametrize("tensor", ["out", "x", "w_up"])
def test_an_error_of_three_percent_in_a_back_end_fails(tensor, monkeypatch):
    from handgrad.backends.layers.jax_step import JaxStep

    def spoilt(self, *results, right=JaxStep.as_means):
        loss, grads = right(self, *results)
        return loss, grads | {tensor: 1.03 * grads[tensor]}

    monkeypatch.setattr(JaxStep, "as_means", spoilt)
    verdict = measure(Comparison(Subject("", "given", built("swiglu", 8), 400), Runner("jax", "cpu", "bf16"), "numpy"))
    assert verdict.tensor == tensor and verdict.share > 1


@pytest.mark.parametrize(("name", "tensor"), [("swiglu", "out"), ("linear_cross_entropy", "loss")])
def test_a_wrong_program_for_inference_fails(name, tensor, monkeypatch):
    from handgrad.backends.layers.torch_step import TorchStep

    comparison = Comparison(Subject("", "given", built(name, 8), 40), Runner("numpy", "cpu", "fp32"), "numpy")
    assert measure(comparison).share <= 1
    monkeypatch.setattr(TorchStep, "inference", lambda *given, right=TorchStep.inference: 1.01 * right(*given))
    assert (verdict := measure(comparison)).tensor == f"{tensor} in inference" and verdict.share > 1


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        (
            "rms_norm",
            "dx = r * (de -",
            "dx = -r * (de -",
            ["agrees with predict", "of x has the wrong sign", "Right: g"],
        ),
        ("swiglu", "dx = dout + r *", "dx = r *", ["of x is off by", "The mistake in x is on line"]),
        ("lora", "+ t @ p", "- t @ p", ["forward disagrees with predict"]),
        ("linear_cross_entropy", "return dz @", "return 2 * dz @", ["of x is 2 times the right one", "Right: w"]),
    ],
)
def test_a_mistake_is_diagnosed(name, old, new, words, tmp_path):
    path = edited(tmp_path, name, old, new)
    findings = gradcheck(handgrad.layer(path, n=8, **SIZES[name]))["diagnosis"]
    text = " ".join(sentences(findings))
    assert all(each in text for each in words), text
    line = next(k for k, each in enumerate(path.read_text().splitlines(), 1) if new in each)
    assert any(line in finding.lines for finding in findings)
    assert len(sentences(findings, "ru")) == len(sentences(findings))


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("rms_norm", "return dx, {", "return {", "backward must return two things"),
        ("rms_norm", "column_sum(dout * e)", "column_sum(e)", "the gradient of g lacks the factor dout"),
        ("rms_norm", "return dx,", "return ops.row_sum(dx),", r"the gradient of x is \[B, 1\]"),
        ("rms_norm", "return dx,", "return dx / x.shape[0],", "may not use the number of rows"),
        ("rms_norm", 'return x * r * p["g"], r', "return r, r", r"forward must return \[B, 1024\]"),
        ("rms_norm", 'return x * r * p["g"]', 'return ops.dropout(x, 0.1) * r * p["g"]', "no dropout"),
        ("rms_norm", "x: Matrix) -> tuple", "x: Matrix, y) -> tuple", r"def forward\(self, ops, p, x\)"),
        ("lora", '{"a": x.T', '{"w": x.T @ dout, "a": x.T', "w is not wanted, since it is frozen"),
        ("lora", '("w",)', "()", "no gradient of w"),
        ("lora", '("w",)', '"w"', "frozen must list names"),
    ],
)
def test_a_mistake_that_needs_no_numbers_is_told_with_its_line(name, old, new, words, tmp_path):
    with pytest.raises(handgrad.HandgradError, match=rf"mine.py, line \d+: .*{words}"):
        handgrad.layer(edited(tmp_path, name, old, new))


class Squash(handgrad.Layer):
    """It has no parameters, and saves its own result."""

    def shapes(self, n):
        return {}

    def predict(self, f, p, x):
        return f.tanh(x)

    def forward(self, ops, p, x):
        return (out := ops.tanh(x)), out

    def backward(self, ops, p, x, out, dout):
        return dout * (1 - out**2), {}


class Tied(handgrad.Layer):
    """It reshapes a parameter, saves a function of the weights alone, and has a gradient that is dout itself."""

    def shapes(self, n):
        return {"row bias": (n,)}

    def predict(self, f, p, x):
        return x + f.exp(p["row bias"].reshape(self.n, 1)).T

    def forward(self, ops, p, x):
        return x + (shift := ops.exp(p["row bias"].reshape(self.n, 1))).T, shift

    def backward(self, ops, p, x, shift, dout):
        return dout, {"row bias": ops.column_sum(dout).T * shift}


@pytest.mark.parametrize("kind", [Squash, Tied])
@pytest.mark.parametrize("backend", ["numpy", exhaustive("triton")])
def test_a_class_runs_in_both_frameworks(kind, backend):
    params, (x,), dout = drawn(layer := handgrad.layer(kind, n=6))
    if kind is Squash:
        right = {"out": np.tanh(x), "x": dout / np.cosh(x) ** 2}
    else:
        shift = np.exp(params["row bias"])
        right = {"out": x + shift, "x": dout, "row bias": dout.sum((0, 1)) * shift}
    out, pull_back = jax.vjp(handgrad.layer_fn(layer, backend, device="cpu"), params, x)
    grads, dx = pull_back(dout)
    assert_close({"out": out, "x": dx, **grads}, right)

    module, x = handgrad.torch_module(layer, backend, seed=0), torch.tensor(x, requires_grad=True)
    (out := module(x)).backward(torch.tensor(dout))
    assert_close({"out": out, "x": x.grad} | {name: p.grad for name, p in module.named_parameters()}, right)
    assert "status" not in gradcheck(layer)


def test_a_layer_and_a_network_are_not_taken_for_each_other(tmp_path):
    for call, words in [
        (lambda: handgrad.network(Squash), "Squash is a layer"),
        (lambda: handgrad.train("swiglu", out=tmp_path), "swiglu is a layer"),
        (lambda: handgrad.train(built("swiglu"), out=tmp_path), "swiglu.* is a layer"),
        (lambda: handgrad.memory(built("swiglu")), "swiglu.* is a layer"),
        (lambda: handgrad.loss_fn(built("swiglu")), "use handgrad.layer_fn"),
        (lambda: handgrad.layer(handgrad.network(7).source.file), "is a network"),
        (lambda: handgrad.layer("swigl"), "did you mean 'swiglu'"),
        (lambda: handgrad.layer("swiglu", hiden=3), "its sizes are n, hidden"),
        (lambda: handgrad.layer("swiglu", hidden=0), "hidden must be at least 1"),
        (lambda: handgrad.layer_fn(Squash), "must come from handgrad.layer"),
    ]:
        with pytest.raises(handgrad.HandgradError, match=words):
            call()


def test_the_code_that_show_prints_is_a_layer(tmp_path):
    shown = json.loads(cli_in_process("show", "lora", "--n", 8, "--size", "rank=2", "--json").stdout)
    (path := tmp_path / "mine.py").write_text(shown["code"])
    assert handgrad.layer(path, n=8, rank=2).shapes == {name: tuple(shape) for name, shape in shown["shapes"].items()}
    assert "dx = " in cli_in_process("show", path).stdout
