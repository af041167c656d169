import contextlib
import io
import re
import runpy
import sys

import numpy as np
import pytest

import handgrad
from handgrad.bench.check.run import gradcheck
from project import ROOT
from support import exhaustive


def printed_by(example, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [example, *map(str, arguments)])
    with contextlib.redirect_stdout(text := io.StringIO()):
        runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    return [
        [float(number) for number in re.findall(r"\d+\.\d+(?:e-\d+)?", line)] for line in text.getvalue().splitlines()
    ]


@pytest.mark.parametrize("backend", [exhaustive("jax"), pytest.param("triton", marks=pytest.mark.gpu)])
def test_the_transformer_learns_as_the_plain_one_does(backend, monkeypatch):
    sizes = ["--width", 64, "--depth", 1, "--context", 64, "--batch", 4, "--steps", 60, "--backend", backend]
    plain, ours, _ = printed_by("transformer.py", monkeypatch, ROOT / "LICENSE", *sizes)
    assert len(ours) == 10 and ours[-1] < 0.7 * ours[0]
    assert np.allclose(ours, plain, rtol=0.01)


@pytest.mark.exhaustive
def test_swapped_blocks_keep_the_outputs_and_go_on_training(monkeypatch):
    (change,), (first,), _, (last,) = printed_by("swap_blocks.py", monkeypatch)
    assert change < 1e-4 and last < first / 10


@pytest.mark.exhaustive
def test_the_manuals_code_runs(tmp_path):
    use, own = re.findall(r"```python\n(.*?)```", (ROOT / "docs/layers.md").read_text(encoding="utf-8"), re.DOTALL)
    exec(use, names := {})
    assert names["dx"].shape == (8, 32, 64) and names["module"].w_up.grad.any()
    (path := tmp_path / "scale.py").write_text(own, encoding="utf-8")
    assert "status" not in gradcheck(handgrad.layer(path, n=8))
