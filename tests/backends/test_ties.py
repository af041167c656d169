"""Gradients that compare a value with its maximum or its clipped self. No back end may round only one of the two."""

import pytest

import handgrad
from handgrad.bench.check.run import gradcheck, measure
from handgrad.bench.check.schedule import Comparison, Runner, Subject
from handgrad.compiler.offload.passes import step_passes
from handgrad.model import PRECISIONS
from handgrad.report.diagnosis import sentences
from handgrad_native.blocks import Limits
from stand_in import assert_agrees_on_stand_in
from support import assert_agrees, paired, runners


class Pooled(handgrad.Network):
    """The pooled matrix is also the operand of a matmul, and so has a copy in 16 bits."""

    def shapes(self, n, hidden=300):
        return {"w": (n, hidden), "v": (hidden, 3)}

    def predict(self, f, p, x):
        h = f.tanh(0.25 * x @ p["w"])
        return f.row_max(h) + h @ p["v"]

    def forward(self, ops, p, x, y):
        h = ops.tanh(0.25 * x @ p["w"])
        error = (top := ops.row_max(h)) + h @ p["v"] - y
        return ops.row_sum(error**2), (h, top, error)

    def backward(self, ops, p, x, saved, dloss):
        h, top, error = saved
        dout = 2 * dloss * error
        dh = ops.if_positive(top - h, 0, ops.row_sum(dout)) + dout @ p["v"].T
        return {"w": 0.25 * x.T @ (dh * (1 - h**2)), "v": h.T @ dout}


class Pooling(handgrad.Layer):
    def shapes(self, n):
        return {"w": (n, 300)}

    def predict(self, f, p, x):
        return f.row_max(x @ p["w"])

    def forward(self, ops, p, x):
        return (top := ops.row_max(z := x @ p["w"])), (z, top)

    def backward(self, ops, p, x, saved, dout):
        dz = ops.if_positive(saved[1] - saved[0], 0, dout)
        return dz @ p["w"].T, {"w": x.T @ dz}


@pytest.mark.parametrize("runner", [Runner("numpy", "cpu", "fp64"), Runner("cpp", "cpu", "fp32")], ids=str)
def test_the_check_does_not_take_the_tie_for_an_effect_of_rounding(runner):
    assert_agrees(handgrad.network(Pooled, n=40), 16, runner, "torch")


@paired(([300, 96], runners("triton", precision="bf16") + runners("triton", "wmma", precision="fp16")))
def test_in_16_bits(runner, name):
    assert_agrees(handgrad.network(Pooled, n=40, hidden=name), 16, runner)


@pytest.mark.parametrize("runner", runners("triton", precision="bf16"))
def test_a_layer_in_16_bits(runner):
    layer = handgrad.layer(Pooling, n=40)
    verdict = measure(Comparison(Subject(layer.name, "given", layer, 16), runner, "numpy"))
    assert verdict.share <= 1 and verdict.bound <= 4e-2, verdict


@pytest.mark.exhaustive
def test_the_cuda_kernels_on_the_stand_in():
    assert_agrees_on_stand_in(handgrad.network(Pooled, n=40), 16, Limits(80, 40, 232_448))


@pytest.mark.parametrize("recomputes", [False, True])
def test_cpu_offload_keeps_the_pooled_matrix_in_fp32(recomputes):
    passes = step_passes(handgrad.network(Pooled, n=40), 16, PRECISIONS["bf16"], 128, recomputes)
    assert passes.narrow and all(value.op != "tanh" for value in passes.narrow)


def clipped(clip, slope):
    class Clipped(handgrad.Network):
        def shapes(self, n):
            return {"w": (n, 40), "b": (40,), "v": (40, 3)}

        def predict(self, f, p, x):
            return clip(f, x @ p["w"] + p["b"]) @ p["v"]

        def forward(self, ops, p, x, y):
            h = clip(ops, z := x @ p["w"] + p["b"])
            error = h @ p["v"] - y
            return ops.row_sum(error**2), (z, h, error)

        def backward(self, ops, p, x, saved, dloss):
            z, h, error = saved
            dz = slope(ops, z, h) * ((dout := 2 * dloss * error) @ p["v"].T)
            return {"w": x.T @ dz, "b": ops.column_sum(dz), "v": h.T @ dout}

    return handgrad.network(Clipped, n=24)


CLIPS = {
    "branch": (lambda f, z: f.if_positive(z - 1, 1, z), lambda f, z, h: f.if_positive(z - h, 0, 1)),
    "relu": (lambda f, z: z - f.relu(z - 1), lambda f, z, h: f.if_positive(z - h, 0, 1)),
    "limit": (lambda f, z: f.if_positive(z - 0.7, 0.7, z), lambda f, z, h: f.if_positive(0.7 - h, 1, 0)),
}


@paired((list(CLIPS), runners("triton", precision="bf16") + runners("numpy", "cpp", precision="fp32")))
def test_a_clip_is_found_by_its_result(runner, name):
    assert_agrees(clipped(*CLIPS[name]), 16, runner)


def test_the_derivation_is_judged_beside_a_tie():
    clip, slope = CLIPS["relu"]
    assert "status" not in gradcheck(clipped(clip, slope))
    assert gradcheck(clipped(clip, lambda *each: 1.05 * slope(*each)))["diagnosis"][1].factor == pytest.approx(1.05)


def test_a_branch_that_rounding_decides_is_named():
    net = clipped(lambda f, z: f.relu(z + 0.5) - f.relu(z - 0.5), lambda f, z, h: f.if_positive(h * (1 - h), 1, 0))
    (finding,) = gradcheck(net)["diagnosis"]
    assert "rounding chooses the side" in sentences([finding])[0] and "округления" in sentences([finding], "ru")[0]


def test_the_largest_of_a_wide_softmax_is_found_in_bf16():
    class TopOne(handgrad.Network):
        def shapes(self, n):
            return {"w": (n, 260)}

        def predict(self, f, p, x):
            return f.row_max(self.softmax(f, x @ p["w"]))

        def softmax(self, f, z):
            return (e := f.exp(z - f.row_max(z))) / f.row_sum(e)

        def forward(self, ops, p, x, y):
            top = ops.row_max(g := self.softmax(ops, x @ p["w"]))
            return (top - y) ** 2, (g, top, top - y)

        def backward(self, ops, p, x, saved, dloss):
            g, top, error = saved
            return {"w": x.T @ (2 * dloss * error * top * (ops.if_positive(top - g, 0, 1) - g))}

    assert_agrees(handgrad.network(TopOne, n=24), 16, Runner("triton", "cpu", "bf16"))
