"""Users' networks whose outputs are bounded, or whose parameters must be positive."""

import numpy as np
import pytest

import handgrad
from exported import brief, built_together, losses_of, run_python
from handgrad.model import VARIANTS
from handgrad.report.export.programs import programs
from handgrad.training import scaling
from native_builds import run
from support import cli_in_process

SIGMA = """
import handgrad


class Sigma(handgrad.Network):
    def shapes(self, n, outputs=2, share=0.5):
        return {"w": (n, outputs), "sigma": (outputs,)}

    def init(self, seed=0):
        return super().init(seed) | {"sigma": [2] * self.outputs}

    def predict(self, f, p, x):
        return f.join(x @ p["w"])

    def loss(self, f, p, x, y):
        return f.mean_sum(self.share * ((x @ p["w"] - y) / p["sigma"]) ** 2 + f.log(p["sigma"]))

    def forward(self, ops, p, x, y):
        r = (x @ p["w"] - y) / p["sigma"]
        return ops.row_sum(self.share * r**2 + ops.log(p["sigma"])), r

    def backward(self, ops, p, x, r, dloss):
        d = dloss * 2 * self.share * r
        return {"w": x.T @ (d / p["sigma"]), "sigma": ops.column_sum((dloss - d * r) / p["sigma"])}
"""


@pytest.fixture
def sigma(tmp_path):
    (file := tmp_path / "sigma.py").write_text(SIGMA)
    return str(file)


def ending_in(head, target="values"):
    class Own(handgrad.Network):
        def shapes(self, n):
            return {"w": (n, 8), "v": (8, n), "b": (n,)}

        def predict(self, f, p, x):
            return head(f, f.relu(x @ p["w"]) @ p["v"] + p["b"])

    Own.target = target
    return handgrad.network(Own, n=3)


@pytest.mark.parametrize(
    ("head", "is_scaled"),
    [
        (lambda f, z: z, True),
        (lambda f, z: f.tanh(z), True),
        (lambda f, z: f.if_positive(z, z, 0.1 * z), True),
        (lambda f, z: f.relu(z) + f.log(1 + f.exp(-abs(z))), False),
        (lambda f, z: 1 + 4 * f.sigmoid(z), False),
        (lambda f, z: z / (1 + abs(z)), False),
        (lambda f, z: -f.exp(z), False),
    ],
)
def test_the_targets_of_a_bounded_output_are_not_scaled(head, is_scaled):
    assert scaling._may_scale_targets(ending_in(head)) == is_scaled


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variants_targets_are_scaled_unless_it_ends_in_a_sigmoid(variant):
    net = handgrad.network(variant)
    assert scaling._may_scale_targets(net) == (net.traced.predict.outputs["out"].op != "sigmoid")


def test_an_autoencoder_that_ends_in_a_sigmoid_keeps_its_zeros_and_ones(tmp_path):
    x = np.random.default_rng(0).integers(2, size=(200, 3)).astype(np.float32)
    net = ending_in(lambda f, z: f.sigmoid(z), "input")
    assert handgrad.train(net, x, backend="jax-autodiff", epochs=10, lr=0.05, out=tmp_path, quiet=True).r2 > 0.95


def test_a_parameter_that_must_be_positive_passes_the_check(sigma):
    assert cli_in_process("check", sigma, "--n", 5, "--backends", "numpy").returncode == 0
    assert scaling._may_scale_targets(handgrad.network(sigma, n=5))


@pytest.mark.exhaustive
def test_the_exported_programs_start_where_init_does(sigma, tmp_path):
    files = programs(handgrad.network(sigma, n=5), 8)
    (program,) = built_together(tmp_path, [brief(files["nn.cpp"])])
    losses = losses_of(run_python(brief(files["nn.py"]), "--epochs 2"))
    assert len(losses) == 2 and losses_of(run(program, "--epochs 2")) == pytest.approx(losses, rel=1.1e-4)


def test_a_resume_keeps_the_sizes_that_it_is_not_given_and_names_one_that_changes(sigma, tmp_path):
    options = {"out": tmp_path / "run", "quiet": True}
    handgrad.train(sigma, n=3, size={"outputs": 1, "share": 0.3}, samples=40, epochs=1, **options)
    assert handgrad.train(sigma, size={"share": 0.3}, epochs=2, resume=True, **options).epochs == 2
    with pytest.raises(handgrad.HandgradError, match=r"the saved run has share = 0\.3, not 0\.4"):
        handgrad.train(sigma, size={"share": 0.4}, epochs=3, resume=True, **options)


def test_an_attribute_is_never_replaced_by_a_size():
    class Own(handgrad.Network):
        def __init__(self):
            self.n = 3

        def shapes(self, n):
            return {"w": (n, 1)}

        def predict(self, f, p, x):
            return self.n * x @ p["w"]

    with pytest.raises(handgrad.HandgradError, match=r"self\.n is set to 3, but it is the size n"):
        handgrad.network(Own, n=32)


@pytest.mark.parametrize(("n", "hidden"), [(1, 1), (1, 8), (2, 64), (8, 2)])
def test_a_narrow_network_with_a_linear_output_is_not_taken_for_bounded(n, hidden):
    class Gained(handgrad.Network):
        def shapes(self, n):
            return {"w": (n, hidden), "g": (hidden,), "v": (hidden, 2)}

        def predict(self, f, p, x):
            return (f.relu(x @ p["w"]) * p["g"]) @ p["v"]

    assert scaling._may_scale_targets(handgrad.network(Gained, n=n))


@pytest.mark.parametrize("unit", [2.0**70, 2.0**-80])
def test_the_error_is_right_where_float32_cannot_hold_its_square(tmp_path, unit):
    x = np.random.default_rng(0).standard_normal((40, 2))
    usual, scaled = (
        handgrad.train("2-1", x, k * x.sum(1), epochs=1, out=tmp_path / str(k), quiet=True).rmse for k in (1, unit)
    )
    assert scaled / unit == pytest.approx(usual, rel=1e-5)
