"""The hand-written C++ kernels under sanitizers, for other instruction sets and with another compiler.

Most of a build's time goes to the kernels, so each toolchain builds one program that holds several networks.
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import handgrad
from handgrad.backends import open_backend
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import draw_case
from handgrad.model import dropout
from handgrad.model.precision import PRECISIONS
from handgrad_native.cache import SOURCES
from native_builds import TOOLCHAINS, built_with, in_namespaces, needs_x86, run, source_of
from support import build, python

pytestmark = pytest.mark.exhaustive
FP32 = PRECISIONS["fp32"]
# Between them, these use every kernel and every kind of load. At these widths they do not fit the L2 cache.
WIDTHS = {"2": 1300, "8": 100_005, "11": 20_005, "13": 1301, "16": 1300, "17": 1302, "18": 25_001, "mlp": 3001}


def driver_source():
    entry = (SOURCES / "cpu/entry.hpp").read_text().replace("#pragma once", "").replace('"C"', '"C++"')
    run_case = Path(__file__).with_name("toolchain_driver.hpp").read_text()
    networks = [source_of(build(name)).replace('#include "cpu/entry.hpp"', entry) + run_case for name in WIDTHS]
    headers = "".join(f"#include <{name}>\n" for name in ("cmath", "cstdio", "cstdlib", "vector"))
    calls = "".join(f"part{index}::run_case(&pool);\n" * 2 for index in range(len(WIDTHS)))
    sparse = Path(__file__).with_name("toolchain_sparse.hpp").read_text()
    main = f"int main() {{\ncheck_sparse();\nThreadPool pool(3);\n{calls}}}\n"
    return headers + in_namespaces(networks) + sparse + main


@pytest.fixture(scope="module")
def cases():
    """Two for each network, in the driver's order: a large batch that goes through in blocks, and wide layers."""
    found = []
    for name, width in WIDTHS.items():
        narrow = handgrad.mlp([67, 35, 1, 9]) if name == "mlp" else build(name)
        for net, batch in (narrow, 2003), (build(name, width), 11):
            case = draw_case(net, batch, FP32)
            found.append((net, case, compute_reference(net, case)))
    return found


def as_bytes(net, case):
    plan = open_backend("cpp", net, "fp32", "cpu").plan(len(case.x), split=False)
    y = np.empty((0, 0)) if case.y is None else case.y.reshape(len(case.x), -1)
    pieces = [np.array([*plan.sizes, *dropout.site_words(case.seed, plan.dropout_sites)], np.uint64)]
    for matrix in map(np.atleast_2d, (case.x, y, *case.params.values())):
        pieces += [np.array(matrix.shape, np.int64), matrix.astype(np.float32)]
    return b"".join(piece.tobytes() for piece in pieces)


@needs_x86
@pytest.mark.parametrize("toolchain", TOOLCHAINS)
def test_the_kernels_agree_with_float64(toolchain, cases, tmp_path):
    program = built_with(toolchain, tmp_path, driver_source(), f"-I{SOURCES}")
    given = b"".join(as_bytes(net, case) for net, case, _ in cases)
    done = subprocess.run(program, input=given, capture_output=True, timeout=600)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    left = np.frombuffer(done.stdout, np.float32)
    for net, case, reference in cases:
        for passes in ("the step", "forward and backward"):
            loss, *grads, left = np.split(left, np.cumsum([1, *(values.size for values in case.params.values())]))
            named = {name: grad.reshape(net.shapes[name]) for name, grad in zip(case.params, grads, strict=True)}
            tensor, error = reference.worst(loss.reshape(()), named)
            assert error <= FP32.bound, f"{tensor} of {net} after {passes}"
    assert left.size == 0


@pytest.mark.skipif(sys.platform != "linux", reason="preloads a sanitizer")
def test_the_back_end_under_sanitizers():
    """Here the arrays and their sizes come from Python."""
    runtimes = [
        run(["g++", f"-print-file-name={library}"]).stdout.strip() for library in ("libasan.so", "libstdc++.so")
    ]
    compiler = "g++ -Dalways_inline=unused -fno-inline -fsanitize=address,undefined -fno-sanitize-recover=all"
    sanitized = {"CXX": compiler, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    program = """
import handgrad
for n, batch in (135, 1001), (100_005, 9), (15, 1):
    net = handgrad.network(8, n, 5)
    arguments = net.init(), *net.sample(batch)
    ours, numpy = handgrad.value_and_grad(net, "cpp", threads=3), handgrad.value_and_grad(net, "numpy")
    print(ours(*arguments)[0] / numpy(*arguments)[0])
"""
    done = python("-c", program, env=os.environ | sanitized)
    assert (done.returncode, done.stderr) == (0, "")
    assert list(map(float, done.stdout.split())) == pytest.approx([1, 1, 1], rel=1e-4)
