"""Profiles of the real back ends, and the reading of traces."""

import operator

import jax
import pytest

from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell
from handgrad.bench.timing.measure import make_workload
from handgrad.bench.timing.profiles import job, kineto, xla
from handgrad.bench.timing.profiles.job import footprint, profile_of
from handgrad.bench.timing.profiles.operations import Matmul, operation, per_call, uses_tensor_cores
from handgrad.system.workers import Worker, job_environment
from support import as_param

BATCH, N, HIDDEN, OUT = 256, 192, 128, 48
FORWARD = [(BATCH, N, HIDDEN), (BATCH, HIDDEN, OUT)]
BACKWARD = [(BATCH, OUT, HIDDEN), (HIDDEN, BATCH, OUT), (N, BATCH, HIDDEN)]
RUNNERS = [Runner(name, "cpu", "fp32") for name in ("numpy", "torch", "jax-autodiff")]
RUNNERS += [Runner(name, "gpu", "fp16") for name in ("torch", "jax-autodiff")]


def cell_and_workload(runner):
    cell = Cell(f"{N}-{HIDDEN}-{OUT}", N, None, BATCH, **vars(runner), threads=1)
    return cell, make_workload(cell.net, cell.batch, cell.precision, "numpy")


@pytest.fixture
def call(runner):
    """A process can have only one profiler of the GPU, so JAX's gets a worker, as it does in the commands."""
    with Worker(job_environment(1)) as worker:
        yield worker.call if (runner.backend, runner.device) == ("jax-autodiff", "gpu") else operator.call


@pytest.mark.parametrize("runner", [*map(as_param, RUNNERS)])
def test_a_profile_has_each_matmul_at_its_shape(runner, call):
    cell, workload = cell_and_workload(runner)
    for phase, shapes in {"forward": FORWARD, "backward": BACKWARD, "step": FORWARD + BACKWARD}.items():
        operations = call(profile_of, cell, workload, phase).operations
        found = {tuple(sorted(each.matmul[:3])) for each in operations if each.matmul}  # XLA may swap the operands
        assert found == {tuple(sorted(shape)) for shape in shapes}, operations
        assert runner.device == "cpu" or any(each.tensor_cores for each in operations)
    assert runner.device == "gpu" or sum(each.launches for each in operations if each.matmul) == 5
    fields, size = call(footprint, cell, workload), 4 if runner.precision == "fp32" else 2
    assert 5 < fields["kernels"] < 60 and size * BATCH * HIDDEN <= fields["peak_bytes"] < 2**27


def test_the_copy_of_a_strided_operand_is_not_taken_for_a_matmul():
    torch = pytest.importorskip("torch")
    x, w = torch.ones(8, 12), torch.ones(6, 4)
    matmul, copy = kineto.launches(kineto.record(lambda: x[:, ::2] @ w, "cpu"), "cpu", "fp32")
    assert (matmul.matmul, copy.kind, copy.shape) == (Matmul(8, 6, 4), "copy", "[8 × 6]")


@pytest.mark.parametrize("runner", [as_param(Runner(name, "gpu", "fp16")) for name in ("triton", "wmma")])
@pytest.mark.parametrize(("network", "batch"), [(f"{N}-{HIDDEN}-{OUT}", BATCH), ("2048-2054-100", 1024)])
def test_our_own_kernels_are_seen_with_their_shapes(runner, network, batch):
    """`triton` has two of the five matmuls in one launch."""
    n, hidden, out = map(int, network.split("-"))
    cell = Cell(network, n, None, batch, **vars(runner), threads=1)
    profile = profile_of(cell, make_workload(cell.net, batch, cell.precision, "numpy"), "step")
    assert 2 <= profile.launches < 20 and any(each.tensor_cores for each in profile.operations)
    shapes = [shape for each in profile.operations if each.kind == "matmul" for shape in each.shape.split("; ")]
    sizes = [(batch, n, hidden), (batch, hidden, out), (batch, out, hidden), (hidden, batch, out), (n, batch, hidden)]
    assert sorted(shapes) == sorted(str(Matmul(*each)) for each in sizes)


def test_a_kernel_goes_to_the_operation_that_launched_it_and_overlaps_count_once():
    def event(category, name, start, length, number, **args):
        return {
            "cat": category,
            "name": name,
            "tid": 1,
            "ts": start,
            "dur": length,
            "args": {"External id": number, **args},
        }

    shapes = {"Input Dims": [[8, 4], [4, 2]], "Input Strides": [[1, 8], [2, 1]]}
    events = [
        event("cpu_op", "aten::matmul", 0, 10, 1, **shapes),
        event("cpu_op", "aten::mm", 1, 8, 2, **shapes),
        event("gpu_memset", "Memset (Device)", 20, 1000, 2),
        event("kernel", "sm90_xmma_gemm_bf16bf16_bf16f32_f32_tn_n", 2000, 3000, 2),
        event("kernel", "rowwise_kernel", 4000, 3000, 0),
    ]
    memset, matmul, ours = kineto.launches(events, "gpu", "bf16")
    assert (memset.kind, matmul.matmul, matmul.tensor_cores) == ("copy", Matmul(8, 4, 2, True, False), True)
    assert (ours.name, ours.kind, ours.ms) == ("rowwise_kernel", "other", 2)


GPU_HLO = """HloModule jit_step

%gemm_body (a: bf16[64,2,16], b: bf16[2,16,10]) -> f32[2,64,10] {
  %a = bf16[64,2,16]{2,1,0} parameter(0)
  %b = bf16[2,16,10]{2,1,0} parameter(1)
  ROOT %dot.1 = f32[2,64,10]{2,1,0} dot(%a, %b), lhs_batch_dims={1}, lhs_contracting_dims={2}, rhs_contracting_dims={1}
}

ENTRY %main (x: bf16[8,64], w: bf16[8,32]) -> f32[2,64,10] {
  %x = bf16[8,64]{1,0} parameter(0)
  %w = bf16[8,32]{1,0} parameter(1)
  %custom-call.1 = (bf16[64,32]{1,0}, s8[99]{0}) custom-call(%x, %w), custom_call_target="__cublas$gemm", CONFIG
  ROOT %gemm_fusion_dot.3 = f32[2,64,10]{2,1,0} fusion(%custom-call.1, %w), kind=kCustom, calls=%gemm_body
}
""".replace("CONFIG", 'backend_config={"lhs_contracting_dimensions":["0"],"rhs_contracting_dimensions":["0"]}')


def test_the_kernels_of_a_cuda_graph_get_their_instructions():
    """The names of the plane, the line, the kernels and the graph are as on an H100."""
    kernels = ("Memset 3", "nvjet_sm90_tst_128x128_64x6_2x1_v_bz_NNT", "gemm_fusion_dot_3")
    stats = 'stats { metadata_id: 1 str_value: "command_buffer_11" }'
    events = (
        f"events {{ metadata_id: {k % 3 + 1} offset_ps: {k}000 duration_ps: 1000000000 {stats} }}" for k in range(6)
    )
    names = (f'event_metadata {{ key: {k} value {{ id: {k} name: "{name}" }} }}' for k, name in enumerate(kernels, 1))
    trace = jax.profiler.ProfileData.from_text_proto(
        f'planes {{ name: "/device:GPU:0" lines {{ name: "Stream #14(Compute,Memset)" {" ".join(events)} }} '
        f'{" ".join(names)} stat_metadata {{ key: 1 value {{ id: 1 name: "hlo_op" }} }} }}'
    )
    memset, library, fused = xla.launches(trace, xla.Module(GPU_HLO), "gpu", "bf16", calls=2)[3:]
    assert (memset.kind, memset.ms, library.name) == ("copy", 1, "custom-call.1")
    assert (library.matmul, fused.matmul) == (Matmul(64, 8, 32, True, False), Matmul(64, 32, 10))
    assert library.tensor_cores and fused.tensor_cores


def test_tensor_cores_are_told_from_a_kernels_name():
    names = {
        "sm80_xmma_gemm_f32f32_f32f32_f32_nn_n_tilesize128x64x8_stage3_warpsize2x2x1_ffma_aligna4": False,
        "cutlass_80_simt_sgemm_256x128_8x4_nn_align1": False,
        "cutlass_75_tensorop_bf16_s1688gemm_bf16_128x128_nn_align1": True,
        "gemm_fusion_dot_1": True,
        "matmul_chain_kernel": True,
        "a_gemm_of_no_known_family": None,
    }
    assert {name: uses_tensor_cores(name, "bf16") for name in names} == names
    assert uses_tensor_cores("matmul_kernel", "fp32") is False


def test_one_slow_call_does_not_move_an_operations_time():
    (found,) = per_call([operation("add", ms) for ms in (1, 2, 90, 2, 1, 2)], calls=3)
    assert (found.ms, found.launches) == (3, 2)


def test_one_interruption_does_not_become_idle_time(monkeypatch):
    seconds = iter([0.001, 0.030, 0.009, 0.009])
    monkeypatch.setattr(job, "time_calls", lambda *_: next(seconds))
    assert job._Calls(int, id, 9).profile([], None).ms == pytest.approx(1)
