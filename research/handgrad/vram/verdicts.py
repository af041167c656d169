"""Whether a job fits a budget: as it is, with a plan, or not at all. And what would make it fit."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.errors import HandgradError
from handgrad.model import PRECISIONS
from handgrad.system.words import count
from handgrad.vram.amounts import in_gib, in_units
from handgrad.vram.choosing import Wishes, cheapest, why_not
from handgrad.vram.footprint import MOMENTS, Footprint
from handgrad.vram.loop import Loop, Model, OwnNetwork, UntraceableError
from handgrad.vram.plan import MemoryPlan

_MOST_ROWS = 2**31 - 1
_STREAMED = Wishes(streams=True)


@dataclass(frozen=True)
class FitVerdict:
    fits: bool
    plan: MemoryPlan | None  # None if it needs none, or none would do
    words: str
    largest_batch: int


@dataclass(frozen=True)
class Remedy:
    technique: str  # batch, precision, accumulation, checkpointing, optimizer, or all for the last four together
    change: str  # in words
    total_bytes: int


class Question:
    def __init__(self, model: Model, loop: Loop, tensor_types: Sequence[str] = ("bf16", "fp16")) -> None:
        """Mixed precision is advised only in one of `tensor_types`, since without tensor cores it is slower."""
        self.model, self.loop = model, loop
        self._narrow = next((name for name in ("bf16", "fp16") if name in tensor_types), None)
        self._may_narrow = loop.precision.operand == "fp32" or loop.precision.name not in tensor_types
        self._footprint = functools.cache(model.footprint)

    def footprint(self, plan: MemoryPlan | None = None) -> Footprint:
        if plan and isinstance(self.model, OwnNetwork):
            return self.model.run(self.loop).footprint(plan)
        return self._footprint(self.loop)

    def at_batch(self, batch: int) -> Footprint:
        return self._footprint(replace(self.loop, batch=batch))

    def _total(self, **changes: Any) -> int:
        return self._footprint(replace(self.loop, **changes)).total_bytes

    @functools.cached_property
    def takes_any_batch(self) -> bool:
        """A model may have its batch written into its code."""
        try:
            return bool(self._total(batch=self.loop.batch + 1) and self._total(batch=1))
        except UntraceableError:
            return False

    def verdict(self, budget: int, tolerance: float = 0.0) -> FitVerdict:
        largest = self._largest_batch(budget, tolerance)
        if self._total() <= budget:
            return FitVerdict(True, None, "fits", max(largest, self.loop.batch))
        if not isinstance(self.model, OwnNetwork):
            if largest or not self.takes_any_batch:
                return FitVerdict(False, None, f"does not fit: it needs {in_units(self._total())}", largest)
            return FitVerdict(False, None, f"does not fit: even one row needs {in_units(self._total(batch=1))}", 0)
        run = self.model.run(self.loop)
        if plan := cheapest(run, budget, _STREAMED):
            ram = f" (it needs {in_gib(run.host_bytes(plan))} of RAM)" * bool(plan.on_host)
            how = "only in handgrad train, with" if plan.block_columns else "only with"
            return FitVerdict(True, plan, f"fits {how} {replace(plan, streams=False)}{ram}", largest)
        return FitVerdict(False, None, f"does not fit: {why_not(run, _STREAMED)}", largest)

    def _largest_batch(self, budget: int, tolerance: float) -> int:
        """One that fits, within `tolerance` of one that does not. Memory is nearly linear, which guides the search."""
        if not self.takes_any_batch or self._total(batch=1) > budget:
            return 0
        # The allocator's gaps make the need uneven, so a larger batch may fit where the job's own does not.
        most = _MOST_ROWS if self._total() <= budget else self.loop.batch
        low, high = 1, min(16, most)
        while self._total(batch=high) <= budget:
            if high == most:
                return high
            low, high = high, min(16 * high, most)
        for turn in itertools.count():
            share = (budget - self._total(batch=low)) / (self._total(batch=high) - self._total(batch=low))
            if high - low == 1 or share * (high - low) < tolerance * low:
                break
            step = (high - low) // 2 if turn % 4 == 3 else int(share * (high - low) * (1 - tolerance / 2))
            unit = 8 if high - low > 8 else 1  # other batches may be padded in 16 bits, and so need more memory
            middle = max(low + step, low + unit) // unit * unit
            low, high = (middle, high) if self._total(batch=middle) <= budget else (low, middle)
        return low

    def remedies(self, budget: int) -> list[Remedy]:
        """Each change that saves memory, alone. If none is enough for the budget, then also all of them together."""
        found, together, words = [], dict[str, Any](), list[str]()
        if largest := self._largest_batch(budget, 0.0):
            found.append(Remedy("batch", f"a batch of {largest:,}", self._total(batch=largest)))
        for technique, change, changes in self._changes(budget):
            with contextlib.suppress(HandgradError):  # a model need not run in 16 bits, or under checkpoints
                if (total := self._total(**changes)) < 0.99 * self._total():
                    found.append(Remedy(technique, change, total))
                    together, words = together | changes, list(dict.fromkeys([*words, technique]))
        if len(words) > 1 and all(remedy.total_bytes > budget for remedy in found):
            with contextlib.suppress(HandgradError):
                if (total := self._total(**together)) < min(remedy.total_bytes for remedy in found):
                    found.append(Remedy("all", "all of these together", total))
        return found

    def _changes(self, budget: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
        loop = self.loop
        if self.model.has_own_step:
            return
        if self._may_narrow and self._narrow:
            yield "precision", f"mixed precision, in {self._narrow}", {"precision": PRECISIONS[self._narrow]}
        if loop.batch > 1 and self.takes_any_batch:
            sizes = [-(-loop.batch // 2**power) for power in range(1, (loop.batch - 1).bit_length() + 1)]
            least = self._total(micro_batch=1)
            enough = budget if least <= budget else 1.02 * least
            rows = next(size for size in sizes if self._total(micro_batch=size) <= enough)
            passes = f"{-(-loop.batch // rows):,} micro-batches of {count(rows, 'row')}"
            yield "accumulation", f"gradient accumulation over {passes}", {"micro_batch": rows}
        if self.model.checkpointed:
            yield "checkpointing", f"activation checkpointing of {self.model.checkpointed}", {"checkpoints": True}
        for name, words in (("momentum", "SGD with momentum"), ("sgd", "SGD without momentum")):
            if MOMENTS[name] < MOMENTS.get(loop.optimizer, 2):  # Keras has more kinds
                yield "optimizer", words, {"optimizer": name}
