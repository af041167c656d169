"""What a GPU could run, given the right builds. This goes by its capability: nothing is launched."""

from dataclasses import dataclass

from handgrad.backends import BACKENDS, BackendInfo
from handgrad.backends.capabilities import best_for_old_gpu, least_capability
from handgrad.system.hardware.architecture import TENSOR_TYPES, dotted
from handgrad.system.hardware.builds import CUDA_12, why_unserved


@dataclass(frozen=True)
class Prospect:
    available: bool
    precisions: list[str]
    reason: str = ""
    remedy: str = ""


def uses_torch(info: BackendInfo) -> bool:
    return info.name.startswith("torch")


def prospect(info: BackendInfo, capability: int) -> Prospect:
    """A framework accepts a 16-bit type or tf32 on a GPU too old for it, and gains nothing. Those are left out."""
    if unserved := why_unserved(capability, driver=None):
        return Prospect(False, [], *unserved)
    least = max(least_capability(info.name, info.precisions[0]), CUDA_12.least_for_torch * uses_torch(info))
    if capability < least:
        subject = "the PyTorch that installs beside JAX" if uses_torch(info) else "it"
        reason = f"{subject} needs capability {dotted(least)}, and the GPU has {dotted(capability)}"
        own_build = ", or install the CUDA 12.6 build of torch from PyTorch's own site" * (info.name == "torch")
        return Prospect(False, [], reason, f"on the GPU, use {best_for_old_gpu(capability)}{own_build}")
    return Prospect(True, [name for name in info.precisions if capability >= TENSOR_TYPES.get(name, 0)])


def prospects(capability: int) -> dict[str, Prospect]:
    """Only the back ends that can use a GPU are included."""
    return {name: prospect(info, capability) for name, info in BACKENDS.items() if "gpu" in info.devices}
