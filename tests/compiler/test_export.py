"""The exported programs, built by their own commands and run. `make exports` runs the tests marked `exhaustive`."""

import functools
import os
import re
import runpy
import subprocess
import sys

import pytest

import handgrad
from handgrad.compiler.export.programs import programs
from handgrad_native import nvcc
from handgrad_native.cache import SOURCES
from native_builds import GXX, UNOPTIMIZED, assert_passes, built_with, compiled, needs_x86, run, written
from project import TESTS
from support import EVERY_LAYOUT, EVERY_OP, NAMES, build, cli_in_process, sampled

AWKWARD = {"mlp": "--n0 67 --n1 35 --n2 1 --n3 9", "mlp-squared": "--n0 67 --n1 35 --n2 18 --n3 1"}
exhaustive = pytest.mark.exhaustive


@functools.cache
def files_of(name):
    return programs(build(name, 96, 4), 24)


def awkward(name, batch=37):
    """Other sizes than it was exported with."""
    sizes = AWKWARD.get(name) or f"--n {134 if name in ('10', '17') else 135}"
    return f"--batch {batch} {sizes}" + " --m 5" * (name in ("6", "8", "11", "14"))


def briefly_timed(text):
    """Each of the ten times is then of one call, and not of 20 ms of calls."""
    assert text.count("milliseconds(calls) < 20") == 1
    return text.replace("milliseconds(calls) < 20", "milliseconds(calls) < 0")


def python_program(folder, text):
    """Any warning is an error, and our own package cannot be imported."""
    path = written(folder, "nn.py", text)
    launcher = f"import sys, runpy; sys.modules['handgrad'] = None; runpy.run_path({str(path)!r}, run_name='__main__')"
    return [sys.executable, "-W", "error", "-c", launcher]


def on_fibers(folder, text, flags=UNOPTIMIZED):
    text = re.sub(r"kernel<<<(.+)>>>\((\w+)\)", r"run_on_fibers(kernel, \1, \2)", text)
    command = [*GXX, *flags, "-D_GLIBCXX_ASSERTIONS", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
    command += ["-Wno-unknown-pragmas", "-Wno-sign-compare"]  # g++ would warn of these in the GPU's code
    return compiled(folder, [*command, "-I", TESTS / "cuda_on_cpu"], "nn_tensor.cpp", briefly_timed(text))


def test_python_stands_alone(tmp_path):
    assert_passes(run(python_program(tmp_path, files_of("2")["nn.py"]), awkward("2")))


@sampled()
@pytest.mark.filterwarnings("error")
def test_python(name, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["nn.py", *awkward(name).split()])
    path = written(tmp_path, "nn.py", briefly_timed(files_of(name)["nn.py"]))
    with pytest.raises(SystemExit) as ending:
        runpy.run_path(str(path), run_name="__main__")
    assert_passes(subprocess.CompletedProcess(sys.argv, ending.value.code, *capsys.readouterr()))


@sampled("16", names=["16", "8"])
def test_cpp(name, tmp_path):
    program = compiled(tmp_path, GXX, "nn.cpp", files_of(name)["nn.cpp"])
    assert_passes(run(program))
    assert_passes(run(program, awkward(name, batch=1)))


@sampled()
def test_cpp_is_whole_and_gets_no_warning(name, tmp_path):
    """Its model and its trials are also in the CUDA program, where the next test runs them."""
    command = ["clang++", "-std=c++17", "-fsyntax-only", "-Wall", "-Werror"]
    compiled(tmp_path, command, "nn.cpp", files_of(name)["nn.cpp"])


@sampled()
def test_cuda_on_the_cpu(name, tmp_path):
    batch = 530 if name in EVERY_OP else 37  # the larger one gives each kernel several blocks of rows
    assert_passes(run(on_fibers(tmp_path, files_of(name)["nn_tensor.cu"]), awkward(name, batch)), devices=2)


@exhaustive
@needs_x86
@pytest.mark.parametrize(("toolchain", "name"), [("address-undefined-native", "6"), ("thread", "8"), ("neon", "14")])
def test_the_trials_in_other_builds(toolchain, name, tmp_path):
    """tests/backends/test_toolchains.py does this for the kernels."""
    program = built_with(toolchain, tmp_path, briefly_timed(files_of(name)["nn.cpp"]))
    assert_passes(run(program, awkward(name, batch=2003) + " --threads 3"))


@exhaustive
def test_cuda_builds_and_fails_without_a_gpu(tmp_path):
    program = compiled(tmp_path, [nvcc.find_nvcc(), "-O2"], "nn_tensor.cu", files_of("18")["nn_tensor.cu"])
    assert b"matmul_kernel" in program[0].read_bytes()
    done = run(program, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and done.stderr.startswith("CUDA error: ")


@sampled(names=[name for name in EVERY_OP if name != "18"])
def test_cuda_compiles_for_tensor_cores(name, tmp_path):
    compiled(tmp_path, [nvcc.find_nvcc(), "-cubin"], "nn_tensor.cu", files_of(name)["nn_tensor.cu"])
    assert (b"matmul_kernel" in (tmp_path / "nn_tensor.cubin").read_bytes()) == (name != "8")


def test_the_sample_of_networks_calls_every_hand_written_function_that_any_network_calls():
    def calls(*texts):
        return {word for text in texts for word in re.findall(r"(\w+)[(<]", re.sub("//.*", "", text))}

    hand_written = calls(*(path.read_text(encoding="utf-8") for path in SOURCES.rglob("*.*")))
    sample, whole = (calls(*(files_of(name)["nn_tensor.cu"] for name in names)) for names in (EVERY_OP, NAMES))
    assert "roll_columns" in hand_written & sample and hand_written & whole <= sample


@pytest.mark.gpu
@pytest.mark.parametrize("name", EVERY_LAYOUT)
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
    program = builders[file](tmp_path, text) if file in builders else compiled(tmp_path, GXX + UNOPTIMIZED, file, text)
    done = run(program)
    assert done.returncode == 1 and re.findall(r"(\w+): .*MISMATCH", done.stdout) == ["dw1", "db1"]
    for arguments, cause in [("--n 15", "n // 16 >= 1"), ("--batch 0", "whole number"), ("--size 3", "--size")]:
        done = run(program, arguments)
        assert done.returncode == 2 and cause in done.stderr


@exhaustive
@pytest.mark.parametrize("name", ["2", "mlp"])
def test_a_fault_that_only_a_large_batch_shows_fails(name, tmp_path):
    text = files_of(name)["nn.cpp"]
    program = compiled(tmp_path, GXX + UNOPTIMIZED, "nn.cpp", text.replace("!is_first_}", "false}"))
    done = run(program, f"--batch 8192 --threads 2 {'--n 256' if name == '2' else '--n0 256 --n1 64'}")
    assert done.returncode == 1 and done.stdout.index("MISMATCH") > done.stdout.index("repeats")


@exhaustive
def test_a_deep_perceptron_on_few_rows_raises_no_false_alarm(tmp_path):
    program = on_fibers(tmp_path, programs(handgrad.mlp([64, 256, 256, 256, 10]), 1)["nn_tensor.cu"], ["-O1"])
    for inputs, batch in [(256, 2), (500, 1), (500, 4), (600, 4), (768, 4)]:
        assert_passes(run(program, f"--n0 {inputs} --batch {batch}"), devices=2)
    done = run(program, "--n4 1")
    assert done.returncode == 2 and "n4 >= 2" in done.stderr


@pytest.mark.parametrize(("name", "biases"), [("1", "b1"), ("10", "b1"), ("17", "b2"), ("18", "b1"), ("mlp", "b1 b2")])
def test_every_relus_bias_is_moved_clear_of_its_kink(name, biases):
    net = build(name)
    places = ", ".join(str(list(net.shapes).index(bias)) for bias in biases.split())
    assert places and f"kReluBiases{{{places}}};" in programs(net, 8)["nn_tensor.cu"]


def test_only_the_kernels_in_use_are_there():
    def has(name, word):
        return [bool(re.search(rf"\b{word}\b", text)) for text in files_of(name).values()]

    assert has("8", "group_outer") == has("2", "dropout_keep") == has("11", "roll_columns") == [True] * 3
    assert has("7", "group_outer") == has("7", "dropout_keep") == has("7", "roll_columns") == [False] * 3
    assert has("8", "micro_kernel") == has("8", "wmma::mma_sync") == [False] * 3
    assert has("7", "wmma::mma_sync") == [False, False, True]
    for name in NAMES:
        assert has(name, "wmma::mma_sync")[2] == (name not in ("6", "8", "14"))
        assert not any(re.search(r'#include "|import handgrad', text) for text in files_of(name).values())


def test_the_command_keeps_earlier_files(tmp_path):
    (tmp_path / "nn.py").write_text("my changes")
    done = cli_in_process("export", 8, "--n", 48, "--m", 6, "--out", tmp_path)
    assert done.returncode == 0 and (tmp_path / "earlier-1/nn.py").read_text() == "my changes"
    for file in ("nn.py", "nn.cpp", "nn_tensor.cu"):
        assert "--batch 256 --n 48 --m 6" in (tmp_path / file).read_text(encoding="utf-8")
    done = cli_in_process("export", 8, "--n", 50, "--out", tmp_path / "new")
    assert done.returncode == 2 and "m must divide n" in done.stderr and not (tmp_path / "new").exists()
