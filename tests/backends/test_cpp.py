"""The C++ back end's own parts: its matmul, its two ways through a batch, and its threads."""

import copy
import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import handgrad
from handgrad.backends.cpp import CppBackend
from handgrad.backends.inside_jax import plan_call
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import draw_case
from handgrad.compiler.optimizers import SCALARS, Optimizer, state_name
from handgrad.model import dropout
from handgrad.model.arrays import ArrayOps
from handgrad.model.contract import trace_program
from handgrad.model.precision import DTYPES, PRECISIONS
from handgrad_native.multiply import multiply
from native_builds import source_of
from support import EVERY_OP, build, cli, python, sampled

GUARD = -12345.0
VIEWS = {
    "rows": lambda room, rows, columns: room((rows, columns)),
    "columns": lambda room, rows, columns: room((columns, rows)).T,
    "every other column": lambda room, rows, columns: room((rows, 2 * columns))[:, 1::2],
    "every other row of a transpose": lambda room, rows, columns: room((columns, 2 * rows)).T[::2],
    "reversed": lambda room, rows, columns: room((rows, columns))[::-1, ::-1],
}
needs_affinity = pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")


def assert_exact(rows, size_k, columns, views, margin, threads, densities=(1, 1)):
    """Small integers, cut from buffers of NaN, into a buffer of guards, twice."""
    buffers = []

    def room(filler):
        def cut(shape):
            buffers.append(np.full((shape[0] + 2, shape[1] + 2 * margin), filler, np.float32))
            return buffers[-1][1:-1, margin : margin + shape[1]]

        return cut

    a, b = VIEWS[views[0]](room(np.nan), rows, size_k), VIEWS[views[1]](room(np.nan), size_k, columns)
    out, random = VIEWS[views[2]](room(GUARD), rows, columns), np.random.default_rng(0)
    for operand, density in zip((a, b), densities, strict=True):
        operand[:] = random.integers(-30, 31, operand.shape) * (random.random(operand.shape) < density)
    for _ in range(2):
        multiply(a, b, out, threads)
    np.testing.assert_array_equal(out, a.astype(float) @ b)
    out[:] = GUARD
    assert (buffers[-1] == GUARD).all()


@pytest.mark.parametrize("sizes", [(1, 1, 1), (5, 1, 9), (7, 16, 1), (48, 16, 80), (33, 17, 65), (200, 129, 136)])
@pytest.mark.parametrize("views", [("rows", "rows"), ("columns", "rows"), ("rows", "columns")], ids=str)
def test_tails_and_sizes_under_a_tile(sizes, views):
    assert_exact(*sizes, (*views, "rows"), margin=3, threads=1)


sides = st.one_of(st.integers(1, 9), st.integers(1, 140), st.sampled_from([16, 64, 500, 504, 700]))
any_view = st.sampled_from(list(VIEWS))


@settings(max_examples=400)
@given(
    st.tuples(sides, sides | st.sampled_from([1700, 5001]), sides),
    st.tuples(any_view, any_view, st.sampled_from(["rows", "columns"])),
    st.sampled_from([0, 1, 16]),
    st.sampled_from([1, 2, 7, 32]),
)
def test_matmuls_of_any_sizes_and_strides(sizes, views, margin, threads):
    assert_exact(*sizes, views, margin, threads)


@settings(max_examples=100)
@given(
    st.tuples(st.integers(60, 600), st.integers(60, 300) | st.just(1100), st.integers(60, 600)),
    st.tuples(any_view, any_view, st.sampled_from(["rows", "columns"])),
    st.sampled_from([1, 2, 7]),
    st.sampled_from([(0.1, 1), (1, 0.1), (0.4, 0.4), (0, 1)]),
)
def test_matmuls_whose_operands_have_many_zeros(sizes, views, threads, densities):
    assert_exact(*sizes, views, 1, threads, densities)


@pytest.mark.parametrize("odd", [np.inf, np.nan])
def test_a_zero_is_not_skipped_where_it_meets_what_is_not_finite(odd):
    a, b, out = np.eye(300, dtype=np.float32), np.ones((300, 200), np.float32), np.empty((300, 200), np.float32)
    a[7, 290], b[299, 199], b[3, 5] = odd, odd, -odd
    multiply(a, b, out, threads=1)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(out, (a[:, :, None] * b).sum(1))


@pytest.mark.parametrize("threads", [2, 3])
@pytest.mark.parametrize("sizes", [(1200, 800, 530), (30, 800, 6300)], ids=["rows for each thread", "many blocks"])
def test_blocks_that_outnumber_the_threads(sizes, threads):
    assert_exact(*sizes, ("columns", "rows", "rows"), margin=1, threads=threads)


def step_error(net, batch, threads):
    case = draw_case(net, batch, PRECISIONS["fp32"])
    step = handgrad.value_and_grad(net, "cpp", threads=threads)
    first, second = (step(case.params, case.x, case.y, case.seed) for _ in range(2))
    np.testing.assert_equal(first, second)
    return compute_reference(net, case).worst(*first)[1]


@sampled(*EVERY_OP)
@pytest.mark.parametrize("threads", [1, 16])
def test_any_number_of_threads_on_weights_that_fit_the_cache_and_that_do_not(name, threads):
    assert step_error(build(name, 192, 6), 1001, threads) < 1e-5
    assert step_error(build(name, 110_000 if name in ("6", "8", "14", "18") else 2000, 125), 50, threads) < 1e-4


@sampled("2", "mlp", names=["1", "2", "14", "mlp"])
def test_the_short_way_in_gives_what_the_general_way_does(name):
    net = build(name)
    step, params, (x, y) = handgrad.value_and_grad(net, "cpp"), net.init(), net.sample(37)
    expected = step(params, x.astype(np.float64), y, 5)
    frozen, unaligned = x.copy(), np.frombuffer(b" " + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    frozen.flags.writeable = False
    for same in (x, frozen, unaligned, x.astype(">f4"), np.asfortranarray(x)):
        np.testing.assert_equal(step(params, same, y, 5), expected)
    for wrong in [x] if y is None else [None, y[1:], y.astype(bool), *([y + 7, y - 7, 1.0 * y] * (name == "mlp"))]:
        with pytest.raises(handgrad.HandgradError):
            step(params, x, wrong)


def test_a_batch_in_small_blocks_needs_no_memory_for_its_activations(monkeypatch):
    monkeypatch.setattr("handgrad.system.hardware.host.free_memory", lambda: 2**26)
    fitting, large = handgrad.mlp([4, 2000, 2]), handgrad.mlp([64, 2000, 2])
    assert np.isfinite(handgrad.value_and_grad(fitting, "cpp")(fitting.init(), *fitting.sample(20_000))[0])
    with pytest.raises(handgrad.DoesNotFitError, match="the step needs"):
        handgrad.value_and_grad(large, "cpp")(large.init(), *large.sample(20_000))


def test_a_network_is_one_source_at_every_size():
    assert source_of(handgrad.network(13, 16)) == source_of(handgrad.network(13, 4097))
    assert source_of(handgrad.mlp([3, 1, 2])) == source_of(handgrad.mlp([784, 256, 10]))


def test_a_deep_perceptron_is_printed():
    assert source_of(handgrad.mlp([4] * 100)).count("matmul(team") == 2 * (3 * 99 - 1)


@sampled("5", names=["2", "5", "16"])
def test_an_update_takes_the_gradient_of_the_old_weights(name):
    engine = CppBackend(net := build(name), PRECISIONS["fp32"], "cpu", threads=3)
    params, (x, y) = net.random_parameters(0), net.sample(37)
    traces = {state_name("trace", name, "fp32"): np.ones_like(values) for name, values in params.items()}
    given = {"x": x, "y": y, SCALARS: np.array([0.5, 0, 0, 0]), **params, **traces}
    keys = np.array(dropout.site_words(3, net.dropout_sites), np.uint64).view(np.uint32) if net.dropout_sites else None
    new = plan_call(engine, engine.plan_update(37, Optimizer("momentum", 0.1)), {})(given, keys)
    for name, grad in handgrad.value_and_grad(net, "numpy")(params, x, y, 3)[1].items():
        np.testing.assert_allclose(new[name], params[name] - 0.5 * (grad + 0.1 * params[name] + 0.9), atol=1e-4)


def test_an_update_is_one_source_at_every_size():
    def source(widths, batch):
        return CppBackend(handgrad.mlp(widths), PRECISIONS["fp32"], "cpu").plan_update(batch, Optimizer("adam")).source

    assert source([3, 1, 2], 1) == source([784, 256, 10], 256)


@pytest.mark.parametrize("dtype", ["u8", "fp16", "fp32"])
@pytest.mark.parametrize("width", [1, 16, 203])
def test_a_batch_is_gathered_and_standardised_as_numpy_would(dtype, width):
    random, engine = np.random.default_rng(0), CppBackend(handgrad.mlp([1, 1]), PRECISIONS["fp32"], "cpu", threads=3)
    every_half = np.resize(random.permutation(2**16).astype(np.uint16), (400, width))
    data = every_half.astype(np.uint8) if dtype == "u8" else every_half.view(np.float16).astype(DTYPES[dtype])
    fill, shift, factor = random.standard_normal((3, width), np.float32)
    shift[::2], picks = 0, random.permutation(400)[:399].astype(np.int32)
    gather = plan_call(engine, engine.plan_gather(data.shape, dtype, 399), {"x": (399, width)})
    x = gather({"data": data, "picks": picks, "fill": fill, "shift": shift, "factor": factor})["x"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(x, (np.where(np.isnan(data), fill, data)[picks] - shift) * factor, strict=True)


def test_every_alias_is_written_in_place_whoever_reads_the_old_value():
    def mixed(ops, a, b, c, d, e, f, row):
        new = {"row": 2 * row, "a": a + a.T, "b": c * row, "c": b - c, "d": e.T, "e": e @ d, "f": f[::-1] + row}
        return new | {"total": ops.row_sum(a @ b) * d[:, :1], "copy": new["c"]}

    shapes = {**dict.fromkeys("abcdef", (130, 130)), "row": (1, 130)}
    program, random = trace_program(mixed, shapes, aliases={name: name for name in shapes}), np.random.default_rng(0)
    given = {name: random.integers(-9, 10, shape).astype(np.float32) for name, shape in shapes.items()}
    expected = copy.deepcopy(mixed(ArrayOps(), **given))
    got = CppBackend(handgrad.mlp([1, 1]), PRECISIONS["fp32"], "cpu", threads=3).compile(program)(given)
    np.testing.assert_equal(got, expected)
    assert all(np.shares_memory(got[name], given[name]) for name in given)


def test_every_thread_takes_subnormal_numbers_for_zero_and_the_caller_keeps_them():
    program = trace_program(lambda ops, a: {"out": a * 1e-10}, {"a": (4000, 500)})
    run = CppBackend(handgrad.mlp([1, 1]), PRECISIONS["fp32"], "cpu", threads=4).compile(program)
    a = np.full((4000, 500), 1e-30, np.float32)
    assert not any(run({"a": a})["out"].any() for _ in range(5)) and (a * np.float32(1e-10)).all()


def test_the_threads_follow_a_cpu_quota(monkeypatch):
    monkeypatch.setattr("handgrad.system.hardware.host.allowed_cores", lambda: range(64))
    for quota, threads in (None, 64), (2.5, 2), (0.1, 1), (100, 64):
        monkeypatch.setattr("handgrad.system.hardware.host.cpu_quota", lambda quota=quota: quota)
        assert CppBackend(handgrad.mlp([1, 1]), PRECISIONS["fp32"], "cpu").threads == threads


@pytest.mark.parametrize(("backend", "threads", "cause"), [("cpp", 0, "at least 1"), ("numpy", 2, "only cpp")])
def test_bad_threads(backend, threads, cause):
    with pytest.raises(handgrad.HandgradError, match=cause):
        handgrad.value_and_grad(build("7"), backend, threads=threads)


PRELUDE = """
import gc, os, resource, signal, threading, time, psutil, handgrad
net = handgrad.network(7, n=256)
arguments, process = (net.init(), *net.sample(4096)), psutil.Process()
def started_by(action):
    before = {thread.id for thread in process.threads()}
    action()
    return {thread.id for thread in process.threads()} - before
"""


def run(program):
    done = python("-c", PRELUDE + program)
    assert done.returncode == 0, done.stderr


@needs_affinity
def test_threads_follow_the_option_and_the_affinity_and_sleep_when_idle_and_end_with_their_step():
    run("""
step = handgrad.value_and_grad(net, "cpp", threads=4)
helpers = started_by(lambda: step(*arguments))
assert len(helpers) == 3
deadline = time.monotonic() + 60
while any(psutil.Process(helper).status() != "sleeping" for helper in helpers):
    assert time.monotonic() < deadline
switches = [psutil.Process(helper).num_ctx_switches() for helper in helpers]
time.sleep(0.2)
assert switches == [psutil.Process(helper).num_ctx_switches() for helper in helpers]

one_core = {min(os.sched_getaffinity(0))}
os.sched_setaffinity(0, one_core)
assert not started_by(lambda: handgrad.value_and_grad(net, "cpp")(*arguments))
narrow = handgrad.value_and_grad(net, "cpp", threads=4)
assert [os.sched_getaffinity(helper) for helper in started_by(lambda: narrow(*arguments))] == [one_core] * 3

gc.disable()
del step
while helpers & {thread.id for thread in process.threads()}:
    assert time.monotonic() < deadline
""")


@needs_affinity
def test_a_forked_child_has_threads_and_locks_of_its_own():
    run("""
step = handgrad.value_and_grad(net, "cpp", threads=3)
loss = step(*arguments)[0]
def keep_stepping():
    while True:
        step(*arguments)
threading.Thread(target=keep_stepping, daemon=True).start()
time.sleep(0.05)
if (child := os.fork()) == 0:
    signal.alarm(60)
    process = psutil.Process()
    os._exit(0 if len(started_by(lambda: step(*arguments))) == 2 and step(*arguments)[0] == loss else 1)
os._exit(os.waitpid(child, 0)[1] != 0)
""")


@needs_affinity
def test_running_out_of_memory_is_an_error_and_the_step_works_afterwards():
    run("""
net = handgrad.network(7, n=1024)
step, params, small, large = handgrad.value_and_grad(net, "cpp"), net.init(), net.sample(8), net.sample(40_000)
loss = step(params, *small)[0]
resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 2**25, -1))
try:
    step(params, *large)
except handgrad.DoesNotFitError as error:
    assert "intermediate values" in str(error) and step(params, *small)[0] == loss
else:
    raise AssertionError
""")


@needs_affinity
@pytest.mark.exhaustive
def test_bench_takes_a_number_of_threads():
    done = cli("bench", 7, "--n", 64, "--backends", "cpp", "--threads", 1, "--json")
    assert [record["threads"] for record in json.loads(done.stdout)["results"]] == [1]
    done = cli("suite", "--threads", 100_000)
    assert done.returncode == 2 and "cores" in done.stderr
