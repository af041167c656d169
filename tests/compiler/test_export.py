"""The exported programs, built by their own commands and run. `make exports` runs the tests marked `exhaustive`."""

import functools
import os
import platform
import re
import shutil
import sys

import pytest

import handgrad
from exports import GXX, assert_passes, compiled, run, written
from handgrad.compiler.export.programs import programs
from handgrad_native import nvcc
from project import TESTS
from support import NAMES, build, cli, python, sampled

AWKWARD = {"mlp": "--n0 67 --n1 35 --n2 1 --n3 9", "mlp-squared": "--n0 67 --n1 35 --n2 18 --n3 1"}
exhaustive = pytest.mark.exhaustive


@functools.cache
def files_of(name):
    return programs(build(name, 96, 4), 24)


def awkward(name, batch=37):
    """Other sizes than it was exported with."""
    sizes = AWKWARD.get(name) or f"--n {134 if name in ('10', '17') else 135}"
    return f"--batch {batch} {sizes}" + " --m 5" * (name in ("6", "8", "11", "14"))


def python_program(folder, text):
    """Any warning is an error, and our own package cannot be imported."""
    path = written(folder, "nn.py", text)
    launcher = f"import sys, runpy; sys.modules['handgrad'] = None; runpy.run_path({str(path)!r}, run_name='__main__')"
    return [sys.executable, "-W", "error", "-c", launcher]


def on_fibers(folder, text):
    text = re.sub(r"kernel<<<(.+)>>>\((\w+)\)", r"run_on_fibers(kernel, \1, \2)", text)
    stand_ins = TESTS / "cuda_on_cpu"
    command = ["g++", "-O1", "-march=native", "-pthread", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing", "-I", stand_ins]
    return compiled(folder, command, "nn_tensor.cpp", text)


@sampled("2")
def test_python(name, tmp_path):
    assert_passes(run(python_program(tmp_path, files_of(name)["nn.py"]), awkward(name)))


@sampled("16")
def test_cpp(name, tmp_path):
    program = compiled(tmp_path, GXX, "nn.cpp", files_of(name)["nn.cpp"])
    assert_passes(run(program))
    assert_passes(run(program, awkward(name, batch=1)))


@sampled()
def test_cuda_on_the_cpu(name, tmp_path):
    assert_passes(run(on_fibers(tmp_path, files_of(name)["nn_tensor.cu"]), awkward(name, batch=530)), devices=2)


@sampled()
def test_cuda_builds_with_tensor_cores_and_fails_without_a_card(name, tmp_path):
    program = compiled(tmp_path, [nvcc.find_nvcc(), "-O2"], "nn_tensor.cu", files_of(name)["nn_tensor.cu"])
    assert (b"matmul_kernel" in program[0].read_bytes()) == (name not in ("6", "8", "14"))
    done = run(program, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and done.stderr.startswith("CUDA error: ")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_cuda(name, tmp_path):
    program = compiled(tmp_path, [nvcc.find_nvcc(), "-O2", "-lcublas"], "nn_tensor.cu", files_of(name)["nn_tensor.cu"])
    assert_passes(run(program, awkward(name)), devices=2)
    assert_passes(run(program, "--batch 4100 " + ("--n0 1056 --n1 300" if "mlp" in name else "--n 1056")), devices=2)


@exhaustive
@pytest.mark.parametrize("file", ["nn.py", "nn.cpp", "nn_tensor.cu"])
def test_a_wrong_slope_and_a_wrong_call_fail(file, tmp_path):
    """In the CUDA program, only the GPU's slope is wrong."""
    before, slope, after = files_of("12")[file].rpartition("(1 - h)" if file == "nn.py" else "(1.0f - h_ij)")
    text = before + slope.replace("(1.0f", "(1.1f").replace("(1 ", "(1.1 ") + after
    builders = {"nn.py": python_program, "nn_tensor.cu": on_fibers}
    program = builders[file](tmp_path, text) if file in builders else compiled(tmp_path, GXX, file, text)
    done = run(program)
    assert done.returncode == 1 and re.findall(r"(\w+): .*MISMATCH", done.stdout) == ["dw1", "db1"]
    for arguments, cause in [("--n 15", "n >= 16"), ("--batch 0", "whole number"), ("--size 3", "--size")]:
        done = run(program, arguments)
        assert done.returncode == 2 and cause in done.stderr


@exhaustive
@pytest.mark.parametrize("name", ["2", "mlp"])
def test_a_fault_that_only_a_large_batch_shows_fails(name, tmp_path):
    text = files_of(name)["nn.cpp"]
    program = compiled(tmp_path, GXX, "nn.cpp", text.replace("!is_first_}", "false}"))
    done = run(program, f"--batch 8192 --threads 2 {'--n 256' if name == '2' else '--n0 256 --n1 64'}")
    assert done.returncode == 1 and done.stdout.index("MISMATCH") > done.stdout.index("repeats")


@exhaustive
def test_a_deep_perceptron_on_few_rows_raises_no_false_alarm(tmp_path):
    program = on_fibers(tmp_path, programs(handgrad.mlp([64, 256, 256, 256, 10]), 1)["nn_tensor.cu"])
    for inputs, batch in [(256, 2), (500, 1), (500, 4), (600, 4), (768, 4)]:
        assert_passes(run(program, f"--n0 {inputs} --batch {batch}"), devices=2)
    done = run(program, "--n4 1")
    assert done.returncode == 2 and "n4 >= 2" in done.stderr


# Between them, these use every kernel and every kind of load. The second size does not fit the L2 cache.
KERNEL_USERS = {"2": 1300, "8": 100_005, "11": 20_001, "13": 1301, "16": 1300, "17": 1302, "18": 25_001, "mlp": 3001}
SANITIZED = ["g++", "-O1", "-g1", "-pthread", "-fno-sanitize-recover=all"]
BUILDS = {
    "address-undefined-native": [*SANITIZED, "-fsanitize=address,undefined", "-march=native"],
    "address-undefined-portable": [*SANITIZED, "-fsanitize=address,undefined"],
    "thread": [*SANITIZED, "-fsanitize=thread", "-march=native"],
    "avx2": [*GXX, "-march=x86-64-v3"],
    "neon": ["aarch64-linux-gnu-g++", "-O2", "-pthread", "-Wall", "-Werror", "-static"],
    "clang": ["clang++", "-std=c++17", *GXX[1:]],
}


@exhaustive
@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 targets, and emulates Arm")
@pytest.mark.parametrize("name", KERNEL_USERS)
@pytest.mark.parametrize("kind", BUILDS)
def test_other_builds(kind, name, tmp_path):
    assert shutil.which(BUILDS[kind][0]), "see .ci/run for the packages to install"
    program = compiled(tmp_path, BUILDS[kind], "nn.cpp", files_of(name)["nn.cpp"])
    # Without address randomisation, since ThreadSanitizer cannot map its memory under newer kernels' layouts.
    program = {"neon": ["qemu-aarch64"], "thread": ["setarch", "-R"]}.get(kind, []) + program
    assert_passes(run(program, awkward(name, batch=2003) + " --threads 3"))
    large = f"--n0 {KERNEL_USERS[name]} --n1 70" if name == "mlp" else f"--n {KERNEL_USERS[name]}"
    assert_passes(run(program, f"{awkward(name, batch=11)} {large} --threads 3"))


@exhaustive
@pytest.mark.skipif(sys.platform != "linux", reason="preloads a sanitizer")
@pytest.mark.parametrize("name", ["7", "18"])
def test_the_back_end_under_sanitizers(name):
    """An export has no fused step, and is not called from Python."""
    runtimes = [
        run(["g++", f"-print-file-name={library}"]).stdout.strip() for library in ("libasan.so", "libstdc++.so")
    ]
    compiler = "g++ -fsanitize=address,undefined -fno-sanitize-recover=all"
    sanitized = {"CXX": compiler, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    program = f"""
import handgrad
for n, batch in (135, 1001), (30_001 if {name} == 18 else 1001, 9), (16, 1):
    net = handgrad.network({name}, n)
    arguments = net.init(), *net.sample(batch)
    ours, numpy = handgrad.value_and_grad(net, "cpp", threads=3), handgrad.value_and_grad(net, "numpy")
    print(ours(*arguments)[0] / numpy(*arguments)[0])
"""
    done = python("-c", program, env=os.environ | sanitized)
    assert (done.returncode, done.stderr) == (0, "")
    assert list(map(float, done.stdout.split())) == pytest.approx([1, 1, 1], rel=1e-4)


@pytest.mark.parametrize("name", ["1", "10", "17", "18", "mlp"])
def test_every_relus_bias_is_moved_clear_of_its_kink(name):
    net = build(name)
    places = ", ".join(str(list(net.shapes).index(bias)) for bias in net.relu_biases)
    assert places and f"kReluBiases{{{places}}};" in programs(net, 8)["nn_tensor.cu"]


def test_only_the_kernels_in_use_are_there():
    def has(name, word):
        return [bool(re.search(rf"\b{word}\b", text)) for text in files_of(name).values()]

    assert has("8", "group_outer") == has("2", "dropout_keep") == has("11", "roll_columns") == [True] * 3
    assert has("7", "group_outer") == has("7", "dropout_keep") == has("7", "roll_columns") == [False] * 3
    assert has("8", "micro_kernel") == has("8", "wmma::mma_sync") == [False] * 3
    assert has("7", "wmma::mma_sync") == [False, False, True]
    for name in NAMES:
        assert not any(re.search(r'#include "|import handgrad', text) for text in files_of(name).values())


def test_the_command_keeps_earlier_files(tmp_path):
    (tmp_path / "nn.py").write_text("my changes")
    done = cli("export", 8, "--n", 48, "--m", 6, "--out", tmp_path)
    assert done.returncode == 0 and (tmp_path / "earlier-1/nn.py").read_text() == "my changes"
    for file in ("nn.py", "nn.cpp", "nn_tensor.cu"):
        assert "--batch 256 --n 48 --m 6" in (tmp_path / file).read_text(encoding="utf-8")
    done = cli("export", 8, "--n", 50, "--out", tmp_path / "new")
    assert done.returncode == 2 and "does not divide" in done.stderr and not (tmp_path / "new").exists()
