"""The closed form and the bounds, against what XLA assigned for an H100 and against what a GPU showed."""

import json
import statistics
import subprocess
import sys

import jax
import numpy as np
import pytest

import handgrad
from handgrad.backends.baselines.jax_autodiff import JaxAutodiffBackend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.cublas import CublasBackend, CublasTarget
from handgrad.backends.inside_jax import for_xla, passes, training_pass
from handgrad.backends.jax import JaxBackend
from handgrad.bench.estimate.models import Request
from handgrad.model.networks import parse_network
from handgrad.model.precision import PRECISIONS
from handgrad.report.memory_summary import summary
from handgrad.vram import xla_absent
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, Job
from handgrad.vram.loop import Loop
from handgrad.vram.plan import MemoryPlan, fuses_update
from handgrad.vram.run import Run
from handgrad.vram.xla_compiled import script_call
from handgrad.vram.xla_step import fused_footprint, is_bounded, piece_footprint, scoring_footprint, step_footprint
from project import ROOT, TESTS
from support import NAMES, build

MIB = 2**20
RECORDS = ROOT / "experiments/memory"
BUDGETS = RECORDS / "budgets.jsonl", TESTS / "samples/budgets_on_gpu.jsonl"  # two runs of time_budgets.py
# From `experiments/scripts/compile_for_gpu.py draw 2028 237`, and then `draw 2029 80 jax`, under JAX 0.11.2.
# The last five are hard cases from other draws. Compile all again when a program or a plan changes.
SAMPLE = [json.loads(line) for line in (TESTS / "samples/xla_h100.jsonl").read_text().splitlines()]


def predicted(job, program, figure="tensor_bytes"):
    if program in ("step", "steps") and fuses_update(job.backend, job.precision, 1, MemoryPlan()):
        return getattr(fused_footprint(job, 8 if program == "steps" else 1), figure)
    if program in ("step", "steps"):
        return getattr(step_footprint(job), figure)
    return getattr((piece_footprint if program == "piece" else scoring_footprint)(job, job.batch), figure)


def pool_is_enough(job, program, compiled):
    """Whether the predicted pool holds what XLA really assigned, with room for gaps."""
    whole = Run(job, DataSize.of(job.net)).footprint(MemoryPlan())
    tensors = whole.tensor_bytes - predicted(job, program) + compiled
    return whole.reserved_bytes > 1.02 * tensors + 32 * MIB


def job_of(case):
    net, precision = parse_network(**case["network"]), PRECISIONS[case["precision"]]
    return Job(net, case["batch"], case["optimizer"], precision, case["backend"])


def compared(backends, scores=False, figure="tensor_bytes"):
    """Each case of the sample with its prediction."""
    for case in SAMPLE:
        if case["backend"] in backends and (case["program"] == "score") == scores:
            yield case, predicted(job_of(case), case["program"], figure)


def test_a_recorded_program_is_predicted_to_a_few_kilobytes():
    excess = [prediction - case["bytes"] for case, prediction in compared(("triton", "wmma"))]
    assert max(map(abs, excess)) <= 8192


@pytest.mark.parametrize(
    ("sizes", "batch", "precision", "backend", "compiled"),
    [
        ("521-199-23565-9841-9", 3019, "fp32", "jax-autodiff", 2_608_132_608),
        ("544-3845-6963-56-1020-1", 969, "bf16", "jax", 338_754_816),
        ("64-4336-10", 3380, "bf16", "jax", 148_694_272),
        ("383-512-64-4096-9425-10", 2, "bf16", "jax", 424_079_104),  # XLA keeps the less likely of two tied orders
    ],
)
def test_the_pool_holds_jobs_that_xla_orders_badly(sizes, batch, precision, backend, compiled):
    job = Job(parse_network(sizes), batch, "sgd", PRECISIONS[precision], backend)
    assert pool_is_enough(job, "step", compiled)


def test_what_xla_fuses_never_passes_the_bound():
    pairs = list(compared(["jax", "jax-autodiff"], figure="reserved_bytes"))
    assert {is_bounded(job_of(case)) for case, _ in pairs} == {True, False}
    assert [case for case, prediction in pairs if prediction < case["bytes"] - 8192] == []
    assert [case for case, _ in pairs if not pool_is_enough(job_of(case), case["program"], case["bytes"])] == []


def test_the_closed_form_is_close_for_most_perceptrons():
    errors = [abs(ours / case["bytes"] - 1) for case, ours in compared(["jax"]) if not is_bounded(job_of(case))]
    assert statistics.median(errors) < 0.002 and sum(error <= 0.02 for error in errors) >= 0.8 * len(errors) > 50
    assert max(case["bytes"] - ours for case, ours in compared(["jax"])) < 32 * MIB


def test_a_bound_is_labelled_and_a_closed_form_is_not(monkeypatch):
    monkeypatch.setattr(xla_absent, "has_plugin", lambda: False)
    bounded, closed = handgrad.memory("7"), handgrad.memory("mnist")
    assert (bounded.method, closed.method, closed.why_bound) == ("upper bound", "closed form", None)
    assert "needs at most" in summary(bounded)[0].text and "handgrad[xla]" in str(summary(bounded))


@pytest.mark.exhaustive
@pytest.mark.skipif(not xla_absent.has_plugin(), reason="needs JAX's CUDA plug-in")
def test_the_compiler_replaces_a_bound_on_the_tensors_and_leaves_the_pool(monkeypatch):
    compiled = handgrad.memory("7", batch=65_536)
    monkeypatch.setattr(xla_absent, "has_plugin", lambda: False)
    bounded = handgrad.memory("7", batch=65_536)
    assert compiled.method == "XLA's compiler" and min(compiled.breakdown.values()) >= 0
    assert compiled.tensor_bytes < bounded.tensor_bytes and compiled.total_bytes == bounded.total_bytes


def measured_jobs(path):
    """Each record's back end, today's prediction, and what the GPU showed."""
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(records) >= 58
    for record in records:
        loop, backend = Loop(record["batch"], record["optimizer"], PRECISIONS[record["precision"]]), record["backend"]
        yield backend, Request(record["net"], record["batch"], backend).open().footprint(loop), record["measured"]


@pytest.mark.exhaustive
def test_the_random_jobs_that_a_gpu_ran_are_predicted():
    for backend, whole, measured in measured_jobs(TESTS / "samples/perceptrons_on_gpu.jsonl"):
        assert whole.tensor_bytes == pytest.approx(measured["tensor_bytes"], rel=0.01 if backend == "torch" else 0.03)
        assert measured["tensor_bytes"] <= whole.reserved_bytes and measured["total_bytes"] <= whole.total_bytes
        assert 0 <= whole.context - (measured["total_bytes"] - measured["reserved_bytes"]) < 0.05 * whole.total_bytes


@pytest.mark.exhaustive
def test_the_predicted_total_holds_the_measured_jobs_of_every_back_end():
    for backend, whole, measured in measured_jobs(RECORDS / "accuracy.jsonl"):
        assert measured["tensor_bytes"] <= whole.reserved_bytes
        assert measured["total_bytes"] <= whole.total_bytes < 1.03 * measured["total_bytes"]
        assert backend != "torch" or whole.reserved_bytes == measured["reserved_bytes"]


def under_plans(*files):
    """The predicted footprint and the measured peak of each run in the files."""
    records = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert records
    for record in records:
        net, precision = parse_network(record["network"]), PRECISIONS[record["precision"]]
        run = Run(Job(net, record["batch"], "adam", precision, record["backend"]), DataSize.of(net, record["rows"]))
        yield run.footprint(MemoryPlan(**record["plan"])), record["peak_tensor_bytes"]


def test_every_peak_that_an_h100_showed_under_a_plan_fits_the_pool():
    for whole, peak in under_plans(*BUDGETS, RECORDS / "tenfold.jsonl"):
        assert peak < whole.reserved_bytes


def test_the_peaks_of_one_job_are_predicted_under_each_of_its_plans():
    for whole, peak in under_plans(TESTS / "samples/budgets_on_gpu.jsonl"):
        assert whole.tensor_bytes == pytest.approx(peak, rel=0.02)


def test_the_highest_peak_of_two_runs_is_predicted_under_each_plan():
    """With offload, a peak depends on how many blocks happen to be on their way. The prediction is of the highest."""
    runs = list(under_plans(*BUDGETS))
    for whole in {whole for whole, _ in runs}:
        assert whole.tensor_bytes == pytest.approx(max(peak for same, peak in runs if same == whole), rel=0.02)


def test_scoring_is_bounded():
    pairs = list(compared(("triton", "wmma", "jax", "jax-autodiff"), scores=True))
    assert [case for case, prediction in pairs if prediction < case["bytes"]] == []
    assert statistics.median(prediction / case["bytes"] for case, prediction in pairs) < 1.1


@pytest.mark.parametrize("name", NAMES)
def test_every_network_needs_its_state_and_more_for_more_rows(name):
    net = build(name)
    for backend in ("triton", "cublas", "jax", "jax-autodiff"):
        few, many = (step_footprint(Job(net, rows, "adam", PRECISIONS["bf16"], backend)) for rows in (1, 10**6))
        assert few.optimizer >= 8 * net.parameter_count and few.weights >= 4 * net.parameter_count
        assert many.batch + many.activations >= 2 * net.n * 10**6
        assert min(*vars(few).values(), *vars(many).values()) >= 0


@pytest.mark.parametrize("backend", ["triton", "jax"])
def test_wide_layers_on_few_rows_are_told_as_gradients(backend):
    net = handgrad.mlp([8192, 8192, 10])
    footprint = step_footprint(Job(net, 16, "sgd", PRECISIONS["fp32"], backend))
    assert footprint.gradients == pytest.approx(4 * net.parameter_count, rel=0.01)
    assert footprint.activations < 2 * MIB


def test_a_piece_needs_room_for_its_gradients_only_if_devices_share_it():
    net = handgrad.mlp([8192, 8192, 10])
    job = Job(net, 64, "sgd", PRECISIONS["fp32"], "jax")
    alone, shared = (Run(job, DataSize.of(net), count).footprint(MemoryPlan(micro_batch=16)) for count in (1, 2))
    assert alone.gradients == pytest.approx(4 * net.parameter_count, rel=0.01)
    assert shared.gradients == pytest.approx(8 * net.parameter_count, rel=0.01)


def test_no_framework_is_imported():
    code = """
import sys, handgrad
from handgrad.model.precision import PRECISIONS
from handgrad.vram.footprint import Job
from handgrad.vram.xla_step import step_footprint
for backend in ("triton", "wmma", "cublas", "jax", "jax-autodiff"):
    step_footprint(Job(handgrad.mlp([784, 256, 10]), 256, "adam", PRECISIONS["bf16"], backend))
print(*{"jax", "torch", "triton"} & set(sys.modules))
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize("backend", [JaxBackend, JaxAutodiffBackend])
@pytest.mark.parametrize("name", ["mlp", "10", "18"])
def test_the_barriers_of_training_on_a_card_leave_the_gradients_alone(name, backend, unoptimized_xla):
    net = build(name)
    engine, arguments = backend(net, PRECISIONS["fp32"], "cpu"), (net.init(), *net.sample(9), None)
    engine.device = "gpu"
    assert "optimization_barrier" in str(jax.make_jaxpr(training_pass(engine))(*arguments))
    ours, plain = (jax.jit(function)(*arguments) for function in (training_pass(engine), passes(engine)[1]))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-7), ours, plain)


def test_cublas_has_its_workspace_in_the_arena():
    job = Job(handgrad.mlp([700, 900, 1100, 10]), 600, "adam", PRECISIONS["bf16"], "cublas")
    engine = CublasBackend.__new__(CublasBackend)
    CompiledBackend.__init__(engine, job.net, job.precision, "gpu")
    engine.target, engine._workspace_bytes = CublasTarget(H100), 32 * MIB
    call = script_call(job)
    planned = engine.taking(
        for_xla(engine.plan(job.batch, split=False)), dict.fromkeys(job.net.shapes, "fp32") | {"y": "i32"}
    )
    assert call.activations + call.workspace == planned.arena_bytes


def test_the_largest_batch_is_not_hidden_by_the_padding_of_those_below_it():
    def needs(batch):
        return handgrad.memory("784-256-10", batch=batch, precision="bf16").plain_bytes

    largest = handgrad.memory("784-256-10", precision="bf16", vram="8GB").largest_batch
    assert needs(largest) <= 8 * 2**30 < needs(largest // 8 * 8 + 8)
