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
    return [plan(each.with_sizes({"batch": rows}), BF16, TritonTarget(CARDS[90], "bf16"), False) for each in programs]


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


def test_tma_never_moves_an_input_in_fp32():
    """Its tensor maps describe 16-bit values."""
    forward, _ = both = plans(handgrad.layer(Gate, n=1024), "fp32")
    assert any(isinstance(a, Prologue) for stage in forward.phases["step"] for a, _ in stage.matmuls.values())
    kernels = [kernel for each in both for kernel, _ in generate_plan(each, BF16, CARDS[90])["step"]]
    assert {parameter.kind for kernel in kernels for parameter in kernel.parameters if parameter.window} == {"*bf16"}
