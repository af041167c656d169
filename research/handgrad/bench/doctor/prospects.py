"""What each back end can do on a GPU, judged by its capability and its name alone."""

from dataclasses import dataclass

from handgrad.backends import BackendInfo
from handgrad.backends.capabilities import best_for_old_gpu, least_capability
from handgrad.system.hardware.architecture import TENSOR_TYPES, dotted, tensor_types
from handgrad.system.hardware.builds import CUDA_12, OLD_TORCH_BUILD, why_unserved


@dataclass(frozen=True)
class Prospect:
    available: bool
    precisions: list[str]
    reason: str = ""
    remedy: str = ""
    device: str | None = None  # a back end that can use a GPU is judged on that GPU alone


def uses_torch(info: BackendInfo) -> bool:
    return info.name.startswith("torch")


def prospect(info: BackendInfo, capability: int, name: str | None = None) -> Prospect:
    """A framework accepts a 16-bit type or tf32 on a GPU with no tensor cores for it, and gains nothing, or loses.

    Those are left out.
    """
    if "gpu" not in info.devices:
        return Prospect(True, list(info.precisions), device="cpu")
    if unserved := why_unserved(capability, driver=None):
        return Prospect(False, [], *unserved)
    advice = f"on the GPU, use {best_for_old_gpu(name or '', capability)}"
    least = max(least_capability(info.name, info.precisions[0]), CUDA_12.least_for_torch * uses_torch(info))
    if capability < least:
        subject = "the PyTorch that installs beside JAX" if uses_torch(info) else "it"
        reason = f"{subject} needs capability {dotted(least)}, and the GPU has {dotted(capability)}"
        own_build = f", or install {OLD_TORCH_BUILD}" * (info.name == "torch")
        return Prospect(False, [], reason, advice + own_build)
    lacking = TENSOR_TYPES.keys() - tensor_types(name or "", capability)
    if precisions := [precision for precision in info.precisions if precision not in lacking]:
        return Prospect(True, precisions, device="gpu")
    return Prospect(False, [], "it needs tensor cores, and the GPU has none", advice)
