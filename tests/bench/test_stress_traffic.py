"""The traffic that `stress` claims for a step, against what the planned kernels load and store."""

import math

import pytest

import handgrad
from handgrad.bench.stress.traffic import least_traffic
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.lowering import step_program
from handgrad.compiler.optimizers import Optimizer, with_update
from handgrad.model import ITEMSIZES, PRECISIONS
from handgrad.vram.footprint import Job
from handgrad.vram.xla_compiled import target_of

MOSTLY_WEIGHTS = handgrad.mlp([4096, 8192, 8192, 8192, 16]), 16
MOSTLY_ACTIVATIONS = handgrad.mlp([16, 8192, 16]), 65_536
ON_THE_CHIP = handgrad.mlp([16, 128, 128, 16]), 65_536
VARIANTS = [(handgrad.network(variant, n=4096), 16_384) for variant in range(1, 19)]


def planned_traffic(job):
    """Each kernel touches each of its tensors once. Before them, x is read as bytes and written as operands."""
    operand = job.precision.operand
    step = with_update(step_program(job.net, job.batch, job.precision), Optimizer(job.optimizer), operand)
    stages = plan(step, job.precision, target_of(job), split=False).phases["step"]
    tensors = [tensor for stage in stages for tensor in stage.tensors()]
    gathered = job.batch * job.net.n * (1 + ITEMSIZES[operand])
    return gathered + sum(math.prod(t.shape) * t.partials * ITEMSIZES[t.buffer.dtype] for t in tensors)


@pytest.mark.parametrize(("net", "batch"), [MOSTLY_WEIGHTS, MOSTLY_ACTIVATIONS, ON_THE_CHIP, *VARIANTS], ids=str)
def test_the_bound_is_never_above_what_the_kernels_move(net, batch):
    for precision, optimizer in (("bf16", "momentum"), ("tf32", "adam")):
        job = Job(net, batch, optimizer, PRECISIONS[precision], "triton")
        assert least_traffic(job, net.n, fuses_update=True) <= planned_traffic(job)


@pytest.mark.parametrize(("case", "share"), [(MOSTLY_WEIGHTS, 0.9), (MOSTLY_ACTIVATIONS, 0.25)], ids=str)
def test_the_bound_counts_what_makes_up_the_step(case, share):
    job = Job(*case, "momentum", PRECISIONS["bf16"], "triton")
    fused, apart = (least_traffic(job, job.net.n, is_fused) for is_fused in (True, False))
    assert fused >= share * planned_traffic(job)
    assert apart - fused == 8 * job.net.parameter_count
