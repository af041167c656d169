"""The memory and the time of a step that runs pass by pass.

The memory bounds the arrays: it takes all the temporaries of a block to be alive at once. XLA's own count can be
higher, since it gives a request the rest of a small gap too.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass

from handgrad.compiler.offload.passes import Pass, Passes, block_width, is_matrix, scoring_passes, step_passes
from handgrad.compiler.offload.windows import SUMMED, Axis, Factor, Window, factor_windows, operand_axes
from handgrad.model import ARITHMETIC, ITEMSIZES, MATMULS, MOVES, SUMS, Network, Shape, Value
from handgrad.vram import rates
from handgrad.vram.footprint import MOMENTS, Footprint, Job
from handgrad.vram.plan import COPIES, GRADIENTS, OPTIMIZER, WEIGHTS, MemoryPlan, operand_kind
from handgrad_kernels.tiles import USES_WORTH_A_COPY

_PARTIALS_BYTES = 2**18  # for each multiprocessor
_TERMS_PER_SPLIT = 32  # at least, in a sum that XLA takes in two stages
_TASKS_UNDER_WAY = 3  # one whose blocks arrive, one that computes, and one whose blocks leave
_LAUNCHES_SHARE = 1 / 3  # of the time of a call: what is left for each block where several share one


@dataclass(frozen=True)
class _Demand:
    """Of one pass. The counts of elements are of one block's matrices, which may have to come from the host."""

    stored_bytes: int
    temporary_bytes: int
    operand_elements: int
    gradient_elements: int
    blocks: float  # the last counts by its width
    seconds: float  # on the GPU, for all its blocks

    def own_bytes(self) -> int:
        return self.stored_bytes + self.temporary_bytes

    def travelling_bytes(self, job: Job, away: dict[str, int]) -> int:
        return self.operand_elements * away[operand_kind(job.precision)] + self.gradient_elements * away[GRADIENTS]


def _bytes_per_parameter(job: Job) -> dict[str, int]:
    copies = 2 if operand_kind(job.precision) == COPIES else 0
    weights = 2 if job.precision.operand == "bf16" else 4  # a bf16 copy is the other half
    return {OPTIMIZER: 4 * MOMENTS[job.optimizer], WEIGHTS: weights, COPIES: copies, GRADIENTS: 4}


def _bytes_away(job: Job, plan: MemoryPlan) -> dict[str, int]:
    """For each weight of a matrix, those of each kind that live on the host."""
    return {kind: size * (kind in plan.on_host) for kind, size in _bytes_per_parameter(job).items()}


@functools.lru_cache(64)
def _shapes(net: Network) -> list[Shape]:
    return list(net.matrix_shapes.values())


@functools.lru_cache(64)
def _elements(net: Network) -> tuple[int, int]:
    """Of the matrices, and of all the parameters."""
    return sum(math.prod(shape) for shape in _shapes(net) if is_matrix(shape)), net.parameter_count


def host_bytes(job: Job, plan: MemoryPlan) -> int:
    """Of the state that lives there."""
    return _elements(job.net)[0] * sum(_bytes_away(job, plan).values())


def state_footprint(job: Job, on_host: list[str]) -> Footprint:
    """What stays on the GPU."""
    matrices, total = _elements(job.net)
    held = {kind: size * (total - matrices * (kind in on_host)) for kind, size in _bytes_per_parameter(job).items()}
    return Footprint(weights=held[WEIGHTS] + held[COPIES], gradients=held[GRADIENTS], optimizer=held[OPTIMIZER])


def footprint(job: Job, plan: MemoryPlan) -> Footprint:
    """`job.batch` is the rows of a micro-batch. Blocks under way count as workspace."""
    assert plan.block_columns
    sizes, operand = _bytes_per_parameter(job), operand_kind(job.precision)
    away = _bytes_away(job, plan)
    of_step, of_score = _demands(job, plan.block_columns, plan.recomputes), _demands(job, plan.block_columns, None)
    demands = [*of_step, *of_score]
    travelling = max(demand.travelling_bytes(job, away) for demand in demands)
    fullest = max(demands, key=_Demand.own_bytes)
    inputs = sizes[operand] * job.net.n + 4 * (job.net.outputs if job.net.target == "values" else 1)
    in_passes = Footprint(
        activations=fullest.stored_bytes, workspace=fullest.temporary_bytes + _TASKS_UNDER_WAY * travelling
    )
    block = max(shape[0] * block_width(shape, plan.block_columns) for shape in _shapes(job.net))
    updated = block * sum(away.values())  # the last of these is still leaving when the next call starts
    in_update = Footprint(workspace=_TASKS_UNDER_WAY * updated + block * sizes[COPIES])
    first = max(of_step[0], of_score[0], key=_Demand.own_bytes)
    under_way = updated + (_TASKS_UNDER_WAY - 1) * first.travelling_bytes(job, away)
    after_update = Footprint(activations=first.stored_bytes, workspace=first.temporary_bytes + under_way)
    peak = max(in_passes, in_update, after_update, key=lambda part: part.tensor_bytes)
    return state_footprint(job, plan.on_host) + Footprint(batch=job.batch * inputs) + peak


def piece_seconds(job: Job, plan: MemoryPlan) -> float:
    """Copies overlap the GPU's work, and those of one direction overlap those of the other."""
    assert plan.block_columns
    away, demands = _bytes_away(job, plan), _demands(job, plan.block_columns, plan.recomputes)
    seconds = 0.0
    for demand in demands:
        travelling = demand.travelling_bytes(job, away)
        calls = demand.blocks if travelling else max(1, demand.blocks * _LAUNCHES_SHARE)
        seconds += max(demand.seconds, calls * rates.CALL_SECONDS, demand.blocks * travelling / rates.BUS)
    return seconds


def update_seconds(job: Job, plan: MemoryPlan) -> float:
    assert plan.block_columns
    tasks = sum(-(-shape[1] // block_width(shape, plan.block_columns)) for shape in _shapes(job.net))
    return max(rates.update_seconds(job), tasks * rates.CALL_SECONDS, host_bytes(job, plan) / rates.BUS)


@functools.lru_cache(4096)
def _demands(job: Job, columns: int, recomputes: bool | None) -> list[_Demand]:
    """With `recomputes` None, those of scoring."""
    if recomputes is None:
        program = scoring_passes(job.net, job.batch, columns)
    else:
        program = step_passes(job.net, job.batch, job.precision, columns, recomputes)
    size = ITEMSIZES[job.precision.operand]
    demands, alive = [], dict[Value, int]()
    for own in program.passes:
        stored = (value for value, _ in own.targets if value.op != "total")
        alive |= {value: math.prod(value.shape) * (size if value in program.narrow else 4) for value in stored}
        demands.append(_demand(job, program, own, sum(alive.values())))
        for value in own.frees:
            del alive[value]
    return demands


def _demand(job: Job, program: Passes, own: Pass, stored_bytes: int) -> _Demand:
    width, size = min(own.width or 1, program.columns), ITEMSIZES[job.precision.operand]

    def shape(value: Value, axis: Axis) -> Shape:
        rows, columns = value.shape
        return (width, columns) if axis == 0 else (rows, width) if axis == 1 else value.shape

    def of_matrices(windows: list[Window]) -> int:
        own_windows = [(v, axis) for v, axis in windows if v.op in ("input", "total") and v.detail not in ("x", "y")]
        blocks = ((v, axis if program.is_block(v, axis) else None) for v, axis in own_windows if is_matrix(v.shape))
        return sum(math.prod(shape(*block)) for block in blocks)

    def is_an_array(value: Value, axis: Axis) -> bool:
        """One that a matmul can read as it is."""
        lies_whole = program.is_block(value, axis) or (axis is None and not program.is_cut(value))
        return (value, axis) in own.reads and lies_whole and (value.op == "input" or value in program.narrow)

    users = Counter(w for v, axis in own.body for w in zip(v.args, operand_axes(v, axis) or (), strict=False))
    temporary = sum(size * math.prod(v.shape) for v, axis in own.reads if program.is_cut(v) and axis != 1)
    flops = workspace = 0
    for value, axis in own.body:
        elements = math.prod(shape(value, axis))
        if value.op == "matmul":
            windows = factor_windows(value, axis)
            temporary += 4 * elements + sum(size * math.prod(shape(*w)) for w, _ in windows if not is_an_array(*w))
            flops += 2 * elements * (width if axis == SUMMED else value.args[0].shape[1])
            workspace = max(workspace, matmul_workspace(job, *(Factor(shape(*w), flips) for w, flips in windows)))
        elif value.op in SUMS | MATMULS and (axes := operand_axes(value, axis)):
            terms = math.prod(shape(value.args[0], axes[0]))
            # Before a sum down the rows, XLA may write the terms out.
            is_written = value.op == "group_outer" or (value.op == "column_sum" and value.args[0].op in ARITHMETIC)
            is_counted = value.args[0].op in ARITHMETIC and users[value.args[0], axes[0]] > 1
            temporary += 4 * (elements + terms // _TERMS_PER_SPLIT + terms * (is_written and not is_counted))
        elif value.op in ("join", *MOVES) or (value.op in ARITHMETIC and users[value, axis] > 1):
            temporary += 4 * elements
    operand_elements, gradient_elements = of_matrices(list(own.reads)), of_matrices(own.targets)
    touched = (
        2 * temporary + sum(size * math.prod(shape(*w)) for w in (*own.reads, *own.targets)) + 8 * gradient_elements
    )
    blocks = (own.width or 1) / width
    seconds = blocks * rates.gpu_seconds(job, flops, touched)
    return _Demand(stored_bytes, temporary + workspace, operand_elements, gradient_elements, blocks, seconds)


def matmul_workspace(job: Job, left: Factor, right: Factor) -> int:
    """A bound. Our kernels copy an operand whose rows are not aligned, and split a small result's depth into parts."""
    (rows, depth), (_, columns) = (factor.shape[:: -1 if factor.is_transposed else 1] for factor in (left, right))
    size = ITEMSIZES[job.precision.operand]
    if job.backend == "jax":  # in 16 bits, XLA pads every side to a multiple of 8 for cuBLAS
        matrices = ((size, rows, depth), (size, depth, columns), (4, rows, columns))
        padded = sum(each * (height + 8) * (width + 8) for each, height, width in matrices if height % 8 or width % 8)
        return job.limits.cublas_workspace + padded * (size == 2)
    copies = sum(
        size * (height + 64) * (width + 64)
        for ((height, width), _), uses in ((left, columns), (right, rows))
        if width % (64 if job.backend == "triton" and size == 2 and uses >= USES_WORTH_A_COPY else 8)
    )
    parts = min(4 * (rows + 64) * (columns + 64) * -(-depth // 16), job.limits.multiprocessors * _PARTIALS_BYTES)
    return copies + parts
