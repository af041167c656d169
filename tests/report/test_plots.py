"""The figures show the records' own numbers, and keep apart what must not be mixed."""

import dataclasses
import json
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from matplotlib.colors import to_rgb

from handgrad import HandgradError
from handgrad.bench.sweep.results import read_results, timed_results
from handgrad.report.plots import job
from handgrad.report.plots.kinds import backward_over_forward, error_against_speed, roofline, time_against, winners
from handgrad.report.style import COLOURS
from handgrad.system.storage import as_lines
from project import TESTS
from support import cli_in_process

BASE = dataclasses.replace(read_results(TESTS / "samples/format-1/sweep")[0], forward_ms=[2] * 9, backward_ms=[3] * 9)


def timed(ms, **fields):
    return dataclasses.replace(BASE, step_ms=[0.9 * ms, *[ms] * 8, 1.2 * ms], **fields)


def points(panel):
    return [(line.get_color(), *map(list, line.get_data())) for line in panel.lines]


def test_a_curve_has_the_medians_and_the_spread():
    records = [timed(ms, n=n, backend=name) for name, n, ms in [("cpp", 256, 4), ("cpp", 64, 1), ("torch", 64, 3)]]
    ((panel,),) = (canvas.axes for canvas in time_against("n", records))
    assert points(panel) == [(COLOURS["cpp"], [64, 256], [1, 4]), (COLOURS["torch"], [64], [3])]
    assert set(panel.collections[0].get_paths()[0].vertices[:, 1]) == {0.9, 1.2, 3.6, 4.8}
    assert panel.get_ylabel() == "step (ms)"


@pytest.mark.parametrize("other", [{"threads": 1}, {"precision": "fp64"}, {"hardware": BASE.hardware | {"cpu": "Z80"}}])
def test_unlike_records_are_never_one_curve(other):
    records = [timed(1, n=64), timed(2, n=128), timed(5, n=64, **other), timed(6, n=128, **other)]
    (canvas,) = time_against("n", records)
    assert [(list(line.get_ydata()), line.get_linestyle()) for line in canvas.axes[0].lines] == [
        ([1, 2], "-"),
        ([5, 6], "--"),
    ]


def test_perceptrons_that_differ_in_one_layer_are_one_curve(monkeypatch):
    monkeypatch.setattr(job, "_drawn", dict)
    drawings = job.figures([timed(ms, network=f"64-{h}-10", n=64) for h, ms in [(255, 3), (256, 1)]])
    (canvas,) = drawings["time-against-hidden"]()
    assert points(canvas.axes[0]) == [(COLOURS["numpy"], [255, 256], [3, 1])]


def test_the_map_names_the_winner_a_tie_and_unlike_precisions():
    card = {"backend": "wmma", "device": "gpu", "precision": "fp16"}
    records = [timed(ms, batch=batch) for batch, ms in [(1, 1), (2, 2), (4, 4)]]
    (canvas,) = winners(records + [timed(2, batch=batch, **card) for batch in (1, 2, 4)])
    words = [text.get_text().split("\n") for text in canvas.axes[0].texts]
    assert (words[0], words[1][-1]) == (["numpy", "CPU, fp32", "2.00×", "2.00–2.00"], "≈")
    assert words[2][:3] == ["wmma", "GPU, fp16", "2.00×"]
    assert "The precisions differ" in canvas.get_suptitle()


def test_a_disturbed_timing_is_ringed_and_gives_no_winner_and_no_ratio():
    records = [timed(1, batch=1), timed(2, batch=2, noisy=True, disturbed_samples=10)]
    (canvas,) = time_against("batch", records)
    assert points(canvas.axes[0])[-1][1:] == ([2], [2]) and canvas.legends[0].get_texts()[-1].get_text() == "noisy"
    (canvas,) = winners(records + [timed(9, batch=batch, backend="cpp") for batch in (1, 2)])
    assert [text.get_text() for text in canvas.axes[0].texts] == ["numpy\n9.00×\n9.00–9.00", "noisy"]
    (canvas,) = backward_over_forward(records)
    assert len(canvas.axes[0].collections) == 1 and "too noisy: 1 of 2" in " ".join(canvas.get_suptitle().split())


def test_the_legend_says_that_jax_is_hand_derived():
    (canvas,) = time_against("n", [timed(1, n=n, backend=name) for n in (64, 128) for name in ("jax", "jax-autodiff")])
    assert [text.get_text() for text in canvas.legends[0].get_texts()] == ["jax (hand-derived)", "jax-autodiff"]


def test_no_back_end_is_too_pale_for_a_white_page():
    for backend, colour in COLOURS.items():
        red, green, blue = to_rgb(colour)
        assert 0.3 * red + 0.59 * green + 0.11 * blue < 0.7, backend


def test_the_roofline_the_ratio_and_the_error():
    ceilings = {"bytes_per_second": 1e10, "flops_per_second": 1e11}
    record = timed(2, step_flops=10**8, step_bytes=10**6, ceilings=ceilings)
    (_, *dot), (_, corners, roof) = points(next(roofline([record])).axes[0])
    assert dot == [[100], [50]] and (corners[1], roof[1:]) == (10, [100, 100])
    assert points(next(backward_over_forward([record])).axes[0])[0][2] == [1.5]
    pair = [timed(2, max_error=1e-7), timed(5, precision="fp64", max_error=1e-15)]
    assert [dot[1:] for dot in points(next(error_against_speed(pair)).axes[0])] == [([2], [1e-7]), ([5], [1e-15])]


def test_the_command_writes_both_formats_and_text_stays_text(tmp_path):
    hostile = r"$\frac{$ <script>"
    records = [timed(n, n=n, hardware=BASE.hardware | {"cpu": hostile}) for n in (64, 128)]
    (tmp_path / "results.jsonl").write_text(as_lines(records))
    answer = json.loads(cli_in_process("plot", tmp_path, "--json").stdout)
    kinds = ["time-against-n", "roofline", "backward-over-forward"]
    assert [Path(file).name for file in answer["files"]] == [f"{k}.{end}" for k in kinds for end in ("png", "svg")]
    assert [line.partition(":")[0] for line in answer["not_drawn"]] == [
        "time-against-batch",
        "winners",
        "error-against-speed",
    ]
    assert hostile in "".join(ET.parse(tmp_path / "plots/roofline.svg").getroot().itertext())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": "oom"}, "no record in .* has timings"),
        ({"backend": "abacus"}, "unknown back end"),
        ({"backward_ms": None}, "lacks a positive time"),
        ({"ceilings": {"bytes_per_second": 1.0}}, "ceilings"),
    ],
)
def test_a_record_that_cannot_be_drawn_is_named(fault, cause, tmp_path):
    (tmp_path / "results.jsonl").write_text(as_lines([dataclasses.replace(BASE, **fault)]))
    with pytest.raises(HandgradError, match=cause):
        timed_results(tmp_path)
