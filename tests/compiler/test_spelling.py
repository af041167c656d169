"""A plan's launches and scratch memory do not depend on how the derivation is spelt."""

import ast

import pytest

import handgrad
from handgrad.backends.cuda import CudaTarget
from handgrad.backends.triton import TritonTarget
from handgrad.bench.check.schedule import Runner
from handgrad.bench.suite.entries import SHAPES
from handgrad.compiler.codegen.cuda.launches import grouped
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.lowering import step_program
from handgrad.model.networks import VARIANTS
from handgrad.model.precision import PRECISIONS
from handgrad_native.blocks import Limits
from own_support import own
from support import assert_agrees

BF16, H100 = PRECISIONS["bf16"], Limits(90, 132, 232_448)
BY_HAND = """
def by_hand(ops, a, b):
    inner, columns = (size if isinstance(size, int) else "batch" for size in b.shape)
    if inner == 1:
        return a * b
    if columns == 1:
        return ops.column_sum(a.T * b).T if inner == "batch" else ops.row_sum(a * b.T)
    return a @ b
"""


def costs(variant):
    """At each shape of the benchmark: the launches and the bytes of scratch, in Triton and in CUDA."""
    found = []
    for batch, n in SHAPES["gpu"].values():
        program = step_program(handgrad.network(variant, n), batch, BF16)
        triton, cuda = (plan(program, BF16, target, False) for target in (TritonTarget(H100, "bf16"), CudaTarget(H100)))
        launches = generate_plan(triton, BF16, H100)["step"], grouped(cuda.phases["step"])
        found.append((*map(len, launches), triton.arena_bytes, cuda.arena_bytes))
    return found


class WithoutThinMatmuls(ast.NodeTransformer):
    def visit_FunctionDef(self, node):
        return self.generic_visit(node) if node.name in ("forward", "backward") else node

    def visit_BinOp(self, node):
        node = self.generic_visit(node)
        if not isinstance(node.op, ast.MatMult):
            return node
        return ast.Call(ast.Name("by_hand"), [ast.Name("ops"), node.left, node.right], [])


@pytest.mark.parametrize("variant", sorted(VARIANTS.keys() - {1, 4}))  # those two have no head of one output
def test_a_head_spelt_with_a_matmul_plans_as_one_spelt_with_sums(variant, tmp_path):
    tree = WithoutThinMatmuls().visit(ast.parse(VARIANTS[variant].read_text("utf-8")))
    (path := tmp_path / "sums.py").write_text(ast.unparse(tree) + BY_HAND, "utf-8")
    matmuls = [
        [v.op for v in handgrad.network(net).traced.derivation.values].count("matmul") for net in (path, variant)
    ]
    assert matmuls[0] < matmuls[1] and costs(path) == costs(variant)


def test_variant_15_takes_two_or_three_launches():
    assert [launches for launches, *_ in costs(15)] == [2, 3, 3]


@pytest.mark.parametrize(("variant", "w"), [(10, "w2"), (13, "w2"), (17, "w3")])
def test_a_head_on_joined_branches_never_stores_the_join(variant, w, tmp_path):
    text, dh = VARIANTS[variant].read_text("utf-8"), f'(dout @ p["{w}"].T)'
    for old, new in {
        "h @ u + k @ v": f'ops.join(h, k) @ p["{w}"]',
        "ops.join(h.T @ dout, k.T @ dout, axis=0)": "ops.join(h, k).T @ dout",
        "dout @ u.T": f"{dh}[:, : h.shape[1]]",
        "dout @ v.T": f"{dh}[:, h.shape[1] :]",
    }.items():
        assert old in text
        text = text.replace(old, new)
    (path := tmp_path / "joined.py").write_text(text, "utf-8")
    assert costs(path) == costs(variant)
    assert_agrees(handgrad.network(path, 64), 37, Runner("triton", "cpu", "fp32"), "torch")


def test_matmuls_that_share_an_operand_are_one_kernel():
    stages = plan(step_program(own("gated", 1024), 256, BF16), BF16, TritonTarget(H100, "bf16"), False).phases["step"]
    assert [len(stage.matmuls) for stage in stages if stage.matmuls] == [2, 2]


def test_a_power_of_one_half_is_a_root():
    ops = {value.op for value in step_program(own("layer_norm"), 8, BF16).values}
    assert "rsqrt" in ops and "log" not in ops
