from collections import Counter

import pytest

import handgrad
from gpu_builds import CARDS
from handgrad.backends.triton import TritonTarget
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.plan import Prologue
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.layer_programs import layer_programs
from handgrad.model import PRECISIONS

BF16 = PRECISIONS["bf16"]


def plans(layer, dtype, rows=65536):
    programs = layer_programs(layer, BF16, dict.fromkeys(["x", *layer.shapes], dtype))
    return [
        plan(each.with_sizes({"batch": rows}), BF16, TritonTarget(CARDS[90], "bf16"), False)
        for each in programs
        if each
    ]


@pytest.mark.parametrize("name", ["swiglu", "gelu_mlp", "lora", "narrow_mlp"])
def test_forward_stores_what_it_saves_once(name):
    forward, _ = plans(handgrad.layer(name, n=256), "bf16")
    writes = [write for stage in forward.phases["step"] for write in stage.writes if write.how == "store"]
    assert set(Counter(write.value for write in writes).values()) == {1}


class Gate(handgrad.Layer):
    def shapes(self, n):
        return {"w": (n, 128)}

    def predict(self, f, p, x):
        return f.sigmoid(x) @ p["w"]

    def forward(self, ops, p, x):
        return self.predict(ops, p, x), None

    def backward(self, ops, p, x, saved, dout):
        s = ops.sigmoid(x)
        return (dout @ p["w"].T) * s * (1 - s), {"w": s.T @ dout}


def test_tma_never_moves_an_operand_that_is_still_in_fp32():
    forward, _ = plans(handgrad.layer(Gate, n=1024), "fp32")
    assert any(isinstance(a, Prologue) for stage in forward.phases["step"] for a, _ in stage.matmuls.values())
    kernels = [kernel for kernel, _ in generate_plan(forward, BF16, CARDS[90])["step"]]
    assert {parameter.kind for kernel in kernels for parameter in kernel.parameters if parameter.window} == {"*bf16"}


@pytest.mark.parametrize("name", ["rms_norm", "layer_norm"])
@pytest.mark.parametrize("n", [96, 768, 8192])
def test_a_norm_reads_x_once_in_each_pass(name, n):
    for each in plans(handgrad.layer(name, n=n), "bf16"):
        assert sum(t.buffer.home == "x" for stage in each.phases["step"] for t in stage.reads()) == 1


def test_matmuls_that_are_only_added_are_never_stored():
    assert all(each.arena_bytes < 2**24 for each in plans(handgrad.layer("lora", n=4096), "bf16"))


def test_a_softmax_reads_its_scores_once_and_in_16_bits():
    (step,) = plans(handgrad.layer("linear_cross_entropy", n=256, classes=5001), "bf16", 4096)
    loads = [t for stage in step.phases["step"] for t in stage.loads.values() if t.shape == (4096, 5001)]
    assert [tensor.buffer.dtype for tensor in loads] == ["fp16"]
