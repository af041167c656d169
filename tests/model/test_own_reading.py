"""A user's file: how it is found and read, and how each mistake in it is told."""

import pickle
import re

import numpy as np
import pytest

import handgrad
from handgrad.bench.check.schedule import subjects_named
from handgrad.model import roles
from handgrad.model.networks import parse_network
from own_support import EXAMPLE, edited, own
from support import cli, python

TANH, DZA, RETURN = 'a = ops.tanh(x @ p["wa"] + p["ba"])', "dza = dh * g * (1 - a**2)", "return error**2, (a, g, error)"
PLAIN, BO = 'return h @ p["wo"] + p["bo"]', '"bo": ops.column_sum(dout),'

# What is replaced, by what, the words that are expected, and the line that is blamed if it is not the new one.
MISTAKES = [
    (TANH, TANH + ")", "SyntaxError: unmatched"),
    ("import handgrad", "import handgrad, no_such_module", "ModuleNotFoundError"),
    ("import handgrad", "raise SystemExit(0)", "SystemExit: 0"),
    (DZA, "dza = dh * gate", "NameError: name 'gate'"),
    (TANH, 'a = np.tanh(x @ p["wa"])', "NumPy's tanh cannot run on every back end; use ops.tanh"),
    (TANH, 'a = ops.tanh(np.dot(x, p["wa"]))', "NumPy's dot cannot run on every back end; write a @ b"),
    (DZA, "dza = dh * np.ones((1, 16))", "expected a matrix or a number, not ndarray"),
    (DZA, "dza = dh * float(a)", "only a placeholder"),
    (DZA, "dza = dh if a > 0 else 0", "use if_positive"),
    (DZA, "dza = dh if a else 0", "use if_positive"),
    (DZA, "dza = dh * (a == 1)", "use if_positive"),
    (DZA, "dza = dh.sum(0)", "a matrix has no .sum; use row_sum or column_sum"),
    (DZA, "dza = ops.gelu(dh)", "ops has no gelu; it has abs, column_index, column_sum"),
    (DZA, "dza = ops.relu(dh, 0.1)", "relu takes one matrix and nothing else"),
    ("def shapes(self, n)", "def shapes(self, n, hidden)", "any other size needs a default"),
    (DZA, "dza = dh[:, 0]", "a[:, k:k + 1]"),
    (DZA, "dza = dh[:, 99:]", "is empty"),
    (DZA, "dza = dh[:3]", "some rows of the batch"),
    (DZA, "dza = dh[::-1]", "some rows of the batch"),
    (DZA, "dza = ops.shift_rows(dh, 1, 5)", "takes weights or their gradient, not [B, 16]"),
    (DZA, "dza = dh.reshape(4, 4)", "only a parameter can be reshaped"),
    (DZA, 'dza = dh * p["ba"].reshape(3, 5)', "[1, 16] cannot be reshaped to [3, 5]"),
    (DZA, 'dza = dh * p["wo"].reshape(1, 16)', "wo is used as [16, 1] and as [1, 16]"),
    (DZA, "dza = ops.dropout(dh, 1.5)", "dropout must be a number from 0"),
    (DZA, 'dza = ops.group_dot(x, p["wa"][:2])', "do not fit for group_dot: [B, 40] and [2, 16]"),
    (PLAIN, "return f.dropout_mask(h, 0.1)", "is for forward and backward; in predict, use f.dropout"),
    (DZA, "dza = dh * x", "do not fit for *: [B, 16] and [B, 40]"),
    (DZA, "dza = dh @ dh.T", "mixes the rows of the batch"),
    (DZA, "dza = dh - ops.column_sum(dh)", "mixes the rows of the batch"),
    (DZA, "dza = dh + a", "one term here has the factor dloss and another lacks it"),
    (DZA, "dza = ops.tanh(dh)", "multiply by dloss afterwards"),
    (DZA, "dza = dh * 1e39", "not finite in fp32"),
    (DZA, "dza = dh / 0", "divides by zero"),
    (TANH, 'a = ops.tanh(p["wa"] @ x)', "do not fit for @: [40, 16] and [B, 40]"),
    (TANH, 'a = ops.tanh(x @ p["w"])', "no parameter 'w'; shapes gives wa, ba"),
    (TANH, "a = x - ops.column_sum(x)", "forward sums over the batch"),
    (TANH, "a = ops.one_hot(y, 3)", 'whose target is "labels"'),
    (RETURN, "return error**2 / x.shape[0], (a, g, error)", "forward uses the size of the batch"),
    (RETURN, "return error**2", "forward must return two things"),
    (RETURN, "return a, (a, g, error)", "each row's loss as [B, 1], not [B, 16]"),
    (PLAIN, 'return p["wo"]', "predict must return [B, outputs], not [16, 1]"),
    (PLAIN, 'return h @ p["wo"]', "the plain loss has no slope in bo", "def predict"),
    (PLAIN, 'return f.if_positive(p["bo"], h, 0) @ p["wo"]', "the plain loss has no slope in bo", "def predict"),
    (BO, "", "backward gives no gradient of bo", "        return {\n"),
    (BO, BO + ' "h": dh,', "a gradient of 'h', which shapes does not name", "        return {\n"),
    (BO, BO + ' "x": dh,', "the gradient of x is [B, 16], and must be [B, 40]", "dh = dout @"),
    (BO, '"bo": dout,', "the gradient of bo is [B, 1], and must be [1, 1]; sum it with column_sum", "dout = 2 * d"),
    (BO, '"bo": ops.column_sum(error) / x.shape[0],', "the gradient of bo lacks the factor dloss"),
    (BO, '"bo": ops.column_sum(dout) * dloss,', "dloss to the power 2"),
    ('"wa": x.T @ dza', '"wa": dza.T @ x', "is [16, 40], and must be [40, 16]; it is transposed"),
    ("max(n // 8, 16)", "n // 64", "each size of wa must be at least 1, not 0 (with n = 40)", "def shapes"),
    ("max(n // 8, 16)", "n / 8", "each size of wa must be a whole number, not 5.0", "def shapes"),
    ('"bo": (1,)', '"bo": 1', "must be (rows, columns) or (length,)", "def shapes"),
    ('"bo": (1,)', '"x": (1,)', "the name x is taken", "def shapes"),
    ("def backward(self, ops, p, x, saved, dloss)", "def backward(self, ops, p, saved)", "must be `def backward(self,"),
    ("def backward", "def backwards", "Gated needs `def backward(self, ops, p, x, saved, dloss)` (it has", "class G"),
    ("    def shapes", '    target = "label"\n\n    def shapes', "did you mean 'labels'", "class G"),
    (BO + "\n        }", BO + "}\nclass Other(handgrad.Network): ...", "Other is a second network", "class Other"),
]


@pytest.mark.parametrize("mistake", MISTAKES, ids=lambda mistake: mistake[2][:30])
def test_a_mistake_is_told_with_its_file_and_line(mistake, tmp_path):
    old, new, words, *blamed = mistake
    path = edited(tmp_path / "net.py", ("\n\n\nclass", "\nimport numpy as np\n\nclass"), (old, new))
    text = path.read_text(encoding="utf-8")
    line = 1 + text[: text.index(blamed[0] if blamed else new)].count("\n")
    with pytest.raises(handgrad.HandgradError) as caught:
        handgrad.network(path, n=40)
    assert str(caught.value).startswith(f"{path}, line {line}: ")
    assert words in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "has no network"),
        (b"from handgrad import Network\nclass Mine: ...", "has no network"),
        (EXAMPLE.read_text(encoding="utf-8").encode("utf-16"), "UTF-8"),
        (EXAMPLE.read_text(encoding="utf-8").encode("utf-16-le"), "UTF-8"),
        ("# сеть".encode("cp1251"), "UTF-8"),
        (b"#" * (2**20 + 1), "larger than 1 MiB"),
        (None, "cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_no_network_to_read(content, words, tmp_path):
    if content is not None:
        (tmp_path / "net.py").write_bytes(content)
    with pytest.raises(handgrad.HandgradError, match=words):
        handgrad.network(tmp_path / "net.py")


def test_the_command_line_tells_a_mistake_in_one_line(tmp_path):
    done = cli("check", edited(tmp_path / "моя сеть.py", (DZA, "dza = 1 // 0")))
    assert (done.returncode, done.stdout) == (2, "")
    assert re.fullmatch(r"handgrad: .*моя сеть\.py, line 31: ZeroDivisionError: .*\n", done.stderr)


def test_what_the_file_prints_stays_out_of_the_results(tmp_path, capsys):
    handgrad.network(edited(tmp_path / "net.py", (DZA, DZA + "; print(dza)")))
    assert capsys.readouterr() == ("", "<placeholder for [B, 128]>\n")


def test_the_digest_follows_the_maths_and_not_the_text(tmp_path):
    path = tmp_path / "net.py"
    path.write_bytes(("# a comment\n" + EXAMPLE.read_text("utf-8").replace("dza", "dz")).encode("utf-8-sig"))
    path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert handgrad.network(path, n=38).digest == own("gated").digest != own("gated", 39).digest
    assert handgrad.network(edited(path, (DZA, DZA + " * 2")), n=38).digest != own("gated").digest


def test_a_network_travels_without_its_file(tmp_path):
    net = handgrad.network(path := edited(tmp_path / "net.py"), n=40)
    path.unlink()
    arrived = pickle.loads(pickle.dumps(net))
    assert arrived == net and parse_network(arrived.name, 200).shapes["wa"] == (200, 25)


def test_a_name_from_a_record_runs_nothing(tmp_path):
    with pytest.raises(handgrad.HandgradError, match="unknown network"):
        parse_network(str(edited(tmp_path / "net.py")))


def test_two_files_of_one_name_are_refused(tmp_path):
    paths = [edited(tmp_path / "a" / "net.py"), edited(tmp_path / "b" / "net.py", (DZA, DZA + " * 2"))]
    with pytest.raises(handgrad.HandgradError, match="have one name"):
        subjects_named(list(map(str, paths)))


def test_the_check_takes_the_nearest_widths_that_work(tmp_path):
    even = edited(tmp_path / "even.py", ("        hidden =", "        assert n % 2 == 0\n        hidden ="))
    fixed = edited(tmp_path / "fixed.py", ("    def shapes", "    n = 30\n\n    def shapes"))
    assert [subject.net.n for subject in subjects_named([str(even), str(fixed)])] == [64, 136, 136, 1056] + [30] * 4
    with pytest.raises(handgrad.HandgradError, match=r"n = 31 contradicts fixed\.py"):
        handgrad.network(fixed, n=31)


class Line(handgrad.Network):
    def shapes(self, n):
        return {"slope": (n, 1)}

    def predict(self, f, p, x):
        return x @ p["slope"]

    def forward(self, ops, p, x, y):
        error = x @ p["slope"] - y
        return error**2, error

    def backward(self, ops, p, x, saved, dloss):
        return {"slope": 2 * dloss * x.T @ saved}


def test_a_class_needs_no_file():
    net = handgrad.network(Line, n=3)
    params, (x, y) = net.init(), net.sample(batch=5)
    loss, grads = handgrad.value_and_grad(net, "numpy")(params, x, y)
    error = x @ params["slope"] - y
    np.testing.assert_allclose([loss, *grads["slope"][:, 0]], [(error**2).mean(), *(0.4 * x.T @ error)[:, 0]], 1e-5)
    assert net.name == "Line"


def test_parameters_are_drawn_by_their_use_and_not_their_names():
    params = own("gated", 4096).init()
    assert [round(float(params[name].std()) * 64, 1) for name in ("wa", "ba")] == [1.0, 0.5]
    assert "t1" in roles.fan_ins(own("odd_names").traced.predict)[1] and own("layer_norm").fan_in("v") == 70
    movable, loose = roles.kinks(own("leaky_layers").traced.predict)
    assert (list(movable), len(loose)) == (["fc0.bias"], 1)


def test_writing_a_network_imports_no_framework():
    code = f"import handgrad, sys; handgrad.network({str(EXAMPLE)!r}); print({{'jax', 'torch'}} & set(sys.modules))"
    assert python("-c", code).stdout == "set()\n"
