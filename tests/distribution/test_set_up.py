"""The set-up's choice of builds, for GPUs that a stand-in nvidia-smi describes."""

import importlib.util
import subprocess
import sys
import tomllib

import pytest

from handgrad.bench.doctor.findings import of_card
from handgrad.system.hardware.builds import CUDA_12, CUDA_13
from project import ROOT

PROJECT = ROOT
SCRIPT = PROJECT / "scripts" / "make_environment.py"
CAPABILITIES = {"GTX 650 Ti": "3.0", "GTX 750 Ti": "5.0", "GTX 970": "5.2", "GTX 1080 Ti": "6.1", "V100": "7.0"}
CAPABILITIES |= {"RTX 2060": "7.5", "RTX 3060": "8.6", "RTX 5090": "12.0", "Unlisted": "[N/A]"}


@pytest.fixture(scope="module")
def script():
    spec = importlib.util.spec_from_file_location("make_environment", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Drivers before 510 refuse the field compute_cap."""

    def write(driver, *names):
        fields = {"name": names, "driver_version": [driver] * len(names)}
        if int(driver.partition(".")[0]) >= 510:
            fields["compute_cap"] = [CAPABILITIES[name] for name in names]
        cases = [
            f"--query-gpu=index,{field}) " + "".join(f"echo '{i}, {value}';" for i, value in enumerate(values)) + ";"
            for field, values in fields.items()
        ]
        lines = ["#!/bin/sh", "case $1 in", *cases, "*) echo 'Not a valid field to query.'; exit 2;;", "esac"]
        (tmp_path / "nvidia-smi").write_text("\n".join(lines))
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return write


def extras(plan):
    return plan.commands[-1][-1].rpartition("[")[2].rstrip("]").split(",")


@pytest.mark.parametrize(
    ("driver", "cards", "chosen", "said"),
    [
        ("470.256.02", ["GTX 650 Ti"], ["nvcc"], "serves capability 3.0; use the CPU"),
        ("580.95", ["GTX 750 Ti"], ["nvcc"], "serves capability 5.0"),
        ("470.256.02", ["GTX 1080 Ti"], ["nvcc"], "install driver 525 or later"),
        ("525.60.13", ["GTX 970"], ["cuda12"], "runs JAX. PyTorch needs capability 7.0"),
        ("580.95", ["GTX 1080 Ti"] * 6, ["cuda12"], "GPU 5, GTX 1080 Ti, runs JAX."),
        ("580.95", ["V100"], ["cuda12"], "runs JAX and PyTorch"),
        ("580.95", ["RTX 2060"], ["gpu", "nvcc"], "CUDA 13"),
        ("575.57", ["RTX 3060"], ["cuda12"], "install the CUDA 12 toolkit"),
        ("590.44", ["RTX 3060", "RTX 5090"], ["gpu", "nvcc"], "CUDA 13"),
        ("580.95", ["RTX 5090", "GTX 1080 Ti"], ["cuda12"], "GPU 0, RTX 5090, runs JAX and PyTorch"),
        ("580.95", ["GTX 750 Ti", "RTX 3060"], ["gpu", "nvcc"], "GPU 0, GTX 750 Ti, is left idle"),
        ("580.95", ["Unlisted"], ["cuda12"], "CUDA 12"),
    ],
)
def test_the_builds_serve_the_cards(script, describe, driver, cards, chosen, said):
    describe(driver, *cards)
    plan = script.plan(lent=[], has_nvcc=False)
    assert extras(plan) == ["test", *chosen]
    assert ([script.TESTED_TORCH] in plan.commands) == ("cuda12" not in chosen)
    assert said in " ".join(plan.notes)


@pytest.mark.parametrize("answer", [None, "echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18"])
def test_a_missing_or_broken_nvidia_smi_means_the_cpu(script, describe, tmp_path, answer):
    if answer:
        describe("580.95", "RTX 3060")
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}")
    plan = script.plan(lent=[], has_nvcc=True)
    assert extras(plan) == ["test"]
    assert "lists no GPU" in plan.notes[1]


@pytest.mark.parametrize(
    ("card", "lent", "borrows"),
    [("RTX 3060", CUDA_13, True), ("RTX 3060", CUDA_12, True), ("GTX 1080 Ti", CUDA_13, False)],
)
def test_builds_are_borrowed_only_if_they_serve_the_cards(script, describe, card, lent, borrows):
    describe("580.95", card)
    plan = script.plan([lent], has_nvcc=True)
    assert (plan.borrows, extras(plan)) == (borrows, ["test"] if borrows else ["test", "cuda12"])


@pytest.mark.parametrize("card", [name for name in CAPABILITIES if name != "Unlisted"])
def test_the_doctor_names_the_extra_that_the_set_up_installs(script, describe, card):
    describe("580.95", card)
    installed, named = extras(script.plan([], has_nvcc=True))[1:], of_card(card, [])["builds"]
    assert [f"pip install '.[{extra}]'" for extra in installed] == ([named["command"]] if named else [])


@pytest.mark.parametrize("builds", [CUDA_12, CUDA_13])
def test_each_extra_asks_for_its_cuda(builds):
    offered = tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert offered[builds.extra][0].startswith(f"jax[cuda{builds.cuda}]")


@pytest.mark.parametrize("left", ["jax_cuda13_plugin-0.10.2.dist-info", "nvidia/cu13"])
def test_one_cuda_is_not_installed_over_the_other(describe, tmp_path, left):
    """With -S the script has only the standard library, as on a new machine."""
    describe("580.95", "GTX 1080 Ti")
    plugin = tmp_path / "env/lib/python3.11/site-packages" / left
    plugin.mkdir(parents=True)
    (plugin / "METADATA").write_text("Name: jax-cuda13-plugin\n")
    done = subprocess.run([sys.executable, "-I", "-S", SCRIPT, tmp_path / "env"], capture_output=True, text=True)
    assert done.returncode == 1
    assert "has CUDA 13 builds: delete it" in done.stderr
    assert not (tmp_path / "env/bin").exists()


@pytest.mark.parametrize(
    ("jax", "plugin", "is_replaced"), [("0.7.2", "0.7.2", True), ("0.10.2", "0.7.2", True), ("0.11.2", "0.11.2", False)]
)
def test_a_borrowed_jax_is_upgraded_only_with_its_plug_in(script, describe, monkeypatch, jax, plugin, is_replaced):
    describe("550.54", "RTX 2060")
    monkeypatch.setattr(script.metadata, "version", {"jax": jax, "jaxlib": jax, CUDA_12.plugin: plugin}.get)
    plan = script.plan([CUDA_12], has_nvcc=True)
    assert plan.borrows and plan.commands[:-1] == [["jax[cuda12]>=0.10"]] * is_replaced
    assert "jax>=0.10" in tomllib.loads((PROJECT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_nvidia_smi_is_found_where_wsl_keeps_it(script, describe, monkeypatch, tmp_path):
    describe("580.95", "RTX 3060")
    monkeypatch.setenv("PATH", str(tmp_path / "elsewhere"))
    monkeypatch.setattr(script, "_WSL_TOOLS", str(tmp_path))
    assert script.plan([], has_nvcc=True).builds is CUDA_13
