"""Properties of the stages that the planner cuts, at sizes too large to run here."""

import itertools
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import handgrad
from handgrad.backends.cublas import CublasTarget
from handgrad.backends.cuda import CudaTarget
from handgrad.backends.triton import TritonTarget
from handgrad.compiler.codegen.cuda.launches import generate_kernel, grouped
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.plan import Slots
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.lowering import step_program
from handgrad.model.precision import PRECISIONS
from handgrad_native.blocks import Limits
from support import NAMES, build

BF16 = PRECISIONS["bf16"]
H100 = Limits(90, 132, 232_448)
TRITON = TritonTarget(H100, "bf16")


def stages_of(net, batch, target, split=False):
    return list(itertools.chain(*plan(step_program(net, batch, BF16), BF16, target, split).phases.values()))


@settings(max_examples=200)
@given(
    st.sampled_from(NAMES),
    st.integers(1, 70_000),
    st.integers(32, 3000),
    st.integers(1, 40),
    st.sampled_from([TRITON, CudaTarget(H100), CublasTarget(H100)]),
    st.booleans(),
)
def test_stages_read_only_what_is_finished_and_still_there(name, batch, group, m, target, split):
    stages = stages_of(build(name, group * m, m), batch, target, split)
    writes = [(stage.level, write.tensor.buffer) for stage in stages for write in stage.writes]
    for stage in stages:
        for tensor in stage.reads():
            if (buffer := tensor.buffer).home not in ("arena", "results"):
                continue
            levels = [level for level, written in writes if written is buffer]
            assert levels and max(levels) < stage.level
            for level, other in writes:
                is_kept = other.name[0] in "dl" and level <= stage.level  # a gradient, or the loss
                if (
                    other is not buffer
                    and other.home == buffer.home
                    and (is_kept or min(levels) <= level <= stage.level)
                ):
                    assert other.offset + other.nbytes <= buffer.offset or buffer.offset + buffer.nbytes <= other.offset


@pytest.mark.parametrize("name", ["6", "8", "14", "18"])
@pytest.mark.parametrize(("batch", "n"), [(65536, 1024), (8192, 8192), (777, 3200)])
def test_thin_variants_read_x_once_in_triton(name, batch, n):
    stages = stages_of(build(name, n, 32), batch, TRITON)
    assert sum(tensor.buffer.home == "x" for stage in stages for tensor in stage.tensors()) == 1


@pytest.mark.parametrize("name", ["10", "12", "17"])
def test_dz_is_summed_where_it_is_made(name):
    stages = stages_of(build(name, 8192), 8192, TRITON)
    assert sum(stage.kind == "rowwise" and stage.shape == (8192, 512) for stage in stages) == 1


def test_many_parts_are_added_up_once():
    """Adding them up in every tile of a wide stage takes Triton half a minute to compile."""
    for stage in stages_of(build("7", 32768), 8192, TRITON):
        assert min(stage.shape) == 1 or all(tensor.partials <= 16 for tensor in stage.reads())


def test_the_saved_activations_borrow_the_gradients_memory():
    """h and dz are 16 MiB each, and only dz is needed once dw1 is being written."""
    assert plan(step_program(build("9", 8192), 8192, BF16), BF16, TRITON, False).arena_bytes < 19 * 2**20


@pytest.mark.parametrize(("sizes", "reads"), [([10000, 30000, 10], 1), ([9984, 30000, 10], 2), ([10000, 3000, 10], 2)])
def test_x_is_copied_once_if_its_rows_straddle_lines_and_are_used_often(sizes, reads):
    stages = stages_of(handgrad.mlp(sizes), 4096, TRITON)
    assert sum(tensor.buffer.home == "x" for stage in stages for tensor in stage.reads()) == reads


class TwoSources(handgrad.Network):
    """Its two matmuls are of one level, and have different widths, so they are not paired."""

    def shapes(self, n):
        return {"u": (n, 128), "v": (n, 64)}

    def predict(self, f, p, x):
        return f.row_sum(f.tanh(x @ p["u"])) + f.row_sum(f.tanh(x @ p["v"]))

    def forward(self, ops, p, x, y):
        saved = {name: ops.tanh(x @ w) for name, w in p.items()}
        error = ops.row_sum(saved["u"]) + ops.row_sum(saved["v"]) - y
        return error**2, (saved, error)

    def backward(self, ops, p, x, saved, dloss):
        return {name: x.T @ (2 * dloss * saved[1] * (1 - h**2)) for name, h in saved[0].items()}


def test_two_matmuls_whose_blocks_walk_share_no_launch():
    net = handgrad.network(TwoSources, 1024)
    launches = generate_plan(plan(step_program(net, 65536, BF16), BF16, TRITON, False), BF16, H100)["step"]
    sizes = re.compile(r" matmul\(.*?BLOCK_M=(\d+).*?ROWS_PER_CTA=(\d+)", re.DOTALL)
    persistent = [sum(tile != rows for tile, rows in sizes.findall(kernel.source)) for kernel, _ in launches]
    assert max(persistent) == 1 and sum(persistent) >= 2


def test_a_deep_perceptron_keeps_each_launch_within_4_kib_of_arguments():
    planned = plan(step_program(handgrad.mlp([64] * 30 + [10]), 8192, BF16), BF16, CudaTarget(H100), False)
    assert (
        300 < max(len(generate_kernel(g, Slots(planned), H100).words) for g in grouped(planned.phases["step"])) <= 512
    )
