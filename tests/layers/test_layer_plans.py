from collections import Counter

import pytest

import handgrad
from gpu_builds import CARDS
from handgrad.backends.triton import TritonTarget
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.in_place import in_place
from handgrad.compiler.gpu.outputs import with_outputs_apart
from handgrad.compiler.gpu.plan import Prologue
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.layer_programs import SAVED, layer_programs
from handgrad.model import PRECISIONS

BF16, TARGET = PRECISIONS["bf16"], TritonTarget(CARDS[90], "bf16")


def plans(layer, dtype, rows=65536):
    programs = layer_programs(layer, BF16, dict.fromkeys(["x", *layer.shapes], dtype), TARGET)
    return [plan(each.with_sizes({"batch": rows}), BF16, TARGET, False) for each in programs if each]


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


@pytest.mark.parametrize(("name", "n"), [("swiglu", 256), ("swiglu", 1024), ("gelu_mlp", 96), ("gelu_mlp", 768)])
def test_backward_works_in_the_memory_of_what_was_saved(name, n):
    _, backward = plans(handgrad.layer(name, n=n, hidden=4 * n), "bf16")
    backward = with_outputs_apart(in_place(backward, [each for each in backward.inputs if each.startswith(SAVED)]))
    assert backward.arena_bytes < 2 * 65536 * n  # a quarter of one hidden matrix


class Recomputing(handgrad.Layer):
    def shapes(self, n):
        return {"u": (n, 2 * n), "v": (2 * n, n)}

    def predict(self, f, p, x):
        return f.tanh(x @ p["u"]) @ p["v"]

    def forward(self, ops, p, x):
        return ops.tanh(z := x @ p["u"]) @ p["v"], z

    def backward(self, ops, p, x, z, dout):
        dv = ops.tanh(z).T @ dout
        dz = dout @ p["v"].T * (1 - ops.tanh(z) ** 2)
        return dz @ p["u"].T, {"u": x.T @ dz, "v": dv}


def test_an_activation_is_recomputed_in_the_epilogue_that_loads_its_input():
    _, backward = plans(handgrad.layer(Recomputing, n=1024), "bf16")
    assert [stage.kind for stage in backward.phases["step"] if stage.shape == (65536, 2048)] == ["matmul"]


def test_matmuls_that_are_only_added_are_never_stored():
    assert all(each.arena_bytes < 2**24 for each in plans(handgrad.layer("lora", n=4096), "bf16"))


def test_a_softmax_reads_its_scores_once_and_in_16_bits():
    (step,) = plans(handgrad.layer("linear_cross_entropy", n=256, classes=5001), "bf16", 4096)
    loads = [t for stage in step.phases["step"] for t in stage.loads.values() if t.shape == (4096, 5001)]
    assert [tensor.buffer.dtype for tensor in loads] == ["fp16"]
