"""Builds the package from the tracked files, and runs it from an environment that holds only what it declares."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import handgrad
from handgrad_native.nvcc import find_nvcc
from project import DEPENDENCIES, PACKAGE_ROOTS, ROOT

pytestmark = pytest.mark.wheel
ISOLATED = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "HANDGRAD_CACHE")}
FOR_A_GPU = """
import handgrad
from handgrad.backends import cuda
from handgrad.backends import triton
from handgrad.compiler.codegen.cuda.launches import grouped
from handgrad.compiler.gpu.plan import Slots
from handgrad.model.precision import PRECISIONS
from handgrad.compiler.gpu import planner
from handgrad.compiler.lowering import step_program
from handgrad_native.blocks import Limits

bf16, limits = PRECISIONS["bf16"], Limits(86, 28, 101_376)
program = step_program(handgrad.network(7, n=256), 256, bf16)
plan = planner.plan(program, bf16, cuda.CudaTarget(limits), split=False)
print(cuda.build_launches(grouped(plan.phases["step"]), Slots(plan), "bf16", limits, 86)[0].cubin[1:4].decode())
plan = planner.plan(program, bf16, triton.TritonTarget(limits, "bf16"), split=False)
print(triton.gpu_launches(plan, bf16, limits)["step"][0].cubin[1:4].decode())
"""


def run(*command, cwd=None, **variables):
    done = subprocess.run(command, cwd=cwd, env=ISOLATED | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def needed_by(requirements):
    """The installed distributions that meet these, and all that those require in turn."""
    found, pending = {}, [(requirement, "") for requirement in requirements]
    while pending:
        requirement, parent_extra = pending.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": parent_extra}):
            continue
        for extra in ("", *requirement.extras):
            if (key := (canonicalize_name(requirement.name), extra)) not in found:
                found[key] = metadata.distribution(requirement.name)
                pending += [(Requirement(text), extra) for text in found[key].requires or []]
    return found.values()


@pytest.fixture(scope="module")
def tracked():
    return {name for name in run("git", "ls-files", "-z", cwd=ROOT).split("\0") if (ROOT / name).is_file()}


@pytest.fixture(scope="module")
def packaged(tracked):
    """The tracked files of the three packages, by their names in an installation. A file beside one is for readers."""
    parted = (name.partition("/") for name in tracked)
    return {rest for root, _, rest in parted if root in PACKAGE_ROOTS and "/" in rest}


@pytest.fixture(scope="module")
def checkout(tracked, tmp_path_factory):
    """A copy, since the list of files that an earlier build left in the real one would hide a missing pattern."""
    folder = tmp_path_factory.mktemp("checkout")
    for name in tracked:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    run("git", "init", cwd=folder)
    run("git", "add", "--force", ".", cwd=folder)
    identity = ("-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false")
    run("git", *identity, "commit", "--message", "Copy", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(checkout, tmp_path_factory):
    """`build` makes the source distribution, and the wheel from that."""
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, "-m", "build", "--outdir", folder, checkout)
    return folder / f"handgrad-{handgrad.__version__}-py3-none-any.whl"


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """The folder of a new environment's programs. The dependencies are links, which saves gigabytes and minutes."""
    folder = tmp_path_factory.mktemp("installed") / "моя среда"
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in needed_by(DEPENDENCIES):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    pip = (sys.executable, "-m", "pip", "--python", folder / "bin/python")
    run(*pip, "install", "--no-deps", wheel)  # to replace a dependency would be to write through its link
    run(*pip, "check")
    return folder / "bin"


def test_the_source_distribution_is_a_whole_checkout(wheel, tracked):
    with tarfile.open(wheel.with_name(f"handgrad-{handgrad.__version__}.tar.gz")) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert tracked - held == {".gitignore", ".ci/run"}


def test_the_wheel_holds_the_packages_and_the_licence_and_nothing_else(wheel, packaged):
    with zipfile.ZipFile(wheel) as archive:
        held = set(archive.namelist())
    about = {name for name in held if ".dist-info/" in name}
    assert held - about == packaged
    assert {f"{name.partition('/')[0]}/py.typed" for name in packaged} | {"handgrad_native/src/cuda/matmul.cuh"} <= held
    assert any(name.endswith("/LICENSE") for name in about)


def test_a_git_url_installs_the_same_files(checkout, packaged, tmp_path):
    url = f"handgrad[nvcc] @ git+{checkout.as_uri().replace('///', '//localhost/', 1)}"  # pip 23 needs the host
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", tmp_path, url)
    files = [path.relative_to(tmp_path) for path in tmp_path.glob("handgrad*/**/*") if path.is_file()]
    assert {str(path) for path in files if not path.parts[0].endswith(".dist-info")} == packaged


def test_the_environment_has_neither_the_checkout_nor_the_test_tools(installed, tmp_path):
    program = "import handgrad, importlib.util; print(handgrad.__file__, importlib.util.find_spec('pytest'), sep='\\n')"
    home, pytest_found = run(installed / "python", "-c", program, cwd=tmp_path).splitlines()
    assert Path(home).is_relative_to(installed.parent) and pytest_found == "None"
    assert run(installed / "handgrad", "--version") == f"handgrad {handgrad.__version__}\n"


def test_the_report_fills_every_cpu_row_from_paths_with_spaces_and_cyrillic(installed, tmp_path):
    (temporary := tmp_path / "временные файлы").mkdir()
    folders = {"TMPDIR": str(temporary), "HANDGRAD_CACHE": str(tmp_path / "мой кэш")}
    command = [installed / "handgrad", "report", "7", "--n", "64", "--batch", "32", "--out", "мой отчёт", "--json"]
    backends = {"numpy", "cpp", "jax", "jax-autodiff", "torch", "torch-compile"}
    command += ["--no-explain", "--backends", ",".join(sorted(backends))]
    rows = json.loads(run(*command, cwd=tmp_path, CUDA_VISIBLE_DEVICES="", **folders))["results"]
    timed = {row["backend"] for row in rows if row["status"] == "ok"}
    assert timed == backends
    assert "cpp" in (tmp_path / "мой отчёт/report.html").read_text("utf-8")


def test_the_installed_gpu_kernels_compile_for_a_user_whose_home_cannot_be_written(installed, tmp_path):
    (temporary := tmp_path / "временные файлы").mkdir()
    variables = {"NVCC": find_nvcc(), "HOME": os.devnull, "XDG_CACHE_HOME": "", "TMPDIR": str(temporary)}
    cubins = run(installed / "python", "-c", FOR_A_GPU, cwd=tmp_path, **variables)
    assert cubins.split() == ["ELF", "ELF"]
