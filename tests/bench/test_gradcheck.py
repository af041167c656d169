"""The check of a derivation itself reaches every side of every branch, and fails no right formula at any scale."""

import functools
import json
from pathlib import Path

import numpy as np
import pytest
import torch

import handgrad
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.check.gradcheck.coverage import Coverage
from handgrad.bench.check.gradcheck.diagnosis import diagnose
from handgrad.bench.check.gradcheck.tape import Point, Tape
from handgrad.errors import InconclusiveError
from handgrad.model import PRECISIONS
from handgrad.report.diagnosis import sentences
from mutants import mutants
from own_support import FILES
from support import NAMES, build, cli_in_process, sampled

THRESHOLDS = Path(__file__).with_name("networks") / "thresholds.py"
NETWORK = """import handgrad
def act(f, z): return {act}
def slope(f, z, h): return {slope}
def cost(f, e): return {cost}
def dcost(f, e): return {dcost}
class Net(handgrad.Network):
    def shapes(self, n): return dict(w0=(n, 9), w=(9, 8), b=(8,), v=(8, 3))
    def predict(self, f, p, x): return act(f, f.tanh(x @ p["w0"]) @ p["w"] + p["b"]) @ p["v"]
    def loss(self, f, p, x, y): return f.mean_sum(cost(f, self.predict(f, p, x) - y))
    def forward(self, ops, p, x, y):
        a = ops.tanh(x @ p["w0"])
        h = act(ops, z := a @ p["w"] + p["b"])
        return ops.row_sum(cost(ops, e := h @ p["v"] - y)), (a, z, h, e)
    def backward(self, ops, p, x, saved, dloss):
        a, z, h, e = saved
        d = dloss * dcost(ops, e)
        dz = d @ p["v"].T * slope(ops, z, h)
        return dict(w0=x.T @ (dz @ p["w"].T * (1 - a * a)), w=a.T @ dz, b=ops.column_sum(dz), v=h.T @ d)
"""


def written(folder, act="z", slope="1", cost="e * e", dcost="2 * e"):
    text = NETWORK.format(act=act, slope=slope, cost=cost, dcost=dcost).replace("IF", "f.if_positive")
    (folder / "net.py").write_text(text, encoding="utf-8")
    return folder / "net.py"


@pytest.fixture
def said(tmp_path):
    return lambda *formulas: sentences(diagnose(handgrad.network(written(tmp_path, *formulas), n=10))[1])


RIGHT = {
    "relu6": ("IF(z - 6, 6, f.relu(z))", "IF(6 - h, IF(h, 1, 0), 0)"),
    "elu": ("IF(z, z, f.exp(z) - 1)", "IF(h, 1, h + 1)"),
    "guarded root": ("IF(z, (1 + z) ** 0.5 - 1, z / 2)", "IF(z, 0.5 * (1 + z) ** -0.5, 0.5)"),
    "root of a positive side": ("IF(z, f.sqrt(z), 0)", "IF(z, 0.5 / h, 0)"),
    "root of a relu": ("f.sqrt(f.relu(z))", "IF(z, 0.5 / h, 0)"),
    "clipped sigmoid": ("f.sigmoid(IF(abs(z) - 500, IF(z, 500, -500), z))", "h * (1 - h)"),
    "sigmoid by exp": ("1 / (1 + f.exp(-z))", "f.sigmoid(z) * f.sigmoid(-z)"),
    "softplus that is z above 20": ("IF(z - 20, z, f.log(1 + f.exp(z)))", "f.sigmoid(z)"),
    "tanh with an exact slope": ("f.tanh(z)", "4 * f.sigmoid(2 * z) * f.sigmoid(-2 * z)"),
    "the largest of a row": ("IF(f.row_max(z) - z, 0, z)", "IF(f.row_max(z) - z, 0, 1)"),
    "floored log": (
        "f.log(IF(f.sigmoid(z) - 1e-12, f.sigmoid(z), 1e-12))",
        "IF(f.sigmoid(z) - 1e-12, f.sigmoid(-z), 0)",
    ),
    "narrow window": ("IF(1e-10 - (z - 3) ** 2, 2 * z - 3, z)", "IF(1e-10 - (z - 3) ** 2, 2, 1)"),
    "exp": ("f.exp(z)", "h"),
    "absolute error": ("z", "1", "abs(e)", "IF(e, 1, -1)"),
    "guarded norm": (
        *("z", "1", "IF(f.row_sum(e * e) - 1e-10, f.sqrt(f.row_sum(e * e)), 1e-5)"),
        "IF(f.row_sum(e * e) - 1e-10, e * f.rsqrt(f.row_sum(e * e)), 0)",
    ),
}


@sampled("relu6", "guarded root", "clipped sigmoid", "tanh with an exact slope", names=RIGHT)
def test_a_right_formula_passes_at_every_scale(name, said):
    assert said(*RIGHT[name]) == []


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("formulas", "words"),
    [
        (("IF(z - 6, 6, f.relu(z))", "IF(z, 1, 0)"), "line 3 or 17, and shows only where z is above 6."),
        (("IF(z - 50, 2 * z - 50, z)", "IF(z - 50, 3, 1)"), "line 3 or 17, and shows only where z is above 50."),
        (("IF(z - 50, 2 * z - 50, z)", "IF(z - 50.5, 2, 1)"), "only where z is between 50 and 50.5."),
        (("IF(abs(z) - 1e-5, z, 0)", "1"), "only where z is between −1e-05 and 1e-05."),
        (("IF(1e-10 - (z - 3) ** 2, 2 * z - 3, z)", "1"), "only where z is between 2.99999 and 3.0"),
        (("IF(z, z, 0.1 * z)", "IF(z, 1, 0.01)"), "only where z is below 0."),
        (
            ("z", "1", "IF(abs(e) - 2, 2 * abs(e) - 2, e * e / 2)", "IF(abs(e) - 2, IF(e, -2, 2), e)"),
            "line 5, and shows only where e is below −2 or above 2.",
        ),
    ],
)
def test_a_mistake_in_one_branch_is_given_its_line_and_its_range(formulas, words, said):
    lines = said(*formulas)
    assert lines[0].startswith("forward agrees") and lines[1].startswith("The gradient of w0 is wrong")
    assert lines[-1].startswith("The mistake in w0, w, b") and words in lines[-1]


@pytest.mark.parametrize(
    ("formulas", "line", "side"),
    [
        (("IF(f.tanh(z) - 2, 5 * z, z)", "1"), 2, "positive"),
        (("f.relu(1 + z * z)", "2 * z"), 2, "zero or negative"),
        (("IF(z, z, 0) + IF(z - 1, abs(z), 0)", "IF(z, 1, 0) + IF(z - 1, 1, 0)"), 2, "zero or negative"),
        (("f.relu(z - 1)", "IF(z - 1, IF(z, 1, 7), 0)"), 3, "zero or negative"),
    ],
)
def test_a_side_that_cannot_be_reached_is_named(formulas, line, side, said):
    (sentence,) = said(*formulas)
    assert sentence.startswith(f"On line {line}, no input was found") and f"is {side}. That side is not" in sentence


@pytest.mark.parametrize("guarded", ["-abs(z)", "-f.relu(-z)"])
def test_a_guard_against_overflow_on_the_discarded_side_may_stay(guarded, said):
    assert not said(f"IF(z, z, f.exp({guarded}) - 1)", f"IF(z, 1, f.exp({guarded}))")


@pytest.mark.parametrize(
    ("formulas", "start"),
    [
        (("f.log(1 + f.exp(z))", "f.sigmoid(z)"), "On line 2, exp overflows in fp32"),
        (("f.sigmoid(z)", "f.exp(-z) / (1 + f.exp(-z)) ** 2"), "On line 3, exp overflows in fp32"),
        (("f.log(1 + f.exp(z / 50))", "f.sigmoid(z / 50) / 50"), "On line 2, exp overflows in fp32"),
        (("f.log(1 - f.tanh(z) ** 2)", "-2 * f.tanh(z)"), "On line 2, log overflows in fp32"),
    ],
)
def test_an_overflow_that_only_fp32_has_is_named(formulas, start, said):
    (sentence,) = said(*formulas)
    assert sentence.startswith(start)


def differs(net, mutant):
    """By brute force, with no steering: on many rows, at several scales."""
    random = torch.Generator().manual_seed(1)
    for scale in (0.3, 3, 30):
        draw = functools.partial(torch.randn, generator=random, dtype=torch.float64)
        inputs = {name: torch.atleast_2d(scale * draw(shape)) / 3 for name, shape in net.shapes.items()}
        y = torch.randint(net.outputs, (500, 1)) if net.target == "labels" else scale * draw(500, net.outputs)
        point = Point(inputs | {"x": draw(500, net.n), "y": y}, 5)
        right, got = (Tape(each.traced.derivation, point).outputs for each in (net, mutant))
        if not all(np.array_equal(got[name].detach(), right[name].detach()) for name in right):
            return True
    return False


@sampled("7", "mlp", names=[*NAMES, *FILES, "thresholds"])
def test_every_mutant_that_changes_a_gradient_is_caught(name):
    net = build(name, 32, 4) if name in NAMES else handgrad.network(FILES.get(name, THRESHOLDS), n=12)
    assert diagnose(net)[1] == []
    caught = {
        words: any(each.wrong for each in Coverage(mutant).evaluations()) or mutant for words, mutant in mutants(net)
    }
    survivors = {words: mutant for words, mutant in caught.items() if mutant is not True}
    assert len(survivors) < len(caught) / 8
    assert [words for words, mutant in survivors.items() if name == "thresholds" or differs(net, mutant)] == []


@pytest.mark.exhaustive
def test_the_command_fails_a_branch_that_its_usual_inputs_never_take(tmp_path):
    path = written(tmp_path, "IF(z - 6, 6, f.relu(z))", "IF(z, 1, 0)")
    done = cli_in_process("check", path, "--n", "10", "--batch", "16", "--backends", "numpy", "--json")
    records = json.loads(done.stdout)["results"]
    assert done.returncode == 1 and [record["status"] for record in records] == ["ok", "ok", "failed", "skipped"]
    finding = records[2]["diagnosis"][1]
    assert [finding[key] for key in ("tensor", "lines", "variable", "ranges")] == ["w0", [3, 17], "z", [[6, None]]]


def test_where_autodiff_gives_nan_the_derivation_is_judged_and_the_baseline_is_not(tmp_path):
    net, fp64 = handgrad.network(written(tmp_path, *RIGHT["root of a positive side"]), n=10), PRECISIONS["fp64"]
    trial = draw_trial(net, 16, fp64, (True, False), against="torch")
    case = trial.case
    results = {
        name: handgrad.value_and_grad(net, name, "fp64", "cpu")(case.params, case.x, case.y)
        for name in ("numpy", "torch")
    }
    assert trial.judge(True, *results["numpy"]).error < 1e-13
    loss, grads = results["numpy"]
    assert trial.judge(True, loss, grads | {"w": 1.001 * grads["w"]}).share > 1
    with pytest.raises(InconclusiveError, match="a side of if_positive that is not taken"):
        trial.judge(False, *results["torch"])


def test_a_formula_alone_is_refused_by_the_back_ends_that_need_a_derivation(tmp_path):
    source = "def shapes(self, n): return {'w': (n, 1)}\n    def predict(self, f, p, x): return x @ p['w']"
    (tmp_path / "plain.py").write_text(f"import handgrad\nclass Plain(handgrad.Network):\n    {source}\n")
    done = cli_in_process("check", tmp_path / "plain.py", "--backends", "cpp")
    assert done.returncode == 2 and "no forward and backward" in " ".join(done.stderr.split())
