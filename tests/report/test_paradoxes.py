"""Each paradox on simulated machines: one with its cause planted, one with another cause, and one of pure noise.

A machine is a function from a probe to its time in ms. Its method's name is `how`, and `c` is its cell.
"""

import dataclasses
import itertools
import re

import numpy as np
import pytest

from handgrad import HandgradError
from handgrad.bench.config import Cell
from handgrad.bench.sweep.results import read_results
from handgrad.report.paradoxes import page
from handgrad.report.paradoxes.finding import investigate
from handgrad.report.paradoxes.known import CAUSES, PARADOXES
from handgrad.report.paradoxes.probes import timed
from project import TESTS

BASE = read_results(TESTS / "samples/format-1/sweep")[0]
CELL = Cell("7", 1024, None, 256, "torch", "cpu", "fp32", 2)
GFLOP = 10**9


def cells(**axes):
    return [
        dataclasses.replace(CELL, **dict(zip(axes, values, strict=True)))
        for values in itertools.product(*(v if isinstance(v, list) else [v] for v in axes.values()))
    ]


def work(c):
    """1 for CELL, and next to nothing for the smallest network."""
    return c.batch * c.n / (CELL.batch * CELL.n)


def matmul(side, ms_per_gflop):
    return 2 * side**3 / GFLOP * ms_per_gflop


def finding_on(name, machine, timed_cells, noise=0.02, seed=0, later=None, spell=1):
    random = np.random.default_rng(seed)

    def measure(readings, machine=later or machine, spell=spell):
        probes = {probe: None for reading in readings for _, probe in reading.terms}
        times = {p: machine(p.method.__name__, p.cell, *p.options) for p in probes}
        taken = {p: ms * spell * random.lognormal(0, noise, 1 if p.in_new_process else 10) for p, ms in times.items()}
        return [reading.samples(taken) for reading in readings]

    def record(c):
        phases = {f"{p}_ms": measure([timed(c, p)], machine, 1)[0] for p in ("forward", "backward", "step")}
        sizes = {"step_flops": GFLOP * (2 if (c.backend, c.network) == ("torch", "7") else 1), "step_bytes": 2**23}
        first = machine("first_on_new_inputs", c, False)
        hardware = BASE.hardware | {"capability": "9.0"}
        return dataclasses.replace(BASE, **vars(c), **phases, **sizes, first_call_ms=first, hardware=hardware)

    return investigate(PARADOXES[name], list(map(record, timed_cells)), measure)


def thin_machine(read_ms):
    def machine(how, c, *options):
        if how == "square_matmul":
            return 1 if c.precision == "tf32" else 8
        return read_ms * 2**29 / (4 * CELL.batch * CELL.n) if how == "large_sum" else work(c)

    return machine


def rival_machine(slow, fixed=0, rate=0.01, other=0, fast_rate=0.01):
    """`slow` pays `fixed` for each call, `rate` for each GFLOP, and `other` for no reason that a control knows."""

    def machine(how, c, *options):
        is_slow = c.backend == slow
        if how == "square_matmul":
            return matmul(options[0], rate if is_slow else fast_rate)
        return fixed + work(c) * (2 * rate + other) if is_slow else work(c) * fast_rate

    return machine


ON_CARD = {"device": "gpu", "precision": "bf16"}
# The paradox, its cells, the cause, a machine with that cause, and a machine with the same surprise but not the cause.
PLANTED = [
    (
        "gpu-loses", cells(device=["cpu", "gpu"]), "fixed-cost",
        lambda how, c, *_: 4 + 0.1 * work(c) if c.device == "gpu" else work(c),
        lambda how, c, *_: work(c) * (4 if c.device == "gpu" else 1),
    ),
    (
        "flat-time", cells(batch=[16, 64, 4096]), "call-cost",
        lambda how, c, *_: 1 + work(c),
        lambda how, c, *_: c.n / 1024 + work(c),
    ),
    (
        "flat-time", cells(batch=[16, 64, 4096]), "intercept",
        lambda how, c, *_: c.n / 1024 + work(c),
        lambda how, c, *_: c.n / 1024 * max(c.batch, 128),  # rows are padded to a tile
    ),
    (
        "first-call", cells(), "set-up",
        lambda how, c, option: 500 if option is False else 1,
        lambda how, c, _: 500 if how == "first_on_new_inputs" else 1,
    ),
    (
        "no-synchronise", cells(**ON_CARD), "queued",
        lambda how, c, option: 0.01 if option is False else 1,
        lambda how, c, _: 0.01 if how == "single_calls" else 1,
    ),
    (
        "copy-to-card", cells(**ON_CARD), "copy",
        lambda how, c, *does: 20 * does[0] + does[1] if how == "feeding" else 1,
        lambda how, c, *does: 20 if does == (True, True) else 1,
    ),
    (
        "odd-width", cells(n=[1023, 1024]), "alignment",
        lambda how, c, _: (1 + (c.n / 1024) ** 2) * (2 if c.n % 8 else 1),
        lambda how, c, _: (1 + (c.n / 1024) ** 2) * (1 if c.n == 1024 else 2),
    ),
    ("idle-tensor-cores", cells(network="18", **ON_CARD), "memory", thin_machine(0.8), thin_machine(0.02)),
    (
        "backward-ratio", cells(), "no-gradient-of-x",
        lambda how, c, *_: work(c) * (2 if how == "backward_to_x" else 1),
        lambda how, c, *_: work(c),
    ),
    (
        "backward-ratio", cells(), "call-cost",
        lambda how, c, phase: work(c) + (phase == "backward") * (4 + work(c)),
        lambda how, c, phase: work(c) * (6 if phase == "backward" else 1),
    ),
    (
        "hidden-tf32", cells(**ON_CARD), "default-accuracy",
        lambda how, c, *options: 1 if options[-1] is False else 8,
        lambda how, c, *_: 1 if c.backend == "jax" else 8,
    ),
    (
        "cached-input", cells(), "cache",
        lambda how, c, *_: {"large_sum": 64, "on_many_copies": 1}.get(how, 0.3),
        lambda how, c, *_: 64 if how == "large_sum" else 0.3,
    ),
    (
        "numpy-wins", cells(backend=["torch", "numpy"]), "call-cost",
        rival_machine("torch", fixed=1), rival_machine("torch", other=1),
    ),
    (
        "numpy-wins", cells(backend=["torch", "numpy"]), "arithmetic",
        rival_machine("torch"), rival_machine("torch", fixed=1),
    ),
    (
        "numpy-wins", cells(backend=["torch", "numpy"], network="2"), "dropout",
        lambda how, c, *_: work(c) * (4 if (how, c.backend) == ("as_recorded", "torch") else 1),
        lambda how, c, *_: work(c) * (4 if c.backend == "torch" else 1),
    ),
    (
        "numpy-wins", cells(backend=["torch", "numpy"], network="4"), "slower-product",
        rival_machine("torch", rate=0.05, other=-0.05), rival_machine("torch", other=1),
    ),
    (
        "backward-ratio", cells(network="2"), "dropout",
        lambda how, c, *phase: work(c) * ((5 if how == "as_recorded" else 1) if phase == ("forward",) else 2),
        lambda how, c, *phase: work(c) * (5 if phase == ("forward",) else 2),
    ),
    (
        "more-threads", cells(threads=[1, 2]), "fixed-cost",
        lambda how, c, _: work(c) + 2 * (c.threads > 1),
        lambda how, c, _: work(c) * c.threads,
    ),
    (
        "triple-loop", cells(backend="cpp"), "loop-order",
        lambda how, c, way, *_: {"ijk": 40, "ikj": 8}.get(way, 1),
        lambda how, c, way, *_: {"ijk": 40, "ikj": 39}.get(way, 1),
    ),
    (
        "triple-loop", cells(backend="cpp"), "blocking",
        lambda how, c, way, *_: {"ijk": 40, "ikj": 39}.get(way, 1),
        lambda how, c, way, *_: 1 if way == "numpy" else 40,
    ),
    (
        "wmma-loses", cells(backend=["wmma", "cublas"], **ON_CARD), "products",
        lambda how, c, _: work(c) * (2 if c.backend == "wmma" else 1),
        lambda how, c, _: work(c) * (2 if (c.backend, c.network) == ("wmma", "7") else 1),
    ),
    (
        "hand-wins", cells(backend=["torch", "jax"]), "arithmetic",
        rival_machine("torch"), rival_machine("torch", other=1),
    ),
    (
        "hand-wins", cells(backend=["torch", "cpp"]), "kernels",
        lambda how, c, *_: work(c) * (1 if c.backend == "cpp" else 3),
        lambda how, c, *_: work(c) * (3 if c.backend == "torch" else 1),
    ),
]  # fmt: skip
planted = pytest.mark.parametrize(
    ("name", "timed_cells", "cause", "guilty", "innocent"), PLANTED, ids=[f"{row[0]}-{row[2]}" for row in PLANTED]
)


def test_every_paradox_has_a_planted_cause():
    assert {row[0] for row in PLANTED} == set(PARADOXES)
    assert {row[2] for row in PLANTED} == set(CAUSES)


@planted
def test_the_planted_cause_is_named_in_both_languages(name, timed_cells, cause, guilty, innocent, monkeypatch):
    finding = finding_on(name, guilty, timed_cells)
    assert (finding.verdict, finding.cause) == ("explained", cause) and 0.7 < finding.share < 1.3
    monkeypatch.setattr(page, "png_of", lambda _: b"")
    english, russian = (page.files([finding], language)["explain.md"].decode() for language in ("en", "ru"))
    assert f"removes {finding.share:.0%} of the gap" in english and f"устраняет {finding.share:.0%} разницы" in russian
    assert not re.search(r"\b(the|of|in|ms)\b|\d\.\d+ мс", re.sub(r"\(\S+\.png\)", "", russian))


@planted
def test_another_cause_is_not_blamed_on_it(name, timed_cells, cause, guilty, innocent):
    finding = finding_on(name, innocent, timed_cells)
    (control,) = (trial for trial in finding.trials if trial["name"] == cause)
    assert finding.cause != cause and control["share"] < 0.2
    assert finding.cause or "Unexplained" in page.overview([finding], "en")[0].items[0]


def featureless(how, c, *options):
    """Time is in proportion to the rows, and backward is twice forward."""
    if how == "large_sum":
        return 1
    return c.batch * (2 if options == ("backward",) else 1) / 64


@pytest.mark.parametrize("name", PARADOXES)
@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_pure_noise_holds_no_paradox(name, noise):
    sizes = {"n": [1023, 1024], "batch": [16, 64, 256], "threads": [1, 2]}
    grid = cells(backend=["torch", "numpy", "cpp"], **sizes) + cells(
        backend=["wmma", "cublas"], network=["7", "18"], **sizes, **ON_CARD
    )
    assert finding_on(name, featureless, grid + cells(device="gpu", **sizes), noise).verdict == "absent"


def test_a_share_is_claimed_only_as_far_as_the_numbers_go():
    def machine(fixed):
        return lambda how, c, _: work(c) + (fixed + (1 - fixed) * work(c)) * (c.threads > 1)

    def broken(*_):
        raise HandgradError("no answer")

    grid = cells(threads=[1, 2])
    partly = finding_on("more-threads", machine(0.35), grid)
    assert partly.verdict == "partly explained" and partly.share == pytest.approx(0.35, abs=0.06)
    gone = finding_on("more-threads", machine(1), grid, later=featureless)
    failed = finding_on("more-threads", machine(1), grid, later=broken)
    assert (gone.verdict, gone.cause, failed.verdict, failed.reason) == ("not repeated", None, "untested", "no answer")
    text = page.files([partly, gone, failed], "en")["explain.md"].decode()
    assert "Explained by" not in text and "Not repeated" in text and "measurement failed: no answer" in text
    grown = finding_on("more-threads", machine(1), grid, later=lambda how, c, _: work(c) + 10 * (c.threads > 1))
    assert "a share of the gap as timed again" in page.overview([grown], "en")[0].items[0]


def test_a_slow_spell_that_falls_on_both_sides_neither_hides_a_gap_nor_makes_one():
    def machine(how, c, _):
        return work(c) + 0.6 * (c.threads > 1)

    grid, spell = cells(threads=[1, 2]), np.repeat([3, 1, 1, 2, 1], 2)
    found = finding_on("more-threads", machine, grid, spell=spell)
    assert found.verdict == "explained" and max(found.trials[1]["fast_ms"]) > min(found.trials[1]["slow_ms"])
    assert finding_on("more-threads", machine, grid, later=featureless, spell=spell).verdict == "not repeated"


@pytest.mark.parametrize(("extra", "verdict"), [(0.2, "explained"), (0.05, "not repeated")])
def test_a_gap_that_shrinks_when_timed_again_stands_while_it_is_past_the_noise(extra, verdict):
    def machine(extra):
        return lambda how, c, _: work(c) + extra * (c.threads > 1)

    found = finding_on("more-threads", machine(0.35), cells(threads=[1, 2]), noise=0.005, later=machine(extra))
    assert found.verdict == verdict


def test_no_heading_contradicts_the_records():
    times = {"torch": 9, "cpp": 3, "torch-compile": 1}
    assert finding_on("hand-wins", lambda how, c, _: times[c.backend], cells(backend=list(times))).verdict == "absent"
    grid = cells(device=["cpu", "gpu"], precision=["fp32", "fp64"])
    twice_as_fast = lambda how, c, _: (8 if c.precision == "fp64" else 1) / (2 if c.device == "gpu" else 1)  # noqa: E731
    assert finding_on("gpu-loses", twice_as_fast, grid).verdict == "absent"


def test_a_control_that_takes_away_far_too_much_explains_nothing():
    machine = rival_machine("torch", rate=0.5, other=-0.9)
    finding = finding_on("numpy-wins", machine, cells(backend=["torch", "numpy"], network="4"))
    assert finding.trials[-1]["share"] > 5 and finding.verdict == "unexplained"


def test_a_time_below_zero_is_accounted_for_only_where_there_is_one():
    grid = cells(backend=["torch", "numpy"], network="4")
    too_much = finding_on("numpy-wins", rival_machine("torch", rate=0.5, other=-0.9), grid)
    as_timed = dataclasses.replace(too_much, trials=too_much.trials[:2])
    texts = [page.files([finding], "en")["explain.md"].decode() for finding in (too_much, as_timed)]
    assert ["A time below zero is a difference" in text for text in texts] == [True, False]


def test_tensor_cores_are_called_idle_by_a_networks_matmuls_and_not_by_its_name():
    def is_seen(name):
        timed_cells = cells(network=name, m=32 if name in ("6", "8", "11", "14") else None, **ON_CARD)
        return finding_on("idle-tensor-cores", thin_machine(0.8), timed_cells).verdict != "absent"

    names = [*map(str, range(1, 19)), "1024-4-2", "1024-64-2"]
    assert list(filter(is_seen, names)) == ["6", "8", "14", "18", "1024-4-2"]
