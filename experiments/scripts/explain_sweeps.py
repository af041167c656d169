"""How many surprises in random sweeps get a cause that a control confirms, and how many pairs of identical cells do.

python experiments/scripts/explain_sweeps.py OUT_FOLDER cpu|gpu [SEED [COUNT [SECONDS]]]

It draws sweeps until they hold COUNT (20) distinct surprises, and then times COUNT pairs. Run it again to go on: it
starts nothing new after SECONDS. A surprise is distinct by its kind, axis, network, back ends and precisions. Those
that nearly any cell shows, such as `backward-ratio`, do not count. One that is gone when timed again does not either.
"""

import collections
import functools
import itertools
import json
import random
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from records import json_lines

from handgrad.bench.check.schedule import Runner
from handgrad.bench.config import Cell, cell_of
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.measure import Workload
from handgrad.bench.timing.sampling import check_and_prepare
from handgrad.bench.timing.timer import Entrant, Timer
from handgrad.model import parse_network
from handgrad.report.paradoxes import page
from handgrad.report.paradoxes.axes import family, resized, sizes_of
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.paradoxes.job import Tester
from handgrad.report.paradoxes.search import search
from handgrad.report.paradoxes.surprise import Surprise, where
from handgrad.system.folders import append_whole, replace_file
from handgrad.system.hardware.host import cpu_count
from handgrad.system.storage import as_lines, read_records

BACKENDS = {"cpu": ("torch", "jax", "jax-autodiff", "numpy", "cpp"), "gpu": ("torch", "jax", "jax-autodiff", "triton")}
POWERS = {"cpu": (6, 10), "gpu": (8, 12)}  # of two, between which the sizes are drawn
COUNTED = ("explained", "partly explained", "unexplained", "untested")
MOST_OF_A_SWEEP = 3  # so that no one sweep decides the result


def drawn_cell(draw: random.Random, device: str, is_mlp: bool = False) -> Cell:
    n, hidden, batch = (2 ** draw.randint(*POWERS[device]) for _ in range(3))
    name = f"{n}-{hidden}-{draw.choice((10, 100))}" if is_mlp or draw.random() < 0.5 else str(draw.randint(1, 18))
    runner = Runner(draw.choice(BACKENDS[device]), device, "fp32" if device == "cpu" else "bf16")
    return cell_of(parse_network(name, n), batch, runner)


def drawn_sweep(draw: random.Random, device: str) -> list[Cell]:
    cell = drawn_cell(draw, device)
    axis = draw.choice(["size", "size", "precision", "backend", *["threads"] * (device == "cpu" and cell.threads > 1)])
    if axis == "size":
        name, size = draw.choice([pair for pair in sizes_of(cell).items() if pair[0] not in ("m", "outputs")])
        sizes = (size - draw.randint(1, 7), size, size + draw.randint(1, 7), 2 * size)
        return list(filter(None, (resized(cell, **{name: each}) for each in sizes)))
    if axis == "precision":
        backend = draw.choice(BACKENDS[device][:3])
        return [replace(cell, backend=backend, precision=name) for name in ("fp32", "bf16", "fp16")]
    if axis == "threads":
        return [replace(cell, threads=threads) for threads in (1, cell.threads)]
    return [replace(cell, backend=name) for name in draw.sample(BACKENDS[device], 3)]


def records_of(timer: Timer, cells: list[Cell], names: tuple[str | None, ...] = (None,)) -> list[SweepRecord]:
    """`names` are those of the workers."""

    def workload(cell: Cell) -> tuple[Workload]:
        return (timer.workload(cell, "jax-autodiff"),)

    entrants = [
        Entrant(cell, timer.worker_for(cell, name), check_and_prepare, functools.partial(workload, cell))
        for cell, name in zip(cells, itertools.cycle(names))
    ]
    with timer.alone(cells[0].device):
        taken = timer.time_in_turns(entrants, side_by_side=True)
    return [SweepRecord.of(each.cell, fields) for each, fields in taken.items() if fields["status"] == "ok"]


def identity(surprise: Surprise) -> str:
    facts = surprise.facts
    parts = surprise.paradox, facts.get("axis"), family(surprise.cell), where(surprise.cell), facts.get("other")
    return " ".join(filter(None, parts))


def lines_of(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()] if path.exists() else []


def main(out: str, device: str, seed: str = "0", count: str = "20", seconds: str = "inf") -> None:
    (folder := Path(out)).mkdir(parents=True, exist_ok=True)
    deadline, wanted = time.monotonic() + float(seconds), int(count)
    sweeps, pairs = lines_of(folder / "sweeps.jsonl"), lines_of(folder / "pairs.jsonl")

    def counted() -> list[dict[str, Any]]:
        return [each for sweep in sweeps for each in sweep["surprises"] if each["verdict"] in COUNTED][:wanted]

    def tested(name: str, records: list[SweepRecord], found: list[Surprise]) -> dict[str, Any]:
        findings = [tester.test(surprise) for surprise in found]
        append_whole(folder / f"{name}-results.jsonl", as_lines(records).encode())
        append_whole(folder / f"{name}-findings.jsonl", as_lines(findings).encode())
        outcomes = [
            {"identity": identity(surprise), "size": surprise.size, "verdict": finding.verdict, "cause": finding.cause}
            for surprise, finding in zip(found, findings, strict=True)
        ]
        line = {"seed": seed, "cells": [str(record) for record in records], "surprises": outcomes}
        append_whole(folder / f"{name}.jsonl", json_lines([line]))
        print(name, *line["cells"][:1], *outcomes, sep="\n  ", flush=True)
        return line

    with Timer(300, print, at_once=cpu_count()) as timer:
        tester = Tester(timer, is_thorough=True)
        while len(counted()) < wanted and time.monotonic() < deadline:
            records = records_of(timer, drawn_sweep(random.Random(f"{seed} sweep {len(sweeps)}"), device))
            known = {each["identity"] for each in counted()}
            new = {identity(each): each for each in search(records) if each.paradox != "backward-ratio"}
            found = sorted((each for key, each in new.items() if key not in known), key=lambda each: -each.size)
            sweeps.append(tested("sweeps", records, found[:MOST_OF_A_SWEEP]))
        while len(pairs) < wanted and time.monotonic() < deadline:
            # A leading zero names the same network, so the search takes the two for different cells of equal work.
            cell = drawn_cell(random.Random(f"{seed} pair {len(pairs)}"), device, is_mlp=True)
            records = records_of(
                timer, [cell, replace(cell, network=f"0{cell.network}")], (None, f"{cell.backend} twin")
            )
            pairs.append(tested("pairs", records, [each for each in search(records) if each.other]))

    if found_any := counted():
        findings = read_records(folder / "sweeps-findings.jsonl", ParadoxFinding)
        for name, content in page.files(findings, "en").items():
            if name not in ("findings.jsonl", "explain.html"):
                replace_file(folder / name, content)
    explained = [each["cause"] for each in found_any if each["verdict"] == "explained"]
    verdicts = collections.Counter(each["verdict"] for sweep in sweeps for each in sweep["surprises"])
    whole = [pair for pair in pairs if len(pair["cells"]) == 2]
    blamed = sum(any(each["cause"] for each in pair["surprises"]) for pair in whole)
    print(f"{len(sweeps)} sweeps: {dict(verdicts)}. Causes: {dict(collections.Counter(explained))}")
    print(f"{len(explained)} of {len(found_any)} surprises are explained; the target is 80% of {wanted}.")
    print(f"{blamed} of {len(whole)} pairs of identical cells get a cause; the target is 0 of {wanted}.")


if __name__ == "__main__":
    main(*sys.argv[1:])
