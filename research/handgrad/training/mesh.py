"""The device mesh for data parallelism, in one process or several. A device has all weights and a shard of a batch."""

import contextlib
import functools
import hashlib
import re
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from handgrad.backends.inside_jax import runs_inside_jax
from handgrad.backends.jax import gpu_device
from handgrad.errors import HandgradError, whole_number
from handgrad.system.words import count

AXIS = "data"
# XLA otherwise picks among kernels by timing them, and a resumed run could round differently from an unbroken one.
SAME_BITS = {
    "xla_gpu_autotune_level": 0,
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_exclude_nondeterministic_ops": True,
}
_MOST_CPU_DEVICES = 256


def join_processes(coordinator: str | None, processes: int | None, rank: int | None) -> tuple[int, int]:
    """Returns the number of processes and this one's rank. It has to come before any other use of JAX."""
    if (coordinator, processes, rank) == (None, None, None):
        return 1, 0
    if coordinator is None or processes is None or rank is None:
        raise HandgradError("--coordinator, --processes and --rank go together")
    processes = whole_number("processes", processes)
    rank = whole_number("rank", rank, least=0, most=processes - 1)
    if not (address := re.fullmatch(r"(\S+):([0-9]{1,5})", str(coordinator))) or not 0 < int(address[2]) < 2**16:
        raise HandgradError(f"--coordinator must be HOST:PORT, on the machine of rank 0, not {coordinator!r}")
    is_loopback = re.fullmatch(r"localhost|127\.[0-9.]+|\[::1\]", address[1])
    if not jax.distributed.is_initialized():
        jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
        try:
            jax.distributed.initialize(
                coordinator,
                processes,
                rank,
                cluster_detection_method="deactivate",
                coordinator_bind_address=coordinator if is_loopback else None,
                shutdown_timeout_seconds=20,
            )
        except RuntimeError as error:
            raise HandgradError(f"cannot join the other processes at {coordinator}: {error}") from None
    return processes, rank


def ask_for_cpu_devices(devices: int) -> None:
    """This has no effect once JAX has started, and `DeviceMesh` then reports that devices are missing."""
    if jax.config.values["jax_num_cpu_devices"] < devices and 1 < devices <= _MOST_CPU_DEVICES:
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", devices)


def agree(processes: int, plan: str | None) -> None:
    """Waits for all the processes. One that has failed passes None, and the others stop too."""
    if processes == 1:
        return
    ours = np.frombuffer(bytes(32) if plan is None else hashlib.sha256(plan.encode()).digest(), np.uint8)
    theirs = multihost_utils.process_allgather(ours)
    if plan is not None and len(others := np.flatnonzero((theirs != ours).any(axis=1))):
        fault = "has other options, data or checkpoint" if theirs[others[0]].any() else "has stopped, and says why"
        raise HandgradError(f"the process of rank {others[0]} {fault}")


class DeviceMesh:
    def __init__(self, backend: str, device: str, size: int, processes: int = 1) -> None:
        each, remainder = divmod(size, processes)
        if remainder:
            raise HandgradError(f"--devices {size} counts over all processes, so {processes} must divide it")
        if size > 1 and not runs_inside_jax(backend, device):
            raise HandgradError(f"{backend} runs on only one device; --devices needs jax, cpp, triton, wmma or cublas")
        if each > 1 and backend in ("triton", "wmma", "cublas"):
            raise HandgradError(
                f"{backend} drives one GPU per process; start a process for each GPU, with "
                "--coordinator, --processes and --rank"
            )
        if device == "gpu":
            gpu_device()
        ranks = range(processes) if processes > 1 else [None]
        found = [jax.local_devices(rank, device)[:each] for rank in ranks]
        if (fewest := min(map(len, found))) < each:
            remedy = f"; set JAX_NUM_CPU_DEVICES, at most {_MOST_CPU_DEVICES}, before JAX starts" * (device == "cpu")
            raise HandgradError(
                f"--devices needs {each} in a process, and JAX has {count(fewest, device.upper())}{remedy}"
            )
        if len(models := sorted({one.device_kind for own in found for one in own})) > 1:
            raise HandgradError(
                f"XLA compiles one program for all the GPUs, so they must be of one model, and not "
                f"{' and '.join(models)}; choose like ones with CUDA_VISIBLE_DEVICES"
            )
        self.size, self.device, self.processes = size, device, processes
        self.mesh = Mesh(np.array(found).ravel(), (AXIS,))
        self.local = self.mesh.local_devices
        # full(shape, value, type). jnp.full alone would make the array on JAX's default device first.
        self.full = jax.jit(jnp.full, static_argnums=(0, 1, 2), out_shardings=self.sharding())
        # number(value, type). On a GPU, a call with a NumPy number waits for its copy, behind all earlier work.
        self.number = functools.lru_cache(256)(lambda value, dtype: self.put(np.asarray(value, dtype)))

    def shards(self, batch: int) -> int:
        """A last batch that the devices cannot split evenly is done whole by each."""
        return 1 if batch % self.size else self.size

    def own_shards(self, rows: np.ndarray) -> np.ndarray:
        """Cuts [steps, batch] into this process's [shards, steps, batch ÷ shards]."""
        shards = rows.reshape(len(rows), self.shards(rows.shape[1]), -1).swapaxes(0, 1)
        first = list(self.mesh.devices).index(self.local[0]) if len(shards) > 1 else 0
        return shards[first : first + len(self.local)]

    def sharding(self, *axes: str | None) -> NamedSharding:
        return NamedSharding(self.mesh, PartitionSpec(*axes))

    def put(self, tree: Any, *axes: str | None) -> Any:
        """Shards or replicates arrays of which every process has a whole copy."""
        sharding = self.sharding(*axes)
        if self.processes == 1:
            return jax.device_put(tree, sharding)
        return jax.tree.map(lambda a: jax.make_array_from_callback(a.shape, sharding, lambda part: a[part]), tree)

    def zeros(self, shape: tuple[int, ...], dtype: Any = np.float32) -> Any:
        return self.full(shape, 0, dtype).block_until_ready()
