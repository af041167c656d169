"""The memory and the time of a run of `train` under a plan."""

import functools
from dataclasses import dataclass, replace

from handgrad.compiler.cost import step_cost
from handgrad.vram import block_step, rates, xla_step
from handgrad.vram.amounts import MIB
from handgrad.vram.context import context_bytes
from handgrad.vram.feeding import DataSize, steps_per_call
from handgrad.vram.footprint import MOMENTS, Footprint, Job
from handgrad.vram.plan import MemoryPlan, fuses_update
from handgrad.vram.xla_compiled import copies_bytes

MODELLED = ("jax", "triton", "wmma", "cublas", "jax-autodiff")
IN_BLOCKS = ("jax", "triton", "wmma")  # they follow the derivation, inside XLA

# XLA's pool is one region, and gaps open in it as arrays come and go: few in one program, and more among many tasks.
LEAST_POOL, _LEAST_RESERVE = 64 * MIB, 32 * MIB
_GAPS_AMONG_TENSORS, _GAPS_AMONG_TEMPORARIES = 0.02, 0.25
_SWALLOWED = 128 * MIB  # a request is given the rest of its gap too, if that is less than both this and the request
_FUSION_DOUBT = 0.07  # for a user's step, whose kernels XLA may choose otherwise once it can time them
_LEAST_SCORED = 256  # rows of a call; with fewer, scoring could take longer than the epoch before it


@dataclass(frozen=True)
class Run:
    job: Job
    data: DataSize
    devices: int = 1
    keeps_best: bool = False  # a copy of the weights, in host memory

    @property
    def may_use_blocks(self) -> bool:
        return self.job.backend in IN_BLOCKS and self.devices == 1

    def _on_one_device(self, plan: MemoryPlan) -> Job:
        return replace(self.job, batch=-(-(plan.micro_batch or self.job.batch) // self.devices))

    def steps_per_call(self, plan: MemoryPlan) -> int:
        return steps_per_call(self.job.net, self.job.batch, self.data.training_rows, plan)

    def _rows_per_call(self, plan: MemoryPlan) -> int:
        return self._on_one_device(plan).batch * self.steps_per_call(plan)

    def _scored_rows(self, plan: MemoryPlan) -> int:
        """They are the same whether the data is streamed or not, and so is the rounding of the scores."""
        return self._rows_per_call(replace(plan, streams=True))

    def _is_fused(self, plan: MemoryPlan) -> bool:
        return fuses_update(self.job.backend, self.job.precision, self.devices, plan)

    def _arrivals(self, plan: MemoryPlan) -> Footprint:
        return Footprint(batch=self.data.bytes_on_card(plan.streams, plan.slots, self._rows_per_call(plan)))

    def footprint(self, plan: MemoryPlan) -> Footprint:
        """Per GPU. The tensors are a step's, and the reserve covers scoring; the total is the least --vram."""
        job = self._on_one_device(plan)
        if plan.block_columns:
            step = block_step.footprint(job, plan)
        elif plan.micro_batch:
            step = xla_step.piece_footprint(job, job.batch, self.devices > 1)
        elif self._is_fused(plan):
            step = xla_step.fused_footprint(job, self.steps_per_call(plan))
        else:
            step = xla_step.step_footprint(job, self.devices > 1)
        peak = step + self._arrivals(plan)
        pool = pool_bytes(peak, in_blocks=bool(plan.block_columns))
        if not plan.block_columns:
            pool = max(pool, self._scoring_pool(plan, min(_LEAST_SCORED, self._scored_rows(plan))))
        return replace(peak, reserve=pool - peak.tensor_bytes, context=context_bytes(self.job))

    def _scoring_pool(self, plan: MemoryPlan, rows: int) -> int:
        sums = 4 * self.job.net.parameter_count if plan.micro_batch else 0
        kept = Footprint(weights=copies_bytes(self.job) * self._is_fused(plan), gradients=sums)
        return pool_bytes(xla_step.scoring_footprint(self._on_one_device(plan), rows) + kept + self._arrivals(plan))

    def most_scored(self, plan: MemoryPlan, budget: int) -> int | None:
        """The rows of a call that scores, if the plain formula would not fit on as many as a call that trains."""
        if plan.block_columns:
            return None
        rows = most = self._scored_rows(plan)
        while rows > _LEAST_SCORED and self._scoring_pool(plan, rows) + context_bytes(self.job) > budget:
            rows = max(_LEAST_SCORED, rows // 2)
        return None if rows == most else rows * self.devices

    def host_bytes(self, plan: MemoryPlan) -> int:
        """What is pinned, and one checkpoint."""
        checkpoint = 4 * (1 + MOMENTS[self.job.optimizer] + self.keeps_best) * self.job.net.parameter_count
        return self.pinned_bytes(plan) + checkpoint

    def pinned_bytes(self, plan: MemoryPlan) -> int:
        """The stream's buffers, and twice the state that lives on the host: its pool grows by doubling."""
        buffers = plan.slots * self._rows_per_call(plan) * self.devices * self.data.row_bytes if plan.streams else 0
        return buffers + 2 * block_step.host_bytes(self.job, plan)

    def step_seconds(self, plan: MemoryPlan) -> float:
        job = self._on_one_device(plan)
        pieces = -(-self.job.batch // (plan.micro_batch or self.job.batch))
        if plan.block_columns:
            return pieces * block_step.piece_seconds(job, plan) + block_step.update_seconds(job, plan)
        return pieces * _piece_seconds(job, plan.splits) + rates.update_seconds(job)


def pool_bytes(peak: Footprint, is_in_doubt: bool = False, in_blocks: bool = False) -> int:
    gaps = (_GAPS_AMONG_TENSORS + _FUSION_DOUBT * is_in_doubt) * peak.reserved_bytes
    among_tasks = _GAPS_AMONG_TEMPORARIES * (peak.activations + peak.workspace) * in_blocks
    reserve = _LEAST_RESERVE + round(max(gaps, among_tasks, min(_SWALLOWED, peak.reserved_bytes)))
    return max(LEAST_POOL, peak.reserved_bytes + reserve)


@functools.lru_cache(1024)
def _piece_seconds(job: Job, accumulates: bool) -> float:
    cost = step_cost(job.net, job.batch, job.precision)
    touched = cost.value_bytes + 12 * job.net.parameter_count * accumulates
    return max(rates.CALL_SECONDS, rates.gpu_seconds(job, cost.matmul_flops, touched))
