"""A GPU's kernels take the types that a caller has, and check its labels. Here they run on the CPU."""

import jax
import numpy as np
import pytest
import torch

import handgrad
from gpu_builds import CARDS, planned
from handgrad.backends import open_backend
from handgrad.backends.inside_jax import passes
from handgrad.backends.memory import HOST
from handgrad.backends.step import step_on
from handgrad.backends.triton import TritonTarget
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.casts import with_casts
from handgrad.model import DTYPES, PRECISIONS, dropout
from handgrad_native.blocks import Limits
from stand_in import StandIn
from support import NAMES, build, exhaustive


def run(backend, given, types):
    """Returns the results as one vector. The kernels get each input that `types` names in that type."""
    plan = backend.taking(backend.plan(len(given["x"]), False, "both"), types)
    held = [HOST.convert(given[name], buffer.dtype) for name, buffer in plan.inputs.items()]
    keys = dropout.site_words(3, backend.net.dropout_sites)
    loss, grads = backend.read(plan, backend._run(plan, backend.build(plan)["step"], HOST, held, keys))
    return np.concatenate([np.ravel(array) for array in (loss, *grads.values())])


def drawn(net, types, batch=37):
    x, y = net.sample(batch)
    given = net.init() | {"x": x} | ({} if y is None else {"y": y})
    return {name: array.astype(DTYPES[types.get(name, "fp32")]) for name, array in given.items()}


def types_of(net, weights, x, y):
    return dict.fromkeys(net.shapes, weights) | {"x": x, "y": "i64" if net.target == "labels" else y}


QUICK = [("7", "bf16", "fp32 bf16 bf16"), ("8", "bf16", "fp32 fp32 fp16"), ("mlp", "fp32", "bf16 fp64 fp64")]
EVERY = [exhaustive(name, "bf16", "fp32 fp32 bf16") for name in ("1", "2", "13", "15", "18", "mlp")]


@pytest.mark.parametrize(("name", "precision", "kinds"), [*QUICK, *EVERY])
def test_triton_gives_the_bits_of_a_cast_before_the_call(name, precision, kinds):
    backend = open_backend("triton", net := build(name, 40), precision, "cpu")
    given = drawn(net, types := types_of(net, *kinds.split()))
    np.testing.assert_array_equal(run(backend, given, types), run(backend, given, {}))


def test_a_chain_rounds_its_inputs_as_it_loads_them():
    backend = open_backend("triton", net := handgrad.mlp([20, 24, 9, 4]), "bf16", "cpu")
    given = drawn(net, types := types_of(net, "fp32", "fp32", "fp32"), batch=130)
    assert backend.taking(backend.plan(130, False), types | {"y": "i32"}).phases["step"][0].kind == "matmul_chain"
    np.testing.assert_array_equal(run(backend, given, types), run(backend, given, {}))


@pytest.mark.exhaustive
def test_the_cuda_kernels_keep_the_copies_for_a_second_try():
    backend = StandIn(net := handgrad.mlp([24, 9, 2], "squared"), Limits(86, 4, 101_376))
    given = drawn(net, types := types_of(net, "fp32", "fp64", "fp64"))
    given["y"] *= 2**20
    cast = run(backend, given, types)
    assert np.isfinite(cast).all()
    np.testing.assert_array_equal(cast, run(backend, given, {}))


@pytest.mark.parametrize("batch", [256, 65_536])
@pytest.mark.parametrize("name", NAMES)
def test_float32_weights_cost_at_most_one_launch_and_narrow_targets_none(name, batch):
    net, target = build(name, 1024, 32), TritonTarget(CARDS[90], "bf16")
    can_round = open_backend("triton", net, "bf16", "cpu").can_round

    def launches(weights):
        types = types_of(net, weights, "bf16", "bf16")
        plan = with_casts(planned(net, batch, "bf16", target), types, target, can_round)
        return [kernel.name for kernel, _ in generate_plan(plan, PRECISIONS["bf16"], CARDS[90])["step"]]

    plain = generate_plan(planned(net, batch, "bf16", target), PRECISIONS["bf16"], CARDS[90])["step"]
    assert len(narrow := launches("bf16")) == len(plain)
    assert len(launches("fp32")) <= len(plain) + ("matmul_kernel" in narrow and narrow[0] != "rowwise_kernel")


def test_a_label_that_names_no_class_makes_the_loss_and_the_last_layer_nan():
    backend = open_backend("triton", net := handgrad.mlp([12, 8, 3]), "bf16", "cpu")
    given = drawn(net, {"y": "i64"}, 5)
    for label, is_known in [(0, True), (2, True), (-1, False), (3, False), (2**32, False)]:
        given["y"][-1] = label
        results = run(backend, given, {"y": "i64"})
        assert np.isfinite(results).all() if is_known else np.isnan(results[[0, -3, -2, -1]]).all(), label


@pytest.mark.exhaustive
def test_inside_jax_the_kernels_cast_the_weights_and_check_the_labels():
    backend = StandIn(net := handgrad.mlp([12, 8, 3]), Limits(86, 4, 101_376))
    params, (x, y) = net.init(), net.sample(5)
    arguments = jax.device_put((params, x.astype(np.float16), y), jax.devices("cpu")[0])
    step = jax.jit(passes(backend)[1])
    assert "convert" not in step.lower(*arguments, None).as_text()
    loss, grads = handgrad.value_and_grad(net, "numpy")(params, x, y)
    got = step(*arguments, None)
    np.testing.assert_allclose([got[0], *got[1]["w1"].ravel()], [loss, *grads["w1"].ravel()], atol=2e-3)
    assert np.isnan(step(*arguments[:2], arguments[2].at[1].set(3), None)[0])


def test_under_capture_a_step_reads_nothing_and_converts_any_layout(monkeypatch):
    """Tensors in host memory pass for CUDA tensors here, since the stand-in can read those."""
    backend = StandIn(net := handgrad.mlp([12, 8, 3]), Limits(86, 4, 101_376))
    backend.direct_kind = "torch"
    monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0)
    monkeypatch.setattr("handgrad.backends.direct_call._floats", torch.empty)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    step, (params, x, y) = step_on(backend), jax.tree.map(torch.tensor, (net.init(), *net.sample(5)))
    x, y = x.half(), y.int()
    expected = handgrad.value_and_grad(net, "numpy")(net.init(), *net.sample(5))[1]
    for given in (x, x.T.contiguous().T):
        for name, grad in step(params, given, y)[1].items():
            np.testing.assert_allclose(grad.numpy(), expected[name], atol=2e-3)
    assert step(params, x, y + 3)[0].isnan()
    for arguments, message in [
        ((params | {"b1": net.init()["b1"]}, x, y), "b1 must be a torch tensor on cuda:0"),
        ((params | {"b1": params["b2"]}, x, y), "b1 has shape"),
        ((params, x, y.float()), "integer labels"),
        ((params, x, y, torch.ones(())), "one int64"),
    ]:
        with pytest.raises(handgrad.HandgradError, match=message):
            step(*arguments)
