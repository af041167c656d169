"""Users' networks on every back end, and as exported programs. Each is checked against its plain loss."""

import jax
import numpy as np
import pytest

import handgrad
from gpu_builds import CARDS, cuda_cubin, cuda_kernels, planned, triton_binaries
from handgrad.backends.triton import TritonTarget
from handgrad.bench.check.cases import PROBES
from handgrad.bench.check.schedule import Runner
from handgrad.compiler.cpu.general import generalised
from handgrad.compiler.identifiers import identifier, parameter_identifiers
from handgrad.report.export.programs import programs
from handgrad_native.blocks import Limits
from own_support import FILES, edited, own
from stand_in import assert_agrees_on_stand_in
from support import as_param, assert_agrees, paired, runners, sampled

pytestmark = pytest.mark.usefixtures("unoptimized_xla")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("runner", [as_param(Runner("numpy", "cpu", "fp64")), as_param(Runner("torch", "cpu", "bf16"))])
def test_every_network_agrees_with_autograd(name, runner):
    assert_agrees(own(name), 37, runner, "torch")


@sampled("odd_names", names=FILES)
@pytest.mark.parametrize("way", ["jax bf16", "jax-autodiff fp32", "cpp fp32", "triton fp16"])
def test_on_the_cpu(name, way):
    assert_agrees(own(name), 37, Runner(way.split()[0], "cpu", way.split()[1]))


@pytest.mark.parametrize("name", FILES)
def test_torch_compile_traces_the_whole_loss(name, dynamo_alone):
    assert_agrees(own(name), 37, Runner("torch-compile", "cpu", "fp32"))


@paired(
    (FILES, runners("triton", device="gpu", precision="bf16")),
    (["layer_norm", "odd_names", "tied_autoencoder", "waves"], runners("wmma", precision="bf16")),
    quick=FILES,
)
def test_on_a_gpu(name, runner):
    assert_agrees(own(name, 135), 37, runner)
    assert_agrees(own(name, 1056), 4100, runner)


@pytest.mark.parametrize("name", ["odd_names", "softplus_classes", "tied_autoencoder"])
@pytest.mark.parametrize("runner", runners("cublas", "torch-compile", device="gpu", precision="bf16"))
def test_on_a_gpu_through_its_libraries(name, runner):
    """One network for each kind of target. The two tests above run all networks through the parts that are ours."""
    assert_agrees(own(name, 1056), 4100, runner)


@pytest.mark.parametrize("name", ["softplus_classes", "leaky_layers", "tied_autoencoder"])
@pytest.mark.parametrize("probe", PROBES)
def test_kinks_and_probes_need_nothing_from_the_user(name, probe):
    assert_agrees(own(name), 300, Runner("numpy", "cpu", "fp32"), probe=probe)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["softplus_classes", "odd_names"])
def test_the_cuda_kernels_on_the_stand_in(name):
    assert_agrees_on_stand_in(own(name), 37, Limits(80, 40, 232_448))


@pytest.mark.exhaustive
def test_the_kernels_compile_for_an_h100():
    net = own("odd_names", 1024)
    for _, binary in triton_binaries(net, 4096, "bf16", CARDS[90]):
        assert binary.cubin.startswith(b"\x7fELF") and binary.shared_bytes <= CARDS[90].shared_bytes
    kernels = cuda_kernels(own("gated", 1024), 4096, "bf16", 90, "matmul".__eq__)
    assert b"matmul_kernel" in cuda_cubin(kernels, "bf16", 90)


def test_under_jax_transformations():
    net = own("softplus_classes")
    params, (x, y) = net.init(), net.sample(batch=9)
    got = jax.jit(jax.value_and_grad(handgrad.loss_fn(net, device="cpu")))(params, x, y)
    expected = handgrad.value_and_grad(net, "numpy", micro_batch=4)(params, x, y)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


@pytest.mark.parametrize("name", FILES)
def test_the_exported_python_agrees_with_its_own_autograd(name):
    program = {"__name__": "nn"}
    exec(programs(own(name), 24)["nn.py"], program)
    assert program["agrees_with_autograd"](program["Sizes"](7, *generalised(own(name))[1].values()))


def test_a_docstring_stays_text_in_the_exports(tmp_path):
    attack = r"\"\"\"; raise SystemExit \r#error here \x1b[2J \N{RIGHT-TO-LEFT OVERRIDE} \\"
    net = handgrad.network(edited(tmp_path / 'a"$b$.py', ("A gated layer:", attack + r"\n")), n=8)
    files, program = programs(net, 4), {"__name__": "nn"}
    exec(files["nn.py"], program)
    assert '"""; raise SystemExit' in program["__doc__"] and net.name == "a~~b~.py"
    header = files["nn.cpp"].partition("\n\n")[0]
    assert "#error here" in header
    assert all(line.startswith("//") and line.isprintable() and line[-1] != "\\" for line in header.split("\n"))


def test_names_of_the_user_hide_nothing_in_the_exported_python():
    class Clashing(handgrad.Network):
        def shapes(self, n, help=2):
            return {"k": (n, 1)}

        def predict(self, f, p, x):
            len, range = f.shift_rows(p["k"], 1, self.n), f.roll_columns(p["k"], 1, 2)
            return x @ len + f.row_sum(x @ range)

        def forward(self, ops, p, x, y):
            return (error := self.predict(ops, p, x) - y) ** 2, error

        def backward(self, ops, p, x, error, dloss):
            dw = x.T @ (2 * dloss * error)
            return {"k": ops.shift_rows(dw, -1, self.n) + ops.row_sum(ops.roll_columns(dw, -1, 2))}

    program = {"__name__": "nn"}
    exec(programs(handgrad.network(Clashing, 6), 4)["nn.py"], program)
    assert program["agrees_with_autograd"](program["Sizes"](batch=4, n=6))


def test_names_become_identifiers():
    assert list(map(identifier, ["σ", "вес₂", "fc.0.weight", "NULL", "union", "_", "2nd"])) == [
        *("sigma", "ves2", "fc_0_weight", "null", "union_1", "v", "v2nd"),
    ]
    words = list(parameter_identifiers(["W", "w", "dw", "o", "ouble"]).values())
    assert len({*words, *(f"d{word}" for word in words), "do", "double"}) == 12


def test_a_long_chain_of_shared_values_is_planned_and_printed(tmp_path):
    """Walking it as a tree would take 2⁴⁰ steps."""
    plain = 'h = f.tanh(x @ p["wa"] + p["ba"]) * f.sigmoid(x @ p["wg"] + p["bg"])'
    chain = "functools.reduce(lambda *pair: pair[0] + 0.1 * {0}.tanh(pair[0]), range(40), {1})"
    changes = [
        ("import handgrad", "import functools\nimport handgrad"),
        (plain, "h = " + chain.format("f", plain[4:])),
        ("return error**2,", f"return ops.row_sum({chain.format('ops', 'a')}),"),
    ]
    net = handgrad.network(edited(tmp_path / "net.py", *changes), n=8)
    assert planned(net, 64, "bf16", TritonTarget(CARDS[90], "bf16")).phases["step"]
    assert len(programs(net, 4)["nn.py"]) < 20_000
