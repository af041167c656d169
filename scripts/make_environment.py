"""Makes the virtual environment, with the GPU libraries if there is a card. It needs only the standard library."""

import os
import shutil
import site
import subprocess
import sys
import venv
from importlib import metadata
from pathlib import Path

TESTED_TORCH = "torch==2.13.0"
PROJECT = Path(__file__).resolve().parent.parent


def has_card() -> bool:
    lister = shutil.which("nvidia-smi")
    return lister is not None and b"GPU 0" in subprocess.run([lister, "-L"], capture_output=True).stdout


def has_nvcc() -> bool:
    sys.path.append(str(PROJECT / "native_cpp"))
    from handgrad_native.toolkit import locate_nvcc

    return locate_nvcc() is not None


def has_gpu_frameworks() -> bool:
    """Whether this Python has CUDA builds of both, as cloud images and clusters do. Those suit the driver."""
    names = {(package.name or "").lower().replace("_", "-") for package in metadata.distributions()}
    return {"torch", "triton", "setuptools"} <= names and any(name.startswith("jax-cuda") for name in names)


def main(folder: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (this runs before pip can say so)
        sys.exit("handgrad needs Python 3.11 or later; name one, as in: make report PYTHON=python3.12")
    python = folder / "bin" / "python"
    if not (folder / "bin" / "pip").exists():
        venv.create(folder, with_pip=True, symlinks=os.name != "nt")

    def install(*arguments: str) -> None:
        if subprocess.run([python, "-m", "pip", "install", "--disable-pip-version-check", *arguments]).returncode:
            sys.exit("pip failed, as it says above. Run make again once that is put right.")

    card, extras, options = has_card(), ["test"], []
    if card and has_gpu_frameworks() and Path(sys.prefix).resolve() != folder.resolve():
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "borrowed.pth").write_text("\n".join([*site.getsitepackages(), site.getusersitepackages()]))
        options.append("--no-build-isolation")
    else:
        install(TESTED_TORCH)
        extras += ["gpu"] * card
    if sys.platform == "linux" and not has_nvcc():  # the tests compile the CUDA kernels even without a card
        extras.append("nvcc")
    install(*options, "-e", f"{PROJECT}[{','.join(extras)}]")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
