"""Whether a job fits a budget: as it is, with a plan, or not at all."""

import functools
import itertools
from dataclasses import dataclass, replace

from handgrad.vram import torch_loop
from handgrad.vram.amounts import in_gib
from handgrad.vram.choosing import Wishes, cheapest, why_not
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import Footprint, Job
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import Run

_MOST_ROWS = 2**31 - 1
_FIRST_ROWS = 2**16
_STREAMED = Wishes(streams=True)


@dataclass(frozen=True)
class FitVerdict:
    fits: bool
    plan: MemoryPlan | None  # None if it needs none, or none would do
    words: str
    largest_batch: int


@dataclass(frozen=True)
class Question:
    job: Job
    data: DataSize

    def footprint(self, plan: MemoryPlan | None = None) -> Footprint:
        if self.job.backend == "torch":
            return torch_loop.footprint(self.job)
        return Run(self.job, self.data).footprint(plan or MemoryPlan())

    def at_batch(self, batch: int) -> "Question":
        return replace(self, job=replace(self.job, batch=batch))

    def verdict(self, budget: int, tolerance: float = 0.0) -> FitVerdict:
        largest, needed = self._largest_batch(budget, tolerance), self.footprint().total_bytes
        if needed <= budget:
            return FitVerdict(True, None, "fits", max(largest, self.job.batch))
        if self.job.backend == "torch":
            cause = "its batch is too large" if largest else f"even one row needs {in_gib(_total(self, 1))}"
            return FitVerdict(False, None, f"does not fit: {cause}", largest)
        run = Run(self.job, self.data)
        if plan := cheapest(run, budget, _STREAMED):
            ram = f" (it needs {in_gib(run.host_bytes(plan))} of RAM)" * bool(plan.on_host)
            return FitVerdict(True, plan, f"fits with {replace(plan, streams=False)}{ram}", largest)
        return FitVerdict(False, None, f"does not fit: {why_not(run, _STREAMED)}", largest)

    def _largest_batch(self, budget: int, tolerance: float) -> int:
        """One that fits, within `tolerance` of one that does not. Memory is nearly linear, which guides the search."""
        if _total(self, 1) > budget:
            return 0
        low, high = 1, _FIRST_ROWS
        while _total(self, high) <= budget:
            if high == _MOST_ROWS:
                return high
            low, high = high, min(16 * high, _MOST_ROWS)
        for turn in itertools.count():
            share = (budget - _total(self, low)) / (_total(self, high) - _total(self, low))
            if high - low == 1 or share * (high - low) < tolerance * low:
                break
            step = (high - low) // 2 if turn % 4 == 3 else int(share * (high - low) * (1 - tolerance / 2))
            middle = low + max(1, step)
            low, high = (middle, high) if _total(self, middle) <= budget else (low, middle)
        return low


@functools.lru_cache(4096)
def _total(question: Question, batch: int) -> int:
    return question.at_batch(batch).footprint().total_bytes
