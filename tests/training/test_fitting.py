"""Every plan takes the steps of the unsplit run."""

import itertools
import json
import signal

import jax
import numpy as np
import pytest

import handgrad
from handgrad.backends import open_backend
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import draw_case
from handgrad.bench.check.schedule import Runner
from handgrad.compiler.gpu.planner import plan as plan_kernels
from handgrad.compiler.offload.windows import Factor, matmul_program
from handgrad.model.precision import DTYPES, PRECISIONS
from handgrad.training import loop
from handgrad.training.folder import RunFolder
from handgrad.training.mesh import DeviceMesh
from handgrad.training.offload.prefetcher import Key, Prefetcher, Task
from handgrad.training.offload.state import parted, rejoined
from handgrad.vram.plan import BLOCKS_A_CALL, MemoryPlan
from project import TESTS
from support import bound_of, build, cli, cli_in_process, default_runners, runners, sampled
from training_runs import OPTIONS, PLANS, assert_same_run, train_with

pytestmark = pytest.mark.usefixtures("unoptimized_xla")
EVERY_BACK_END = [
    *default_runners("numpy", "jax", "cpp", "triton", "wmma", "cublas", "jax-autodiff", "torch"),
    *runners("jax", "torch", precision="fp64"),
    *runners("torch-compile", device="gpu", precision="bf16"),
]
DEEP = handgrad.mlp([12, 10, 9, 11, 10, 6])


@pytest.fixture
def train(tmp_path_factory):
    return lambda net, plan=None, **options: train_with(net, plan, **{"out": tmp_path_factory.mktemp("run")} | options)


def assert_micro_batches_agree(name, runner):
    net = build(name, n=32)
    case = draw_case(net, 19, PRECISIONS[runner.precision], None)
    step = handgrad.value_and_grad(net, runner.backend, runner.precision, runner.device, micro_batch=8)
    tensor, error = compute_reference(net, case, "numpy").worst(*step(case.params, case.x, case.y, case.seed))
    assert error <= bound_of(runner), tensor


@pytest.mark.parametrize(
    ("name", "runner"),
    [
        *(pytest.param("2", *each.values, marks=each.marks, id=each.id) for each in EVERY_BACK_END),
        *itertools.product(["7", "15", "mlp"], [Runner("numpy", "cpu", "fp64")]),
    ],
)
def test_micro_batches_give_the_gradient_of_the_batch(name, runner):
    assert_micro_batches_agree(name, runner)


def test_torch_compile_traces_each_size_of_micro_batch(dynamo_alone):
    assert_micro_batches_agree("2", Runner("torch-compile", "cpu", "fp32"))


@pytest.mark.parametrize("rows", [0, -1, 2.5, "8", True])
def test_a_micro_batch_is_a_count_of_rows(rows):
    with pytest.raises(handgrad.HandgradError, match="micro_batch must be"):
        handgrad.value_and_grad(DEEP, "numpy", micro_batch=rows)


@sampled("2")
def test_every_network_takes_the_same_steps_with_all_the_means(name, train):
    net = build(name, n=96, m=6)
    rate = 0.02 / net.outputs**0.5  # the loss is a sum over the outputs
    assert_same_run(net, train(net, PLANS["all"], lr=rate), train(net, lr=rate), 1e-4)


@pytest.fixture(scope="module")
def unsplit(tmp_path_factory):
    return handgrad.train(
        DEEP, out=tmp_path_factory.mktemp("run"), **OPTIONS | {"optimizer": "momentum", "samples": 40}
    )


@sampled("micro-batches", names=PLANS)
def test_every_plan_takes_the_same_steps(name, train, unsplit):
    assert_same_run(DEEP, train(DEEP, PLANS[name], optimizer="momentum", samples=40), unsplit, 1e-4)


@pytest.mark.exhaustive
def test_a_pass_of_more_blocks_than_share_a_call_matches(train):
    """The second call has one whole block and a ragged one, and its dropout masks start at its own columns."""
    net, plan = build("2", n=4 * (2 * BLOCKS_A_CALL + 3)), MemoryPlan(micro_batch=8, block_columns=2)
    assert_same_run(net, train(net, plan, samples=40), train(net, samples=40), 1e-4)


@pytest.mark.exhaustive
def test_a_softmax_over_blocks_of_classes_matches(train):
    net = handgrad.mlp([6, 5, 21])
    options = {"optimizer": "adamw", "samples": 80}
    assert_same_run(net, train(net, PLANS["blocks"], **options), train(net, **options), 1e-3)


@pytest.mark.parametrize(
    "runner",
    [
        *(each for each in runners("triton", device="gpu") if "fp64" not in each.id),
        *runners("jax", "wmma", device="gpu", precision="fp16"),
        *(pytest.param(Runner("jax", "cpu", p), marks=pytest.mark.exhaustive) for p in ("bf16", "fp16")),
    ],
)
def test_blocks_match_in_every_precision(runner, train):
    net, options = build("2", n=40), {"samples": 40, **vars(runner)}
    assert_same_run(net, train(net, PLANS["all"], **options), train(net, **options), bound_of(runner))


@pytest.mark.parametrize("runner", runners("jax", "triton", "wmma", device="gpu", precision="bf16"))
def test_blocks_that_share_a_call_match_on_a_card(runner, train):
    net, options = build("2", n=40), {"samples": 40, "optimizer": "momentum", **vars(runner)}
    assert_same_run(net, train(net, PLANS["moments away"], **options), train(net, **options), bound_of(runner))


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["numpy", "cpp", "jax-autodiff", "torch"])
def test_every_back_end_trains_in_micro_batches(backend, train):
    net, options = build("2", n=24), {"backend": backend, "device": "cpu", "samples": 40}
    split = train(net, micro_batch=7, **options)
    assert (split.batch, split.plan["micro_batch"]) == (16, 7)
    assert_same_run(net, split, train(net, **options), 1e-4)


@pytest.mark.parametrize("flips", list(itertools.product([False, True], repeat=2)))
def test_tritons_matmul_alone_is_right(flips):
    engine, random = open_backend("triton", DEEP, "fp16", "cpu"), np.random.default_rng(0)
    a, b = (random.standard_normal(shape).astype(DTYPES["fp16"]) for shape in ((37, 21), (21, 10)))
    stored = [np.ascontiguousarray(matrix.T if flip else matrix) for matrix, flip in zip((a, b), flips, strict=True)]
    recording = matmul_program(*(Factor(matrix.shape, flip) for matrix, flip in zip(stored, flips, strict=True)))
    planned = plan_kernels(recording, engine.precision, engine.target, split=False)
    arena, results = (
        np.full(nbytes // 4 + 1, np.nan, np.float32) for nbytes in (planned.arena_bytes, planned.results_bytes)
    )
    program = engine.programs(planned)["step"]
    program.bind([arena, results, *stored])
    program.run(0)
    got = results[planned.results["out"].offset // 4 :][:370].reshape(37, 10)
    np.testing.assert_allclose(got, a.astype(np.float32) @ b.astype(np.float32), atol=1e-4)


@pytest.mark.parametrize("compiled", [lambda function: function, jax.jit], ids=["numpy", "jax"])
def test_a_bf16_copy_and_the_lower_halves_hold_every_bit(compiled):
    words = np.random.default_rng(0).integers(0x7F000000, size=4096, dtype=np.uint32)
    words[:5] = 0, 1, 0x3F808000, 0x3F818000, 0x3F7FFFFF  # zero, a subnormal, two ties, and a carry into the exponent
    weights = np.concatenate([words, words | np.uint32(2**31)]).view(np.float32)
    parts = compiled(lambda w: parted(w, PRECISIONS["bf16"]))(weights)
    assert sum(part.nbytes for part in parts.values()) == weights.nbytes
    assert np.asarray(compiled(rejoined)(parts["weights"], parts["copies"])).tobytes() == weights.tobytes()
    is_tie = weights.view(np.uint32) % 2**16 == 2**15
    assert np.asarray(parts["copies"])[~is_tie].tobytes() == weights[~is_tie].astype(DTYPES["bf16"]).tobytes()


def test_tasks_that_only_read_wait_for_their_blocks(monkeypatch):
    """Or all the blocks of a pass would be on their way to the GPU at once."""
    prefetcher, waited, keys = (
        Prefetcher(DeviceMesh("jax", "cpu", 1), lambda _: True),
        [],
        [Key("weights", "w", k) for k in range(5)],
    )
    state = {key: prefetcher.put(key, np.float32([key.block])) for key in keys}
    monkeypatch.setattr(jax, "block_until_ready", lambda arrays: waited.extend(int(a[0]) for a in arrays))
    prefetcher.run(state, [Task((key,), lambda _: {}) for key in keys])
    assert waited == [0, 1, 2, 3, 4]


@pytest.mark.exhaustive
def test_state_that_lives_on_the_host_is_there_between_tasks(train, monkeypatch):
    homes, run = {}, Prefetcher.run

    def watched(self, state, tasks):
        run(self, state, tasks)
        for key, block in state.items():
            kinds = {leaf.sharding.memory_kind for leaf in jax.tree.leaves(block) if leaf.ndim}
            homes.setdefault((key.kind, key.name), set()).update(kinds)

    monkeypatch.setattr(Prefetcher, "run", watched)
    train(handgrad.mlp([6, 9, 3]), PLANS["moments away"], optimizer="adam", samples=40)
    assert {key for key, kinds in homes.items() if kinds != {"device"}} == {("optimizer", "w1"), ("optimizer", "w2")}
    assert homes["optimizer", "w1"] == {"pinned_host"}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["micro-batches", "all"])
def test_a_run_stopped_within_a_step_resumes_to_the_same_bits(name, train, tmp_path, monkeypatch):
    net, options, calls, begin = (
        handgrad.mlp([6, 9, 3]),
        {"optimizer": "adam", "samples": 40},
        [],
        loop.TrainingLoop._start,
    )

    def interrupted(self, order, chunk):
        calls.append(order)
        if len(calls) == 5:
            signal.raise_signal(signal.SIGINT)
        return begin(self, order, chunk)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.TrainingLoop, "_start", interrupted)
        train(net, PLANS[name], out=tmp_path, **options)
    assert not calls[-1].ends_step
    resumed, unbroken = (
        train(net, PLANS[name], out=tmp_path, resume=True, **options),
        train(net, PLANS[name], **options),
    )
    jax.tree.map(np.testing.assert_array_equal, resumed.params, unbroken.params)


@pytest.mark.exhaustive
def test_a_checkpoint_passes_from_plan_to_plan(train, tmp_path):
    net, options = handgrad.mlp([6, 9, 3]), {"optimizer": "adam", "samples": 40}
    for epochs, plan in enumerate((None, PLANS["blocks"], None), start=1):
        last = train(net, plan, out=tmp_path, resume=epochs > 1, epochs=epochs, **options)
    assert_same_run(net, last, train(net, epochs=3, **options), 1e-3)


@sampled("unsplit", names=["unsplit", "micro-batches", "all"])
@pytest.mark.parametrize("runner", runners("jax", precision="fp16") + runners("wmma", "cublas", precision="fp16"))
def test_fp16_takes_the_steps_of_fp32_on_large_targets_and_resumes_with_the_same_bits(runner, name, train, tmp_path):
    net = handgrad.mlp([6, 9, 9, 1])
    x, y = net.sample(48)
    data = {"data": x, "labels": 1e6 * (y + 3), "samples": None, "held_out": 0, "standardize": False, "lr": 1e-8}
    options = data | vars(runner)
    whole = train(net, PLANS.get(name), **options)
    assert not any(epoch["skipped_steps"] for epoch in whole.history)
    assert_same_run(net, whole, train(net, **data), 5e-3)
    train(net, PLANS.get(name), **options, epochs=1, out=tmp_path)
    resumed = train(net, PLANS.get(name), **options, out=tmp_path, resume=True)
    assert all(np.array_equal(resumed.params[key], whole.params[key]) for key in net.shapes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["micro-batches", "all"])
def test_a_step_that_is_not_finite_changes_nothing(name, train, tmp_path):
    """In fp16 the sum of two huge inputs overflows in its micro-batch, and so costs its step."""
    net = build("13", 32)
    x, y = net.sample(48)
    x[5, [0, -1]] = 60_000
    options = {"data": x, "labels": y, "samples": None, "held_out": 0, "standardize": False, "precision": "fp16"}
    split, whole = (train(net, plan, **options, epochs=1) for plan in (PLANS[name], None))
    assert split.history[0]["skipped_steps"] == whole.history[0]["skipped_steps"] == 1
    assert_same_run(net, split, whole, 5e-3)


@pytest.mark.exhaustive
def test_a_state_of_ten_times_the_pool_trains_and_matches(train, tmp_path):
    """The budget leaves 133 MiB for XLA, and weights, gradients and Adam's moments are 1.3 GiB."""
    net, options = handgrad.mlp([2048, 42000, 10]), {"optimizer": "adam", "lr": 1e-4, "samples": 40, "device": "cpu"}
    split = train(net, vram="0.85GiB", epochs=1, **options)
    assert {"optimizer", "weights"} <= set(split.plan["on_host"])
    assert_same_run(net, split, train(net, epochs=1, **options), 1e-2)


@pytest.mark.exhaustive
def test_the_command_prints_its_plan_and_keeps_it(tmp_path):
    arguments = ("train", "64-8000-10", "--batch", 2048, "--samples", 2560, "--device", "cpu", "--out", tmp_path)
    done = cli_in_process(*arguments, "--vram", "0.85GB", "--epochs", 1, "--json")
    plan = json.loads(done.stdout)["plan"]
    assert f"micro-batches of {plan['micro_batch']:,} rows" in done.stderr
    assert json.loads((tmp_path / "run.json").read_text())["plan"] == plan


def test_a_budget_that_nothing_meets_is_refused_before_training(train, tmp_path):
    with pytest.raises(handgrad.DoesNotFitError, match="it needs at least") as refusal:
        train(DEEP, vram="512MiB", out=tmp_path, device="cpu")
    assert not (tmp_path / "run.json").exists()
    least = str(refusal.value).partition("at least ")[2].partition(",")[0]
    assert train(DEEP, vram=least, device="cpu", backend="jax", epochs=1, samples=20).batch == 16


def test_vram_is_refused_where_it_cannot_be_kept(train):
    with pytest.raises(handgrad.HandgradError, match="--vram cannot plan for numpy"):
        train(DEEP, vram="4GB", backend="numpy")


@pytest.mark.exhaustive
def test_devices_share_micro_batches(train, tmp_path):
    """Of a batch of 16, the pieces have 6, 6 and 4 rows. The last batch ends in one that they cannot share."""
    options = OPTIONS | {"samples": 54, "n": 24}
    flags = [f"--{name}={value}" for name, value in options.items() if name != "quiet"]
    done = cli("train", 2, *flags, "--device=cpu", "--devices=2", "--micro-batch=6", "--out", tmp_path, "--json")
    alone = train("2", **options)
    assert json.loads(done.stdout)["history"][-1]["training_loss"] == pytest.approx(
        alone.history[-1]["training_loss"], 1e-5
    )
    assert json.loads(done.stdout)["loss"] == pytest.approx(alone.loss, 1e-5)


@pytest.mark.exhaustive
def test_a_resumed_run_keeps_its_plan_until_its_budget_changes(train, tmp_path):
    net, options = handgrad.mlp([6, 9, 3]), {"out": tmp_path, "samples": 40, "device": "cpu"}
    train(net, PLANS["micro-batches"], vram="8GB", epochs=1, **options)
    options["resume"] = True
    assert train(net, epochs=2, **options).plan["micro_batch"] == 7
    assert train(net, vram="9GB", epochs=3, **options).plan["micro_batch"] is None
    assert len(train(net, backend="numpy", epochs=4, **options).history) == 4  # without the saved --vram


@pytest.mark.parametrize(
    "fault", [{"micro_batch": 0}, {"on_host": ["weights"]}, {"block_columns": 4, "on_host": ["x"]}]
)
def test_a_stored_plan_that_cannot_run_is_refused(fault, tmp_path):
    described = json.loads((TESTS / "samples/format-1/run/run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(described | {"plan": fault}))
    with pytest.raises(handgrad.HandgradError, match="its plan cannot be"):
        RunFolder(tmp_path).description()
