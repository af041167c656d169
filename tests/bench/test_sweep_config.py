"""A sweep's file, its overrides, and the cells that they give."""

import json

import pytest

from handgrad import HandgradError
from handgrad.bench.config import Cell
from handgrad.bench.sweep.config import read_grid
from project import TESTS
from support import cli_in_process


@pytest.fixture
def grid_of(tmp_path):
    def read(text, *overrides, encoding="utf-8"):
        (tmp_path / "sweep.yaml").write_text(text, encoding)
        return read_grid(tmp_path / "sweep.yaml", overrides)

    return read


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e3", [1000]),
        ("0100", [100]),
        ("'4_096'", [4096]),
        ("[64, 2.56e2, 64]", [64, 256]),
        ("{from: 64, to: 600}", [64, 128, 256, 512]),
        ("[5, {from: 1e2, to: 1e3, times: 3.1623}]", [5, 100, 316, 1000]),
        ("{from: 1, to: 4, times: 1.2}", [1, 2, 3, 4]),
    ],
)
def test_sizes(grid_of, text, values):
    assert grid_of(f"network: 7\nbatch: {text}").axes["batch"] == values
    assert grid_of("network: 7\nbatch: 3", f"batch={text}").axes["batch"] == values


def test_names(grid_of):
    axes = grid_of("network: [1024-10-10, 07, mlp]\ndevice: CUDA\nbackend: all", "precision=bf16, FP16").axes
    assert axes["network"] == ["1024-10-10", "7", "784-256-10"]
    assert (axes["device"], axes["precision"], len(axes["backend"])) == (["gpu"], ["bf16", "fp16"], 9)
    assert len(grid_of("", "network=all").axes["network"]) == 18


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1251"])
def test_files_as_editors_save_them(grid_of, encoding):
    assert grid_of("# сеть\r\nnetwork: 7\t# да\r\nn:\r\n\t- 64\r\n", encoding=encoding).axes == {
        "network": ["7"],
        "n": [64],
    }


def test_utf_16_is_refused_with_the_remedy(grid_of):
    with pytest.raises(HandgradError, match="save the file as UTF-8"):
        grid_of("network: 7", encoding="utf-16")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("bacth: 1", r"line 2: unknown key 'bacth' \(did you mean 'batch'"),
        ("n: 1\nn: 2", "line 3: n is given twice"),
        ("backend:\n- cpp\n- tritn", "line 4: unknown back end 'tritn' .did you mean 'triton'"),
        ("batch: 1e-3", "whole number, not '1e-3'"),
        ("batch: 1:30", "must be a number"),
        ("batch: 1.000", "thousands"),
        ("batch: 1,024", "has a comma"),
        ("batch: [1,024]", "has a comma"),
        ("batch: 1e99", "at most"),
        ("batch:", "batch has no value"),
        ("batch: []", "batch has no value"),
        ("batch: [[1]]", "single value"),
        ("batch:256\nn: 4", "line 2: this is not YAML: .*could not find expected ':'"),
        ("```", "line 2: it marks a block of code in Markdown"),
        ("exclude:\n\t- n: 1024\n\t\tbatch: 256", "line 4: it is indented with a tab"),
        ("batch: &a [*a]", "recursive"),
        ("batch: [1", "line 2: this is not YAML"),
        ("batch: " + "[" * 2000, "nested too deeply"),
        ("batch: \x01", "line 2: it holds a control character"),
        ("---\nn: 4", "single document"),
        ("n: {from: 8}", "`to` of n is missing"),
        ("n: {from: 8, to: 4}", "must rise"),
        ("n: {from: 8, to: 9, times: 1}", "`times` of n must be above 1"),
        ("n: {from: 8, to: 9, time: 2}", "did you mean 'times'"),
        ("n: {from: 8, to: 1e9, times: 1.0001}", "at most 1,000 steps"),
        ("n: &r {from: 1e3, to: 1e9, times: 1.02}\nbatch: *r", "cells .* and the limit is 100,000"),
        ("exclude: [{backnd: cpp}]", "did you mean 'backend'"),
        ("exclude:\n- n: 8\n- n: [8, x]", "line 4: n must be a number"),
        ("exclude: [cpp]", "line 2: expected `key: value`"),
        ("batch: 1e999999999", "at most 2147483647"),
        ("batch: nan", "must be a number"),
        ("exclude: {m: 8}", "line 2: .*no network of the grid takes its m from an axis"),
        ("exclude: [{}]", "exclude everything"),
        ("exclude: {network: 7}", "leave no cell"),
        ("backend: cpp\nprecision: bf16", "no cell: cpp does not run in bf16"),
        ("format_version: 2", "format_version must be '1', not '2'"),
        ("#" * 2**17, "larger than 128 KiB"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_is_named(grid_of, text, cause):
    with pytest.raises(HandgradError, match=cause):
        grid_of(f"network: 7\n{text}").cells(False, 2)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["n=64"], "names no network"),
        (["netwrk=7"], "did you mean 'network'"),
        (["7"], "key=value"),
        (["n=1", "n=2"], "overridden twice"),
        (["n=x"], "the override of n: n must be a number"),
        (["n=[1],[2]"], "the override of n"),
        (["n=1],[2"], "the override of n"),
    ],
)
def test_a_faulty_override_is_named(grid_of, overrides, cause):
    with pytest.raises(HandgradError, match=cause):
        grid_of("batch: 1", *overrides)


@pytest.mark.parametrize(
    ("text", "line", "cause"),
    [
        ("precision:\xa0fp32\nbackend: numpy", 2, r"U\+00A0 .no-break space.*type a plain space"),
        ("# a\xa0comment\nn: 64\xa0\nbatch:\xa01", 4, "no-break space"),
        ("n:\n\xa0\xa0- 64\n\xa0\xa0- 128\nbatch: 1", 3, "no-break space"),
        ("batch: 4\u202f096", 2, "narrow no-break space"),
        ("\u200bbatch: 1", 2, "zero width space.*delete it"),
        ("backend: \u201ccpp\u201d", 2, 'left double quotation mark.*type " instead'),
        ("n:\n\u2013 64\nbatch: 1", 3, "en dash.*type - instead"),
        ("batch\uff1a 1\nn: 4", 2, "fullwidth colon.*type : instead"),
        ("backend: \uff43pp", 2, "type c instead"),
        ("n: 64\xa0\nbacth: 1", 3, "unknown key 'bacth'"),  # this one does no harm
    ],
)
def test_a_character_that_only_looks_right_is_named_with_its_line(grid_of, text, line, cause):
    with pytest.raises(HandgradError, match=f"line {line}: .*{cause}"):
        grid_of(f"network: 7\n{text}")


GRID = "network: [7, 8, 784-10]\nn: [64, 128]\nbackend: [cpp, triton]\nexclude:\n- {n: 64, network: 8}\n"


@pytest.mark.parametrize(
    ("exclusion", "line", "cause"),
    [
        ("network: 7\n  n: 100", 7, "no cell has n 100; the grid has 64, 128"),
        ("backend: [torch, jax]", 6, "no cell has backend torch or jax; the grid has cpp, triton"),
        ("batch: 64", 6, "no cell has batch 64; the grid has 256"),
        ("{network: 7, m: 32}", 6, "no cell has network 7 together with m 32"),
        ("{n: 64, network: 784-10}", 6, "no cell has .*network 784-10"),
        ("{backend: cpp, device: gpu}", 6, "no cell has backend cpp together with device gpu"),
        ("precision: bf16", 6, "no cell has precision bf16; the grid has fp32"),
    ],
)
def test_an_exclusion_that_matches_nothing_is_refused_with_its_line(grid_of, exclusion, line, cause):
    with pytest.raises(HandgradError, match=f"line {line}: this exclusion matches nothing, since {cause}"):
        grid_of(f"{GRID}- {exclusion}")


def test_an_exclusion_may_be_for_another_machine_or_for_cells_that_an_override_drops(grid_of):
    assert len(grid_of(f"{GRID}- device: gpu\n- threads: 512\n- {{m: 32, n: [128, 5]}}").cells(False, 2)[0]) == 3
    assert {cell.n for cell in grid_of(GRID, "n=32", "network=7").cells(False, 2)[0]} == {32}
    assert {cell.batch for cell in grid_of(f"{GRID}- batch: 4", "batch=2,4").cells(False, 2)[0]} == {2}
    with pytest.raises(HandgradError, match="the override of exclude: this exclusion matches nothing"):
        grid_of(GRID, "n=32", "exclude={n: 64}")


def test_an_exclusion_of_n_spares_a_perceptron_and_all_names_no_back_end(grid_of):
    grid = grid_of("network: [7, 784-10]\nn: 784\nbackend: all\nexclude: {n: 784}")
    assert {cell.network for cell in grid.cells(False, 1)[0]} == {"784-10"}
    assert not grid.names_backends and grid_of("network: 7\nbackend: cpp").names_backends


def test_the_sample_of_format_1():
    cells, left_out = read_grid(TESTS / "samples/format-1/sweep.yaml").cells(has_gpu=True, cores=2)
    sizes = [("7", 64, None), ("7", 100, None), ("8", 64, 8), ("8", 64, 16), ("20-5-3", 20, None)]
    expected = [Cell(*size, batch, "cpp", "cpu", "fp32", 2) for size in sizes for batch in (1, 4)]
    expected += [Cell(*size, 4, "wmma", "gpu", "fp16", 2) for size in sizes[2:]]
    assert cells == expected
    assert [reason[:19] for reason in left_out] == ["64 threads need as ", "variant 8 (n = 100,", "variant 8 (n = 100,"]


def test_a_dry_run_lists_the_cells_and_writes_nothing(tmp_path):
    (tmp_path / "a.yaml").write_text("network: 7\nbackend: numpy")
    done = cli_in_process("sweep", "a.yaml", "n=32,64", "--dry-run", "--json", cwd=tmp_path)
    assert [cell["n"] for cell in json.loads(done.stdout)["cells"]] == [32, 64]
    done = cli_in_process("sweep", "a.yaml", "n=0", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (2, "handgrad: the override of n: n must be at least 1, not 0\n")
    assert [path.name for path in tmp_path.iterdir()] == ["a.yaml"]
