"""The model of XLA's memory, against what its compiler assigned for an H100 and against the arrays that JAX holds."""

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
from handgrad.backends.inside_jax import passes, training_pass
from handgrad.backends.jax import JaxBackend
from handgrad.model.networks import parse_network
from handgrad.model.precision import PRECISIONS
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, Job
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import Run
from handgrad.vram.verdicts import Question
from handgrad.vram.xla_compiled import script_call
from handgrad.vram.xla_step import piece_footprint, scoring_footprint, step_footprint
from project import ROOT, TESTS
from support import NAMES, build

MIB = 2**20
RECORDS = ROOT / "experiments/memory"
# From `experiments/scripts/compile_for_gpu.py draw 2028 480` under JAX 0.11.2.
# Draw it again when a program or a plan changes.
SAMPLE = [json.loads(line) for line in (TESTS / "samples/xla_h100.jsonl").read_text().splitlines()]


def predicted(job, program, figure="tensor_bytes"):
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


@pytest.mark.parametrize("backend", ["jax", "jax-autodiff"])
def test_what_xla_fuses_always_fits_the_pool_and_is_mostly_predicted_closely(backend):
    pairs, with_doubt = list(compared([backend])), compared([backend], figure="reserved_bytes")
    assert {"-" in case["network"]["text"] for case, _ in pairs} == {True, False}, "perceptrons and variants"
    assert [case for case, prediction in with_doubt if prediction < 0.95 * case["bytes"] - MIB] == []
    assert [case for case, _ in pairs if not pool_is_enough(job_of(case), case["program"], case["bytes"])] == []
    assert statistics.median(abs(prediction / case["bytes"] - 1) for case, prediction in pairs) < 0.001


@pytest.mark.parametrize(
    ("sizes", "batch", "precision", "backend", "compiled"),
    [
        ("2173-1", 3455, "fp32", "jax", 30_109_440),  # the terms of the weight's gradient are fused into their sum
        ("58-3128-1", 35_238, "fp32", "jax", 561_844_736),  # padded sums share no kernel
        ("1035-1", 2280, "bf16", "jax", 4_762_112),
        ("64-2619-1", 3827, "fp32", "jax-autodiff", 81_884_416),
        ("1346-1", 592, "fp32", "jax-autodiff", 6_404_096),  # columns in pairs make too few blocks, so they are stored
        ("1748-1", 295, "bf16", "jax-autodiff", 2_095_104),
    ],
)
def test_a_layer_with_one_output_stores_its_terms_where_xla_does(sizes, batch, precision, backend, compiled):
    job = Job(parse_network(sizes), batch, "sgd", PRECISIONS[precision], backend)
    assert predicted(job, "step") == pytest.approx(compiled, rel=0.01)


@pytest.mark.parametrize(
    ("sizes", "batch", "precision", "backend", "compiled"),
    [
        ("521-199-23565-9841-9", 3019, "fp32", "jax-autodiff", 2_608_132_608),
        ("544-3845-6963-56-1020-1", 969, "bf16", "jax", 338_754_816),
        ("64-4336-10", 3380, "bf16", "jax", 148_694_272),
        ("383-512-64-4096-9425-10", 2, "bf16", "jax", 424_079_104),  # XLA keeps the less likely of two tied orders
    ],
)
def test_the_pool_holds_the_jobs_that_the_model_misses_most(sizes, batch, precision, backend, compiled):
    job = Job(parse_network(sizes), batch, "sgd", PRECISIONS[precision], backend)
    assert pool_is_enough(job, "step", compiled)


@pytest.mark.parametrize(
    ("sizes", "batch", "optimizer", "precision", "backend", "program", "compiled"),
    [
        ("177-4096-128-16384-1024-10", 512, "adam", "tf32", "jax-autodiff", "piece", 478_745_344),
        ("8192-64-64-83-62-1", 8192, "adam", "bf16", "jax", "step", 188_955_392),
        ("368-64-128-8192-4096", 15_627, "adamw", "bf16", "triton", "steps", 1_282_451_456),
    ],
)
def test_a_perceptron_with_dropout_is_bounded(sizes, batch, optimizer, precision, backend, program, compiled):
    """Compiled for an H100 under JAX 0.10.2."""
    job = Job(parse_network(sizes, dropout=0.2), batch, optimizer, PRECISIONS[precision], backend)
    assert compiled - MIB < predicted(job, program) < 1.05 * compiled


def test_a_last_batch_that_needs_no_padding_fits_the_pool():
    whole, last = (Job(parse_network("58-3128-1"), rows, "sgd", PRECISIONS["fp32"], "jax") for rows in (35_238, 187**2))
    assert predicted(whole, "step") < predicted(last, "step") <= predicted(whole, "step", "reserved_bytes")


def test_the_random_jobs_that_a_gpu_ran_are_predicted():
    lines = (RECORDS / "accuracy.jsonl").read_text().splitlines()
    assert len(lines) >= 138
    for record in map(json.loads, lines):
        net, backend, measured = parse_network(record["net"]), record["backend"], record["measured"]
        job = Job(net, record["batch"], record["optimizer"], PRECISIONS[record["precision"]], backend)
        whole = Question(job, DataSize.of(net)).footprint()
        error = whole.tensor_bytes / measured["tensor_bytes"] - 1
        assert abs(error) <= 0.03
        assert measured["tensor_bytes"] <= whole.reserved_bytes and measured["total_bytes"] <= whole.total_bytes
        assert 0 <= whole.context - (measured["total_bytes"] - measured["reserved_bytes"]) < 0.05 * whole.total_bytes


def under_plans(name):
    """The predicted footprint and the measured peak of each run in a file."""
    records = list(map(json.loads, (RECORDS / name).read_text().splitlines()))
    assert records
    for record in records:
        net, precision = parse_network(record["network"]), PRECISIONS[record["precision"]]
        run = Run(Job(net, record["batch"], "adam", precision, record["backend"]), DataSize.of(net, record["rows"]))
        yield run.footprint(MemoryPlan(**record["plan"])), record["peak_tensor_bytes"]


def test_every_peak_that_an_h100_showed_under_a_plan_fits_the_pool():
    for whole, peak in (*under_plans("budgets.jsonl"), *under_plans("tenfold.jsonl")):
        assert peak < whole.reserved_bytes


def test_the_peaks_of_one_job_are_predicted_under_each_of_its_plans():
    for whole, peak in under_plans("budgets.jsonl"):
        assert whole.tensor_bytes == pytest.approx(peak, rel=0.02)


def test_scoring_is_bounded():
    pairs = list(compared(("triton", "wmma", "jax", "jax-autodiff"), scores=True))
    assert [case for case, prediction in pairs if prediction < case["bytes"]] == []
    assert statistics.median(prediction / case["bytes"] for case, prediction in pairs) < 1.01


@pytest.mark.parametrize("name", NAMES)
def test_every_network_needs_its_state_and_more_for_more_rows(name):
    net = build(name)
    for backend in ("triton", "cublas", "jax", "jax-autodiff"):
        few, many = (step_footprint(Job(net, rows, "adam", PRECISIONS["bf16"], backend)) for rows in (1, 10**6))
        assert few.optimizer >= 8 * net.parameter_count and few.weights >= 4 * net.parameter_count
        assert many.batch + many.activations >= 2 * net.n * 10**6
        assert min(*vars(few).values(), *vars(many).values()) >= 0


@pytest.mark.parametrize("backend", ["triton", "jax", "jax-autodiff"])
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
    assert call.activations + call.workspace == engine.plan(job.batch, split=False).arena_bytes
