import json
import os
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from handgrad.backends import BACKENDS
from handgrad.bench.doctor import findings
from handgrad.bench.doctor.answers import LaunchResult, answer
from handgrad.bench.doctor.machine import Machine, survey
from handgrad.cli.app import app
from handgrad.errors import HandgradError
from handgrad.report import doctor_summary as summary
from handgrad.system.hardware import gpu as gpu_module
from handgrad.system.hardware import host
from handgrad.system.hardware.builds import CUDA_12, CUDA_13
from handgrad.system.hardware.gpu import Gpu
from handgrad.system.hardware.inventory import GpuInventory, ListedGpu, fault_in
from support import cli

SEGFAULT = "import ctypes; ctypes.string_at(0)"
HANG = "import threading; threading.Event().wait()"
RIGHT = LaunchResult("right", error=1e-7)
DEAD_KERNEL = LaunchResult("broken", "no kernel image is available")


def doctor(*args, **environment):
    done = cli("doctor", "--json", *args, env=os.environ | environment)
    assert "Traceback" not in done.stderr
    return done.returncode, json.loads(done.stdout)


def shadowed(folder, modules):
    """An environment in which these modules come before the installed ones."""
    for name, source in modules.items():
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text(source)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


def machine_with(*capabilities, driver="580.95", installed=(CUDA_13,), nvcc="release 13.0", **changes):
    cards = [ListedGpu(i, f"GPU {i}", f"GPU-{i}{i}", number, cuda_index=i) for i, number in enumerate(capabilities)]
    box = {"cores": 2, "free_bytes": 2**33}
    nvml = GpuInventory(cards, driver=driver)
    return replace(
        Machine(box, cards, nvml, GpuInventory(), None, None, {"nvcc": nvcc}, {}, list(installed)), **changes
    )


def after(failure, backend, machine):
    return answer(BACKENDS[backend], machine, lambda device: failure if device == "gpu" else RIGHT)


def test_nvcc_is_not_blamed_when_no_library_sees_the_gpu():
    unseen = LaunchResult("broken", "neither PyTorch nor JAX sees the GPU")
    compiler, libraries = (after(failure, "wmma", machine_with(70)).remedy for failure in (DEAD_KERNEL, unseen))
    assert "nvcc" in compiler and libraries.startswith("install the CUDA 12 builds")


@pytest.mark.exhaustive
def test_broken_libraries_cost_only_their_own_answers(tmp_path):
    broken = {"jax": SEGFAULT, "torch": "raise ImportError('libc10.so is gone')", "triton": SEGFAULT}
    broken |= {"pynvml": SEGFAULT, "cuda/bindings": SEGFAULT}
    status, found = doctor(**shadowed(tmp_path, broken))
    answers = found["backends"]
    assert status == 0
    assert list(answers) == list(BACKENDS)
    assert [name for name in answers if answers[name]["available"]] == ["numpy", "cpp"]
    assert 0 < answers["cpp"]["error"] < 1e-4
    assert all("signal 11" in answers[name]["reason"] for name in ("jax", "jax-autodiff", "triton", "wmma", "cublas"))
    assert "libc10.so is gone" in answers["torch"]["reason"]
    assert answers["torch"]["remedy"].startswith("reinstall torch")
    assert "signal 11" in found["driver"]["nvml_problem"]
    assert found["host"]["cores"] == host.cpu_count()


@pytest.mark.exhaustive
@pytest.mark.parametrize("source", [HANG, "import _absent"], ids=["hang", "missing"])
def test_a_back_end_that_is_named_and_cannot_run_is_a_failure(tmp_path, source):
    seconds, cause = ("3", "no answer in 3 s") if source == HANG else ("60", "No module named")
    modules = shadowed(tmp_path, {"jax": source, "pynvml": source, "cuda/bindings": source})
    status, found = doctor("--backends", "jax", "--timeout", seconds, **modules)
    assert status == 1
    assert cause in found["backends"]["jax"]["reason"]
    assert "reinstall jax" in found["backends"]["jax"]["remedy"]
    assert cause in found["driver"]["nvml_problem"]
    assert cause in found["driver"]["cuda_problem"]


def test_wrong_numbers_are_a_no_and_a_failure(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "from handgrad.backends.numpy import NumpyBackend as B\n"
        "step = B.step\n"
        "def off(self, *args):\n"
        "    loss, grads = step(self, *args)\n"
        "    return loss * (1.01 if self.precision.name == 'fp32' else 1), grads\n"
        "B.step = off\n"
    )
    status, found = doctor("--backends", "numpy", **shadowed(tmp_path, {}))
    assert (status, found["backends"]["numpy"]["available"]) == (1, False)
    assert "wrong numbers: loss is off by 1.0e-02" in found["backends"]["numpy"]["reason"]
    assert findings.is_failure(found, by_name=False)


def test_a_gpu_that_only_nvml_sees_is_listed(described):
    _, found = doctor("--backends", "jax,wmma", **described("GeForce GTX 650 Ti:30", driver="470.256.02"))
    (card,), jax = found["cards"], found["backends"]["jax"]
    assert (card["index"], card["capability"], card["cuda_index"], card["could_run"]) == (0, "3.0", None, {})
    assert (card["generation"], card["tensor_cores"], found["builds"]) == ("Kepler", [], None)
    assert (jax["available"], jax["device"], found["backends"]["wmma"]["available"]) == (True, "cpu", False)
    assert "capability 3.0" in jax["reason"]
    assert "capability 5.2 or later" in jax["remedy"]


@pytest.mark.exhaustive
def test_a_gpu_that_is_seen_and_runs_nothing_is_not_a_yes(described):
    _, found = doctor("--backends", "numpy,wmma", **described("GeForce RTX 3060:86"))
    assert found["cards"][0]["cuda_index"] == 0
    assert "wmma" in found["cards"][0]["could_run"]
    assert [found["backends"][name]["available"] for name in ("numpy", "wmma")] == [True, False]
    assert found["backends"]["wmma"]["reason"]
    assert found["backends"]["wmma"]["remedy"]


def test_gpus_keep_their_numbers_whatever_cuda_offers(described, monkeypatch):
    cards = "GeForce GTX 1080 Ti:61;GeForce GTX 1660:75;lost:61;GeForce RTX 3060:86;mute:75"
    for name, value in (described(cards, offer="30") | {"CUDA_VISIBLE_DEVICES": "0,GPU-a0,x,1"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    found = findings.of_machine(survey(timeout=60), {})
    assert [(card["index"], card["cuda_index"], card["capability"]) for card in found["cards"]] == [
        (0, 1, "6.1"),
        (1, None, "7.5"),
        (2, None, None),
        (3, 0, "8.6"),
        (4, None, None),
    ]
    assert [card["tensor_cores"] for card in found["cards"]] == [[], [], None, ["fp16", "int8", "bf16", "tf32"], None]
    assert (found["driver"]["version"], found["driver"]["cuda_version"]) == ("580.95", "12.4")
    assert found["builds"]["cuda"] == 12
    _, table, notes, *_ = summary.machine_summary(found)
    assert table.rows[4] == ["4", "unknown", "unknown", "unknown", "unknown", "not offered"]
    for phrase in ("GPU 2: NVML cannot open it", "'x' does not name one GPU", "CUDA_DEVICE_ORDER=PCI_BUS_ID"):
        assert phrase in " ".join(notes.items)


def test_without_nvml_the_gpus_come_from_cuda_and_have_no_number(described, tmp_path):
    environment = described("GeForce RTX 3060:86") | shadowed(tmp_path, {"pynvml": SEGFAULT})
    status, found = doctor("--backends", "numpy", **environment)
    assert (status, [(card["index"], card["capability"]) for card in found["cards"]]) == (0, [(None, "8.6")])


@pytest.mark.parametrize(
    ("setting", "fault"),
    [
        *((setting, None) for setting in ("1,0", " 1", "GPU-11", "GPU-0,GPU-1", "MIG-1234")),
        ("", "hides every GPU"),
        ("2", "'2'"),
        ("0,-1,1", "'-1'"),
        ("GPU-", "'GPU-'"),
        ("GPU-22", "'GPU-22'"),
        ("all", "'all'"),
    ],
)
def test_faults_in_cuda_visible_devices(setting, fault):
    found = fault_in(setting, machine_with(61, 86).cards)
    assert found is None if fault is None else fault in found


@pytest.mark.parametrize(
    ("capability", "on_card"),
    [
        (30, set()),
        (61, {"jax", "jax-autodiff"}),
        (75, {"jax", "jax-autodiff", "wmma", "cublas", "torch", "torch-compile"}),
        (86, {"jax", "jax-autodiff", "triton", "wmma", "cublas", "torch", "torch-compile"}),
    ],
)
def test_when_the_first_kernel_dies_each_back_end_has_a_reason_and_the_rest_run(capability, on_card):
    machine = machine_with(capability)
    assert set(findings.of_machine(machine, {})["cards"][0]["could_run"]) == on_card
    for name, info in BACKENDS.items():
        found = after(DEAD_KERNEL, name, machine)
        assert found.device == (None if name in ("triton", "wmma", "cublas") else "cpu")
        assert found.available == (found.device is not None)
        if "gpu" in info.devices:
            assert (DEAD_KERNEL.reason if name in on_card else f"{capability / 10}") in found.reason
            assert found.remedy
    for name in on_card:
        found = after(RIGHT, name, machine)
        assert (found.device, found.reason, "bf16" in found.precisions) == ("gpu", "", capability == 86)


@pytest.mark.parametrize(
    ("backend", "machine", "remedy"),
    [
        ("jax", machine_with(61), CUDA_12.command),
        ("torch", machine_with(86, driver="550.54"), CUDA_12.command),
        ("jax", machine_with(86, installed=()), CUDA_13.command),
        ("jax", machine_with(86, driver="470.1"), "install driver 525"),
        ("wmma", machine_with(70, installed=[CUDA_12]), "CUDA 12 toolkit"),
        ("triton", machine_with(75), "use wmma in fp16"),
        ("triton", machine_with(61, 86), "CUDA_VISIBLE_DEVICES=GPU-11"),
        ("wmma", machine_with(86, cards=[ListedGpu(0, capability=86)], visible_devices="1"), "unset CUDA_VISIBLE"),
        ("wmma", machine_with(), "fit an NVIDIA GPU"),
    ],
)
def test_the_remedy_fits_the_cause(backend, machine, remedy, monkeypatch):
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    assert remedy in after(DEAD_KERNEL, backend, machine).remedy


def test_wrong_numbers_on_the_gpu_fail_though_the_cpu_is_right():
    found = after(LaunchResult("wrong", "w1 is off"), "jax", machine_with(86))
    assert (found.device, found.wrong_numbers, found.reason) == ("cpu", True, "w1 is off")
    assert "stock clocks" in found.remedy


@pytest.mark.parametrize(("capability", "device"), [(61, False), (70, True), (121, True)])
def test_pytorch_keeps_off_a_gpu_older_than_its_machine_code(capability, device, monkeypatch):
    import torch

    from handgrad.backends.baselines.torch import TorchBackend

    monkeypatch.setattr(gpu_module, "_look", lambda: Gpu("Described GPU", capability, 20, 65_536, 2**32))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_70", "sm_90a", "sm_100", "compute_120"])
    assert TorchBackend.can_use_gpu() == device


@pytest.mark.parametrize(
    ("info", "named"),
    [("flags\t: sse2 fma4 avx\n", ["SSE2", "AVX"]), ("Features\t: fp asimd\n", ["NEON"]), ("", None)],
)
def test_vector_instructions(info, named, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(info)
    monkeypatch.setattr(host, "_CPU_INFO", tmp_path / "cpuinfo")
    assert host.vector_instructions() == named


@pytest.mark.parametrize(
    ("name", "phrases"),
    [
        ("gtx 1080ti", ["Datasheet figures", "6.1 (Pascal)", "484 GB/s", "11.3 TFLOP/s", "TechPowerUp", "[cuda12]"]),
        ("GTX 650 Ti", ["3.0 (Kepler)", "No build serves this GPU"]),
        ("h100", ["989 TFLOP/s", "fp8", "[gpu]", "older driver"]),
        ("gtx 1660", ["it needs tensor cores, and the GPU has none"]),
        ("mx150", ["bandwidth unknown"]),
        ("L40", ["recalled, and not checked"]),
    ],
)
def test_a_named_gpu(name, phrases):
    done = CliRunner().invoke(app, ["doctor", "--card", name])
    assert done.exit_code == 0
    assert [phrase for phrase in phrases if phrase not in " ".join(done.stdout.split())] == []


def test_a_gpu_with_no_tensor_cores_is_never_advised_16_bits():
    found = json.loads(CliRunner().invoke(app, ["doctor", "--card", "GTX 1660 Super", "--json"]).stdout)["backends"]
    assert "fp16" not in json.dumps(found) and found["jax"]["precisions"][0] == "fp32"
    assert found["triton"]["remedy"] == found["wmma"]["remedy"] == "on the GPU, use jax in fp32"


def test_a_named_gpu_as_json_and_an_unknown_one():
    found = json.loads(CliRunner().invoke(app, ["doctor", "--card", "T4", "--json"]).stdout)
    assert found["card"]["figures"] == "datasheet"
    assert [found["backends"][name]["precisions"] for name in ("triton", "wmma")] == [[], ["fp16"]]
    assert "needs capability 8.0" in found["backends"]["triton"]["reason"]
    with pytest.raises(HandgradError, match="the nearest are RTX 3090"):
        findings.of_card("GTX 3090", [])


@pytest.mark.gpu
def test_the_gpu_runs_what_its_capability_promises():
    _, found = doctor("--backends", "jax,triton,wmma")
    (card,) = [card for card in found["cards"] if card["cuda_index"] == 0]
    for name, launched in found["backends"].items():
        assert (launched["device"] == "gpu") == (name in card["could_run"]), launched["reason"]
