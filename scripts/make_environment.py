"""Makes the virtual environment, with the GPU libraries that serve its GPUs. It needs only the standard library."""

import sys

if sys.version_info < (3, 11):  # noqa: UP036 (this runs before pip can say so)
    sys.exit("handgrad needs Python 3.11 or later; name one, as in: make report PYTHON=python3.12")

import importlib.util
import os
import re
import shutil
import site
import subprocess
import venv
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

PROJECT = Path(__file__).resolve().parent.parent
sys.path += [str(PROJECT / "research"), str(PROJECT / "native_cpp")]

from handgrad.system.hardware.architecture import dotted  # noqa: E402
from handgrad.system.hardware.builds import CUDA_13, NVCC_12, Builds, choose_builds, installed_builds, why_unserved  # noqa: E402
from handgrad.system.hardware.catalogue import capability_of  # noqa: E402
from handgrad_native.nvcc import locate_nvcc  # noqa: E402

TESTED_TORCH = "torch==2.13.0; python_version < '3.15'"  # a later Python has no wheel of it, and takes the newest
LEAST_JAX = (0, 10)  # as in pyproject.toml
_WSL_TOOLS = "/usr/lib/wsl/lib"  # which is not on root's PATH
_PATIENCE = 60  # seconds: nvidia-smi wakes each GPU, and hangs on one that has failed
_INSTALL_HOURS = 12  # the CUDA builds are several gigabytes, and a line may be slow


@dataclass(frozen=True)
class Plan:
    commands: list[list[str]]  # the arguments of each `pip install`
    notes: list[str]
    builds: Builds | None
    borrows: bool


def ask_nvidia_smi(field: str) -> dict[int, str]:
    """By the GPU's number. A failed GPU spoils the exit status, so each line is judged by its form."""
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_WSL_TOOLS) or "nvidia-smi"
    command = [program, f"--query-gpu=index,{field}", "--format=csv,noheader"]
    try:
        text = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE).stdout
    except (OSError, subprocess.TimeoutExpired):
        return {}
    return {int(index): value.strip() for index, value in re.findall(r"^(\d+), (.*)$", text, re.MULTILINE)}


def capabilities_of(names: dict[int, str]) -> dict[int, int | None]:
    """Old drivers have no field for it, and then the table of GPUs answers."""
    told = ask_nvidia_smi("compute_cap") if names else {}
    known = {index: int(text.replace(".", "")) for index, text in told.items() if re.fullmatch(r"\d+\.\d", text)}
    return {index: known.get(index) or capability_of(name) for index, name in names.items()}


def lent_builds() -> list[Builds]:
    """Those of this Python, if it has both frameworks, as cloud images and clusters do. Those suit the driver."""
    names = {(package.name or "").lower() for package in metadata.distributions()}
    return installed_builds(sys.path) if {"torch", "triton", "setuptools"} <= names else []


def has_current_jax(builds: Builds) -> bool:
    """Whether this Python's JAX is new enough, and has the plug-in of its own version, without which it sees no GPU."""
    try:
        jax, jaxlib, plugin = map(metadata.version, ("jax", "jaxlib", builds.plugin))
    except metadata.PackageNotFoundError:
        return False
    return plugin == jaxlib and all(tuple(map(int, re.findall(r"\d+", v)[:2])) >= LEAST_JAX for v in (jax, jaxlib))


def card_note(capability: int | None, driver: str | None, builds: Builds | None, is_borrowed: bool) -> str:
    if not (builds and builds.serves(capability)):
        reason, remedy = why_unserved(capability, driver) or ("these builds do not serve it", "see handgrad doctor")
        return f"is left idle: {reason}; {remedy}"
    if is_borrowed:
        return "runs JAX; handgrad doctor says whether this PyTorch serves it"
    if capability and capability < builds.least_for_torch:
        return f"runs JAX. PyTorch needs capability {dotted(builds.least_for_torch)}, and will use the CPU"
    return "runs JAX and PyTorch"


def plan(lent: Sequence[Builds], has_nvcc: bool) -> Plan:
    names = ask_nvidia_smi("name")
    capabilities = capabilities_of(names)
    driver = next(iter(ask_nvidia_smi("driver_version").values()), None) if names else None
    builds = choose_builds(list(capabilities.values()), driver)
    servable = [capability for capability in capabilities.values() if not why_unserved(capability, None)]
    borrowed = next((offer for offer in lent if servable and all(map(offer.serves, servable))), None)
    builds = borrowed or builds
    kind = f"CUDA {builds.cuda}" if builds else "CPU"
    notes = [f"This Python's {kind} builds are borrowed." if borrowed else f"The libraries are set up for {kind}."]
    if not names:
        notes.append("nvidia-smi is missing, or lists no GPU. If there is one, install its driver and delete .venv.")
    notes += [
        f"GPU {index}, {name}, {card_note(capabilities[index], driver, builds, bool(borrowed))}."
        for index, name in names.items()
    ]

    extras = ["test", *([builds.extra] if builds and not borrowed else [])]
    if sys.platform == "linux" and not has_nvcc:  # the tests compile the CUDA kernels even without a GPU
        if builds and not builds.pip_has_nvcc:  # and JAX would take CUDA 13's assembler, if it found that installed
            notes.append(f"For wmma, cublas and their tests, {NVCC_12}.")
        else:
            extras.append("nvcc")
    project = ["-e", f"{PROJECT}[{','.join(extras)}]"]
    if borrowed:
        commands = [["--no-build-isolation", *project]]
        if not has_current_jax(borrowed):  # pip would upgrade JAX alone, and leave the old plug-in behind
            commands.insert(0, [f"jax[cuda{borrowed.cuda}]>={'.'.join(map(str, LEAST_JAX))}"])
            notes.append("Its JAX is too old or has no matching plug-in, so .venv gets a JAX of its own.")
        return Plan(commands, notes, builds, borrows=True)
    pins_torch = builds is not None and builds.cuda == 12
    if pins_torch and sys.version_info >= (3, 15):
        sys.exit("These GPUs need PyTorch's CUDA 12 build, which ends at Python 3.14. Run: make PYTHON=python3.14")
    return Plan([project] if pins_torch else [[TESTED_TORCH], project], notes, builds, borrows=False)


def create(folder: Path) -> None:
    """Debian and Ubuntu keep ensurepip in python3-venv, which Colab lacks. Then this Python's own pip installs pip."""
    has_ensurepip = importlib.util.find_spec("ensurepip") is not None
    venv.create(folder, with_pip=has_ensurepip, symlinks=os.name != "nt")
    from_outside = [sys.executable, "-m", "pip", "--python", str(folder / "bin" / "python"), "install", "-q", "pip"]
    if not has_ensurepip and subprocess.run(from_outside, timeout=_INSTALL_HOURS * 3600).returncode:
        sys.exit("This Python cannot give a new environment pip. Run apt install python3-venv, and then make again.")


def main(folder: Path) -> None:
    is_inside = Path(sys.prefix).resolve() == folder.resolve()
    chosen = plan([] if is_inside else lent_builds(), has_nvcc=locate_nvcc() is not None)
    has_cuda_13 = any(folder.glob("lib/python*/site-packages/nvidia/cu13"))  # a set-up for the CPU brings it too
    for present in installed_builds(map(str, folder.glob("lib/python*/site-packages"))) or [CUDA_13] * has_cuda_13:
        if chosen.builds not in (None, present):  # the two CUDAs' packages write over each other's files
            sys.exit(f"{chosen.notes[0]} {folder} has CUDA {present.cuda} builds: delete it, and run make again.")
    if not (folder / "bin" / "pip").exists():
        create(folder)
    if chosen.borrows:
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
    install = [str(folder / "bin" / "python"), "-m", "pip", "install", "--disable-pip-version-check"]
    for arguments in chosen.commands:
        try:
            status = subprocess.run([*install, *arguments], timeout=_INSTALL_HOURS * 3600).returncode
        except subprocess.TimeoutExpired:
            sys.exit(f"pip has not finished in {_INSTALL_HOURS} hours. Check the network, and run make again.")
        if status:
            sys.exit("pip failed, as it says above. Run make again once that is put right.")
    print(*chosen.notes, sep="\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
