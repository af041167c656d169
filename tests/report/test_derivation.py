"""The derivation that is made from a network's program: its lines, their order, and their typesetting."""

import json
import re

import numpy as np
import pytest

import handgrad
from handgrad.model import FUNCTIONS, open_network
from handgrad.model.layers import FORMULAS
from handgrad.report import render
from handgrad.report.derivation.diagram import diagram
from handgrad.report.derivation.hard_steps import HARD_STEPS, hard_step
from handgrad.report.derivation.section import _MEANINGS, derivation_parts
from handgrad.report.derivation.steps import derive
from handgrad.report.document import Maths, Paragraph, Section
from handgrad.report.export.notebook import notebook
from handgrad.report.latex import Typesetter, plain
from project import ROOT, TESTS
from support import NAMES, build, cli_in_process

OWN = sorted([ROOT / "examples/gated.py", *TESTS.glob("own_networks/*.py")])


def lines_of(net):
    """Each forward line in plain text, with its backward lines."""
    steps = derive(net).steps
    return {plain(f"${s.forward.equation}$"): [plain(f"${b.equation}$") for b in s.backward] for s in steps}


def test_each_backward_line_stands_beside_the_forward_line_that_it_comes_from():
    assert lines_of(handgrad.network(11)) == {
        "shifts = roll1(w1)": ["dw1 = Σ_j roll_−1(dshifts)"],
        "z = x shifts + b1": ["dshifts = xᵀ dz", "db1 = Σ_i Σ_j dz"],
        "h = σ(z)": ["dz = (dout w2ᵀ) ⊙ h ⊙ (1 − h)"],
        "out = h w2 + b2": ["dw2 = hᵀ dout", "db2 = Σ_i dout"],
        "error = out − y": ["dout = (2/B) error"],
        "L = (1/B) Σ_i error²": [],
    }


def test_a_loops_lines_are_numbered_and_a_huge_network_is_not_run():
    lines = lines_of(handgrad.mlp([100_000, 300_000, 50_000, 10]))
    assert lines["z2 = h1 w2 + b2"] == ["db2 = Σ_i dz2", "dw2 = h1ᵀ dz2", "dh1 = dz2 w2ᵀ"]
    assert lines["h1 = relu(z1)"] == ["dz1 = [h1 > 0] ⊙ dh1"]


def test_a_choice_by_column_is_one_sum():
    forward = "h = [j = 0] ⊙ relu(z) + [j = 1] ⊙ σ(z) + [j = 2] ⊙ tanh(z) + [j = 3] ⊙ z/(1 + |z|)"
    slope = "slope = [j = 0] ⊙ [h > 0] + [j = 1] ⊙ h ⊙ (1 − h) + [j = 2] ⊙ (1 − h²) + [j = 3] ⊙ gap²"
    assert slope in lines_of(handgrad.network(18))[forward]


class Misnamed(handgrad.Network):
    slope = 1

    def shapes(self, n):
        return {"w": (n, 3), "v": (3, 1)}

    def predict(self, f, p, x):
        return f.tanh(x @ p["w"]) @ p["v"]

    def forward(self, ops, p, x, y):
        h = ops.tanh(x @ p["w"])
        error = h @ p["v"] - y
        return error**2, (h, error)

    def backward(self, ops, p, x, saved, dloss):
        h, error = saved
        twice = 2 * error
        dh = dloss * twice @ p["v"].T * (self.slope - h**2)
        return {"w": x.T @ dh, "v": dloss * h.T @ twice}


def test_what_a_value_is_the_gradient_of_is_found_and_not_taken_from_its_name():
    backward = [line for lines in lines_of(handgrad.network(Misnamed, n=8)).values() for line in lines]
    assert any(line.startswith("dh = ∂L/∂(x w) = ") for line in backward)
    assert "twice = B ∂L/∂error = 2 error" in backward
    wrong = lines_of(handgrad.network(type("Wrong", (Misnamed,), {"slope": 2}), n=8))
    assert "dh = ((1/B) twice vᵀ) ⊙ (2 − h²)" in wrong["h = tanh(x w)"]


@pytest.mark.parametrize("name", [*NAMES, *map(str, OWN)], ids=lambda name: name.rpartition("/")[2])
def test_every_symbol_is_defined_once_and_before_it_is_used(name):
    net = open_network(name) if name.endswith(".py") else build(name)
    steps = derive(net).steps
    lines = [*(step.forward for step in steps), *(line for step in reversed(steps) for line in step.backward)]
    symbols = [line.equation.partition(" = ")[0] for line in lines]
    assert len(set(symbols)) == len(symbols) and sum(s.startswith("d") for s in symbols) >= len(net.shapes)
    for place, line in enumerate(lines):
        formula = line.equation.rpartition(" = ")[2]
        later = (re.escape(symbol) for symbol in symbols[place:] if symbol != r"\mathrm{tanh}")
        assert not re.search(rf"(?<![\w\\{{])({'|'.join(later)})(?![\w(]|_\{{)", formula.replace(r"\,", " ")), line


class Brackets(handgrad.Network):
    def shapes(self, n):
        return {"a": (n, n), "b": (n, n)}

    def predict(self, f, p, x):
        first = x - (x - x @ (p["a"] @ p["b"]))
        second = -(first + 1) * (x @ p["a"].T) ** 2
        third = (second * x) @ (p["a"] + p["b"]).T / (2 + first**2)
        return third - -3 * (third / 4 - x)


def test_the_lines_compute_what_the_network_does():
    """They are read back as NumPy, with the ranks that their signs have on paper."""
    net = handgrad.network(Brackets, n=4)
    x, y = net.sample(5)
    names = {"x": x.astype(float), "y": y, "B": 5, "norm": np.linalg.norm, **net.init()}
    for line in lines_of(net):
        code = line.translate(str.maketrans({"−": "-", "⊙": "*", "²": "**2", "ᵀ": ".T"}))
        code = re.sub(r"(\b\d+|/[4B]\)) (?=[\w(‖])", r"\1 * ", re.sub("‖(.*)‖", r"norm(\1)", code))
        exec(re.sub(r"(?<=[\w)]) (?=[\w(])", " @ ", code), names)
    loss, _ = handgrad.value_and_grad(net, "torch", "fp64", "cpu")(net.init(), x, y)
    assert names["L"] == pytest.approx(float(loss), rel=1e-6)


def test_every_function_and_every_sentence_can_be_typeset():
    class All(handgrad.Network):
        def shapes(self, n):
            return {"w_α": (n, 1)}

        def predict(self, f, p, x):
            return sum(getattr(f, name)(x @ p["w_α"]) for name in FUNCTIONS) * 1e-7

    texts = [text.maths(language) for text in (*HARD_STEPS.values(), *_MEANINGS.values()) for language in ("en", "ru")]
    formulas = {formula for text in texts for formula in text.split("$")[1::2]}
    formulas |= {step.forward.equation for step in derive(handgrad.network(All, n=4)).steps}
    typesetter = Typesetter()
    used = {glyph for latex in formulas for glyph in re.findall(r'href="#([\w-]+)"', typesetter.svg(latex))}
    assert used == set(re.findall(r'id="([\w-]+)"', typesetter.definitions()))
    assert not any("\\" in plain(text) or "{" in plain(text) for text in texts)
    assert list(HARD_STEPS) == [str(k) for k in range(1, 19)] and "(i + k) mod n" in hard_step(build("11"), "ru")


@pytest.mark.parametrize("name", ["16", str(TESTS / "own_networks/odd_names.py")], ids=["16", "odd names"])
def test_a_page_and_a_notebook_get_the_formulas_and_the_diagram(name):
    net = open_network(name)
    text = "".join(json.loads(notebook(net, 4, "ru"))["cells"][2]["source"])
    assert "](data:image/png;base64,iVBORw0KGgo" in text
    assert len({line.count("|") for line in text.splitlines() if line.startswith("|")}) == 1
    page = render.files("page", "", [Section("", derivation_parts(net))], "en")["page.html"].decode()
    assert 'aria-label="L = (1/B) Σ_i' in page and "$" not in page and "http" not in page


@pytest.mark.parametrize("name", FORMULAS)
def test_a_layer_is_derived_from_dout_to_dx(name):
    layer = handgrad.layer(name, n=16)
    lines = lines_of(layer)
    assert list(lines)[-1].startswith("out = ") and any(line.startswith("dx = ") for line in next(iter(lines.values())))
    assert hard_step(layer, "ru")


def test_only_a_formula_is_typeset_and_the_text_around_it_stays_text():
    parts = [Paragraph("$a$ <b>"), Paragraph(Maths("$a$ <b>"))]
    pages = render.files("page", "", [Section("", parts)], "en")
    assert pages["page.html"].count(b'class="maths"') == 1 and b"<b>" not in pages["page.html"]
    assert rb"\$a\$ \<b\>" in pages["page.md"] and rb"$a$ \<b\>" in pages["page.md"]


def test_a_network_too_deep_to_draw_still_has_its_lines():
    net = handgrad.mlp([8] * 60)
    assert diagram(net) is None and "dz1 = [h1 > 0] ⊙ dh1" in lines_of(net)["h1 = relu(z1)"]


def test_show_prints_the_steps():
    text = " ".join(cli_in_process("show", 15).stdout.split())
    assert "h = σ(z) B × hidden" in text and "dz = (dout w2ᵀ + (2/B) h) ⊙ h ⊙ (1 − h)" in text and "two paths" in text


def test_a_parameter_that_the_lines_spell_in_another_way_is_named():
    class Capital(handgrad.Network):
        def shapes(self, n):
            return {"W": (n, 2), "v": (2, 1)}

        def predict(self, f, p, x):
            return x @ p["W"] @ p["v"]

    net = handgrad.network(Capital, n=4)
    assert derive(net).renamed == [r"W\to w"] and not derive(build("7")).renamed
    page = render.files("page", "", [Section("", derivation_parts(net))], "en")["page.html"].decode()
    assert 'aria-label="W → w"' in page
