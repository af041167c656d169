"""What this machine has: the CPU, the memory, the GPUs, the driver, the compilers and the libraries."""

import os
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from handgrad.bench.pool import Pool
from handgrad.errors import HandgradError
from handgrad.system.hardware import host
from handgrad.system.hardware.builds import Builds, choose_builds, installed_builds
from handgrad.system.hardware.inventory import GpuInventory, ListedGpu, ask_cuda, ask_nvml, join_inventories
from handgrad.system.hardware.summary import compiler_version, host_summary, package_version

_COMPILERS = ("c++", "nvcc")
_LIBRARIES = ("numpy", "jax", "jaxlib", "torch", "triton", "optax", "cuda-bindings", "nvidia-ml-py")


@dataclass(frozen=True)
class Machine:
    host: dict[str, Any]
    cards: list[ListedGpu]
    nvml: GpuInventory
    cuda: GpuInventory
    visible_devices: str | None
    device_order: str | None
    compilers: dict[str, str | None]  # None for what is not installed
    libraries: dict[str, str | None]
    installed: list[Builds]

    @property
    def gpu_in_use(self) -> ListedGpu | None:
        return next((gpu for gpu in self.cards if gpu.cuda_index == 0), None)

    @property
    def needed(self) -> Builds | None:
        """What the set-up would install here."""
        return choose_builds([gpu.capability for gpu in self.cards if not gpu.problem], self.nvml.driver)


def survey(timeout: float) -> Machine:
    def ask(on_failure: Callable[[HandgradError], Any], *call: Any) -> Any:
        try:
            with pool.worker() as worker:
                return worker.call(*call)
        except HandgradError as error:
            return on_failure(error)

    with Pool(timeout, 2) as pool:
        of_driver = partial(ask, lambda error: GpuInventory(problem=f"the query of the driver failed: {error}"))
        nvml, cuda = pool.map(of_driver, (ask_nvml, ask_cuda))
        capability = cuda.cards[0].capability if cuda.cards else None
        versions = pool.map(lambda name: ask("broken: {}".format, compiler_version, name, capability), _COMPILERS)
        compilers = dict(zip(_COMPILERS, versions, strict=True))
    installed = installed_builds(sys.path)
    packages = [*_LIBRARIES, *(builds.plugin for builds in installed)]
    return Machine(
        host={
            **host_summary(),
            "cpu_quota": host.quota_below(host.cpu_count()),  # in cores' worth of time, where that is less
            "vector_instructions": host.vector_instructions(),
            "free_bytes": host.free_memory(),
        },
        cards=join_inventories(nvml, cuda),
        nvml=nvml,
        cuda=cuda,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
        device_order=os.environ.get("CUDA_DEVICE_ORDER"),
        compilers=compilers,
        libraries={"python": platform.python_version()} | {name: package_version(name) for name in packages},
        installed=installed,
    )
