"""How many surprises in random sweeps get a cause that a control confirms, and how many pairs of identical cells do.

python experiments/scripts/explain_sweeps.py OUT_FOLDER cpu|gpu [SEED [COUNT [SECONDS]]]

It draws sweeps until they hold COUNT (20) distinct surprises. Each of the first COUNT sweeps also times one of its
cells twice, in two processes. Run it again to go on: it starts nothing new after SECONDS.

A surprise is distinct by its kind, axis, back ends and precisions, and if it compares two cells, by its network.
`backward-ratio` does not count, since nearly any cell shows it. Neither does one that is gone when it is timed again.
"""

import collections
import functools
import json
import random
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from records import json_lines

from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, cell_of
from handgrad.bench.sweep.named_sizes import family, resized, sizes_of
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.measure import Workload
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.model import parse_network
from handgrad.report.paradoxes import page
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.paradoxes.search import search
from handgrad.report.paradoxes.surprise import Surprise, where
from handgrad.report.paradoxes.tester import Tester
from handgrad.system.folders import append_whole, replace_file
from handgrad.system.hardware.host import cpu_count
from handgrad.system.storage import as_lines, read_records

BACKENDS = {"cpu": ("torch", "jax", "jax-autodiff", "numpy", "cpp"), "gpu": ("torch", "jax", "jax-autodiff", "triton")}
POWERS = {"cpu": (6, 10), "gpu": (8, 12)}  # of two, between which the sizes are drawn
MORE_ROWS = {"cpu": 1, "gpu": 4}  # or nearly all the cells would take a GPU less time than their dispatch
COUNTED = ("explained", "partly explained", "unexplained", "untested")
MOST_OF_A_SWEEP = 3  # so that no one sweep decides the result
Line = dict[str, Any]


def drawn_sweep(draw: random.Random, device: str) -> list[Cell]:
    n, hidden, batch = (2 ** draw.randint(*POWERS[device]) for _ in range(3))
    name = f"{n}-{hidden}-{draw.choice((10, 100))}" if draw.random() < 0.5 else str(draw.randint(1, 18))
    runner = Runner(draw.choice(BACKENDS[device]), device, "fp32" if device == "cpu" else "bf16")
    cell = cell_of(parse_network(name, n), MORE_ROWS[device] * batch, runner)
    axis = draw.choice(["size", "size", "precision", "backend", *["threads"] * (device == "cpu" and cell.threads > 1)])
    if axis == "size":
        name, size = draw.choice([pair for pair in sizes_of(cell).items() if pair[0] not in ("m", "outputs")])
        sizes = (size, size - draw.randint(1, 7), size + draw.randint(1, 7), 2 * size)
        return list(filter(None, (resized(cell, **{name: each}) for each in sizes)))
    if axis == "precision":
        backend = draw.choice(BACKENDS[device][:3])
        return [replace(cell, backend=backend, precision=name) for name in ("fp32", "bf16", "fp16")]
    if axis == "threads":
        return [replace(cell, threads=threads) for threads in (cell.threads, 1)]
    return [replace(cell, backend=name) for name in draw.sample(BACKENDS[device], 3)]


def twin_of(cell: Cell) -> Cell:
    """The network is spelt in another way, so `explain` takes the two for different cells of equal work."""
    return replace(cell, network=("0" if family(cell) == "mlp" else " ") + cell.network)


def records_of(timer: Timer, cells: Sequence[Cell]) -> dict[Cell, SweepRecord]:
    def workload(cell: Cell) -> tuple[Workload]:
        return (timer.workload(replace(cell, network=cell.net.name), "jax-autodiff"),)

    def entrant(cell: Cell) -> Entrant:
        is_twin = cell.network != cell.net.name
        worker = timer.worker_for(cell, f"{cell.backend} twin" if is_twin else None)
        return Entrant(cell, worker, check_and_prepare, functools.partial(workload, cell))

    with timer.alone(cells[0].device):
        taken = timer.time_in_turns(timer.with_helpers(list(map(entrant, dict.fromkeys(cells)))), side_by_side=True)
    return {each.cell: SweepRecord.of(each.cell, fields) for each, fields in taken.items()}


def identity(surprise: Surprise) -> str:
    facts, network = surprise.facts, family(surprise.cell) if surprise.other else None
    parts = surprise.paradox, facts.get("axis"), network, where(surprise.cell), facts.get("other")
    return " ".join(filter(None, parts))


def counted(lines: Sequence[Line]) -> list[Line]:
    return [each for line in lines for each in line["surprises"] if each["verdict"] in COUNTED]


def pairs(lines: Sequence[Line]) -> list[list[Line]]:
    """The surprises of each pair that was timed."""
    return [line["pair"] for line in lines if line["pair"] is not None]


def run(timer: Timer, sweeps: Sequence[list[Cell]], earlier: Sequence[Line], wanted: int, folder: Path) -> list[Line]:
    """The sweeps are compiled together, and so are the controls of their surprises."""
    known, missing = {each["identity"] for each in counted(earlier)}, wanted - len(counted(earlier))
    sweeps = [cells if missing > 0 else cells[:1] for cells in sweeps]
    twins = [[twin_of(cells[0])] * (len(pairs(earlier)) + k < wanted) for k, cells in enumerate(sweeps)]
    records = records_of(timer, [cell for cells, twin in zip(sweeps, twins, strict=True) for cell in twin + cells])
    append_whole(folder / "results.jsonl", as_lines(records.values()).encode())

    def timed(cells: Sequence[Cell]) -> list[SweepRecord]:
        return [records[cell] for cell in cells if records[cell].status == "ok"]

    lines, found = list[Line](), list[tuple[list[Line], Surprise]]()
    for cells, twin in zip(sweeps, twins, strict=True):
        pair = timed([cells[0], *twin])
        names = [str(records[cell]) for cell in cells + twin]
        line: Line = {"cells": names, "surprises": [], "pair": [] if len(pair) == 2 else None}
        lines.append(line)
        new = {identity(each): each for each in search(timed(cells)) if each.paradox != "backward-ratio"}
        keys = sorted(new.keys() - known, key=lambda key: -new[key].size)[: max(0, min(MOST_OF_A_SWEEP, missing))]
        known, missing = known | set(keys), missing - len(keys)
        found += [(line["surprises"], new[key]) for key in keys]
        found += [(line["pair"], each) for each in search(pair) if each.other]
    findings = Tester(timer, is_thorough=True).test([surprise for _, surprise in found])
    for (outcomes, surprise), finding in zip(found, findings, strict=True):
        finding = replace(finding, hardware=records[surprise.cell].hardware, versions=records[surprise.cell].versions)
        append_whole(folder / "findings.jsonl", as_lines([finding]).encode())
        outcome = {"identity": identity(surprise), "size": round(surprise.size, 2), "verdict": finding.verdict}
        outcomes.append(outcome | {"cause": finding.cause})
        print(*outcomes[-1].values(), sep="; ", flush=True)
    return lines


def main(out: str, device: str, seed: str = "0", count: str = "20", seconds: str = "inf") -> None:
    (folder := Path(out)).mkdir(parents=True, exist_ok=True)
    deadline, wanted, path = time.monotonic() + float(seconds), int(count), folder / "sweeps.jsonl"
    lines = list(map(json.loads, path.read_text(encoding="utf-8").splitlines())) if path.exists() else []
    with Timer(300, print, at_once=cpu_count()) as timer:
        while (missing := wanted - min(len(counted(lines)), len(pairs(lines)))) > 0 and time.monotonic() < deadline:
            numbers = range(len(lines), len(lines) + min(4 * missing, max(1, cpu_count() // 2)))
            sweeps = [drawn_sweep(random.Random(f"{seed} sweep {number}"), device) for number in numbers]
            lines += (new := [{"seed": seed} | line for line in run(timer, sweeps, lines, wanted, folder)])
            append_whole(path, json_lines(new))
    if found := counted(lines):
        for name, content in page.files(read_records(folder / "findings.jsonl", ParadoxFinding), "en").items():
            if name not in ("findings.jsonl", "explain.html"):
                replace_file(folder / name, content)
    causes = collections.Counter(each["cause"] for each in found if each["verdict"] == "explained")
    verdicts = collections.Counter(each["verdict"] for line in lines for each in line["surprises"])
    blamed = sum(any(each["cause"] for each in pair) for pair in pairs(lines))
    print(f"{len(lines)} sweeps: {dict(verdicts)}. Causes: {dict(causes)}")
    print(f"{causes.total()} of {len(found)} surprises are explained; the target is 80% of {wanted}.")
    print(f"{blamed} of {len(pairs(lines))} pairs of identical cells get a cause; the target is 0 of {wanted}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
