"""A user's network is compiled for all its sizes where its code allows that, and otherwise for the size at hand."""

import pytest

import handgrad
from handgrad.bench.check.schedule import Runner
from handgrad.compiler.cpu.general import generalised
from handgrad.report.export.programs import programs
from native_builds import source_of
from own_support import FILES, edited
from support import assert_agrees

HIDDEN = "max(n // 8, 16)"


def test_one_source_serves_every_size():
    assert source_of(handgrad.network(FILES["waves"], 40, hidden=1)) == source_of(handgrad.network(FILES["waves"], 999))


@pytest.mark.parametrize(
    ("hidden", "n", "is_free"),
    [
        (HIDDEN, 200, True),
        (HIDDEN, 40, False),  # the maximum goes the other way at the sizes that the symbol stands for
        ("-(-n // 8)", 41, False),  # C++ rounds a negative quotient the other way
        ("int(n**0.5)", 40, False),
        ("3 if n == 40 else n // 8", 40, False),
        ("{40: 3}.get(n, n // 8)", 40, False),  # no comparison shows this one
        ("n // 8 if isinstance(n, int) else 3", 40, False),
        ("n // 8 + n % 2", 41, True),
    ],
)
def test_a_size_is_free_only_where_the_code_does_the_same_with_a_symbol(hidden, n, is_free, tmp_path):
    net = handgrad.network(edited(tmp_path / "net.py", (HIDDEN, hidden)), n)
    assert generalised(net)[1] == ({"n": n} if is_free else {})


@pytest.mark.parametrize("n", [40, 200])
def test_cpp_is_right_with_a_fixed_size_and_with_a_free_one(n):
    assert_agrees(handgrad.network(FILES["gated"], n), 5, Runner("cpp", "cpu", "fp32"))


def test_a_size_that_counts_layers_stays_fixed_beside_free_ones(tmp_path):
    changes = (
        ("dropout=0.25)", "dropout=0.25, depth=2)"),
        ("x * x) / self.n", "x * x) / self.n * len(range(self.depth))"),
    )
    assert generalised(handgrad.network(edited(tmp_path / "net.py", *changes, name="waves"), 8))[1] == {
        "n": 8,
        "hidden": 24,
    }


@pytest.mark.parametrize(
    ("hidden", "allowed", "refused"), [(HIDDEN, 128, 127), ("3 if n == 1000 else n // 8", 8, 1000), ("n // 8", 8, 7)]
)
def test_an_exported_program_refuses_sizes_at_which_the_code_would_do_otherwise(hidden, allowed, refused, tmp_path):
    program = {"__name__": "nn"}
    exec(programs(handgrad.network(edited(tmp_path / "net.py", (HIDDEN, hidden)), 200), 4)["nn.py"], program)
    assert program["Sizes"](4, allowed).n == allowed
    with pytest.raises(ValueError, match="this network needs"):
        program["Sizes"](4, refused)


@pytest.mark.parametrize("cut", ["::-2", "::-3", "n // 3 : n % 3 : -2", "-2:0:-1", "1::2"])
def test_an_exported_program_takes_the_same_slice_at_every_width(cut):
    class Sliced(handgrad.Network):
        def shapes(self, n):
            return {"w": (1,)}

        def predict(self, f, p, x):
            return p["w"] * f.row_sum(eval(f"x[:, {cut}]", {"x": x, "n": self.n}))

        def forward(self, ops, p, x, y):
            out = self.predict(ops, p, x)
            return (out - y) ** 2, (out - y) * out

        def backward(self, ops, p, x, saved, dloss):
            return {"w": ops.column_sum(2 * dloss * saved) / p["w"]}

    program = {"__name__": "nn"}
    exec(programs(handgrad.network(Sliced, 30), 4)["nn.py"], program)
    for n in (3, 12, 13):
        assert program["agrees_with_autograd"](program["Sizes"](4, n))
