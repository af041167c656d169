"""The exported programs and the notebook, built and run."""

import functools
import json
import os
import re
import shlex
import shutil
import sys

import numpy as np
import pytest

import handgrad
from exported import (
    ON_STAND_IN,
    STRICT,
    brief,
    built_for_stand_in,
    built_together,
    losses_of,
    python_names,
    run_python,
)
from handgrad.model import VARIANTS
from handgrad.report.export.commands import nvcc_command
from handgrad.report.export.programs import programs
from handgrad_native import nvcc
from native_builds import compiled, run, written
from own_support import FILES, own
from project import ROOT, TESTS
from random_networks import random_network
from support import NAMES, build, cli_in_process, exhaustive

AWKWARD = {"mlp": "--n0 67 --n1 35 --n2 1 --n3 9", "mlp-squared": "--batch 129 --n0 9 --n1 130 --n2 3 --n3 1"}
ONE_OR_WRONG, WRONG = '(std::getenv("WRONG") ? 1.01f : 1)', {"WRONG": "yes"}  # one build serves both
CYRILLIC = re.compile("[а-яё]", re.IGNORECASE)


@functools.cache
def files_of(name, language="en"):
    return programs(build(name, 96, 4), 24, language)


def awkward(name, batch=37):
    """Other sizes than it was exported with."""
    sizes = AWKWARD.get(name) or f"--n {134 if name in ('10', '17') else 135}"
    return f"--batch {batch} {sizes}" + " --m 5" * (name in ("6", "8", "11", "14"))


def assert_same_losses(folder, file, exports, arguments):
    """Each program passes its own checks too. The CPU prints the losses to five digits, and fp16 has three."""
    texts = [brief(files[file]) for files in exports]
    built, bound = (built_together, 1.1e-4) if file == "nn.cpp" else (built_for_stand_in, 3e-3)
    for files, program, flags in zip(exports, built(folder, texts), arguments, strict=True):
        expected = losses_of(run_python(brief(files["nn.py"]), f"{flags} --epochs 2"))
        got = losses_of(run(program, f"{flags} --epochs 2"))
        assert len(got) == 2 and got == pytest.approx(expected, rel=bound), files["nn.py"][:40]


# Between them, these have every op and every way to read a matrix. nn_tensor.cu holds nn.cpp's model and check too.
@pytest.mark.parametrize(
    ("file", "names"),
    [
        ("nn_tensor.cu", "13"),
        exhaustive("nn.cpp", "2 8 18"),
        exhaustive("nn_tensor.cu", "2 6 7 11 14 16 17 18 mlp-squared"),
    ],
)
def test_a_program_prints_the_losses_of_python(file, names, tmp_path):
    exports = [files_of(name, ("en", "ru")[k % 2]) for k, name in enumerate(names.split())]
    assert_same_losses(tmp_path, file, exports, map(awkward, names.split()))


@pytest.mark.exhaustive
def test_users_networks_do_too(tmp_path):
    nets = [own("odd_names"), own("waves"), random_network(57, (1, 2, 8))]
    assert_same_losses(tmp_path, "nn_tensor.cu", [programs(net, 5) for net in nets], [""] * len(nets))


@pytest.mark.parametrize("name", NAMES)
def test_python_learns_at_its_default_rate(name):
    program = python_names(files_of(name)["nn.py"])
    sizes = program["Sizes"]()
    losses = program["train"](sizes, 3)
    assert program["agrees_with_autograd"](sizes) and losses[2] < losses[1] < losses[0]


def test_python_stands_alone_and_prints_ten_times(tmp_path):
    path = written(tmp_path, "nn.py", files_of("2")["nn.py"])
    launcher = f"import sys, runpy; sys.modules['handgrad'] = None; runpy.run_path({str(path)!r}, run_name='__main__')"
    done = run([sys.executable, "-W", "error", "-c", launcher])
    times = re.findall(r"(.*), ms: ([^(]+)", done.stdout)[:4]
    assert len(losses_of(done)) == 5 and [(label, len(ten.split())) for label, ten in times] == [
        (f"{program} {name}", 10) for program in ("NumPy", "PyTorch CPU") for name in ("forward", "backward")
    ]


@pytest.mark.exhaustive
def test_sgemm_takes_several_blocks_each_way_and_its_threads_do_not_race(tmp_path):
    """A perceptron has all three layouts."""
    files, flags = files_of("mlp"), "--batch 261 --n0 9 --n1 131 --n2 70 --n3 2 --epochs 1"
    (program,) = built_together(tmp_path, [brief(files["nn.cpp"])], [*STRICT, "-fsanitize=thread"])
    got = losses_of(run(["setarch", "-R", *program], f"{flags} --threads 3"))
    assert got == pytest.approx(losses_of(run_python(brief(files["nn.py"]), flags)), rel=1.1e-4)


@pytest.mark.exhaustive
def test_the_programs_pass_the_check_for_a_program_of_ones_own(tmp_path):
    net = "40-9-3"
    files = programs(handgrad.mlp([40, 9, 3]), 8)
    (cpp,) = built_together(tmp_path, [brief(files["nn.cpp"])], [*STRICT, "-O1"])
    done = cli_in_process("check", net, "--program", shlex.join(map(str, cpp)))
    assert done.returncode == 0, done.stdout


def test_python_reads_and_writes_the_files_of_a_case(tmp_path):
    net = handgrad.mlp([6, 5, 3])
    params, (x, y) = net.init(), net.sample(4)
    (tmp_path / "sizes.txt").write_text("batch 4\nn 6\nn1 5\nn2 3\n")
    for name, values in (params | {"x": x, "y": y}).items():
        values.astype("<f4").tofile(tmp_path / f"{name}.bin")
    assert run_python(programs(handgrad.mlp([9, 9, 9]), 1)["nn.py"], f"--case {tmp_path}").returncode == 0
    loss, grads = handgrad.value_and_grad(net, "numpy")(params, x, y)
    for name, values in ({"loss": loss} | {f"d{name}": grad for name, grad in grads.items()}).items():
        np.testing.assert_allclose(np.fromfile(tmp_path / f"{name}.bin", "<f4"), np.ravel(values), atol=1e-6)
    assert sorted((tmp_path / "times.txt").read_text().split()[::2]) == ["backward"] * 10 + ["forward"] * 10


def mismatches(done):
    assert done.returncode == 1
    return set(re.findall(r"(\w+): .*MISMATCH", done.stdout))


@pytest.mark.exhaustive
def test_the_gpus_check_passes_a_deep_network_and_names_a_line_that_is_one_percent_off(tmp_path):
    text = brief(programs(handgrad.mlp([20, *[12] * 15, 3]), 9)["nn_tensor.cu"])
    before, line, after = text.rpartition("? dh1(i, j)")
    assert line and "make_dz1" in before[-200:]
    (program,) = built_for_stand_in(tmp_path, [f"{before}? {ONE_OR_WRONG} * dh1(i, j){after}"])
    assert losses_of(run(program, "--epochs 1"))
    assert mismatches(run(program, env=WRONG)) == {"dz1"}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("file", ["nn.py", *map(exhaustive, ("nn.cpp", "nn_tensor.cu"))])
def test_a_wrong_derivation_a_wrong_call_and_divergence_fail(file, tmp_path):
    """The GPU has the same wrong slope as the CPU, so they agree with each other."""
    text = brief(files_of("4")[file])
    if file == "nn.py":
        running, wrong = functools.partial(run_python, text), run_python(text.replace("(1 - h)", "(1.01 - h)"))
    else:
        built = built_together if file == "nn.cpp" else built_for_stand_in
        (program,) = built(tmp_path, [text.replace("(1 - h(i, j))", f"({ONE_OR_WRONG} - h(i, j))")])
        running, wrong = functools.partial(run, program), run(program, env=WRONG)
    assert mismatches(wrong) == {"dw1", "db1"}
    assert len(losses_of(running("--epochs 1"))) == 1 and running("--help").returncode == 0
    for flags in ("--lr 1000 --epochs 2", "--lr 3 --epochs 1"):  # the second ends on a finite loss
        done = running(flags)
        assert done.returncode == 1 and "smaller --lr" in done.stderr, flags
    for flags in ("--n 15", "--batch 0", "--batch 1.5", "--size 3", "--lr -1", "--n", f"--case {tmp_path}"):
        done = running(flags)
        cause = {"--n 15": ">= 1", f"--case {tmp_path}": str(tmp_path)}.get(flags, flags.split()[0])
        assert done.returncode == 2 and cause in done.stderr, flags


def test_python_passes_a_guarded_root_at_which_autograd_gives_nan():
    class Guarded(handgrad.Network):
        def shapes(self, n, slope=0.5):
            return {"w": (n, 1)}

        def predict(self, f, p, x):
            return f.if_positive(z := x @ p["w"], f.sqrt(z), 0)

        def forward(self, ops, p, x, y):
            return ((out := self.predict(ops, p, x)) - y) ** 2, (out, out - y)

        def backward(self, ops, p, x, saved, dloss):
            out, error = saved
            return {"w": x.T @ ops.if_positive(out, 2 * dloss * error * self.slope / out, 0)}

    for slope in (0.5, 0.51):
        program = python_names(programs(handgrad.network(Guarded, 5, slope=slope), 20)["nn.py"])
        with np.errstate(all="ignore"):
            assert program["agrees_with_autograd"](program["Sizes"]()) == (slope == 0.5)


@pytest.mark.parametrize("language", ["en", "ru"])
def test_every_variant_is_short_standard_and_has_nothing_unused(language):
    for name in map(str, VARIANTS):
        python, cpp, cuda = files_of(name, language).values()
        assert cpp.count("\n") <= 400 and cuda.count("\n") <= 700 and "mma_sync" in cuda, name
        assert max(map(len, (python + cpp + cuda).splitlines())) <= 120
        assert not re.search(r'__attribute__|__builtin|\basm\b|intrin|#include "|import handgrad', python + cpp + cuda)
        for text in (python, cpp, cuda):
            code = re.sub(r'(?s)""".*?"""|# [^\n]*' if text is python else "//.*", "", text)
            code = re.sub(r"(alignas|__launch_bounds__)\([^)]*\)", "", code)
            defined = re.findall(r"(?m)^def (\w+)|^\w[^=(\n]* (\w+)\(|\b(k[A-Z]\w+) =", code)
            words = re.findall(r"\w+", code)
            assert [word for word in map("".join, defined) if words.count(word) < 2 and word != "main"] == [], name


def test_each_language_has_every_comment():
    for name in ("2", "6", "11", "16", "18", "mlp"):
        for english, russian in zip(files_of(name).values(), files_of(name, "ru").values(), strict=True):
            assert not CYRILLIC.search(english) and CYRILLIC.search(russian)
            assert not re.search(r"\b(the|is|of)\b", russian.replace(" is not None", ""), re.IGNORECASE)


def test_the_copy_for_readers_is_current():
    """To renew it, export variant 7 and copy nn_tensor.cu."""
    copy = (ROOT / "native_cpp/nn_tensor.cu").read_text(encoding="utf-8")
    assert copy == programs(handgrad.network(7), 256)["nn_tensor.cu"]


@pytest.mark.exhaustive
def test_clang_takes_the_cpp_and_nvcc_builds_the_cuda_by_the_printed_command(tmp_path):
    compiled(tmp_path, ["clang++", *STRICT[1:], "-fsyntax-only"], "nn.cpp", files_of("14", "ru")["nn.cpp"])
    written(tmp_path, "nn_tensor.cu", files_of("mlp", "ru")["nn_tensor.cu"])
    done = run([*(word.replace("-O2", "-O0") for word in nvcc_command()), "--keep"], cwd=tmp_path)
    assert done.returncode == 0 and "nn_tensor.cu(" not in done.stderr, done.stderr
    assert b"wmma.mma.sync" in next(tmp_path.glob("*.ptx")).read_bytes()
    done = run([tmp_path / "nn_tensor"], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert done.returncode == 1 and done.stderr.startswith("CUDA: ")


def assert_trains_as_numpy_does(program, python, flags):
    names, words = python_names(python), flags.split()
    sizes = names["Sizes"](**{flag[2:]: int(size) for flag, size in zip(words[::2], words[1::2], strict=True)})
    assert losses_of(run(program, f"{flags} --epochs 2")) == pytest.approx(names["train"](sizes, 2), rel=3e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*map(str, VARIANTS), "mlp"])
def test_every_variant_on_a_gpu(name, tmp_path):
    """Unoptimised host code builds several times sooner. The kernels are optimised either way."""
    files = files_of(name)
    command = [word.replace("-O2", "-O0") for word in nvcc_command() if word != "nn_tensor.cu"]
    compiled(tmp_path, command, "nn_tensor.cu", files["nn_tensor.cu"])
    assert_trains_as_numpy_does([tmp_path / "nn_tensor"], files["nn.py"], awkward(name, batch=300))


@pytest.mark.gpu
def test_cuda_by_the_assignments_command_and_pytorch_on_a_gpu(tmp_path):
    files = files_of("1")
    program = compiled(tmp_path, [nvcc.find_nvcc(), "-O2", "-lcublas"], "nn_tensor.cu", files["nn_tensor.cu"])
    assert_trains_as_numpy_does(program, files["nn.py"], "--batch 1100 --n 2100")
    assert "PyTorch GPU backward, ms: " in run_python(files["nn.py"]).stdout


def test_the_command_keeps_earlier_files_and_speaks_russian(tmp_path):
    (tmp_path / "nn.py").write_text("my changes")
    done = cli_in_process("export", 8, "--n", 48, "--m", 6, "--lang", "ru", "--out", tmp_path)
    assert done.returncode == 0 and (tmp_path / "earlier-1/nn.py").read_text() == "my changes"
    assert "записаны" in done.stdout and "nn.cpp -o nn && ./nn" in done.stdout
    for file in ("nn.py", "nn.cpp", "nn_tensor.cu"):
        assert "--batch 256 --n 48 --m 6" in (tmp_path / file).read_text(encoding="utf-8")
    import nbformat

    nbformat.validate(json.loads((tmp_path / "nn.ipynb").read_text(encoding="utf-8")))
    for flags, cause in [(("--n", 50), "m must divide n"), (("--lang", "de"), "--lang")]:
        done = cli_in_process("export", 8, *flags, "--out", tmp_path / "new")
        assert done.returncode == 2 and cause in done.stderr and not (tmp_path / "new").exists()
    assert "обратный ход" in cli_in_process("show", 8, "--lang", "ru").stdout


def executed(folder, *arguments):
    """Returns all that the notebook shows as text."""
    import nbclient
    import nbformat

    assert cli_in_process("export", *arguments, "--n", 128, "--batch", 9, "--out", folder).returncode == 0
    book = nbformat.read(folder / "nn.ipynb", 4)
    nbclient.NotebookClient(book, timeout=600, startup_timeout=600, resources={"metadata": {"path": folder}}).execute()
    outputs = [output for cell in book.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert any("](data:image/png;base64," in cell.source and r"\top" in cell.source for cell in book.cells)
    return "".join(output.get("text") or output.data.get("text/markdown", "") for output in outputs)


@pytest.fixture
def unoptimized_gxx(tmp_path, monkeypatch):
    """It builds several times sooner."""
    program_on_the_path(tmp_path, "g++", f'#!/bin/sh\nexec {shutil.which("g++")} "$@" -O0\n', monkeypatch)


def program_on_the_path(folder, name, text, monkeypatch):
    written(folder, name, text).chmod(0o755)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")


@pytest.mark.exhaustive
def test_the_notebook_runs_without_a_gpu(tmp_path, monkeypatch, unoptimized_gxx):
    program_on_the_path(tmp_path, "nvidia-smi", "#!/bin/sh\necho No devices were found\n", monkeypatch)
    shown = executed(tmp_path / "out", FILES["odd_names"], "--lang", "ru")
    assert "нужна видеокарта" in shown and "| г) C++ без библиотек | обратный |" in shown and "д) CUDA" not in shown


@pytest.mark.exhaustive
def test_the_notebook_runs_on_the_stand_in(tmp_path, monkeypatch, unoptimized_gxx):
    program_on_the_path(tmp_path, "nvidia-smi", "#!/bin/sh\necho GPU 0: a stand-in\n", monkeypatch)
    compiler = f"""#!{sys.executable}
import pathlib, subprocess, sys
sys.path.insert(0, {str(TESTS)!r})
from exported import brief, for_stand_in
pathlib.Path("gpu.cpp").write_text(for_stand_in(brief(pathlib.Path("nn_tensor.cu").read_text("utf-8"))), "utf-8")
subprocess.run({list(map(str, ON_STAND_IN))} + ["gpu.cpp", "-o", sys.argv[-1]], check=True)
"""
    program_on_the_path(tmp_path, "nvcc", compiler, monkeypatch)
    assert_shows_the_gpu(executed(tmp_path / "out", 2))


@pytest.mark.gpu
def test_the_notebook_runs_on_a_gpu(tmp_path, unoptimized_gxx):
    pytest.importorskip("nbclient")
    shown = executed(tmp_path, 2)
    assert_shows_the_gpu(shown)
    assert "| c) PyTorch on the GPU | backward |" in shown


def assert_shows_the_gpu(shown):
    errors = re.findall(r"error (\S+)$", shown.partition("The whole step against NumPy")[2], re.MULTILINE)
    assert len(errors) == 5 and max(map(float, errors)) < 5e-3 and "| e) CUDA with tensor cores | backward |" in shown


class ZeroHead(handgrad.Network):
    """The gradient of w is wrong, but is zero at the start."""

    def shapes(self, n):
        return {"w": (n, 3), "v": (3, 2)}

    def init(self, seed=0):
        return super().init(seed) | {"v": np.zeros((3, 2), np.float32)}

    def predict(self, f, p, x):
        return x @ p["w"] @ p["v"]

    def forward(self, ops, p, x, y):
        error = x @ p["w"] @ p["v"] - y
        return ops.row_sum(error**2), error

    def loss(self, f, p, x, y):
        return f.mean_sum((self.predict(f, p, x) - y) ** 2)

    def backward(self, ops, p, x, error, dloss):
        dout = 2 * dloss * error
        return {"w": x.T @ (7 * dout @ p["v"].T), "v": (x @ p["w"]).T @ dout}


@pytest.mark.parametrize("file", ["nn.py", exhaustive("nn.cpp")])
def test_the_zeros_of_an_init_hide_no_mistake(tmp_path, file):
    text = brief(programs(handgrad.network(ZeroHead, n=4), 5)[file])
    done = run_python(text) if file == "nn.py" else run(*built_together(tmp_path, [text]))
    assert mismatches(done) == {"dw"}
