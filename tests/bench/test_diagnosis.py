"""Each planted mistake is named, and nothing else is blamed for it."""

import numpy as np
import pytest

import handgrad
from handgrad.bench.check.gradcheck.diagnosis import diagnose, pattern
from handgrad.report.diagnosis import sentences
from own_support import edited, own

WA, BO, LOSS = '"wa": x.T @ dza', '"bo": ops.column_sum(dout)', "return error**2, "
pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # some mistakes make NaN
NO_PATTERN = "and not by a factor, a sign, a transpose or a region"


def said(tmp_path, *changes, name="gated"):
    return sentences(diagnose(handgrad.network(edited(tmp_path / "net.py", *changes, name=name), n=24))[1])


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (WA, WA + " / 2", "wa is 0.5 times the right one"),
        (WA, WA + " * 1.000001", "wa is 1.000001 times the right one"),
        (WA, WA + " * -3", "wa is −3 times the right one"),
        (WA, WA + " / x.shape[0]", "wa is 1/B times the right one"),
        (WA, WA + " * x.shape[0]", "wa is B times the right one"),
        (WA, '"wa": -x.T @ dza', "wa has the wrong sign"),
        (WA, '"wa": 0 * p["wa"]', "wa is zero"),
        (WA, '"wa": x.T @ dzg', "wa is the right gradient of wg"),
        (WA, WA + " * ops.log(-abs(p['wa']))", "wa holds NaN or infinity"),
        (WA, '"wa": ops.join(x[:, :20], 0 * x[:, 20:]).T @ dza', "wa is zero in rows 20:24, and right elsewhere"),
        (
            WA,
            '"wa": x.T @ ops.join(dza[:, :3], -dza[:, 3:8], dza[:, 8:])',
            "wa has the wrong sign in columns 3:8, and right elsewhere",
        ),
        (WA, '"wa": x.T @ ops.join(dh[:, :1], dza[:, 1:])', "wa is wrong in columns 0:1, and right elsewhere"),
        (BO, BO + " * 2", "bo is 2 times the right one"),
    ],
)
def test_a_mistake_in_one_gradient_is_named(old, new, words, tmp_path):
    forward, blame, right, place = said(tmp_path, (old, new))
    assert place == f"The mistake in {words[:2]} is on line {34 if old == WA else 39}."
    assert forward.startswith("forward agrees") and blame == f"The gradient of {words}."
    assert right == f"Right: {', '.join(name for name in own('gated').shapes if name != words[:2])}."


@pytest.mark.parametrize(("new", "ending"), [("dz.T @ e", ""), ("dz.T @ e * 2", ", times 2")])
def test_a_transpose_is_named(new, ending, tmp_path):
    lines = said(tmp_path, ("e.T @ dz", new), name="gelu_residual")
    assert lines[1:3] == [f"The gradient of w is the transpose of the right one{ending}.", "Right: embed, b, head."]


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        (WA, '"wa": x.T @ dh', "gated"),
        (WA, '"wa": x.T @ (dza * (2 + 1e-5 * a))', "gated"),  # nearly a factor
        (BO, '"bo": ops.column_sum(dout * abs(error))', "gated"),  # one number is always a multiple of another
        ("e.T @ dz", "dz.T @ h", "gelu_residual"),  # a transpose, of something else
        (" + dout.T @ h", "", "tied_autoencoder"),  # one use of a tied weight
    ],
)
def test_a_mistake_with_no_pattern_is_given_none(old, new, name, tmp_path):
    forward, blame, *_ = said(tmp_path, (old, new), name=name)
    assert forward.startswith("forward agrees") and NO_PATTERN in blame


def test_a_wrong_forward_does_not_blame_a_backward_that_matches_it(tmp_path):
    lines = said(tmp_path, (LOSS, "return error**2 / 2, "), ("2 * dloss", "dloss"))
    assert "forward disagrees with the plain loss: its loss is 0.5 times the plain one" in lines[0]
    assert lines[1:] == [
        "backward is the right gradient of forward as it is written.",
        "The mistake in forward is on line 25.",
    ]


def test_a_wrong_forward_and_a_wrong_backward_are_both_told(tmp_path):
    shifted = ('(a * g) @ p["wo"] + p["bo"] - y', '(a * g) @ p["wo"] + p["bo"] + 1 - y')
    forward, _, blame, _, *places = said(tmp_path, shifted, (WA, WA + " * 3"))
    assert places == ["The mistake in forward is on line 24.", "The mistake in wa is on line 34."]
    assert "by no constant factor" in forward and blame == "The gradient of wa is 3 times the right one."


def test_a_plain_loss_that_is_not_finite_blames_no_derivation(tmp_path):
    (line,) = said(tmp_path, ('return h @ p["wo"]', 'return f.log(h) @ p["wo"]'))
    assert line.startswith("The plain loss is NaN")


def region_of(spoil):
    right = np.random.default_rng(0).standard_normal((3, 12, 10))
    got = right.copy()
    spoil(got, right)
    finding = pattern("w", got, {"w": right}, (24, 37, 53), 1.0)
    return finding.kind, finding.rows, finding.columns


def test_a_block_and_a_stride_are_regions():
    assert region_of(lambda got, _: got[:, 2:5, 6:].fill(0)) == ("multiple", "2:5", "6:10")
    assert region_of(lambda got, _: got[:, 1::2].fill(7)) == ("unknown", "1:12:2", "")


def test_scattered_errors_are_no_region():
    assert region_of(lambda got, _: got.__setitem__((..., range(8), range(8)), 0)) == ("unknown", "", "")


def test_dead_units_are_no_region():
    def spoil(got, right):
        right[:, :, 5:] = 0
        got[:] = right**3

    assert region_of(spoil) == ("unknown", "", "")


def test_the_diagnosis_in_russian(tmp_path):
    net = handgrad.network(edited(tmp_path / "net.py", (WA, WA + " / 2")), n=24)
    assert sentences(diagnose(net)[1], "ru")[1] == "Градиент по wa отличается от верного множителем 0,5."
