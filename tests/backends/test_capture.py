"""A step inside the user's own CUDA graph: PyTorch's, and XLA's command buffers."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch

import handgrad
from support import bound_of, build, paired, runners, step_of

pytestmark = pytest.mark.gpu
TRITON, WMMA, CUBLAS = ([runner] for runner in runners("triton", "wmma", "cublas", device="gpu", precision="bf16"))


def on_gpu(tree):
    return jax.tree.map(lambda array: torch.from_numpy(array).cuda(), tree)


def flat(result):
    return torch.cat([tensor.reshape(-1) for tensor in jax.tree.leaves(result)])


def assert_close(result, expected, bound):
    for ours, theirs in zip(jax.tree.leaves(result), jax.tree.leaves(expected), strict=True):
        theirs = torch.as_tensor(theirs).cuda()
        assert (ours - theirs).norm() <= bound * theirs.norm()


def captured(function):
    # Earlier tests may have started JAX. Its threads query their streams, which would spoil a capture in global mode.
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        result = function()
    return graph, result


@paired((["1", "8", "mlp"], TRITON), (["mlp"], WMMA + CUBLAS), quick=["1", "8", "mlp"])
def test_a_first_call_may_be_captured_and_a_replay_sees_new_values(name, runner):
    net = build(name, 256, 8)
    step, (params, x, y) = step_of(net, runner), on_gpu((net.init(), *net.sample(300)))
    graph, result = captured(lambda: step(params, x, y))
    for seed in (1, 2):
        new = on_gpu(on_host := (net.init(seed), *net.sample(300, seed)))
        jax.tree.map(torch.Tensor.copy_, (params, x, y), new)
        graph.replay()
        assert torch.equal(flat(result), flat(step(*new)))
        assert_close(result, step(*on_host), bound_of(runner) / 10)


@pytest.mark.parametrize("runner", TRITON + WMMA)
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8])
def test_a_label_that_names_no_class_makes_a_replays_loss_nan(runner, dtype):
    net = build("mlp", 256, 8)
    step, (params, x, y) = step_of(net, runner), on_gpu((net.init(), *net.sample(300)))
    y = y.to(dtype)
    graph, (loss, _) = captured(lambda: step(params, x, y))
    for label in (net.outputs, 0, 255, net.outputs - 1):
        y[-1] = label
        graph.replay()
        assert loss.isnan() == (label >= net.outputs)


@pytest.mark.parametrize("runner", TRITON + WMMA)
@pytest.mark.parametrize("micro_batch", [None, 150])
def test_a_seed_in_a_tensor_gives_each_replay_its_own_masks(runner, micro_batch):
    net = build("2", 256, 8)
    step = handgrad.value_and_grad(net, runner.backend, runner.precision, micro_batch=micro_batch)
    arguments, seed = on_gpu((net.init(), *net.sample(300))), torch.tensor(2**40 - 2, device="cuda")
    graph, result = captured(lambda: step(*arguments, seed.add_(1)))
    for number in (2**40 - 1, 2**40):
        graph.replay()
        assert_close(result, step(*arguments, number), 1e-3)
        assert_close(result, step(*arguments, seed), 1e-3)
    with pytest.warns(UserWarning, match="every replay will drop the same units"):
        graph, result = captured(lambda: step(*arguments, 5))
    graph.replay()
    assert_close(result, step(*arguments, 5), 1e-3)
    with pytest.raises(handgrad.HandgradError, match="one int64"):
        step(*arguments, seed.float())


@pytest.mark.parametrize("runner", runners("triton", "wmma", "cublas", device="gpu", precision="fp16"))
def test_a_replay_in_fp16_is_right_or_has_a_nan_loss(runner):
    net = build("4", 256, 8)
    step, (params, x, y) = step_of(net, runner), on_gpu((net.init(), *net.sample(300)))
    graph, result = captured(lambda: step(params, x, y))
    for factor in (1, 1e6):
        y *= factor
        graph.replay()
        if runner.backend == "cublas" and factor > 1:
            assert result[0].isnan()
        else:
            assert torch.equal(flat(result), flat(step(params, x, y)))


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_a_capture_takes_any_layout_and_refuses_the_host():
    net = build("8", 256, 8)
    step, (params, x, y) = handgrad.value_and_grad(net, "triton", "bf16"), on_gpu((net.init(), *net.sample(300)))
    graph, result = captured(lambda: step(params, x.T.contiguous().T, y))
    graph.replay()
    assert torch.equal(flat(result), flat(step(params, x, y)))
    with pytest.raises(handgrad.HandgradError, match="w1 must be a torch tensor on cuda:0"):
        captured(lambda: step(params | {"w1": net.init()["w1"]}, x, y))
    on_numpy = handgrad.value_and_grad(net, "numpy")
    with pytest.raises(handgrad.HandgradError, match="cannot be captured"):
        captured(lambda: on_numpy(params, x, y))


@paired((["mlp"], TRITON), (["2"], WMMA))
def test_xlas_command_buffers_change_no_bit_of_a_scan(name, runner):
    net, optimizer = build(name, 256, 8), optax.adam(1e-2)
    loss = handgrad.loss_fn(net, runner.backend, runner.precision)

    def epoch(params, x, y):
        def update(carried, seed):
            value, grads = jax.value_and_grad(loss)(carried[0], x, y, seed)
            updates, state = optimizer.update(grads, carried[1])
            return (optax.apply_updates(carried[0], updates), state), value

        return jax.lax.scan(update, (params, optimizer.init(params)), jnp.arange(20))[1]

    joined = jax.jit(epoch, compiler_options={"xla_gpu_graph_min_graph_size": 1})
    apart = jax.jit(epoch, compiler_options={"xla_gpu_graph_min_graph_size": 1000})
    kept = [jax.device_put((net.init(seed), *net.sample(300, seed))) for seed in range(3)]  # at different addresses
    for arguments in kept:
        np.testing.assert_array_equal(losses := joined(*arguments), apart(*arguments))
        assert losses[-1] < losses[0]
