"""The controls that follow from what differs between a surprise's sides, and from where the profiles put its gap.

A control changes each timed phase of both sides in the same way, or else only the slow side.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from handgrad.backends import BACKENDS
from handgrad.bench.config import Cell, spec_of
from handgrad.bench.sweep.named_sizes import family, resized, sizes_of
from handgrad.bench.timing.profiles.operations import Matmul
from handgrad.compiler.cost import step_cost
from handgrad.compiler.lowering import step_program
from handgrad.model import PRECISIONS
from handgrad.report.paradoxes import methods
from handgrad.report.paradoxes.location import Location, Profiler, total
from handgrad.report.paradoxes.probes import Reading, reading, timed
from handgrad.report.paradoxes.surprise import LONGEST_STEP_MS, Control, Surprise

Change = Callable[[Cell, str], Reading]  # what stands for the time of a cell's phase
ROUND = 64
MOST_COPIES = 256
_SIDES = {"cpu": 1024, "gpu": 4096}  # of a large matmul
_MOST_ELEMENTS = 2**26  # of x in a control
_OUR_GPU_KERNELS = ("triton", "wmma", "cublas")  # whose matmuls cannot be called by themselves
_FUSED = ("cpp", *_OUR_GPU_KERNELS)
_CALL_MS = 0.05  # more than dispatching one operation takes. On a CPU, a profiler counts that as part of the operation
_KERNEL_MS = 0.002  # about the least that a kernel takes on a GPU
_MATMUL_CAUSES = {"narrower-type": "matmul-type", "more-threads": "matmul-threads", "backward-ratio": "matmul-count"}


def smallest(cell: Cell) -> Cell:
    """The same derivation with next to no work in it. A planner may make fewer or more launches of that."""
    if (net := cell.net).family != "mlp" and net.source:
        least = net.source.near(1, net, {"m": 1})
        cell = replace(cell, **vars(spec_of(net.source.near(2 * least.n, least))))
    for axis, size in sizes_of(cell).items():
        if family(cell) == "mlp" or axis in cell.sizes:
            cell = resized(cell, **{axis: min(size, 2)}) or cell
    return replace(cell, batch=1)


def library(cell: Cell, backend: str | None = None) -> Cell:
    """Returns the cell for a probe that needs only the library, and so is the same for every network."""
    return replace(cell, network="2-2", n=2, m=None, sizes={}, batch=1, backend=backend or cell.backend)


def matmul_time(cell: Cell, flops: float, backend: str | None = None, as_asked: bool = True) -> Reading:
    """The time of that much arithmetic, at the rate that NumPy, JAX or PyTorch reaches in a large matmul."""
    side = _SIDES[cell.device]
    large = reading(methods.matmuls_alone, library(cell, backend), (Matmul(side, side, side),), as_asked)
    return flops / (2 * side**3) * large


def without_call_cost(cell: Cell, phase: str = "step") -> Reading:
    return timed(cell, phase) - timed(smallest(cell), phase)


def _changed(side: Reading, change: Change) -> Reading:
    return sum((weight * change(probe.cell, *probe.options) for weight, probe in side.terms), Reading(()))


def _padded(size: int) -> int:
    """A small size is padded only to a whole vector, and a size of 1 makes a matmul of another kind."""
    unit = ROUND if size > 4 * ROUND else 16 if size > 1 else 1
    return unit * math.ceil(size / unit)


def _between(cell: Cell, axis: str, low: int, high: int) -> Reading | None:
    below, above = resized(cell, **{axis: low}), resized(cell, **{axis: high})
    part = (sizes_of(cell)[axis] - low) / (high - low)
    return (1 - part) * timed(below) + part * timed(above) if below and above else None


class Suspects:
    def __init__(self, surprise: Surprise, location: Location, profiler: Profiler) -> None:
        self._surprise, self._location, self._profiler = surprise, location, profiler
        self._slow, self._fast = surprise.cell, surprise.other or surprise.cell

    def controls(self) -> list[Control]:
        """A narrower cause comes before one that includes it."""
        kinds = (self._of_the_size, self._of_the_work, self._of_calls, self._of_the_passes, self._of_kernels)
        return [control for kind in kinds for control in kind()]

    def _both(self, cause: str, change: Change, **facts: Any) -> Control:
        return Control(cause, _changed(self._surprise.slow, change), _changed(self._surprise.fast, change), facts)

    def _matmuls(self, cell: Cell, phase: str) -> tuple[Matmul, ...]:
        """From the profile if that has all their shapes, and otherwise from the derivation."""
        found = profile.operations if (profile := self._profiler(cell, phase)) else []
        is_seen = found and all(each.matmul for each in found if each.kind in ("matmul", "whole"))
        if is_seen or not cell.net.traced.derivation:
            return tuple(each.matmul for each in found if each.matmul for _ in range(round(each.launches)))
        program = step_program(cell.net, cell.batch, PRECISIONS[cell.precision])
        values = (value for value in getattr(program, phase, program.values) if value.op == "matmul")
        return tuple(
            Matmul._make([*v.args[0].shape, v.shape[1], *(a.op == "transpose" for a in v.args)]) for v in values
        )

    def _alone(self, cell: Cell, phase: str) -> Reading:
        matmuls = self._matmuls(cell, phase)
        return reading(methods.matmuls_alone, library(cell), matmuls) if matmuls else Reading(())

    def _of_the_size(self) -> Iterator[Control]:
        """No control uses the fast side's own size, or it would only repeat the observation."""
        cell, fast, axis = self._slow, self._surprise.fast, self._surprise.facts.get("axis", "")
        if not (size := sizes_of(cell).get(axis)):
            return
        other, unit = sizes_of(self._fast)[axis], 2 * ROUND if size > 2 * ROUND else 16
        unit = math.lcm(unit, cell.m or 1) if axis == "n" else unit  # then a layer of n/16 is aligned too
        if size % min(ROUND, unit):
            below, above = size // unit * unit, (size // unit + 1) * unit
            step = unit if axis == "n" and family(cell) != "mlp" else min(ROUND, unit)
            advice = {"padded": (size // step + 1) * step, "cut": size // step * step or 1 << size.bit_length() - 1}
            odd = self._matmuls(cell, "step") if self._location.may_be_in("matmul", "copy") else ()
            shared = {each for matmul in self._matmuls(self._fast, "step") for each in matmul[:3]}
            even = tuple(m.with_sizes(lambda s: _padded(s) if s % 16 and s not in shared else s) for m in odd)
            if even != odd and cell.backend not in _OUR_GPU_KERNELS and size % 16:
                before, after = next(pair for pair in zip(odd, even, strict=True) if pair[0] != pair[1])
                slow = timed(cell) - self._alone(cell, "step") + reading(methods.matmuls_alone, library(cell), even)
                yield Control("padding", slow, fast, advice | {"matmul": str(before), "round_matmul": str(after)})
            below, above = below - unit * (below == other), above + unit * (above == other)
            if round_sizes := _between(cell, axis, below, above):
                yield Control("alignment", round_sizes, fast, advice | {"below": below, "above": above})
        elif not size % (4 * ROUND):
            under, over = (next(s for s in (size + step, size + 2 * step) if s != other) for step in (-16, 16))
            if near := _between(cell, axis, under, over):
                yield Control("power-of-two", near, fast, {"under": under, "over": over, "padded": over})
        nbytes = step_cost(self._fast.net, self._fast.batch, PRECISIONS[cell.precision]).least_bytes
        if size >= 1.5 * other and 1 < (copies := math.ceil(methods.PAST_ANY_CACHE / nbytes)) <= MOST_COPIES:
            cold = _changed(fast, lambda each, _: reading(methods.on_many_copies, each, copies))
            yield Control("cache", timed(cell), cold, {"copies": copies})

    def _of_the_passes(self) -> Iterator[Control]:
        cell, surprise, longer = self._slow, self._surprise, self._surprise.facts.get("longer")
        if surprise.paradox == "step-not-passes":
            in_turn = reading(methods.passes_in_turn, cell)
            with_passes, with_step = (surprise.slow, in_turn), (in_turn, surprise.fast)
            if longer == "step":
                yield Control("warm-passes", *with_passes)
            if cell.backend not in ("torch", "numpy"):
                yield Control("other-program", *(with_step if longer == "step" else with_passes))

    def _of_the_work(self) -> Iterator[Control]:
        cell, surprise = self._slow, self._surprise
        is_short = surprise.facts.get("longer") == "2 × forward"
        if is_short and cell.backend == "torch" and "x" not in cell.net.differentiable:
            yield Control("no-gradient-of-x", surprise.slow, reading(methods.backward_to_x, cell))
        if cell.net.dropout_sites and self._location.may_be_in("other") and surprise.paradox != "step-not-passes":

            def at_rate_zero(each: Cell, phase: str) -> Reading:
                return timed(
                    replace(each, sizes=each.sizes | {"dropout": 0}) if each.net.dropout_sites else each, phase
                )

            yield self._both("dropout", at_rate_zero)
        if (extra := surprise.facts.get("extra")) and cell.backend not in _OUR_GPU_KERNELS:
            yield Control("arithmetic", surprise.slow - matmul_time(cell, 1e9 * extra), surprise.fast)
        if surprise.facts.get("precision") == "fp16" and "bf16" in BACKENDS[cell.backend].precisions:
            in_bf16 = _changed(surprise.slow, lambda each, phase: timed(replace(each, precision="bf16"), phase))
            yield Control("fp16", in_bf16, surprise.fast)

    def _merged(self, most: int) -> Iterator[Control]:
        """Many batches in one call share what a call costs. A side on another device is kept as it is."""
        cell, ms = self._slow, statistics.median(self._surprise.seen[0])

        def merged(each: Cell, phase: str) -> Reading:
            count = many if each.device == cell.device else 1
            return 1 / count * timed(replace(each, batch=count * each.batch), phase)

        if (many := int(min(most, LONGEST_STEP_MS / ms, _MOST_ELEMENTS / (cell.batch * cell.n)))) > 1:
            yield self._both("fixed-cost", merged, merged=many)

    def _hides_dispatch(self) -> bool:
        """A busy GPU works while the host dispatches, so the smallest network's time is then no part of the step's.

        That time is taken away only if idle time and the least time of each kernel could be half of the gap.
        """
        slow, fast = self._location.slow, self._location.fast
        if self._slow.device != "gpu" or total(slow, "whole") or self._surprise.paradox == "flat-time":
            return False
        own, other = (
            total(side, "idle") + sum(min(each.ms, _KERNEL_MS * each.launches) for each in side)
            for side in (slow, fast)
        )
        return own - other < (total(slow) - total(fast)) / 2

    def _of_calls(self) -> Iterator[Control]:
        cell, surprise, ms = self._slow, self._surprise, statistics.median(self._surprise.seen[0])
        if surprise.paradox in ("gpu-loses", "more-threads"):
            yield from self._merged(64)
            return
        dispatch = _CALL_MS * max(1, sum(each.launches for each in self._location.slow))
        is_idle = self._location.may_be_in("idle")
        if is_idle and (cell.backend, cell.device) == ("torch", "gpu"):
            yield self._both(
                "launches", lambda c, p: reading(methods.replayed, c, p) if c.backend == "torch" else timed(c, p)
            )
        is_likely = is_idle or ms - statistics.median(surprise.seen[1]) < dispatch or surprise.paradox == "flat-time"
        if (is_likely or ms < 5 * dispatch) and not self._hides_dispatch():
            compiles = "torch-compile" in (cell.backend, self._fast.backend)
            yield replace(self._both("call-cost", without_call_cost), is_last_resort=compiles or not is_likely)
        if surprise.paradox == "flat-time":
            twice, eightfold = (replace(cell, batch=factor * cell.batch) for factor in (2, 8))
            slow = surprise.slow - 4 / 3 * timed(twice) + 1 / 3 * timed(eightfold)
            yield Control("intercept", slow, surprise.fast, {"twice": twice.batch, "eightfold": eightfold.batch})
        elif is_idle and cell.device == "gpu" and surprise.facts.get("axis") != "batch":
            # The smallest network may launch fewer kernels, and JAX has no replay to ask for.
            yield from (replace(control, is_last_resort=True) for control in self._merged(16))

    def _matmul_part(self, cell: Cell, phase: str) -> Reading:
        """A rival's fused kernels cannot be taken apart, so all their time counts. That understates their lead."""
        is_fused_rival = cell.backend in _FUSED and cell.backend != self._slow.backend
        return timed(cell, phase) if is_fused_rival else self._alone(cell, phase)

    def _of_matmuls(self) -> Iterator[Control]:
        slow, surprise, is_likely = self._slow, self._surprise, self._location.may_be_in("matmul")
        are_rivals = slow.backend != self._fast.backend
        if slow.backend in _OUR_GPU_KERNELS:
            # A layer's step is two matmuls. Its width is kept round, or alignment would be a second change.
            flops = step_cost(slow.net, slow.batch, PRECISIONS[slow.precision]).matmul_flops
            if is_likely and are_rivals and (units := 16 * round(flops / (4 * slow.batch * slow.n) / 16)):
                bare: dict[str, Any] = {"network": f"{slow.n}-{units}", "m": None, "sizes": {}}
                yield self._both("products", lambda c, _: timed(c) - timed(replace(c, **bare)), layer=bare["network"])
        elif _changed(surprise.slow, self._alone).terms:
            cause = "slower-product" if are_rivals else _MATMUL_CAUSES.get(surprise.paradox, "matmul-shape")
            control = self._both(cause, lambda cell, phase: timed(cell, phase) - self._matmul_part(cell, phase))
            has_better = surprise.paradox == "backward-ratio" and slow.backend == "torch"  # the gradient of x
            control = replace(control, is_last_resort=has_better or not is_likely)
            if (extra := surprise.facts.get("extra_share", 0)) > 0:  # a slower rate must not get the credit for that
                yield replace(control, slow=control.slow + extra * self._alone(slow, "step"))
            yield replace(control, cause="matmul-work") if extra > 0 else control

    def _of_kernels(self) -> Iterator[Control]:
        slow, fast, surprise = self._slow, self._fast, self._surprise
        if surprise.paradox in ("step-not-passes", "flat-time", "gpu-loses"):
            return
        yield from self._of_matmuls()
        if surprise.paradox == "hand-wins" and fast.backend in _FUSED:
            yield Control("kernels", surprise.slow, timed(replace(fast, backend="jax")))
        # This control is the complement of the matmuls', and one of the two always passes. So a profile must agree.
        is_seen = self._location.may_be_in("other", "copy") and not total(self._location.slow, "whole")
        if is_seen and slow.backend not in _OUR_GPU_KERNELS and _changed(surprise.slow, self._alone).terms:
            yield self._both("elementwise", self._matmul_part)
        if slow.device == "cpu" and slow.threads == fast.threads > 1:
            yield replace(self._both("threading", lambda c, p: timed(replace(c, threads=1), p)), is_last_resort=True)
