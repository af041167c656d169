"""XLA's compiler for an H100 that need not be present. It needs JAX's CUDA plug-in, and a process that has no GPU."""

import functools
import importlib.metadata
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from handgrad.compiler.gpu.arena import aligned
from handgrad.system.workers import Worker
from handgrad.vram.footprint import H100

T = TypeVar("T")

# Its memory is given as 64 TiB, so that XLA does not recompute values to fit it.
_TARGET = f"""
platform_name: "CUDA"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: {H100.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: {2**46}  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  shared_memory_per_block: 49152  shared_memory_per_block_optin: {H100.shared_bytes}  shared_memory_per_core: 233472
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  driver_version: "13.0.0"  runtime_version: "13.0.0"  compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.12.0"  cub_version: "3.1.2"
}}
dnn_version_info {{ major: 9 minor: 12 }}
"""
NO_PLUGIN = "XLA's own figure needs its CUDA plug-in, which `pip install 'handgrad[xla]'` adds"


def has_plugin() -> bool:
    return any("cuda" in each.name for each in importlib.metadata.entry_points(group="jax_plugins"))


def without_gpu(function: Callable[..., T], *arguments: Any) -> T:
    """The plug-in refuses to load where JAX has looked for a GPU and found none, so the call has a new process."""
    with Worker({"JAX_PLATFORMS": "cpu"}) as worker:
        return worker.call(function, *arguments)


@functools.cache
def _sharding() -> Any:
    import numpy as np
    from jax.experimental.topologies import get_topology_desc
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    topology = get_topology_desc("h100", "cuda", target_config=_TARGET, topology="1x1x1")
    return NamedSharding(Mesh(np.array(topology.devices), ("gpu",)), PartitionSpec())


def bytes_beyond_arguments(
    function: Callable[..., Any], *arguments: Any, donated: tuple[int, ...] = (), options: Mapping[str, Any] = {}
) -> int:
    """The temporaries, and the results that overwrite no argument. Only the arguments' shapes and types are used."""
    import jax

    placed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=_sharding()), arguments)
    jitted = jax.jit(function, donate_argnums=donated, compiler_options=dict(options))
    analysis = jitted.lower(*placed).compile().memory_analysis()
    assert analysis is not None
    return aligned(analysis.temp_size_in_bytes) + aligned(analysis.output_size_in_bytes - analysis.alias_size_in_bytes)


def bytes_of_exported(serialized: bytearray, donated: tuple[int, ...]) -> int:
    import jax

    exported = jax.export.deserialize(serialized)
    return bytes_beyond_arguments(exported.call, *exported.in_avals, donated=donated)
