import copy
import functools
import io

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import handgrad
from handgrad.backends import open_backend
from handgrad.backends.layers import passes
from plain_layers import SIZES, assert_close, built, drawn, expected
from project import TESTS
from support import exhaustive, python

on_gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
RUNNERS = dict.fromkeys(("numpy", "cpp"), ("cpu", "fp32", 1e-5))
RUNNERS |= {"triton": ("cuda", "bf16", 2e-2), "wmma": ("cuda", "fp16", 3e-3)}
COMPILED = pytest.mark.parametrize("backend", ["cpp", on_gpu("triton"), on_gpu("wmma")])
UNCOMPILED_HERE = pytest.mark.parametrize("backend", ["numpy", on_gpu("triton")])
BOTH_KINDS = pytest.mark.parametrize("name", ["swiglu", "linear_cross_entropy"])
WIDE = 144  # too wide for a chain, which saves nothing


class Subject:
    def __init__(self, name, backend, leading=(3, 7), runner=None, n=32):
        self.device, precision, self.bound = runner or RUNNERS[backend]
        self.layer, self.params = (layer := built(name, n)), layer.random_parameters(0)
        self.module = handgrad.torch_module(layer, backend, precision)
        self.module.load_state_dict({name: torch.from_numpy(array) for name, array in self.params.items()})
        self.module.to(self.device)
        self.draw(leading)

    def draw(self, leading, seed=0):
        _, arguments, dout = drawn(self.layer, leading, seed)
        self.arguments = [torch.tensor(array, device=self.device) for array in arguments]
        self.x, self.dout = self.arguments[0].requires_grad_(), torch.tensor(dout, device=self.device)
        self.right = expected(self.layer, self.params, arguments, dout)

    def results(self, function=None):
        out = (function or self.module)(*self.arguments)
        inputs = {"x": self.x} | {name: p for name, p in self.module.named_parameters() if p.requires_grad}
        return dict(zip(inputs, torch.autograd.grad(out, list(inputs.values()), self.dout), strict=True), out=out)

    def check(self, function=None):
        assert_close(self.results(function), self.right, self.bound)


class Calls(TorchDispatchMode):
    """Notes each call of our ops, with its results."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.calls += [(op, args, result)] * (op.namespace == "handgrad")
        return result


@COMPILED
@BOTH_KINDS
def test_each_layer_is_its_formula(name, backend):
    Subject(name, backend, (3, 101)).check()


@pytest.mark.parametrize("name", ["swiglu", "linear_cross_entropy"])
def test_padded_rows_in_tritons_interpreter(name):
    Subject(name, "triton", (3, 50), ("cpu", "fp16", 3e-3)).check()


@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda")])
def test_an_online_softmax_takes_tiles_whose_scores_lie_far_apart(device):
    layer, x, labels = (
        handgrad.layer("linear_cross_entropy", n=16, classes=700),
        torch.randn(128, 16),
        torch.arange(128),
    )
    module = handgrad.torch_module(layer, "triton", "bf16", seed=0)
    x[:, 0], module.w.data[0] = 1, torch.tensor([200.0] * 400 + [-1e5] * 150 + [0.0] * 150)
    x, module.w.data = x.bfloat16().float(), module.w.data.bfloat16().float()
    right = expected(layer, {"w": module.w.data}, (x, labels.numpy()), 1.0)
    (out := module.to(device)(x.to(device), labels.to(device))).backward()
    assert_close({"out": out}, {"out": right["out"]}, 1e-5)
    assert_close({"w": module.w.grad}, {"w": right["w"]}, 4e-3)


@pytest.mark.parametrize("name", SIZES)
def test_numpy_passes_gradcheck(name):
    sizes = {size: 3 if type(value) is int else value for size, value in SIZES[name].items()}
    layer = handgrad.layer(name, n=4, **sizes)
    module, (params, arguments, _) = handgrad.torch_module(layer).double(), drawn(layer, (2,))
    x, *labels = map(torch.tensor, arguments)
    given = [
        torch.tensor(params[name]).double().requires_grad_(p.requires_grad) for name, p in module.named_parameters()
    ]

    def function(x, *given):
        return torch.func.functional_call(module, dict(zip(params, given, strict=True)), (x, *labels))

    assert torch.autograd.gradcheck(function, (x.double().requires_grad_(), *given))


@COMPILED
def test_any_leading_axes_and_any_layout(backend):
    subject = Subject("swiglu", backend)
    for leading in [(), (1,), (2, 1, 3), (0, 4), (130,)]:
        subject.draw(leading)
        subject.check()
    subject.check(lambda x: subject.module(x.T.contiguous().T))
    subject.check(lambda x: subject.module(torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape)))
    subject.check(lambda x: subject.module(x).mul_(2) / 2)


def test_new_numbers_of_rows_seldom_need_new_kernels():
    def inference(backend):
        return passes.inference(open_backend(backend, built("swiglu"), device="cpu"), ("fp32",) * 5)

    on_cpu, for_gpu = inference("cpp"), inference("triton")
    assert len({on_cpu.plan(rows).source for rows in (1, 37, 4096)}) == 1
    padded = {rows: for_gpu.blocks(rows)[2] for rows in range(1, 2**16 + 1)}
    assert len(set(padded.values())) == 32
    assert all(rows <= most < max(1.25 * rows, rows + 128) for rows, most in padded.items())


@COMPILED
@BOTH_KINDS
def test_opcheck(name, backend):
    subject = Subject(name, backend)
    with Calls() as seen:
        subject.results()
    assert len(seen.calls) == (2 if name == "swiglu" else 1)
    for op, (tensors, *rest), _ in seen.calls:
        fresh = [tensor.detach().requires_grad_("forward" in op.name()) for tensor in tensors]
        torch.library.opcheck(op, (fresh, *rest))


@BOTH_KINDS
@pytest.mark.parametrize(
    ("backend", "compiler"), [("cpp", "aot_eager"), on_gpu("triton", "inductor"), on_gpu("wmma", "aot_eager")]
)
def test_it_compiles_whole_for_any_number_of_rows(name, backend, compiler):
    torch.compiler.reset()
    subject = Subject(name, backend)
    compiled = torch.compile(lambda x, *rest: 2 * subject.module(x, *rest) / 2, fullgraph=True, backend=compiler)
    for rows in (7, 9, 11):
        subject.draw((3, rows))
        with torch.compiler.set_stance("fail_on_recompile" if rows == 11 else "default"):
            subject.check(compiled)


@UNCOMPILED_HERE
@BOTH_KINDS
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(name, backend, reentrant):
    subject = Subject(name, backend)
    (out := checkpoint(subject.module, *subject.arguments, use_reentrant=reentrant)).backward(subject.dout)
    grads = {name: p.grad for name, p in subject.module.named_parameters()}
    assert_close(grads | {"x": subject.x.grad, "out": out}, subject.right, subject.bound)


@COMPILED
@BOTH_KINDS
def test_two_calls_before_backward_and_backward_twice(name, backend):
    subject, other = Subject(name, backend), Subject(name, backend)
    other.draw((3, 7), seed=1)
    first, second = subject.module(*subject.arguments), subject.module(*other.arguments)
    for _ in range(2):
        torch.autograd.backward([first, second], [subject.dout, other.dout], retain_graph=True)
    grads = {name: p.grad for name, p in subject.module.named_parameters()}
    right = {name: 2 * (subject.right[name] + other.right[name]) for name in grads}
    assert_close(grads | {"x": other.x.grad}, right | {"x": 2 * other.right["x"]}, subject.bound)


@pytest.mark.parametrize("device", ["cpu", on_gpu("cuda")])
def test_only_the_last_backward_overwrites_what_was_saved(device):
    subject = Subject("swiglu", "triton", (2, 64), (device, "bf16", 2e-2), n=WIDE)
    out = subject.module(subject.x)
    saved = [tensor.detach() for tensor in out.grad_fn.saved_tensors]
    before = [tensor.clone() for tensor in saved]
    for retains in (True, False):
        (dx,) = torch.autograd.grad(out, subject.x, subject.dout, retain_graph=retains)
        assert_close({"x": dx}, {"x": subject.right["x"]}, subject.bound)
        *_, a, b, _ = changed = [not torch.equal(old, new) for old, new in zip(before, saved, strict=True)]
        assert not any(changed) if retains else a and b  # scratch lies in the others only where this GPU's fits


def test_a_gradient_of_zeros_that_has_no_memory():
    subject = Subject("swiglu", "numpy")
    subject.module(subject.x).sgn().sum().backward()
    assert not subject.x.grad.any()


@pytest.mark.parametrize("backend", ["cpp", exhaustive("triton"), on_gpu(None)])
def test_autocast_picks_the_precision(backend):
    device = "cpu" if backend else "cuda"
    subject = Subject("swiglu", backend, runner=(device, None, 2e-2), n=32 if backend == "cpp" else WIDE)
    with torch.autocast(device, torch.bfloat16):
        subject.check(lambda x: subject.module(x.bfloat16()).float())
        with Calls() as seen:
            subject.check()
    saved = seen.calls[0][2][-1]
    assert saved.dtype == (torch.float32 if backend == "cpp" else torch.bfloat16)
    assert subject.module.g.dtype == torch.float32


@UNCOMPILED_HERE
def test_no_work_is_done_for_what_nobody_asked_for(backend):
    def counts():
        with Calls() as seen:
            if (out := subject.module(subject.x)).requires_grad:
                out.sum().backward()
        return [len(results) for _, _, results in seen.calls]

    subject = Subject("swiglu", backend, n=WIDE)
    assert counts() == [6, 5]
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert counts() == [1]
    subject.module.requires_grad_(False)
    assert counts() == [4, 1]


def test_it_is_an_ordinary_module():
    layer, x = built("lora"), torch.randn(5, 32)
    torch.manual_seed(0)
    first, second = handgrad.torch_module(layer, "numpy"), handgrad.torch_module(layer, "numpy")
    assert {name: tuple(array.shape) for name, array in first.state_dict().items()} == layer.shapes
    assert [p.requires_grad for p in first.parameters()] == [False, True, True]
    assert not torch.equal(first.w, second.w)
    torch.manual_seed(0)
    assert torch.equal(handgrad.torch_module(layer).w, first.w)
    assert np.array_equal(handgrad.torch_module(layer, seed=3).w, layer.init(3)["w"])
    second.load_state_dict(first.state_dict())
    torch.save(first, file := io.BytesIO())
    for other in (second, copy.deepcopy(first), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert torch.equal(other(x), first(x))
    with torch.device("meta"):
        assert handgrad.torch_module(layer)(torch.empty(5, 32)).shape == (5, 20)
    assert "lora (n = 32, rank = 3" in repr(first)


@COMPILED
@BOTH_KINDS
def test_what_cannot_be_done_is_refused(name, backend):
    subject = Subject(name, backend)
    with pytest.raises(handgrad.HandgradError, match="no second derivative"):
        torch.autograd.grad(subject.module(*subject.arguments).sum(), subject.x, create_graph=True)
    with pytest.raises(handgrad.HandgradError, match="no batch of gradients"):
        torch.autograd.grad(subject.module(*subject.arguments), subject.x, subject.dout[None], is_grads_batched=True)
    with pytest.raises(handgrad.HandgradError, match="no forward mode"), torch.no_grad(), forward_ad.dual_level():
        subject.module(forward_ad.make_dual(subject.x, subject.x), *subject.arguments[1:])


def test_an_exported_module_never_leaves_out_a_gradient_in_silence():
    subject = Subject("lora", "numpy")
    exported = torch.export.export(subject.module, (subject.x.detach(),)).module()
    assert_close({"out": exported(subject.x)}, {"out": subject.right["out"]})
    with pytest.raises(handgrad.HandgradError, match="traced without a gradient"):
        exported(subject.x).sum().backward()


@pytest.mark.parametrize("backend", ["numpy", on_gpu("triton")])
def test_an_axis_of_one_element_may_have_any_stride(backend):
    device, layer = RUNNERS[backend][0], handgrad.layer("narrow_mlp", n=1, outputs=1, depth=1)
    module, found = handgrad.torch_module(layer, backend).to(device), []
    for x in (torch.arange(5.0, device=device)[:, None], torch.arange(5.0, device=device)[None].T):
        out = module(x.requires_grad_())
        found.append((out, torch.autograd.grad(out, x, x.detach())))
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_module_that_is_built_on_meta_keeps_its_seed_and_refuses_real_rows():
    layer = handgrad.layer("lora", n=8)
    with torch.device("meta"):
        module = handgrad.torch_module(layer, "numpy", seed=3)
    module.load_state_dict({"w": torch.eye(8)}, strict=False, assign=True)
    with pytest.raises(handgrad.HandgradError, match="a is on meta, and the rows are on cpu"):
        module(torch.ones(2, 8))
    module.to_empty(device="cpu").reset_parameters()
    assert np.array_equal(module.a.detach(), layer.init(3)["a"])


def test_autocast_leaves_fp64_alone():
    module, x = handgrad.torch_module(built("swiglu", 8)).double(), torch.randn(3, 8, dtype=torch.float64)
    plain = module(x)
    with torch.autocast("cpu"):
        assert torch.equal(module(x), plain)


def test_wrong_calls():
    x, loss = torch.randn(5, 32), handgrad.torch_module(built("linear_cross_entropy"))
    for call, words in [
        (lambda: handgrad.torch_module(built("lora")).requires_grad_()(x), "w is frozen"),
        (lambda: handgrad.torch_module(built("lora"))(x[:, 1:]), r"needs \[..., 32\]"),
        (lambda: handgrad.torch_module(built("lora"))(x.long()), "x must hold floating-point"),
        (lambda: handgrad.torch_module(built("lora"))(x.numpy()), "takes torch tensors"),
        (lambda: handgrad.torch_module(built("lora"), "cpp", "bf16"), "cpp does not run in bf16"),
        (lambda: handgrad.torch_module(built("lora"), "wmma")(x), "wmma does not run on the CPU"),
        (lambda: handgrad.torch_module(handgrad.network(7)), "must come from handgrad.layer"),
        (lambda: torch.vmap(handgrad.torch_module(built("lora")))(x), "does not run under torch.func"),
        (lambda: loss(x), "needs labels"),
        (lambda: loss(x, torch.zeros(5)), "labels must hold integers"),
        (lambda: loss(x, torch.arange(5) - 1), "labels holds -1"),
    ]:
        with pytest.raises(handgrad.HandgradError, match=words):
            call()


@pytest.mark.gpu
@BOTH_KINDS
@pytest.mark.parametrize("backend", ["triton", "wmma"])
def test_a_cuda_graph_replays_it_on_new_values(name, backend):
    subject, other = Subject(name, backend), Subject(name, backend)
    other.draw((3, 7), seed=1)
    (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        subject.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=stream, capture_error_mode="thread_local"):
        results = subject.results()
    with torch.no_grad():
        for old, new in zip([*subject.arguments, subject.dout], [*other.arguments, other.dout], strict=True):
            old.copy_(new)
    graph.replay()
    assert_close(results, other.right, subject.bound)


TWO_RANKS = """
import os, sys, torch, handgrad
from plain_layers import assert_close, built, drawn, expected

backend, device, precision, bound, file = sys.argv[1:]
os.environ["GLOO_SOCKET_IFNAME"], child = "lo", os.fork()
torch.distributed.init_process_group("gloo", f"file://{file}", world_size=2, rank=(rank := int(child == 0)))
_, (x,), dout = drawn(layer := built("swiglu"), (2, 9))
module = handgrad.torch_module(layer, backend, precision, seed=rank).to(device)
module = torch.nn.parallel.DistributedDataParallel(module)
for _ in range(2):
    module.zero_grad()
    module(torch.tensor(x[rank], device=device)).backward(torch.tensor(dout[rank], device=device))
right, grads = expected(layer, layer.init(0), [x], dout), {name: p.grad for name, p in module.module.named_parameters()}
assert_close(grads, {name: right[name] / 2 for name in grads}, float(bound))
torch.distributed.destroy_process_group()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


@pytest.mark.parametrize("backend", ["cpp", on_gpu("triton")])
@pytest.mark.exhaustive
def test_ddp_averages_the_gradients_of_two_processes(backend, tmp_path):
    run = python("-c", TWO_RANKS, backend, *RUNNERS[backend], tmp_path / "store", cwd=TESTS)
    assert run.returncode == 0, run.stderr
