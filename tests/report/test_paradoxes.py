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
from handgrad.bench.sweep.named_sizes import sizes_of
from handgrad.bench.sweep.results import read_results
from handgrad.bench.timing.profiles.operations import Matmul, Profile, operation
from handgrad.report.paradoxes import page, picture
from handgrad.report.paradoxes.causes import CAUSES
from handgrad.report.paradoxes.demonstrations import DEMONSTRATIONS, Bench
from handgrad.report.paradoxes.finding import ParadoxFinding, investigate
from handgrad.report.paradoxes.kinds import PARADOXES
from handgrad.report.paradoxes.location import Location
from handgrad.report.paradoxes.probes import ProbeError, timed
from handgrad.report.paradoxes.search import search
from handgrad.system.storage import as_lines, read_records
from project import TESTS

BASE = read_results(TESTS / "samples/format-1/sweep")[0]
CELL = Cell("7", 1024, None, 256, "torch", "cpu", "fp32", 2)
GFLOP = 10**9


def cells(**axes):
    return [
        dataclasses.replace(CELL, **dict(zip(axes, values, strict=True)))
        for values in itertools.product(*(v if isinstance(v, list) else [v] for v in axes.values()))
    ]


def hidden(c):
    return sizes_of(c).get("hidden", 1024)


def work(c):
    """1 for CELL, and next to nothing for the smallest network."""
    return c.batch * c.n / (CELL.batch * CELL.n) * hidden(c) / 1024


def measure_on(machine, noise=0.02, seed=0, spell=1):
    random = np.random.default_rng(seed)

    def measure(readings):
        probes = {probe: None for reading in readings for _, probe in reading.terms}
        times = {p: machine(p.method.__name__, p.cell, *p.options) for p in probes}
        if failed := [p for p, ms in times.items() if ms is None]:
            raise ProbeError("it cannot run", failed)
        taken = {p: ms * spell * random.lognormal(0, noise, 1 if p.in_new_process else 10) for p, ms in times.items()}
        return [reading.samples(taken) for reading in readings]

    return measure


def records_on(machine, timed_cells, noise=0.02):
    measure = measure_on(machine, noise, seed=1)

    def record(c):
        phases = {f"{p}_ms": measure([timed(c, p)])[0] for p in ("forward", "backward", "step")}
        flops = GFLOP * (2 if (c.backend, c.network) == ("torch", "7") else 1)
        sizes = {"step_flops": int(flops * work(c)), "step_bytes": int(2**23 * work(c))}
        first = machine("first_on_new_inputs", c, False)
        hardware = BASE.hardware | {"capability": "9.0"}
        return dataclasses.replace(BASE, **vars(c), **phases, **sizes, first_call_ms=first, hardware=hardware)

    return list(map(record, timed_cells))


def finding_on(name, machine, timed_cells, noise=0.02, later=None, spell=1, profiler=lambda *_: None, **options):
    """By default no profiler works, so every control that applies is tried."""
    records, measure = records_on(machine, timed_cells, noise), measure_on(later or machine, noise, spell=spell)
    found = DEMONSTRATIONS[name](Bench(name, records, measure)) if name in DEMONSTRATIONS else search(records)
    surprise = next((each for each in found if each.paradox == name), None)
    return investigate(surprise, measure, profiler, **options) if surprise else ParadoxFinding(name, "absent")


def in_matmuls(slowdown, is_guilty=True):
    """Matmuls take half of a step. If they are not guilty, the other half holds the whole slowdown."""

    def machine(how, c, *options):
        if how == "matmuls_alone":
            return 0.5 + is_guilty * (slowdown(c, options[0]) - 1)
        return work(c) * slowdown(c, ())

    return machine


def more_and_slower(how, c, *options):
    """A third of the gap is a slower rate. The rest is more arithmetic, which a large matmul's rate understates."""
    ms = 4 if c.backend == "torch" else 1
    return ms * work(c) if how != "matmuls_alone" else 0.01 if len(options[0]) == 1 else ms


def by_turns(step, in_turn):
    """Forward takes 1 and backward 2."""
    return lambda how, c, *phase: work(c) * {("forward",): 1, ("backward",): 2, (): in_turn}.get(phase, step)


def is_odd(c, matmuls):
    return 3 if hidden(c) % 16 or any(1023 in each or 1025 in each for each in matmuls) else 1


def in_bf16(c, _):
    return 3 if c.precision == "bf16" else 1


def profiler_for(cause):
    """Only the work between the matmuls is never suspected without a profile."""

    def profiler(c, _):
        return Profile([operation("mm", 0.5, matmul=Matmul(2, 2, 2)), operation("to", in_bf16(c, ()) - 0.5)], 0)

    return profiler if cause == "elementwise" else lambda *_: None


def widths(*sizes, **axes):
    return cells(network=[f"1024-{size}-16" for size in sizes], **axes)


def thin_machine(read_ms):
    def machine(how, c, *options):
        if how == "matmuls_alone":
            return 1 if c.precision == "tf32" else 8
        return read_ms * 2**29 / (4 * CELL.batch * CELL.n) if how == "large_sum" else work(c)

    return machine


def rival_machine(slow, fixed=0, rate=0.01, other=0, fast_rate=0.01):
    """`slow` pays `fixed` for each call, `rate` for each GFLOP, and `other` for no reason that a control knows."""

    def machine(how, c, *options):
        is_slow = c.backend == slow
        if how == "matmuls_alone":  # a large one, or those of the step
            return (2 * 1024**3 / GFLOP if len(options[0]) == 1 else 1) * (rate if is_slow else fast_rate)
        return fixed + work(c) * (2 * rate + other) if is_slow else work(c) * fast_rate

    return machine


TWO_TYPES = cells(precision=["bf16", "fp32"])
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
        "hidden-tf32", cells(backend="jax", **ON_CARD), "default-accuracy",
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
        lambda how, c, *_: work(c) * (4 if c.backend == "torch" and not c.sizes else 1),
        lambda how, c, *_: work(c) * (4 if c.backend == "torch" else 1),
    ),
    (
        "numpy-wins", cells(backend=["torch", "numpy"], network="4"), "slower-product",
        rival_machine("torch", rate=0.05, other=-0.05), rival_machine("torch", other=1),
    ),
    (
        "backward-ratio", cells(network="2"), "dropout",
        lambda how, c, *phase: work(c) * ((1 if c.sizes else 5) if phase == ("forward",) else 2),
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
        "hand-wins", cells(backend=["torch", "jax"]), "matmul-work",
        more_and_slower,
        rival_machine("torch", other=1),
    ),
    (
        "hand-wins", cells(backend=["torch", "cpp"]), "kernels",
        lambda how, c, *_: work(c) * (1 if c.backend == "cpp" else 3),
        lambda how, c, *_: work(c) * (3 if c.backend == "torch" else 1),
    ),
    ("odd-width", widths(1023, 1024), "padding", in_matmuls(is_odd), in_matmuls(is_odd, False)),
    ("cliff", widths(1024, 1025), "padding", in_matmuls(is_odd), in_matmuls(is_odd, False)),
    ("less-work", widths(1104, 1120), "matmul-shape",
     in_matmuls(lambda c, m: 1 if hidden(c) == 1120 or any(1120 in each for each in m) else 3),
     in_matmuls(lambda c, m: 1 if hidden(c) == 1120 else 3, False)),
    (
        "less-work", cells(batch=[256, 260]), "power-of-two",
        lambda how, c, *_: work(c) * (3 if c.batch % 256 == 0 else 1),
        lambda how, c, *_: work(c) * (1 if c.batch == 260 else 3),
    ),
    (
        "cliff", cells(batch=[768, 1536]), "cache",
        lambda how, c, *_: work(c) * (3 if c.batch > 800 or how == "on_many_copies" else 1),
        lambda how, c, *_: work(c) * (3 if c.batch > 800 else 1),
    ),
    ("narrower-type", TWO_TYPES, "matmul-type", in_matmuls(in_bf16), in_matmuls(in_bf16, False)),
    ("narrower-type", TWO_TYPES, "elementwise", in_matmuls(in_bf16, False), in_matmuls(in_bf16)),
    (
        "narrower-type", cells(precision=["fp16", "fp32"]), "fp16",
        lambda how, c, *_: work(c) * (3 if c.precision == "fp16" else 1),
        lambda how, c, *_: work(c) * (1 if c.precision == "fp32" else 3),
    ),
    (
        "more-threads", cells(threads=[1, 2], batch=2**16), "matmul-threads",
        lambda how, c, *_: 256 * c.threads, lambda how, c, *_: 100 if how == "matmuls_alone" else 256 * c.threads,
    ),
    (
        "backward-ratio", cells(backend="numpy"), "matmul-count",
        lambda how, c, *_: 1 if how == "matmuls_alone" else work(c),
        lambda how, c, *_: 0.01 if how == "matmuls_alone" else work(c),
    ),
    (
        "backend-gap", cells(backend=["torch", "jax-autodiff"], network="4", **ON_CARD), "launches",
        lambda how, c, *_: work(c) + 4 * ((how, c.backend) == ("as_recorded", "torch")),
        lambda how, c, *_: work(c) * (5 if c.backend == "torch" else 1),
    ),
    (
        "backend-gap", cells(backend=["jax", "triton"], **ON_CARD), "fixed-cost",
        lambda how, c, *_: work(c) + 4 * (c.backend == "jax" and c.n > 100),
        lambda how, c, *_: work(c) * (5 if c.backend == "jax" else 1),
    ),
    (
        "backend-gap", cells(backend=["torch", "jax-autodiff"], network="4"), "threading",
        lambda how, c, *_: work(c) * (3 if (c.backend, c.threads) == ("torch", 2) else 1) if c.n > 2 else 1,
        lambda how, c, *_: work(c) * (3 if c.backend == "torch" else 1) if c.n > 2 else 1,
    ),
    ("step-not-passes", cells(backend="torch-compile"), "other-program", by_turns(9, 3), by_turns(9, 9)),
    ("step-not-passes", cells(backend="torch-compile"), "warm-passes", by_turns(9, 9), by_turns(9, 3)),
]  # fmt: skip
planted = pytest.mark.parametrize(
    ("name", "timed_cells", "cause", "guilty", "innocent"), PLANTED, ids=[f"{row[0]}-{row[2]}" for row in PLANTED]
)


def test_every_paradox_has_a_planted_cause():
    assert {row[0] for row in PLANTED} == set(PARADOXES)
    assert {row[2] for row in PLANTED} == set(CAUSES)


@planted
def test_the_planted_cause_is_named_in_both_languages(name, timed_cells, cause, guilty, innocent, monkeypatch):
    finding = finding_on(name, guilty, timed_cells, profiler=profiler_for(cause))
    assert (finding.verdict, finding.cause) == ("explained", cause) and 0.7 < finding.share < 1.3
    monkeypatch.setattr(picture, "png_of", lambda _: b"")
    english, russian = (page.files([finding], language)["explain.md"].decode() for language in ("en", "ru"))
    assert f"removes {finding.share:.0%} of the gap" in english and f"устраняет {finding.share:.0%} разницы" in russian
    assert not re.search(r"\b(the|of|in|ms)\b|\d\.\d+ мс", re.sub(r"\(\S+\.png\)", "", russian))


@planted
def test_another_cause_is_not_blamed_on_it(name, timed_cells, cause, guilty, innocent):
    finding = finding_on(name, innocent, timed_cells, profiler=profiler_for(cause))
    (control,) = (trial for trial in finding.trials if trial["name"] == cause)
    assert finding.cause != cause and control["share"] < 0.2
    assert finding.cause or "Unexplained" in page.overview([finding], "en")[-1].items[0]


def featureless(how, c, *options):
    """Time is in proportion to the rows, and backward is twice forward."""
    if how == "large_sum":
        return 1
    return 4 * work(c) * {("forward",): 1, ("backward",): 2}.get(options, 3)


@pytest.mark.parametrize("noise", [0.02, 0.3])
def test_pure_noise_gets_no_cause(noise):
    sizes = {"n": [1023, 1024], "batch": [16, 64, 256], "threads": [1, 2]}
    grid = cells(backend=["torch", "numpy", "cpp"], **sizes) + cells(
        backend=["wmma", "cublas"], network=["7", "18"], **sizes, **ON_CARD
    )
    records = records_on(featureless, grid + cells(device="gpu", **sizes), noise)
    measure, found = measure_on(featureless, noise), search(records)
    assert noise > 0.02 or not found
    found += [each for name, show in DEMONSTRATIONS.items() for each in show(Bench(name, records, measure))]
    assert {investigate(each, measure, lambda *_: None).verdict for each in found} <= {"not repeated"}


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
    (control,) = (trial for trial in finding.trials if trial["name"] == "slower-product")
    assert control["share"] > 5 and finding.verdict == "unexplained"


def test_a_control_may_turn_the_gap_round():
    """At a round size, half the width takes half the time."""
    machine = lambda how, c, *_: work(c) * (2.6 if hidden(c) % 16 else 1) if how == "as_recorded" else None  # noqa: E731
    finding = finding_on("odd-width", machine, widths(1021, 2048))
    assert (finding.verdict, finding.cause) == ("explained", "alignment") and finding.share > 2.5


def test_a_fused_rival_is_not_judged_by_matmuls_that_it_does_not_run():
    def machine(how, c, *_):
        return (0.9 if c.backend == "jax" else 0.8) if how == "matmuls_alone" else work(c) / (1 + (c.backend == "cpp"))

    finding = finding_on("backend-gap", machine, cells(backend=["jax", "cpp"]))
    assert finding.cause == "slower-product" and finding.share == pytest.approx(0.8, abs=0.1)


def test_two_calls_against_one_are_not_blamed_on_the_compiler():
    def machine(how, c, *phase):
        return 0.08 + 0.003 * work(c) if how == "as_recorded" else 0.1

    assert finding_on("step-not-passes", machine, cells(backend="jax", **ON_CARD)).cause == "call-cost"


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


def profiled(c, phase):
    """The first matmul is five times as slow at an odd width, where it leaves the tensor cores."""
    first = Matmul(c.batch, c.n, hidden(c))
    ms, kernel = (2.5, "ampere_sgemm_128x64_nn") if hidden(c) % 16 else (0.5, "nvjet_tst_128x256_64x4_2x1_v_bz_NNT")
    others = [operation("aten::relu", 0.3, (c.batch, hidden(c))), operation("aten::copy_", 0.1, (c.batch, c.n))]
    return Profile([operation("aten::addmm", ms, matmul=first, kernel=kernel), *others], 0)


def test_a_gap_is_located_and_its_control_follows_from_that(tmp_path):
    finding = finding_on("odd-width", in_matmuls(is_odd), widths(1023, 1024, **ON_CARD), profiler=profiled)
    assert finding.cause == "padding" and finding.location.share("matmul") == pytest.approx(1, abs=0.05)
    assert not {"elementwise", "launches"} & {trial["name"] for trial in finding.trials}
    files = page.files([finding, finding], "en")
    text = files["explain.md"].decode().replace("\\", "")
    assert "stands out is aten::addmm [256 × 1024] @ [1024 × 1023], at 2.50 ms, against 0.500 ms" in text
    assert "does not use tensor cores" in text and "Pad the hidden layer to 1,024" in text
    assert {"paradox-odd-width.png", "paradox-odd-width-2.png"} < files.keys()
    (tmp_path / "findings.jsonl").write_text(as_lines([finding]), encoding="utf-8")
    assert read_records(tmp_path / "findings.jsonl", ParadoxFinding)[0].location.guilty == finding.location.guilty


def test_a_weight_gradient_is_set_beside_the_other_sides_weight_gradient():
    def side(n):
        shapes = Matmul(1024, n, 128), Matmul(n, 1024, 128, left_is_transposed=True)
        return [operation("dot", 1, matmul=shape) for shape in shapes]

    location = Location(side(1024), side(1025))
    assert list(map(location.twin, location.slow)) == location.fast


def test_a_matmul_is_not_set_beside_the_memset_of_another_or_one_of_no_known_shape():
    def side(width):
        first = operation("aten::addmm", 1, matmul=Matmul(2048, 4096, width), kernel="nvjet_tst")
        memset = operation("aten::addmm", 0.9, matmul=Matmul(2048, width, 100), kernel="Memset (Device)")
        return [first, memset, operation("fusion", 0.8, kernel="gemm_fusion")]

    location = Location(side(2055), side(2048))
    assert list(map(location.twin, location.slow)) == location.fast


def test_a_launch_of_several_matmuls_is_not_set_beside_a_launch_of_one():
    def launch(ms, *shape):
        return operation("matmul_kernel", ms, matmul=Matmul(*shape) if shape else None, kernel="matmul_kernel")

    shared, alone = launch(2.1), launch(2, 1024, 2048, 2054)
    location = Location([shared, alone], [launch(1, 1024, 2048, 2048), launch(1, 2048, 1024, 100), launch(1, 8, 9, 7)])
    assert location.twin(shared) is None and location.guilty == alone


def test_a_surprise_with_no_cause_still_shows_where_the_time_goes():
    def machine(how, c, *_):
        return None if how == "matmuls_alone" else work(c) * (1 if hidden(c) == 1024 else 3)

    finding = finding_on("odd-width", machine, widths(1023, 1024), profiler=profiled, is_thorough=False)
    assert (finding.verdict, finding.suspects) == ("unexplained", ["padding", "matmul-shape", "threading"])
    text = page.files([finding], "en")["explain.md"].decode()
    assert "Where the time goes" in text and "not tested: a matmul whose" in text and "could not run: it cannot" in text


def test_the_search_works_along_any_size_and_one_surprise_stands_for_its_like():
    grid = [
        dataclasses.replace(CELL, network="swiglu", sizes={"hidden": size}, batch=batch)
        for size in (1000, 1024)
        for batch in (100, 200)
    ]
    found = search(records_on(lambda how, c, *p: featureless(how, c, *p) * is_odd(c, ()), grid))
    described = [(each.paradox, each.facts["axis"], each.facts["odd"], each.facts["alike"]) for each in found]
    assert described == [("odd-width", "hidden", 1000, 1)]


def test_short_kernels_count_as_launches_for_no_more_than_their_time():
    """JAX reads x in two matmuls and keeps the GPU busy, although its host takes nearly as long."""

    def machine(how, c, *_):
        if how == "matmuls_alone":
            return 0.092
        return max(0.112 * work(c), 0.09) if c.backend == "jax" else max(0.061 * work(c), 0.006)

    def profiler(c, _):
        if c.backend == "triton":
            return Profile([operation("mm", 0.055, matmul=Matmul(2, 2, 2)), operation("add", 0.006)], 0)
        return Profile([operation("mm", 0.046, matmul=Matmul(2, 2, 2))] * 2 + [operation("add", 0.0013)] * 14, 0)

    finding = finding_on("backend-gap", machine, cells(backend=["jax", "triton"], **ON_CARD), profiler=profiler)
    assert (finding.verdict, finding.cause) == ("explained", "slower-product")
    text = page.files([finding], "en")["explain.md"].decode()
    assert "stands out is mm" in text and "on the faster side" not in text  # triton's one matmul takes longer


@pytest.mark.parametrize(("busy_ms", "cause"), [(0.03, "call-cost"), (0.2, "elementwise")])
def test_dispatch_is_blamed_only_where_it_leaves_the_gpu_idle(busy_ms, cause):
    """JAX's host takes 0.1 ms for a call, while the GPU works. Its matmuls are as fast as those of triton."""

    def kernels(c):
        return work(c) * busy_ms / (1 if c.backend == "jax" else 2)

    def machine(how, c, *_):
        return busy_ms / 2 if how == "matmuls_alone" else max(kernels(c), 0.1 if c.backend == "jax" else 0.005)

    def profiler(c, _):
        matmul = operation("mm", busy_ms / 2, matmul=Matmul(2, 2, 2))
        return Profile([matmul, *[operation("add", busy_ms / 20)] * 10 * (c.backend == "jax")], 0)

    finding = finding_on("backend-gap", machine, cells(backend=["jax", "triton"], **ON_CARD), profiler=profiler)
    assert (finding.verdict, finding.cause) == ("explained", cause)
