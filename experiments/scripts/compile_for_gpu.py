"""Compiles the programs of `train` for an H100, which need not be present, and sets their memory beside `vram`'s.

python experiments/scripts/compile_for_gpu.py draw SEED COUNT [BACKEND ...] > FILE
python experiments/scripts/compile_for_gpu.py table FILE

`draw` needs JAX's CUDA plugin. It prints a JSON line for each random configuration, with the bytes of the state, the
results and the temporaries in XLA's buffer assignment. `table` prints the errors of the predictions for such lines.
"""

import json
import math
import random
import statistics
import sys
from collections import defaultdict
from pathlib import Path
from typing import Any

import jax

from handgrad.bench.estimate.compiled_step import LOOPED_STEPS, compiled_bytes
from handgrad.model import PRECISIONS, VARIANTS, parse_network
from handgrad.vram.footprint import MOMENTS, Job
from handgrad.vram.plan import MemoryPlan, fuses_update
from handgrad.vram.xla_step import fused_footprint, is_bounded, piece_footprint, scoring_footprint, step_footprint

Case = dict[str, Any]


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
        method = "closed form" if subject == "jax" else "arena"
        method = "upper bound" if subject == "scoring" or is_bounded(job_of(case)) else method
        groups[method, subject].append((predicted_bytes(job_of(case), case["program"]), case["bytes"]))
    print("| method | program | cases | median error | beyond 2% | lowest | highest | most MiB short |")
    print("|---" * 8 + "|")
    for (method, subject), pairs in sorted(groups.items()):
        errors = [predicted / compiled - 1 for predicted, compiled in pairs]
        short = max(0, *(compiled - predicted for predicted, compiled in pairs)) / 2**20
        print(
            f"| {method} | {subject} | {len(pairs)} | {statistics.median(map(abs, errors)):.2%} "
            f"| {sum(abs(error) > 0.02 for error in errors)} | {min(errors):+.1%} | {max(errors):+.1%} | {short:.1f} |"
        )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["draw", seed, count, *backends]:
            draw(int(seed), int(count), backends or ["triton", "wmma", *["jax", "jax-autodiff"] * 2])
        case ["table", file]:
            table(Path(file))
        case _:
            raise SystemExit(__doc__)
