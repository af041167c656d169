"""Compiles the programs of `train` for an H100, which need not be present, and sets their memory beside `vram`'s.

python experiments/scripts/compile_for_gpu.py draw SEED COUNT [BACKEND ...] > FILE
python experiments/scripts/compile_for_gpu.py table FILE

`draw` needs JAX's CUDA plugin. It prints a JSON line for each random configuration, with the bytes of the state, the
results and the temporaries in XLA's buffer assignment. `table` prints the errors of the predictions for such lines.
"""

import functools
import json
import math
import random
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from jax.experimental.topologies import get_topology_desc
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from handgrad.backends import Backend
from handgrad.backends.baselines.jax_autodiff import JaxAutodiffBackend
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.jax import JaxBackend
from handgrad.compiler.gpu.arena import aligned
from handgrad.compiler.gpu.plan import Plan
from handgrad.compiler.optimizers import Optimizer
from handgrad.model import PRECISIONS, VARIANTS, parse_network
from handgrad.training.feed import Chunk
from handgrad.training.fused import copies_of, fused_program
from handgrad.training.mesh import AXIS, SAME_BITS
from handgrad.training.scaling import Scaling, scaling_shapes
from handgrad.training.settings import Settings
from handgrad.training.update import State, finish, optimizer_of, piece_program, score_program, steps_program, update_of
from handgrad.vram.footprint import H100, MOMENTS, Job
from handgrad.vram.plan import MemoryPlan, fuses_update
from handgrad.vram.xla_compiled import target_of
from handgrad.vram.xla_step import fused_footprint, piece_footprint, scoring_footprint, step_footprint
from handgrad_native.script import Script

Case = dict[str, Any]

H100_TARGET = f"""
platform_name: "CUDA"
gpu_device_info {{
  cuda_compute_capability {{ major: 9 feature_extension: ACCELERATED_FEATURES }}
  core_count: {H100.multiprocessors}  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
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
LOOPED_STEPS = 8


def drawn(dice: random.Random, backend: str) -> Case:
    def size(least: int, most: int) -> int:
        """Log-uniform, and half of the time a power of two."""
        exponent = dice.uniform(math.log2(least), math.log2(most))
        return 2 ** round(exponent) if dice.random() < 0.5 else round(2**exponent)

    if dice.random() < 0.25:
        m = dice.choice([8, 32, 100])
        network = {"text": str(dice.choice(list(VARIANTS))), "n": size(256, 16_384) // (2 * m) * 2 * m, "m": m}
    else:
        sizes = [size(32, 16_384) for _ in range(dice.randint(1, 5))]
        sizes.append(dice.choice([1, 10, size(2, 4096), size(2, 4096)]))
        network = {"text": "-".join(map(str, sizes))} | ({"loss": "squared"} if dice.random() < 0.2 else {})
    precisions = ["fp16", "bf16"] if backend == "wmma" else ["tf32", "fp16", *["fp32", "bf16"] * 3]
    return {
        "network": network,
        "batch": size(1, 65_536),
        "optimizer": dice.choice([*MOMENTS, "sgd", "adam"]),
        "precision": dice.choice(precisions),
        "backend": backend,
        "program": dice.choice(["score", *["step", "steps", "piece"] * 2]),
    }


def job_of(case: Case) -> Job:
    net = parse_network(**case["network"])
    return Job(net, case["batch"], case["optimizer"], PRECISIONS[case["precision"]], case["backend"])


class Unbuilt(CompiledBackend[Any]):
    """XLA sees only the sizes of a plan, so its kernels are left out."""

    unrolls = True

    def programs(self, plan: Plan[Any]) -> dict[str, Any]:
        return {"step": SimpleNamespace(script=lambda: Script([], on_gpu=True, owner=None))}


def engine_of(job: Job) -> Backend:
    if job.backend in ("triton", "wmma"):
        unbuilt = Unbuilt(job.net, job.precision, "gpu")
        unbuilt.target = target_of(job)
        return unbuilt
    engine = (JaxBackend if job.backend == "jax" else JaxAutodiffBackend)(job.net, job.precision, "cpu")
    engine.device = "gpu"
    return engine


@functools.cache
def absent_gpu() -> NamedSharding:
    topology = get_topology_desc("h100", "cuda", target_config=H100_TARGET, topology="1x1x1")
    return NamedSharding(Mesh(np.array(topology.devices), (AXIS,)), PartitionSpec())


def on_gpu(shape: tuple[int, ...] = (), dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype, sharding=absent_gpu())


def bytes_of(tree: Any) -> int:
    return sum(aligned(leaf.size * leaf.dtype.itemsize) for leaf in jax.tree.leaves(tree))


def bytes_beyond_arguments(function: Callable[..., Any], *arguments: Any, donated: tuple[int, ...] = ()) -> int:
    jitted = jax.jit(function, donate_argnums=donated, compiler_options=SAME_BITS)
    analysis = jitted.lower(*arguments).compile().memory_analysis()
    assert analysis is not None
    new_results = analysis.output_size_in_bytes - analysis.alias_size_in_bytes
    return aligned(analysis.temp_size_in_bytes) + aligned(new_results)


def compiled_bytes(job: Job, program: str) -> int:
    net, engine, steps = job.net, engine_of(job), LOOPED_STEPS if program == "steps" else 1
    settings = Settings("", optimizer=job.optimizer, lr=0.01, weight_decay=0.01 * (job.optimizer == "adamw"))
    optimizer, params = optimizer_of(settings), {name: on_gpu(shape) for name, shape in net.shapes.items()}
    state = State(params, jax.tree.map(lambda a: on_gpu(a.shape, a.dtype), jax.eval_shape(optimizer.init, params)))
    scaling = Scaling(**{name: on_gpu(shape) for name, shape in scaling_shapes(net).items()})
    rows, count, held = steps * job.batch, on_gpu((), np.uint32), bytes_of((state, scaling))
    y = {"values": on_gpu((rows, net.outputs)), "labels": on_gpu((rows, 1), np.int32), "input": None}[net.target]
    chunk = Chunk(on_gpu((rows, net.n)), y, on_gpu((steps, job.batch), np.int32))
    if program == "score":
        return held + bytes_beyond_arguments(score_program(engine), params, scaling, chunk, on_gpu((), np.int32))
    update, factor = update_of(settings, 1, job.precision.name == "fp16"), on_gpu(())
    if program == "piece":
        sums, add = (on_gpu(), params), piece_program(engine, 0, weight=1 / 3)
        piece = bytes_beyond_arguments(add, sums, params, scaling, chunk, count, count, donated=(0,))
        last = bytes_beyond_arguments(
            functools.partial(finish, update), *state[:2], sums, count, factor, donated=(0, 1, 2)
        )
        return held + bytes_of(sums) + max(piece, last)
    take_steps = steps_program(engine, update, 0)
    if isinstance(engine, Unbuilt) and fuses_update(job.backend, job.precision, 1, MemoryPlan()):
        copies = jax.eval_shape(functools.partial(copies_of, operand=job.precision.operand), params)
        state = state._replace(copies={name: on_gpu(copy.shape, copy.dtype) for name, copy in copies.items()})
        rule = Optimizer(job.optimizer, settings.weight_decay or 0)
        held, take_steps = held + bytes_of(copies), fused_program(engine, rule, lambda *_: 0.01, 0)
    return held + bytes_beyond_arguments(take_steps, state, scaling, chunk, count, factor, donated=(0,))


def draw(seed: int, count: int, backends: list[str]) -> None:
    jax.config.update("jax_platforms", "cpu")
    dice = random.Random(seed)
    for index in range(count):
        case = drawn(dice, backends[index % len(backends)])
        try:
            print(json.dumps(case | {"bytes": compiled_bytes(job_of(case), case["program"])}), flush=True)
        except jax.errors.JaxRuntimeError as error:  # a long sort asks the GPU for the size of its scratch
            print(f"left out {case}: {error}", file=sys.stderr)
        jax.clear_caches()


def predicted_bytes(job: Job, program: str) -> int:
    if program in ("step", "steps") and fuses_update(job.backend, job.precision, 1, MemoryPlan()):
        return fused_footprint(job, LOOPED_STEPS if program == "steps" else 1).tensor_bytes
    if program in ("step", "steps"):
        return step_footprint(job).tensor_bytes
    return (piece_footprint if program == "piece" else scoring_footprint)(job, job.batch).tensor_bytes


def table(path: Path) -> None:
    groups = defaultdict(list)
    for case in map(json.loads, path.read_text().splitlines()):
        subject = "scoring" if case["program"] == "score" else case["backend"]
        networks = "layer sizes" if "-" in case["network"]["text"] else "variants"
        groups[networks, subject].append((predicted_bytes(job_of(case), case["program"]), case["bytes"]))
    print("| networks | program | cases | median error | beyond 3% | lowest | highest | most MiB short |")
    print("|---" * 8 + "|")
    for (networks, subject), pairs in sorted(groups.items()):
        errors = [predicted / compiled - 1 for predicted, compiled in pairs]
        short = max(0, *(compiled - predicted for predicted, compiled in pairs)) / 2**20
        print(
            f"| {networks} | {subject} | {len(pairs)} | {statistics.median(map(abs, errors)):.2%} "
            f"| {sum(abs(error) > 0.03 for error in errors)} | {min(errors):+.1%} | {max(errors):+.1%} | {short:.1f} |"
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["draw", seed, count, *backends]:
            draw(int(seed), int(count), backends or ["triton", "wmma", *["jax", "jax-autodiff"] * 2])
        case ["table", file]:
            table(Path(file))
        case _:
            raise SystemExit(__doc__)
