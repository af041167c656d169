"""Which builds of JAX and PyTorch serve which GPUs. The set-up installs by this rule, and `doctor` advises by it.

The set-up asks before any package is installed, so this imports only the standard library.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from importlib import metadata

from handgrad.system.hardware.architecture import dotted

ASK_DOCTOR = "handgrad doctor says which build this GPU needs"


@dataclass(frozen=True)
class Builds:
    cuda: int
    extra: str  # of pyproject.toml
    least_driver: int
    least_capability: int  # JAX's
    least_for_torch: int
    pip_has_nvcc: bool

    def serves(self, capability: int | None, driver: str | None = None) -> bool:
        """An unknown capability or driver is assumed to be served."""
        branch = (driver or "").partition(".")[0]
        driver_suits = not branch.isdecimal() or int(branch) >= self.least_driver
        return driver_suits and (capability is None or capability >= self.least_capability)

    @property
    def needs(self) -> str:
        return f"capability {dotted(self.least_capability)} and driver {self.least_driver}"

    @property
    def command(self) -> str:
        return f"pip install '.[{self.extra}]'"

    @property
    def remedy(self) -> str:
        return f"in handgrad's folder, delete .venv and run make test; or in a new environment, run {self.command}"

    @property
    def plugin(self) -> str:
        return f"jax-cuda{self.cuda}-plugin"


# JAX's limits are those of its installation guide, and PyTorch's are the oldest machine code in its wheel.
CUDA_13 = Builds(13, "gpu", least_driver=580, least_capability=75, least_for_torch=75, pip_has_nvcc=True)
CUDA_12 = Builds(12, "cuda12", least_driver=525, least_capability=52, least_for_torch=70, pip_has_nvcc=False)
_NEWEST_FIRST = (CUDA_13, CUDA_12)

OLD_TORCH_BUILD = "the CUDA 12.6 build of torch from PyTorch's own site"
NVCC_12 = "install the CUDA 12 toolkit, whose nvcc pip does not have, and set CUDA_HOME to it"


def choose_builds(capabilities: Sequence[int | None], driver: str | None = None) -> Builds | None:
    """The newest of those that serve the most GPUs, or None if no GPU is served.

    A GPU of unknown capability counts as the oldest that any build serves.
    """

    def served(builds: Builds) -> int:
        return sum(builds.serves(capability or CUDA_12.least_capability, driver) for capability in capabilities)

    best = max(_NEWEST_FIRST, key=served)
    return best if served(best) else None


def why_unserved(capability: int | None, driver: str | None) -> tuple[str, str] | None:
    """The reason and the remedy, if no build serves such a GPU under this driver."""
    if not CUDA_12.serves(capability):
        assert capability is not None
        least = dotted(CUDA_12.least_capability)
        reason = f"no build of JAX or PyTorch that handgrad can use serves capability {dotted(capability)}"
        return reason, f"use the CPU, or a GPU of capability {least} or later"
    if not CUDA_12.serves(capability, driver):
        reason = f"driver {driver} is too old for CUDA {CUDA_12.cuda}"
        return reason, f"install driver {CUDA_12.least_driver} or later, and then make the environment anew"
    return None


def installed_builds(folders: Iterable[str]) -> list[Builds]:
    """The builds whose JAX plug-in is in these folders of packages."""
    names = {(package.name or "").lower().replace("_", "-") for package in metadata.distributions(path=list(folders))}
    return [builds for builds in _NEWEST_FIRST if builds.plugin in names]
