"""The calling convention of `value_and_grad`."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

import handgrad
from handgrad.backends import arrays
from handgrad.system.hardware import gpu as gpu_module
from handgrad_native.script import script_runner
from support import default_runners, runners, step_of

NET = handgrad.network(7, n=24)
PARAMS, (X, Y) = NET.init(), NET.sample(9)
every_backend = pytest.mark.parametrize("runner", default_runners())

KINDS = {
    "numpy": lambda a: a,
    "torch": lambda a: torch.from_numpy(a.copy()),
    "torch-leaf": lambda a: torch.from_numpy(a.copy()).requires_grad_(),
    "jax": jnp.asarray,
    "float64": lambda a: a.astype(np.float64),
    "big-endian": lambda a: a.astype(">f4"),
    "transposed": lambda a: a.T.copy().T,
    "every-other": lambda a: np.repeat(a, 2, -1)[..., ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "one-element-in": lambda a: np.append(a.flat[0], a)[1:].reshape(a.shape),
    "read-only": lambda a: np.broadcast_to(a, a.shape),
    "torch-every-other": lambda a: torch.from_numpy(np.repeat(a, 2, -1))[..., ::2],
}
CARD_KINDS = {
    "cuda": lambda a: torch.from_numpy(a).cuda(),
    "cuda-every-other": lambda a: torch.from_numpy(np.repeat(a, 2, -1)).cuda()[..., ::2],
    "cuda-one-element-in": lambda a: torch.from_numpy(np.append(a.flat[0], a)).cuda()[1:].view(a.shape),
}


def flat(result):
    loss, grads = result
    return np.concatenate([arrays.to_numpy(value).ravel() for value in (loss, *grads.values())])


@every_backend
def test_any_kind_and_layout_gives_the_same_result(runner):
    step = step_of(NET, runner)
    expected = flat(step(PARAMS, X, Y))
    for kind, convert in (KINDS | (CARD_KINDS if runner.device == "gpu" else {})).items():
        params, x, y = {name: convert(value) for name, value in PARAMS.items()}, convert(X), convert(Y)
        with torch.set_grad_enabled(kind != "torch-leaf"):
            loss, grads = step(params, x, y)
        np.testing.assert_allclose(flat((loss, grads)), expected, rtol=1e-5, atol=1e-7, err_msg=kind)
        assert {(arrays.kind_of(v), arrays.on_gpu(v)) for v in (loss, *grads.values())} == {
            (arrays.kind_of(x), arrays.on_gpu(x))
        }
        assert loss.shape == () and {name: tuple(grad.shape) for name, grad in grads.items()} == NET.shapes
        np.testing.assert_array_equal(arrays.to_numpy(x), X)
        np.testing.assert_array_equal(arrays.to_numpy(params["w1"]), PARAMS["w1"])


@pytest.mark.parametrize("backend", ["numpy", "jax", "cpp", "torch"])
def test_sixteen_bit_inputs(backend):
    step, x = handgrad.value_and_grad(NET, backend, device="cpu"), X.astype(ml_dtypes.bfloat16)
    exact = x.astype(np.float32)
    for narrow in (x, jnp.asarray(x), torch.from_numpy(exact).bfloat16(), exact.astype(np.float16)):
        np.testing.assert_allclose(flat(step(PARAMS, narrow, Y)), flat(step(PARAMS, exact, Y)), atol=1e-6)


@every_backend
def test_results_outlive_later_calls_and_nothing_is_carried_over(runner):
    step = step_of(NET, runner)
    convert = CARD_KINDS["cuda"] if runner.device == "gpu" else np.copy
    params, x = {name: convert(value) for name, value in PARAMS.items()}, convert(X)
    first = step(params, x, Y)
    kept = flat(first)
    params["w1"] *= 2
    x *= 0.5
    second = step(params, x, Y)
    np.testing.assert_array_equal(flat(first), kept)
    expected = handgrad.value_and_grad(NET, "numpy")(PARAMS | {"w1": 2 * PARAMS["w1"]}, X / 2, Y)
    np.testing.assert_allclose(flat(second), flat(expected), atol=5e-3)


@pytest.mark.parametrize("runner", runners("cpp") + runners("triton", "wmma", "cublas", device="gpu", precision="fp16"))
def test_threads_may_share_a_step(runner):
    net = handgrad.network(7, n=256)
    step, params, batches = step_of(net, runner), net.init(), [net.sample(300, seed) for seed in range(16)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda batch: flat(step(params, *batch)), batches))
    np.testing.assert_array_equal(together, [flat(step(params, *batch)) for batch in batches])


@pytest.mark.parametrize("runner", runners("triton", "wmma", "cublas", device="gpu", precision="bf16"))
@pytest.mark.parametrize("variant", [1, 2, 7])
def test_tensors_that_are_ready_are_used_where_they_lie(runner, variant, monkeypatch, request):
    if variant == 7:  # the way of a machine that has no C++ compiler
        monkeypatch.setenv("CXX", "no-such-compiler")
    script_runner.cache_clear()
    request.addfinalizer(script_runner.cache_clear)
    net = handgrad.network(variant, n=256)
    step, stream, results = step_of(net, runner), torch.cuda.Stream(), []
    for seed in range(3):
        params, (x, y) = net.init(seed), net.sample(4096, seed)
        with torch.cuda.stream(stream):
            ready = {name: torch.from_numpy(value).cuda().bfloat16() for name, value in params.items()}
            batch = torch.from_numpy(x).cuda().bfloat16(), None if y is None else torch.from_numpy(y).cuda()
            results.append((step(ready, *batch, seed), step(params, x, y, seed)))
    stream.synchronize()
    for direct, general in results:
        np.testing.assert_array_equal(flat(direct), flat(general))
    with pytest.raises(handgrad.HandgradError, match="w1 has shape"):
        step(ready | {"w1": ready["w1"][1:]}, *batch)


@pytest.mark.parametrize(
    "runner",
    runners("jax", "jax-autodiff", device="cpu", precision="bf16")
    + runners("jax", "triton", device="gpu", precision="bf16"),
)
@pytest.mark.parametrize("dropout", [0, 0.5])
def test_jax_arrays_need_one_jitted_call(runner, dropout, monkeypatch):
    net = handgrad.mlp([24, 16, 3], dropout=dropout)
    step, given = step_of(net, runner), (net.init(), *net.sample(9))
    params, x, y = jax.device_put(given, jax.devices(runner.device)[0])
    expected = flat(step(given[0], given[1].astype(np.float64), given[2], 2**40))  # by the general path
    monkeypatch.delattr(arrays, "to_jax")
    loss, grads = step({name: params[name] for name in net.shapes}, x, y, 2**40)
    assert np.linalg.norm(flat((loss, grads)) - expected) < 2e-4 * np.linalg.norm(expected)  # bf16 rounds by 4e-3
    for arguments, message in [
        ((x, y + 3), "holds the label"),
        ((x.T, y), "x has shape"),
        ((x, y / 2), "integer labels"),
    ]:
        with pytest.raises(handgrad.HandgradError, match=message):
            step(params, *arguments)


def test_torch_ignores_and_keeps_the_callers_modes():
    step = handgrad.value_and_grad(NET, "torch", device="cpu")
    expected = flat(step(PARAMS, X, Y))
    for mode in (torch.no_grad(), torch.inference_mode(), torch.autocast("cpu")):
        with mode:
            np.testing.assert_array_equal(flat(step(PARAMS, torch.from_numpy(X) * 1, Y)), expected)
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "trition"}, "unknown back end 'trition' \\(did you mean 'triton'"),
        ({"precision": "fp8"}, "unknown precision"),
        ({"device": "tpu"}, "unknown device"),
        ({"backend": "cpp", "precision": "bf16"}, "cpp does not run in bf16, only in fp32"),
        ({"backend": "numpy", "device": "gpu"}, "numpy does not run on the GPU"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(handgrad.HandgradError, match=message):
        handgrad.value_and_grad(NET, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PARAMS, X[:, 1:], Y), r"x has shape \[9, 23\].*needs \[9, 24\]"),
        ((PARAMS, X[0], Y), r"x has shape \[24\]"),
        ((PARAMS, X[:0], Y[:0]), "at least one row"),
        ((PARAMS, X, Y[:, 0]), r"y has shape \[9\].*needs \[9, 1\]"),
        ((PARAMS, X, None), "y must be a NumPy, JAX or torch array"),
        ((PARAMS, X.tolist(), Y), "x must be a NumPy, JAX or torch array, not list"),
        ((PARAMS, X.astype(int), Y), "x must hold floating-point numbers"),
        ((PARAMS | {"w1": PARAMS["w1"].T}, X, Y), r"w1 has shape \[3, 24\]"),
        (({"w1": PARAMS["w1"]}, X, Y), "needs w1, b1, w2, b2"),
        ((PARAMS, X, Y, -1), "seed must be at least 0"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(handgrad.HandgradError, match=message):
        handgrad.value_and_grad(NET, "numpy")(*arguments)


@pytest.mark.parametrize(("labels", "message"), [([0, 3], "label 3"), ([-1, 0], "label -1"), ([0.0, 1.0], "integer")])
def test_bad_labels(labels, message):
    net = handgrad.mlp([4, 3])
    with pytest.raises(handgrad.HandgradError, match=message):
        handgrad.value_and_grad(net, "numpy")(net.init(), net.sample(2)[0], np.array(labels))


@pytest.mark.parametrize("runner", runners("triton", "wmma", device="gpu", precision="bf16"))
@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_labels_on_the_card_are_checked_as_they_are_at_each_call(runner, dtype):
    net = handgrad.mlp([16, 8, 3])
    step, (x, y) = step_of(net, runner), net.sample(40)
    params = {name: torch.from_numpy(values).cuda().bfloat16() for name, values in net.init().items()}
    x, labels = torch.from_numpy(x).cuda().bfloat16(), torch.from_numpy(y).to("cuda", dtype)
    # The kernels that load integers are other kernels, and may add the rows' losses in another order.
    assert step(params, x, labels)[0].item() == pytest.approx(step(params, x, y)[0].item(), rel=1e-6)
    for wrong in (3, -1):
        torch.cuda._sleep(10**7)  # so that the next line is still queued at the call
        labels[-1:].fill_(wrong)
        with pytest.raises(handgrad.HandgradError, match=f"label {wrong}"):
            step(params, x, labels)


@pytest.mark.parametrize("runner", runners("numpy", "cpp", "jax", "torch", "triton", "cublas", precision="fp32"))
@pytest.mark.parametrize("name", ["x", "y"])
def test_data_that_awaits_a_gradient_is_refused(name, runner):
    convert = CARD_KINDS["cuda"] if runner.device == "gpu" else torch.from_numpy
    params, data = {key: convert(value) for key, value in PARAMS.items()}, {"x": convert(X), "y": convert(Y)}
    data[name] = data[name] * torch.ones((), requires_grad=True)
    with pytest.raises(
        handgrad.HandgradError, match=rf"no gradient of {name}.*(torch_module|autograd).*{name}\.detach\(\)"
    ):
        step_of(NET, runner)(params, **data)


def test_parameters_may_require_a_gradient():
    step = handgrad.value_and_grad(NET, "numpy")
    params = {name: torch.nn.Parameter(torch.from_numpy(value)) for name, value in PARAMS.items()}
    np.testing.assert_array_equal(flat(step(params, torch.from_numpy(X), Y)), flat(step(PARAMS, X, Y)))


def test_a_value_too_large_for_fp16_is_named():
    with pytest.raises(handgrad.HandgradError, match="70000 is too large for fp16"):
        handgrad.value_and_grad(NET, "jax", "fp16")(PARAMS, np.full_like(X, 70_000), Y)


def test_a_traced_call_is_refused():
    with pytest.raises(handgrad.HandgradError, match="traced"):
        jax.jit(handgrad.value_and_grad(NET, "numpy"))(PARAMS, X, Y)


@pytest.mark.parametrize(
    ("capability", "usable"),
    [(30, []), (61, []), (75, ["wmma fp16"]), (86, ["triton fp16", "wmma fp16", "wmma bf16"])],
)
def test_an_old_card_gets_a_reason_and_a_remedy(capability, usable, monkeypatch):
    monkeypatch.setattr(gpu_module, "_look", lambda: gpu_module.Gpu("Described GPU", capability, 20, 65_536, 2**32))
    for choice in ("triton fp16", "wmma fp16", "wmma bf16"):
        if choice in usable:
            assert callable(handgrad.value_and_grad(NET, *choice.split()))
        else:
            with pytest.raises(handgrad.BackendUnavailableError, match=rf"has {capability / 10}; use \w+"):
                handgrad.value_and_grad(NET, *choice.split())
