"""`handgrad memory`, and the planner behind it and behind `train --vram`."""

import json
import os
from dataclasses import replace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import handgrad
from handgrad.backends.cuda import CudaTarget
from handgrad.backends.triton import TritonTarget
from handgrad.bench.estimate.measuring import take_steps
from handgrad.compiler.gpu.planner import plan as plan_kernels
from handgrad.compiler.offload.passes import step_passes
from handgrad.compiler.offload.windows import Factor, matmul_program
from handgrad.model.precision import PRECISIONS
from handgrad.report import memory_summary
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.training import budget, trainer
from handgrad.training.display import Display
from handgrad.training.problem import pose
from handgrad.training.settings import settled
from handgrad.vram import block_step, choosing
from handgrad.vram.amounts import GIB, amount
from handgrad.vram.choosing import Wishes, choose
from handgrad.vram.context import context_bytes
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, Job
from handgrad.vram.plan import KINDS, UNCUT, MemoryPlan
from handgrad.vram.run import Run
from handgrad.vram.xla_step import scoring_footprint
from support import NAMES, build, cli_in_process, python

WIDE = handgrad.mlp([10_000, 30_000, 10])


def run_of(net=WIDE, batch=65_536, precision="bf16", backend="triton", optimizer="adam", samples=500_000):
    return Run(Job(net, batch, optimizer, PRECISIONS[precision], backend), DataSize.of(net, samples))


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        ("4GB", 4 * GIB),
        ("4GiB", 4 * GIB),
        (" 3.5 gb", 7 * GIB // 2),
        ("512MiB", 2**29),
        ("2G", 2 * GIB),
        (2**31, 2**31),
    ],
)
def test_sizes_are_read_as_on_a_box(text, nbytes):
    assert amount("vram", text) == nbytes


@pytest.mark.parametrize("text", ["4", 4, 4.0, True, "", "-1GB", "0GB", "4,5GB", "1e3MB", "nanGB", "4GB more", "٤GB"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(handgrad.HandgradError, match="such as 4GB"):
        handgrad.memory("7", vram=text)


@pytest.mark.parametrize("backend", ["jax", "triton", "wmma", "cublas", "jax-autodiff", "torch"])
def test_the_parts_add_up_and_the_data_adds_nothing(backend):
    few, many = (handgrad.memory(WIDE, backend=backend, samples=samples) for samples in (5_000, 500_000))
    assert few.total_bytes == many.total_bytes == sum(many.breakdown.values())
    assert (many.parameters, many.data_bytes) == (300_330_010, 500_000 * 40_004)
    context = context_bytes(Job(WIDE, 256, "adam", PRECISIONS[many.precision], backend))
    held = 12 if backend in ("triton", "cublas") else 16  # bytes a parameter; a fused update has no gradient of its own
    assert held * many.parameters <= many.tensor_bytes < many.reserved_bytes == many.total_bytes - context


def test_it_imports_no_framework():
    calls = "".join(
        f"handgrad.memory('mnist', backend={name!r}, precision='bf16');" for name in ("triton", "wmma", "jax")
    )
    loaded = python("-c", f"import sys, handgrad; {calls} print(*sys.modules)").stdout.split()
    assert "handgrad.vram.choosing" in loaded
    assert not {"jax", "torch", "triton", "matplotlib", "ml_dtypes"} & set(loaded)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_the_largest_batch_fits_and_one_row_more_does_not(backend):
    options = {"backend": backend, "precision": "bf16"}
    largest = handgrad.memory(WIDE, vram="12GB", **options).largest_batch
    at, past = (handgrad.memory(WIDE, batch=largest + more, **options).total_bytes for more in (0, 1))
    assert at <= 12 * GIB < past


def test_a_card_is_a_budget():
    ours, plain = (handgrad.memory(WIDE, card="GTX 1650", backend=backend) for backend in ("jax", "torch"))
    assert ours.fits and ours.plan["on_host"] and ours.total_bytes <= ours.budget_bytes < 4 * GIB
    assert (plain.fits, plain.plan) == (False, None) and "even one row" in plain.verdict
    assert [card["size_gb"] for card in plain.cards if not card["fits"]] == [2, 4, 6]
    assert handgrad.memory(WIDE, card="GTX 1650", vram="4GB").budget_bytes == ours.budget_bytes
    with pytest.raises(handgrad.BackendUnavailableError, match=r"needs capability 8\.0"):
        handgrad.memory(WIDE, card="GTX 1650", backend="triton")


def test_the_answer_leads_with_the_gpu_for_a_plain_loop_and_keeps_offloading_apart():
    found = handgrad.memory(WIDE)
    lead, remedies, *others = memory_summary.summary(found)
    assert found.smallest_card_gb == min(card["size_gb"] for card in found.cards if card["fits"] and not card["plan"])
    assert lead.text.endswith(
        f"GiB to train at batch 256, so the smallest usual GPU for it has {found.smallest_card_gb} GB."
    )
    assert ["SGD without momentum", "yes"] in [row[:3:2] for row in remedies.rows]
    assert others[-1].rows[0] == ["2 GB", "only with handgrad's offloading", "none"]
    small = str(memory_summary.summary(handgrad.memory("mnist")))
    assert "is a perceptron" in small and "MiB to train" in small


def test_several_cards_stand_side_by_side():
    cards = [word for name in ("GTX 1650", "RTX 3060 12GB", "RTX 4090") for word in ("--card", name)]
    done = cli_in_process("memory", "10000-30000-10", "--backend", "triton", *cards)
    assert done.returncode == 0 and "needs capability 8.0" in " ".join(done.stdout.split())
    assert ["fits", "no", "yes", "yes"] in [line.split() for line in done.stdout.splitlines()]


def test_the_command_answers_in_json_and_draws(tmp_path):
    done = cli_in_process("memory", "cifar10", "--vram", "2GB", "--plot", tmp_path / "m.png", "--json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["fits"], answer["data_bytes"]) == (0, True, 60_000 * 3076)
    assert answer["tensor_bytes"] < answer["reserved_bytes"] < answer["total_bytes"]
    assert (tmp_path / "m.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("10000-30000-10", "--vram", "512MiB"), 1, "it needs at least"),
        (("7", "--backend", "cpp"), 2, "does not run on a GPU"),
        (("7", "--batch", "0"), 2, "batch must be at least 1"),
        (("7", "--card", "RTX 3061"), 2, "unknown GPU"),
        (("mnist", "--n", "5"), 2, "ready example"),
        (("resnet34",), 2, "choose from resnet18, resnet50"),
        (("7", "--input", "3x4"), 2, "only a PyTorch or Keras model"),
        (("mnist-cnn", "--input", "3by4"), 2, "such as 3x224x224"),
        (("mnist-cnn", "--backend", "triton"), 2, "runs on torch"),
        (("absent.py:build",), 2, "cannot read absent.py"),
    ],
)
def test_the_command_says_what_is_wrong(arguments, status, words):
    done = cli_in_process("memory", *arguments)
    assert done.returncode == status and words in " ".join((done.stdout + done.stderr).split())


def test_the_means_come_in_rising_cost():
    plans = [choose(run_of(), size * GIB, Wishes()) for size in (80, 32, 16, 4, 2)]
    assert plans[:2] == [MemoryPlan(streams=False), MemoryPlan()]
    assert plans[2].micro_batch and not plans[2].block_columns
    assert "optimizer" in plans[3].on_host and set(plans[3].on_host) < set(plans[4].on_host)


def test_a_batch_of_all_the_data_stays_on_the_card_if_that_spares_splitting():
    run = run_of(handgrad.mlp([10_000, 64, 10]), 50_000, samples=50_000)
    assert choose(run, 4 * GIB, Wishes()) == MemoryPlan(streams=False)
    assert choose(run, 4 * GIB, Wishes(streams=True)).micro_batch


def test_recomputing_is_chosen_where_it_saves_trips_to_the_host():
    deep = run_of(handgrad.mlp([4096] * 26), 16_384)
    plan = choose(deep, 3 * GIB, Wishes())
    assert plan.recomputes and deep.footprint(replace(plan, recomputes=False)).total_bytes > 3 * GIB


JOBS = st.builds(
    run_of,
    st.lists(st.integers(2, 20_000), min_size=2, max_size=5).map(handgrad.mlp)
    | st.builds(build, st.sampled_from(NAMES), st.sampled_from([640, 40_000])),
    st.integers(1, 65_536),
    st.sampled_from(["fp32", "bf16"]),
    st.sampled_from(["jax", "triton", "jax-autodiff"]),
    st.sampled_from(["sgd", "adam"]),
)


@given(JOBS, st.integers(700, 4000))
@example(run_of(build("1", 40_000), 2, "bf16", "jax-autodiff", "sgd"), 700)  # whole, it needs less than in pieces
def test_a_plan_fits_and_a_refusal_names_a_budget_that_does(run, mebibytes):
    room = mebibytes * 2**20
    try:
        plan = choose(run, room, Wishes())
    except handgrad.DoesNotFitError as refusal:
        least = amount("vram", str(refusal).partition("at least ")[2].partition(",")[0])
        assert least > room and not choosing.cheapest(run, least - GIB // 99, Wishes())
        plan, room = choose(run, least, Wishes()), least
    assert run.footprint(plan).total_bytes <= room


@pytest.mark.parametrize("gibibytes", [2, 4, 7, 12])
def test_no_plan_that_fits_is_cheaper(gibibytes):
    run, wishes = run_of(), Wishes(streams=True)
    every = [
        choosing._with_rows(run, f, rows) for f in choosing._forms(run, wishes) for rows in choosing._rows(run, wishes)
    ]
    least = min(run.step_seconds(plan) for plan in every if run.footprint(plan).total_bytes <= gibibytes * GIB)
    assert run.step_seconds(choose(run, gibibytes * GIB, wishes)) <= 1.02 * least


def test_too_little_host_memory_is_refused():
    with pytest.raises(handgrad.DoesNotFitError, match=r"of host memory, and this machine has 6\.00 GiB"):
        choose(run_of(), 2 * GIB, Wishes(), host_budget=6 * GIB)


def test_what_the_user_settled_stands():
    assert choose(run_of(), 4 * GIB, Wishes(micro_batch=1000)).micro_batch == 1000
    with pytest.raises(handgrad.DoesNotFitError, match="with --no-stream"):
        choose(run_of(), 16 * GIB, Wishes(streams=False))


def test_a_state_of_ten_times_the_budget_has_a_plan():
    run = run_of(handgrad.mlp([20_000, 30_000, 30_000, 10]), 4096)
    assert 16 * run.job.net.parameter_count > 10 * 2 * GIB
    assert set(choose(run, 2 * GIB, Wishes()).on_host) == set(KINDS)


@pytest.mark.parametrize("name", NAMES)
def test_blocks_repeat_no_matmul(name):
    def matmuls(columns):
        program = step_passes(build(name, 270), 50, PRECISIONS["bf16"], columns, recomputes=False)
        return [(v.shape, v.args[0].shape) for own in program.passes for v, _ in own.body if v.op == "matmul"]

    assert sorted(matmuls(8)) == sorted(matmuls(UNCUT))


SIDES = st.integers(1, 300) | st.integers(1, 40_000)


@given(SIDES, SIDES, SIDES, st.booleans(), st.booleans(), st.sampled_from(["fp32", "bf16"]))
@example(8192, 10_000, 30_000, False, False, "bf16")
def test_a_matmuls_workspace_is_bounded(rows, depth, columns, flips_left, flips_right, precision):
    left = Factor((depth, rows) if flips_left else (rows, depth), flips_left)
    right = Factor((columns, depth) if flips_right else (depth, columns), flips_right)
    for limits in (H100, gpu_named("RTX 3050").limits):
        job = Job(WIDE, 1, "sgd", PRECISIONS[precision], "triton", limits)
        for target in (TritonTarget(limits, precision), *[CudaTarget(limits)] * (precision == "bf16")):
            arena = plan_kernels(matmul_program(left, right), job.precision, target, split=False).arena_bytes
            assert arena <= block_step.matmul_workspace(job, left, right)


def test_the_pool_is_the_budget_less_the_context(monkeypatch):
    from jaxlib.xla_client import generate_pjrt_gpu_plugin_options

    card = gpu_named("RTX 3090")
    monkeypatch.setattr(budget, "find_gpu", lambda: card)
    monkeypatch.setattr(budget, "free_gpu_memory", lambda: 20 * GIB)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.5")
    settings = settled({"network": "64-4000000-10", "samples": 10, "vram": "4GB"})
    problem, before = pose(settings, {}, Display(quiet=True).note), dict(os.environ)
    with budget.pool_sized(problem, problem.settings, 1):
        options = generate_pjrt_gpu_plugin_options()
    assert options["preallocate"] and options["memory_fraction"] * card.memory_bytes == pytest.approx(
        4 * GIB - context_bytes(budget.run_of(problem, problem.settings).job)
    )
    assert dict(os.environ) == before


def test_data_that_will_be_streamed_does_not_take_the_card(monkeypatch):
    monkeypatch.setattr(budget, "find_gpu", lambda: gpu_named("RTX 3060 12GB"))
    monkeypatch.setattr(budget, "free_gpu_memory", lambda: 11 * GIB)
    monkeypatch.setattr(budget.feed, "stored_bytes", lambda _: 100 * GIB)
    problem = pose(settled({"network": "784-256-10", "samples": 300}), {}, Display(quiet=True).note)
    with budget.pool_sized(problem, problem.settings, 1):
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"


def test_a_plan_pins_no_more_than_the_system_allows():
    run = run_of(WIDE, 256, backend="jax")
    pinned = run.pinned_bytes(choose(run, 4 * GIB, Wishes(streams=True)))
    assert choose(run, 4 * GIB, Wishes(streams=True, most_pinned=pinned)).on_host
    with pytest.raises(handgrad.DoesNotFitError, match=r"pinned host memory, and this system allows 0\.50 GiB"):
        choose(run, 4 * GIB, Wishes(streams=True, most_pinned=GIB // 2))


def test_nothing_fits_or_is_advised_where_the_doctor_says_that_it_cannot_run():
    too_old = handgrad.memory("mnist", card="gtx 650 ti")
    assert too_old.fits is False and "serves capability 3.0" in too_old.verdict
    assert "With --backend jax, handgrad" in str(
        memory_summary.summary(handgrad.memory(WIDE, card="1060", backend="torch"))
    )


def test_a_plans_own_total_as_the_budget_gives_it_again():
    run = run_of(handgrad.mlp([30_000, 30_000, 4096, 10_000]), 4096, backend="jax")
    plan = choose(run, 8 * GIB, Wishes(streams=True))
    assert choose(run, run.footprint(plan).total_bytes, Wishes(streams=True)) == plan


@pytest.mark.parametrize(("sizes", "batch"), [([48, 13], 11_760), ([88, 370], 8361), ([120, 184, 4], 1526)])
def test_the_least_budget_scores_many_rows_at_a_time(sizes, batch):
    """One row needs no workspace for cuBLAS, and neither does a step of `triton`."""
    run = run_of(handgrad.mlp(sizes), batch, "bf16", "triton")
    least = run.footprint(MemoryPlan())
    rows = run.most_scored(MemoryPlan(), least.total_bytes)
    assert 256 <= rows < batch * run.steps_per_call(MemoryPlan())
    assert least.tensor_bytes - least.activations + scoring_footprint(run.job, rows).tensor_bytes < least.reserved_bytes


@pytest.mark.parametrize(
    ("sizes", "batch", "backend", "on_an_h100"),
    [
        ([436, 2], 2, "jax", 620),
        ([298, 1], 14, "wmma", 552),
        ([298, 1], 14, "cublas", 618),
        ([4659, 126], 21_897, "cublas", 686),
        ([1993, 393, 775, 1662, 4916, 2], 20_940, "jax-autodiff", 622),
        ([216, 10_908, 448, 2054, 2], 1, "torch", 742),
    ],
)
def test_the_context_is_a_little_above_what_the_driver_counts(sizes, batch, backend, on_an_h100):
    job = run_of(handgrad.mlp(sizes), batch, "bf16", backend).job
    assert 0 <= context_bytes(job) / 2**20 - on_an_h100 < 24


def test_cublas_is_in_the_context_only_if_something_calls_it():
    one_row, two_rows = (run_of(handgrad.mlp([4096, 4096, 10]), batch, "fp32", "jax").job for batch in (1, 2))
    assert context_bytes(two_rows) - context_bytes(one_row) == 68 * 2**20
    in_16_bits = run_of(handgrad.mlp([4096, 4096, 10]), 1, "bf16", "jax").job  # whose large vectors XLA hands over
    assert context_bytes(in_16_bits) == context_bytes(two_rows)


@pytest.mark.exhaustive
def test_measuring_takes_the_steps_of_the_plan(monkeypatch):
    run, plans, real = run_of(handgrad.mlp([64, 8000, 10]), 2048, "fp32", "jax"), [], trainer.trainer_of
    monkeypatch.setattr(trainer, "trainer_of", lambda start: plans.append(start.fit.plan) or real(start))
    plan = choose(run, amount("vram", "0.85GB"), Wishes(streams=True))
    take_steps(run, plan, "cpu")
    assert plan.splits and plans == [plan]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "vram"), [("jax", None), ("triton", None), ("triton", "1.2GB"), ("wmma", "1.2GB"), ("jax", "1.2GB")]
)
def test_what_is_said_to_fit_does(backend, vram):
    found = handgrad.memory("4096-16384-10", batch=4096, precision="bf16", backend=backend, vram=vram, measure=True)
    assert 0 < found.measured["tensor_bytes"] <= found.reserved_bytes
