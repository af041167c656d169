"""What a subclass of `handgrad.Network` may give, and the built-in networks as files of one's own."""

import json
import pickle

import numpy as np
import pytest

import handgrad
from handgrad.bench.sweep.config import read_grid
from handgrad.model.networks import VARIANTS
from own_support import FILES, edited, own
from support import build, cli_in_process

WAVES = FILES["waves"]


def step(net, batch=5, backend="numpy"):
    return handgrad.value_and_grad(net, backend, "fp64", "cpu")(net.init(), *net.sample(batch), 7)


@pytest.mark.parametrize("name", [*map(str, VARIANTS), "135-20-7", "135-20-1"])
def test_the_code_that_show_prints_is_a_network_of_ones_own(name, tmp_path):
    sizes = {"n1": 20, "n2": int(name[7:])} if "-" in name else {"m": 5, "dropout": 0.5}
    built_in = handgrad.mlp(map(int, name.split("-"))) if "-" in name else handgrad.network(name, 140, **sizes)
    code = json.loads(cli_in_process("show", name, "--json").stdout)["code"]
    (tmp_path / "mine.py").write_text(code, encoding="utf-8")
    copy = handgrad.network(tmp_path / "mine.py", built_in.n, **sizes)
    assert isinstance(built_in, handgrad.Network) and isinstance(copy, handgrad.Network)
    params, (x, y) = built_in.init(), built_in.sample(5)
    np.testing.assert_equal(copy.init(), params)
    np.testing.assert_equal(*(handgrad.value_and_grad(net, "numpy")(params, x, y, 7) for net in (copy, built_in)))


def test_a_keyword_of_shapes_is_a_size():
    net = handgrad.network(WAVES, n=8, hidden=5, dropout=0)
    assert (net.shapes["w"], str(net)) == ((8, 5), "waves.py (n = 8, hidden = 5)")
    assert pickle.loads(pickle.dumps(net)) == net != handgrad.network(WAVES, n=8, hidden=5)
    shown = json.loads(cli_in_process("show", WAVES, "--n", 8, "--size", "hidden=5", "--json").stdout)
    assert shown["shapes"]["w"] == [8, 5]


@pytest.mark.parametrize(
    ("network", "size", "words"),
    [
        (WAVES, "hiden=5", "has no size 'hiden'; its sizes are n, hidden, dropout"),
        (WAVES, "hidden=2.5", "hidden must be a whole number"),
        (WAVES, "hidden", "--size takes a name and a number"),
        (WAVES, "dropout=1", "dropout must be a number from 0"),
        (7, "hidden=5", "variant 7 has no size 'hidden'"),
        ("8-4-2", "hidden=5", "its name gives its sizes"),
    ],
)
def test_a_bad_size_is_refused(network, size, words):
    done = cli_in_process("show", network, "--size", size)
    assert done.returncode == 2 and words in done.stderr


def test_sizes_that_do_not_work_are_refused_with_the_nearest_that_do(tmp_path):
    path = edited(
        tmp_path / "net.py",
        ('        return {"g": (n,)', '        assert hidden % 8 == 0\n        return {"g": (n,)'),
        name="waves",
    )
    with pytest.raises(handgrad.HandgradError, match=r"line 10: .*the nearest sizes that work are hidden = 16 or 24$"):
        handgrad.network(path, n=4, hidden=20)


def test_a_size_is_an_axis_of_a_sweep(tmp_path):
    path = tmp_path / "sweep.yaml"
    path.write_text(f"network: [{WAVES}, 7]\nn: 8\nbackend: numpy\nhidden: [4, 6, 9]\nexclude: {{hidden: 6}}")
    cells, _ = read_grid(path, ["dropout=0,0.5"]).cells(False, 1)
    assert [tuple(cell.sizes.values()) for cell in cells] == [(4, 0), (4, 0.5), (9, 0), (9, 0.5), ()]
    path.write_text(f"network: {WAVES}\n\nhiden: 4")
    with pytest.raises(handgrad.HandgradError, match=r"line 3: unknown key 'hiden' \(did you mean 'hidden'"):
        read_grid(path)


@pytest.mark.exhaustive
def test_a_sweep_over_a_size_is_stored_resumed_and_drawn(tmp_path):
    (tmp_path / "sweep.yaml").write_text(f"network: {WAVES}\nn: 8\nbatch: 4\nbackend: numpy\nhidden: [4, 9]")
    assert cli_in_process("sweep", "sweep.yaml", cwd=tmp_path).returncode == 0
    assert list(handgrad.load_results(tmp_path / "sweep")["hidden"]) == [4, 9]
    assert "already holds 2 of" in cli_in_process("sweep", "sweep.yaml", cwd=tmp_path).stderr
    assert cli_in_process("plot", "sweep", cwd=tmp_path).returncode == 0
    assert list(tmp_path.glob("sweep/*/time-against-hidden.png"))


def test_a_run_keeps_its_sizes_and_starts_from_init(tmp_path):
    options = {"out": tmp_path / "run", "samples": 40, "lr": 1e-9, "quiet": True}
    result = handgrad.train(handgrad.network(WAVES, n=6, hidden=3), epochs=1, **options)
    np.testing.assert_allclose(result.params["g"], 1, atol=1e-6)
    assert handgrad.train(WAVES, epochs=2, resume=True, **options).params["w"].shape == (6, 3)
    x = np.ones((3, 6), np.float32)
    assert len(handgrad.predict(tmp_path / "run", x, quiet=True).drop_duplicates()) == 1  # it applies no dropout


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("return None", "init must return a dict with an array for each of g, w, b, v"),
        ('return params | {"b": [0, 0]}', r"init gives b the shape \[2\], and it must be \[24\]"),
        ('return params | {"b": params["b"] * math.nan}', "not finite"),
        ("return 1 / 0", "line 15: ZeroDivisionError"),
    ],
)
def test_a_wrong_init_is_refused(line, words, tmp_path):
    with pytest.raises(handgrad.HandgradError, match=words):
        handgrad.network(edited(tmp_path / "net.py", ("return params", line), name="waves"), n=4).init()


@pytest.mark.parametrize("shapes", ["self.shapes", "self.shapes(self.n)"])
def test_init_may_make_every_array_itself(shapes, tmp_path):
    line = f"return {{name: np.full(shape, seed) for name, shape in {shapes}.items()}}"
    path = edited(
        tmp_path / "net.py", ("return params", line), ("import math", "import math, numpy as np"), name="waves"
    )
    w = handgrad.network(path, n=4, hidden=2).init(seed=3)["w"]
    assert w.dtype == np.float32 and w.tolist() == [[3, 3]] * 4


class Formula(handgrad.Network):
    def shapes(self, n):
        return {"w": (n, 3), "b": (3,)}

    def predict(self, f, p, x):
        return f.tanh(x @ p["w"] + p["b"])


def test_the_width_may_have_any_name_and_a_size_may_be_zero():
    class Padded(Formula):
        def shapes(self, width=8, extra=0):
            return {"w": (width, 3 + extra), "b": (3 + extra,)}

    assert handgrad.network(Padded, n=5, extra=0).shapes["w"] == (5, 3)
    with pytest.raises(handgrad.HandgradError, match="extra must be at least 0"):
        handgrad.network(Padded, extra=-1)


def test_a_formula_alone_runs_on_the_autodiff_back_ends(tmp_path):
    net = handgrad.network(Formula, n=6)
    (loss, grads), (other_loss, others) = (step(net, backend=name) for name in ("jax-autodiff", "torch"))
    np.testing.assert_allclose([loss, *grads["b"]], [other_loss, *others["b"]], rtol=1e-10)
    with pytest.raises(handgrad.HandgradError, match="has no forward and backward; use jax-autodiff, torch"):
        handgrad.value_and_grad(net)
    result = handgrad.train(net, backend="jax-autodiff", samples=200, lr=0.05, out=tmp_path / "run", quiet=True)
    assert result.rmse < 0.2 and handgrad.predict(tmp_path / "run", net.sample(4)[0], quiet=True).shape == (4, 3)
    assert handgrad.memory(net, backend="torch").tensor_bytes > 0


@pytest.mark.parametrize("command", ["export", "memory"])
def test_a_command_that_needs_the_derivation_says_so(command, tmp_path):
    (tmp_path / "net.py").write_text(WAVES.read_text("utf-8").partition("    def forward")[0], "utf-8")
    done = cli_in_process(command, "net.py", "--n", 8, cwd=tmp_path)
    assert done.returncode == 2 and "net.py has no forward and backward" in done.stderr


@pytest.mark.exhaustive
def test_a_formula_alone_is_checked_and_timed(tmp_path):
    (tmp_path / "net.py").write_text(WAVES.read_text("utf-8").partition("    def forward")[0], "utf-8")
    options = ("net.py", "--n", 8, "--batch", 4, "--device", "cpu", "--precision", "fp32", "--json")
    checked = json.loads(cli_in_process("check", *options, "--backends", "torch,jax-autodiff", cwd=tmp_path).stdout)
    assert checked["passed"] and [each["against"] for each in checked["results"]] == ["jax.grad", "torch autograd"]
    assert "no derivation to check" in checked["not_run"][0]
    timed = json.loads(cli_in_process("bench", *options, "--backends", "numpy,torch", cwd=tmp_path).stdout)
    assert [each["status"] for each in timed["results"]] == ["skipped", "ok"]


def test_misspelt_passes_are_not_taken_for_a_formula_alone(tmp_path):
    path = edited(tmp_path / "net.py", ("def forward", "def foward"), ("def backward", "def backwards"))
    with pytest.raises(handgrad.HandgradError, match=r"needs `def forward.*it has foward"):
        handgrad.network(path)


def test_a_subclass_may_use_any_other_name():
    class Busy(Formula):
        name, digest, family = "mine", 1, None

        def __init__(self):
            self.outputs, self.sizes, self.traced, self.matrix_shapes = 3, [1], None, {hash(self): repr(self)}

        def shapes(self, n, sample=2):
            return {"w": (n, self.outputs), "b": (self.sample(sample),)}

        def sample(self, width):
            return width + 1

    net = handgrad.network(Busy, n=6)
    assert (net.name, net.shapes["b"], net.sample(2)[0].shape) == ("Busy", (3,), (2, 6))


@pytest.mark.exhaustive
def test_targets_are_scaled_beside_a_penalty_and_under_the_huber_loss(tmp_path):
    x = np.random.default_rng(0).standard_normal((64, 16))
    far = [
        handgrad.train(net, x, 1000 + x[:, : net.outputs], epochs=1, out=tmp_path / name, quiet=True).rmse > 100
        for name, net in (("penalty", build("15", 16)), ("huber", own("layer_norm", 16)))
    ]
    assert far == [False, False]
