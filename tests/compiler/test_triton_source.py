"""The plain Triton kernels, the code that is generated around them, and the table of matmul regimes."""

import ast
import itertools
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import handgrad
import handgrad_kernels
from handgrad.backends import open_backend
from handgrad.backends.triton import TritonTarget
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import draw_case
from handgrad.compiler.codegen.triton import formulas
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad_kernels.compiler import compile_kernels
from handgrad_kernels.tiles import MATMUL_REGIMES, MatmulProblem, matmul_tiles
from handgrad_native.blocks import Limits
from handgrad_native.cache import cache_folder
from support import NAMES, build, python

H100 = Limits(90, 132, 232_448)


def kernels_of(net, batch, limits=H100):
    backend = open_backend("triton", net, "bf16", "cpu")
    backend.target = TritonTarget(limits, "bf16")
    return [kernel for kernel, _ in generate_plan(backend.plan(batch, False), backend.precision, limits)["step"]]


def name_values(monkeypatch, words):
    """Makes the values ask for these names in turn."""
    wishes, take_name = itertools.cycle(words), formulas.take_name
    monkeypatch.setattr(formulas, "take_name", lambda _, taken: take_name(next(wishes), taken))


def test_every_name_that_an_epilogue_needs_is_kept_from_the_derivation(monkeypatch):
    name_values(monkeypatch, ["value"])
    sources = [kernel.source for name in NAMES for n in (135, 4000) for kernel in kernels_of(build(name, n), 4100)]
    functions = [node for source in sources for node in ast.parse(source).body if isinstance(node, ast.FunctionDef)]
    statements = [line for node in functions if node.name.startswith(("epilogue", "setup")) for line in node.body]
    needed = {node.id for line in statements for node in ast.walk(line) if isinstance(node, ast.Name)}
    needed = {name for name in needed if not name.startswith("value")}
    assert {"tl", "args", "sigmoid"} <= needed <= formulas.RESERVED


@pytest.mark.parametrize("name", ["2", "8"])
def test_a_derivation_may_name_its_values_as_the_kernels_name_theirs(name, monkeypatch):
    name_values(monkeypatch, ["args", "tl", "rows", "sigmoid", "columns", "origin", "narrow", "matmul"])
    backend = open_backend("triton", build(name, 80), "fp16", "cpu")
    case = draw_case(backend.net, 21, backend.precision)
    result = backend.step(backend.place(case.params, case.x, case.y), case.seed)
    assert compute_reference(backend.net, case).worst(*result)[1] <= backend.precision.bound


def test_paired_matmuls_load_a_shared_tile_once(tmp_path, monkeypatch):
    """Variant 17 multiplies the even and the odd columns of x. Each of its two callbacks loads the same tile."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = kernels_of(handgrad.network(17, 1024), 256)[0]
    assert len(re.findall(r"\bargs\.x_desc\.load", kernel.source)) == 2
    compile_kernels([replace(kernel, source=f"{kernel.source}# {tmp_path}\n")], 90, cache_folder())
    (ttir,) = tmp_path.glob("*/*.ttir")
    assert len(re.findall(r"tt\.descriptor_load %x_desc\b", ttir.read_text())) == 1


def test_a_change_deep_in_a_plain_kernel_changes_the_cache_key(tmp_path):
    kernel = kernels_of(handgrad.network(15, 1024), 65536)[0]
    (tmp_path / "generated.py").write_text(kernel.source)
    package = shutil.copytree(Path(handgrad_kernels.__file__).parent, tmp_path / "handgrad_kernels")

    def key():
        script = f"import generated; print(generated.{kernel.name}.cache_key)"
        return python("-c", script, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)}, check=True).stdout

    before, text = key(), (package / "matmul.py").read_text()
    assert key() == before
    (package / "matmul.py").write_text(text.replace("pid_k * K_STEPS + step", "(step + pid_k * K_STEPS)"))
    assert key() != before


@pytest.mark.parametrize(
    ("regime", "sizes", "count", "tile", "split_k"),
    [
        ("paired matmuls apart", (8192, 512, 8192), 2, (128, 256, 64), 1),
        ("persistent", (65536, 64, 1024), 1, (64, 64, 128), 1),
        ("split-K", (1024, 64, 65536), 1, (64, 64, 128), 8),
        ("latency-bound", (256, 64, 1024), 1, (16, 64, 256), 1),
        ("short K", (8192, 8192, 512), 1, (128, 128, 64), 1),
        ("narrow N", (20000, 128, 1024), 1, (64, 128, 64), 1),
        ("compute-bound", (8192, 8192, 8192), 1, (128, 256, 64), 1),
    ],
)
def test_each_regime_takes_its_kind_of_matmul(regime, sizes, count, tile, split_k):
    problem = MatmulProblem(*sizes, "bf16", H100, count, rights=count, left_is_computed=False)
    applying = [name for name, choose in MATMUL_REGIMES.items() if choose(problem, *problem.largest_tile())]
    tiles = matmul_tiles(problem)
    assert (applying[0], (tiles.block_m, tiles.block_n, tiles.block_k), tiles.split_k) == (regime, tile, split_k)
