"""Finds the records that break a plain expectation beyond the noise, along any axis."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from handgrad.backends import BACKENDS
from handgrad.bench.sweep.named_sizes import family, sizes_of
from handgrad.bench.sweep.record import SweepRecord, grouped
from handgrad.bench.timing.noise import clearly_exceeds
from handgrad.report.paradoxes.controls import ROUND
from handgrad.report.paradoxes.probes import Reading, timed
from handgrad.report.paradoxes.surprise import Records, Surprise, is_cheap, where
from handgrad.report.timing_summary import arithmetic_ratio

_WIDTHS = {"fp16": 0, "bf16": 0, "tf32": 1, "fp32": 2, "fp64": 3}
_FAR = 1.2  # on top of the least surprising ratio, for times that nobody expects to be quite equal
_NAMED_RIVALS = {("torch", "numpy"): "numpy-wins", ("wmma", "cublas"): "wmma-loses"}  # the slower first


def _coordinates(record: SweepRecord) -> dict[str, Any]:
    settings = {name: getattr(record, name) for name in ("backend", "device", "precision", "threads")}
    return {"network": family(record), **record.sizes, **sizes_of(record), **settings}


def _along(records: Records, *axes: str) -> list[list[SweepRecord]]:
    """Groups the records that differ only in these axes."""
    return grouped(records, lambda r: frozenset(item for item in _coordinates(r).items() if item[0] not in axes))


def _pairs(records: Records, *axes: str) -> Iterator[tuple[SweepRecord, SweepRecord]]:
    return (pair for group in _along(records, *axes) for pair in itertools.permutations(group, 2))


def _slower(
    paradox: str, slow: SweepRecord, fast: SweepRecord, facts: Mapping[str, Any], scale: float = 1, phase: str = "step"
) -> list[Surprise]:
    """The surprise, if `slow` clearly takes longer than `scale` times `fast`."""
    seen = slow.samples(phase), [scale * ms for ms in fast.samples(phase)]
    if not clearly_exceeds(*seen):
        return []
    facts = {**facts, "other": where(fast)}
    return [
        Surprise(paradox, slow.cell, seen, timed(slow.cell, phase), scale * timed(fast.cell, phase), facts, fast.cell)
    ]


def _work(record: SweepRecord, other: SweepRecord) -> float:
    """The larger of the ratios of their arithmetic and of their bytes."""
    return max((record.step_flops or 1) / (other.step_flops or 1), (record.step_bytes or 1) / (other.step_bytes or 1))


def _along_a_size(series: Records, axis: str) -> Iterator[Surprise]:
    """Time should grow with the work, and no faster than it."""
    sized = sorted(((sizes_of(record)[axis], record) for record in series), key=lambda pair: pair[0])
    for (size, slow), (other, fast) in itertools.permutations(sized, 2):
        if size != other and _work(slow, fast) <= 1:
            is_odd = axis != "batch" and size < other and size % ROUND and not other % ROUND
            yield from _slower(
                "odd-width" if is_odd else "less-work", slow, fast, {"axis": axis, "odd": size, "larger": other}
            )
    for (smaller, fast), (size, slow) in itertools.pairwise(sized):
        if (growth := _work(slow, fast)) > 1:
            facts = {"axis": axis, "odd": size, "smaller": smaller, "before": fast.median()}
            yield from _slower("cliff", slow, fast, facts, growth)


def _flat(series: Records) -> Iterator[Surprise]:
    """Four times the rows or more take under one and a half times as long, until the throughput saturates."""
    first, best = min(series, key=lambda r: r.batch), min(series, key=lambda r: r.median() / r.batch)
    limit = [1.5 * 1.25 * ms for ms in first.samples("step")]
    flat = [
        r for r in series if 4 * first.batch <= r.batch <= best.batch / 4 and clearly_exceeds(limit, r.samples("step"))
    ]
    if last := max(flat, key=lambda r: r.batch, default=None):
        facts = {"first": first.batch, "first_ms": first.median(), "last": last.batch, "best": best.batch}
        yield from _slower("flat-time", last, best, facts, last.batch / best.batch)


def _of_sizes(records: Records) -> Iterator[Surprise]:
    axes = dict.fromkeys(axis for record in records for axis in sizes_of(record))
    for axis in axes:
        for series in _along([record for record in records if axis in sizes_of(record)], axis):
            yield from _along_a_size(series, axis)
            yield from _flat(series) if axis == "batch" else ()
    for group in _along(records, "network", "dropout", *(axes.keys() - {"batch"})):
        for slow, fast in itertools.permutations(group, 2):
            if _work(slow, fast) <= 1 and slow.median() > fast.median():
                apart = {axis for axis, _ in _coordinates(slow).items() ^ _coordinates(fast).items()}
                if len(apart) != 1 or not apart <= axes.keys():
                    yield from _slower(
                        "less-work", slow, fast, {"axis": "net", "odd": _name(slow), "larger": _name(fast)}
                    )


def _name(record: SweepRecord) -> str:
    sizes = record.sizes if family(record) == "mlp" else {"n": record.n, "m": record.m, **record.sizes}
    listed = ", ".join(f"{name} = {size}" for name, size in sizes.items() if size is not None)
    return f"{record.network} ({listed})" if listed else record.network


def _of_settings(records: Records) -> Iterator[Surprise]:
    """A narrower type, more threads and a GPU should each be no slower."""
    for slow, fast in _pairs(records, "precision"):
        if _WIDTHS[slow.precision] < _WIDTHS[fast.precision]:
            facts = {"precision": slow.precision, "other_precision": fast.precision}
            phases = ("step", "backward", "forward")[: 3 if slow.median() > fast.median() else 1]
            yield from [s for p in phases for s in _slower("narrower-type", slow, fast, facts | {"phase": p}, 1, p)][:1]
    for slow, fast in _pairs(records, "threads"):
        if slow.threads > fast.threads:
            yield from _slower("more-threads", slow, fast, {"many": slow.threads, "few": fast.threads})
    cases = _along(records, "backend", "device", "precision")
    bests = ([min(on_one, key=SweepRecord.median) for on_one in grouped(case, lambda r: r.device)] for case in cases)
    for slow, fast in [*_pairs(records, "device"), *(p for best in bests for p in itertools.permutations(best, 2))]:
        if (slow.device, fast.device) == ("gpu", "cpu"):
            yield from _slower("gpu-loses", slow, fast, {"precisions_differ": slow.precision != fast.precision})


def _of_back_ends(case: Records) -> Iterator[Surprise]:
    """Back ends with the same arithmetic should be close.

    Against the hand derivation, torch-compile stands for autodiff only if nothing else does: it compiles for long.
    """
    fastest, *_ = ranked = sorted(case, key=SweepRecord.median)
    autodiff = sorted(
        (r for r in ranked if not BACKENDS[r.backend].by_hand), key=lambda r: r.backend == "torch-compile"
    )
    names = {(r.backend, fastest.backend): "hand-wins" for r in autodiff[:1] if BACKENDS[fastest.backend].by_hand}
    for place, slow in enumerate(ranked):
        gaps: list[list[Surprise]] = []
        for fast in ranked[:place]:
            extra = max(1, arithmetic_ratio(slow, fast) or 1) > 1 and (slow.step_flops or 0) - (fast.step_flops or 0)
            facts = {"library": slow.backend, "extra": extra / 1e9, "extra_share": extra / (slow.step_flops or 1)}
            if name := (names | _NAMED_RIVALS).get((slow.backend, fast.backend)):
                gaps.append([])
                yield from _slower(name, slow, fast, facts)
            elif not extra and slow.median() >= 1.25 * _FAR * fast.median():
                gaps.append(_slower("backend-gap", slow, fast, facts))
        yield from gaps[0] if gaps else ()  # against the fastest of them


def _of_passes(record: SweepRecord) -> Iterator[Surprise]:
    """A step should be its two passes, and backward twice forward."""
    cell, facts = record.cell, {phase: record.median(phase) for phase in ("forward", "backward", "step")}

    def side(**weights: int) -> tuple[Reading, list[float]]:
        columns = ([weight * ms for ms in record.samples(phase)] for phase, weight in weights.items())
        terms = tuple(term for phase, weight in weights.items() for term in (weight * timed(cell, phase)).terms)
        return Reading(terms), list(map(sum, zip(*columns, strict=False)))

    for paradox, margin, sides in (
        ("step-not-passes", _FAR, {"step": side(step=1), "forward + backward": side(forward=1, backward=1)}),
        ("backward-ratio", 1, {"2 × forward": side(forward=2), "backward": side(backward=1)}),
    ):
        for (longer, (slow, greater)), (shorter, (fast, less)) in itertools.permutations(sides.items()):
            if clearly_exceeds(greater, [margin * ms for ms in less]):
                yield Surprise(
                    paradox, cell, (greater, less), slow, fast, facts | {"longer": longer, "shorter": shorter}
                )


def search(records: Records) -> list[Surprise]:
    """Returns the distinct surprises, those that are best to experiment on first.

    Surprises are alike if they are of one kind, on one axis, between the same back ends and types. One stands for all.
    """
    found = [*_of_sizes(records), *_of_settings(records)]
    found += [each for case in _along(records, "backend") for each in _of_back_ends(case)]
    found += [each for record in records for each in _of_passes(record)]
    cheap = {record.cell for record in records if is_cheap(record)}

    def merit(each: Surprise) -> tuple[bool, bool, float]:
        """Only in `torch` can the gradient of x be switched on. A step's passes need nothing new compiled."""
        is_quick = {each.cell, each.other or each.cell} <= cheap or each.paradox == "step-not-passes"
        return each.paradox == "backward-ratio" and each.cell.backend == "torch", is_quick, each.size

    def likeness(each: Surprise) -> tuple[Any, ...]:
        return each.paradox, each.facts.get("axis"), each.facts.get("longer"), where(each.cell), each.facts.get("other")

    groups = grouped(sorted(found, key=merit, reverse=True), likeness)
    return [
        replace(first, facts={**first.facts, "alike": len({each.cell for each in (first, *rest)}) - 1})
        for first, *rest in groups
    ]
