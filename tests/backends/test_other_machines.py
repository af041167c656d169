"""Machines that lack something, or that name their files in another way. What is missing costs its own row only."""

import json
import os
import shlex
import shutil
import sys

import pandas as pd
import pytest

import handgrad
from handgrad.backends.baselines.torch_compile import requoted
from handgrad.system.hardware import gpu as gpu_module
from handgrad_native import cache, cxx
from support import cli, python

NOT_UTF_8 = os.fsdecode("данные".encode("cp1251"))
# Every process reads this first. macOS and Windows have none of these.
WITHOUT_LINUX = """
import os, sys
del os.sched_getaffinity, os.sched_setaffinity
sys.modules.update(triton=None, cuda=None)
"""
COMPILED_STEP = """
import handgrad
net = handgrad.network(8, n=64)
try:
    handgrad.value_and_grad(net, "torch-compile", device="cpu")(net.init(), *net.sample(4))
except handgrad.BackendUnavailableError as error:
    print(error)
"""


@pytest.fixture
def bare(tmp_path):
    """Options for a process that has no affinity, Triton, cuda-bindings, compiler or home."""
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LINUX)
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    kept = {name: value for name, value in os.environ.items() if name not in ("CXX", "XDG_CACHE_HOME")}
    return {"env": kept | {"PYTHONPATH": paths, "PATH": str(tmp_path), "HOME": os.devnull}, "cwd": tmp_path}


def test_the_doctor_of_a_bare_machine_gives_each_missing_part_its_remedy(bare):
    answers = json.loads(cli("doctor", "--backends", "numpy,cpp,wmma", "--json", **bare).stdout)["backends"]
    assert [name for name, answer in answers.items() if answer["available"]] == ["numpy"]
    assert "install g++" in answers["cpp"]["remedy"] and "pip install cuda-bindings" in answers["wmma"]["remedy"]


@pytest.mark.exhaustive
def test_a_bare_machine_reports_checks_trains_and_sizes(bare):
    done = cli("report", 7, "--n", 64, "--batch", 32, "--no-explain", "--json", **bare)
    rows = json.loads(done.stdout)["results"]
    assert done.returncode == 0
    assert {row["backend"] for row in rows if row["status"] == "ok"} == {"numpy", "jax", "jax-autodiff", "torch"}
    assert all("install" in row["reason"] for row in rows if row["status"] != "ok")
    checked = cli("check", 7, "--n", 32, "--device", "cpu", "--precision", "fp32", **bare)
    assert checked.returncode == 0 and "Triton is not installed" in checked.stdout
    for command in ("train 8-4-2 --samples 64 --epochs 1", "memory 784-256-10 --backend triton"):
        assert cli(*command.split(), **bare).returncode == 0


def test_another_system_is_told_that_a_card_needs_linux(monkeypatch):
    monkeypatch.setattr(gpu_module, "_look", gpu_module._look.__wrapped__)
    monkeypatch.setitem(sys.modules, "handgrad_native.driver", None)
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(handgrad.BackendUnavailableError, match=r"only under Linux.*WSL 2"):
        handgrad.value_and_grad(handgrad.network(7), "wmma")


def test_workers_leave_no_temporary_cache_behind(tmp_path):
    program = """
from handgrad.system.workers import Worker
from handgrad_native.cache import cache_folder
with Worker() as worker:
    print(worker.call(cache_folder).parent)
"""
    done = python("-c", program, env=os.environ | {"HANDGRAD_CACHE": os.devnull, "TMPDIR": str(tmp_path)})
    assert done.stdout.strip() == str(tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_user_without_a_home_gets_no_folder_named_tilde(tmp_path, monkeypatch):
    for name in ("HANDGRAD_CACHE", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pwd.getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert cache.cache_folder().is_dir()
    assert not list(tmp_path.iterdir())


def test_the_compilers_path_may_hold_spaces(tmp_path, monkeypatch):
    (link := tmp_path / "мой компилятор c++").symlink_to(shutil.which(cxx.find_compiler()[0][0]))
    monkeypatch.setenv("CXX", str(link))
    assert cxx.find_compiler()[0][0] == str(link)


def test_a_library_that_cannot_be_loaded_has_a_remedy():
    with pytest.raises(cache.BuildError, match=r"cannot be loaded.*nowhere.*HANDGRAD_CACHE"):
        cxx.load('extern "C" int nowhere; extern "C" [[gnu::visibility("default")]] int f() { return nowhere; }')


@pytest.mark.parametrize("folder", ["/моя среда", "/it's mine", '/a "b"'])
def test_a_command_of_pytorchs_keeps_its_paths_whole(folder):
    inner = f"{folder}/tmp files"
    command = f"g++ {inner}/a.cpp -I{shlex.quote(f'{folder}/include')} -D X -L{folder}/lib"
    words = ["g++", f"{inner}/a.cpp", f"-I{folder}/include", "-D", "X", f"-L{folder}/lib"]
    assert shlex.split(requoted(command, [folder, inner])) == words


@pytest.mark.exhaustive
def test_torch_compile_without_pythons_headers_is_unavailable_and_says_why(tmp_path):
    (tmp_path / "include").mkdir()
    hidden = f"import sysconfig; sysconfig.get_path = lambda *_, **__: {str(tmp_path / 'include')!r}"
    done = python("-c", hidden + COMPILED_STEP, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert "Python.h" in done.stdout and "python3-dev" in done.stdout, done.stderr


@pytest.mark.parametrize("encoding", ["ascii", "cp1251", "koi8-r"])
def test_formulas_are_spelled_out_where_the_encoding_lacks_their_signs(encoding):
    text = cli("show", 12, env=os.environ | {"PYTHONIOENCODING": encoding}, encoding=encoding).stdout
    assert "FC2(sigma z)" in text and "dw1 = x^T dz" in text and "\\u" not in text


def test_a_path_that_the_locale_cannot_spell_is_printed_as_it_came(tmp_path):
    in_ascii = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "данные" in cli("export", 8, "--out", NOT_UTF_8, cwd=tmp_path, env=in_ascii, encoding="cp1251").stdout


@pytest.mark.exhaustive
def test_parquet_is_read_from_a_path_that_is_not_utf_8(tmp_path, monkeypatch):
    folder = tmp_path / NOT_UTF_8
    monkeypatch.setenv("HANDGRAD_CACHE", str(folder))
    folder.mkdir()
    (folder / "rows.parquet").write_bytes(pd.DataFrame({"a": range(40), "kind": ["да", "нет"] * 20}).to_parquet())
    done = cli("train", "mlp", "--data", folder / "rows.parquet", "--target", "kind", "--out", folder / "run", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["features"] == 1
