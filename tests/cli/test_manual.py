"""The manual's links, commands and headline figures."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import optax
import pytest
import torch
import typer

import handgrad
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.sweep.config import read_grid
from handgrad.cli.app import app
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.suite_summary import lines
from handgrad.system.storage import read_records
from project import ROOT
from support import python

MANUAL = sorted(ROOT.glob("docs/*.md"))
RESULTS = sorted([*ROOT.glob("experiments/*.md"), *ROOT.glob("experiments/*/README.md")])
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL, *RESULTS]
# The manual's `check` and `report` run at one small size, and so compile each back end once for both. Its
# `stress` is brief.
AT_A_SMALL_SIZE = """
handgrad() {
    case $1 in
        check | report) command handgrad "$@" --n 64 --batch 32 ;;
        stress) command handgrad "$@" --seconds 2 ;;
        *) command handgrad "$@" ;;
    esac
}
"""


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", text_of(page), re.DOTALL)


def anchors(page):
    return {
        re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", text_of(page))
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


@pytest.mark.parametrize(("index", "pages"), [(ROOT / "README.md", MANUAL), (ROOT / "experiments/README.md", RESULTS)])
def test_each_index_names_all_its_pages(index, pages):
    assert [page for page in pages if f"({page.relative_to(index.parent)})" not in text_of(index)] in ([], [index])


def test_the_files_that_the_pages_name_exist():
    folders = "research|kernels|native_cpp|experiments|examples|tests"
    named = {path for page in PAGES for path in re.findall(rf"(?<![\w/])(?:{folders})/[\w./-]*\w", text_of(page))}
    in_package = set(re.findall(r"`(\w+/[\w./]*)`", text_of("docs/architecture.md")))
    named |= {path if re.match(folders, path) else f"research/handgrad/{path}" for path in in_package}
    assert in_package and [path for path in named if not (ROOT / path).exists()] == []


def test_every_command_on_a_page_is_a_valid_call():
    """Most need data, a GPU or minutes, so they are only parsed. The tests below run some."""
    commands = typer.main.get_command(app).commands
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    calls = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("handgrad ")]
    for name, *arguments in calls:
        commands[name].make_context(name, arguments)
    assert {name for name, *_ in calls} == commands.keys() - {"list"}


def test_the_sweeps_file_is_valid(tmp_path):
    (tmp_path / "widths.yaml").write_text(blocks("docs/benchmarks.md", "yaml")[0])
    cells, _ = read_grid(tmp_path / "widths.yaml").cells(True, 1)
    assert {cell.network for cell in cells} == {"7", "13", "784-256-10"}


def test_the_headline_ratios_are_those_of_the_records():
    files = ("suite-h100/suite", "layers/suite", "suite-cpu/suite", "suite-cpu/train")
    found = [line for file in files for line in lines(read_records(ROOT / f"experiments/{file}.jsonl", SuiteRecord))]
    measured = {(line.way, line.backend, line.cases): line.speed_up for line in found}
    rows = [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in text_of("README.md").splitlines()]
    rows = [row for row in rows if row and re.fullmatch(r"\d\.\d\d", row[-1])]
    quoted = {("train", backend, f"{net}, batch {batch}"): ratio for net, batch, backend, ratio in rows[:4]}
    for (_, backend, *ratios), way in zip(rows[4:-2], ("graph", "graph", "call-fp32", "scan", "call"), strict=True):
        quoted |= {(way, backend, shape): each for shape, each in zip(("small", "tall", "wide"), ratios, strict=True)}
    for (_, backend, _, ratio), way in zip(rows[-2:], ("module-graph", "layer-fn"), strict=True):
        quoted[way, backend, "standard"] = ratio
    assert quoted == {key: f"{measured[key].value:.2f}" for key in quoted if not measured[key].is_swallowed}


def test_the_readmes_python_runs():
    done = python("-c", blocks("README.md", "python")[0] + "assert loss > 0 and grads.keys() == params.keys()")
    assert done.returncode == 0, done.stderr


def test_the_pytorch_loop_learns():
    net = handgrad.network(7, n=32)
    x, y = map(torch.tensor, net.sample())
    names = {"handgrad": handgrad, "torch": torch, "net": net, "batches": [(x, y)] * 5}
    exec(blocks("docs/python.md", "python")[1], names)
    assert names["loss"] < names["step"](net.init(), x, y)[0]


@pytest.mark.gpu
def test_the_loop_in_a_cuda_graph_learns():
    net = handgrad.mlp([32, 64, 4], dropout=0.1)
    params, x, y = jax.tree.map(lambda array: torch.from_numpy(array).cuda(), (net.init(), *net.sample()))
    names = {"handgrad": handgrad, "torch": torch, "net": net, "params": params, "x": x.clone(), "y": y.clone()}
    exec(blocks("docs/python.md", "python")[2], names := names | {"batches": [(x, y)] * 200})
    assert names["loss"] < 0.7 * names["step"](net.init(), x, y)[0]
    assert names["seed"] == 201


def test_the_jitted_update_learns():
    net = handgrad.network(7, n=32)
    names = {"handgrad": handgrad, "jax": jax, "optax": optax, "net": net}
    exec(blocks("docs/python.md", "python")[3].replace('"triton"', '"jax"'), names)
    params, losses = net.init(), []
    state = names["optimizer"].init(params)
    for seed in range(5):
        params, state, loss = names["update"](params, state, *net.sample(), seed)
        losses.append(loss)
    assert losses[-1] < losses[0]


def run_in_a_shell(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = ["bash", "-exc", AT_A_SMALL_SIZE + script]
    done = subprocess.run(command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]


@pytest.mark.exhaustive
def test_the_readmes_commands_run(tmp_path):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "data.csv").write_text("a,b,kind\n" + "".join(f"{k % 7},{k % 3},c{k % 3}\n" for k in range(90)))
    run_in_a_shell(blocks("README.md", "sh")[1] + "cp -r here there; handgrad compare here there", tmp_path)
    assert len((tmp_path / "kinds.csv").read_text().splitlines()) == 91


@pytest.mark.exhaustive
def test_the_assignments_commands_run(tmp_path):
    run_in_a_shell("".join(f"(\n{block})\n" for block in blocks("docs/assignment.md", "sh")), tmp_path)
    findings = read_records(tmp_path / "report-13/findings.jsonl", ParadoxFinding)
    assert "untested" not in {finding.verdict for finding in findings}
    (verdict,) = (finding.verdict for finding in findings if finding.paradox == "first-call")
    mark = "-" if verdict == "noisy" else "##"  # what other tests disturbed is only listed
    assert f"{mark} Первый вызов намного дольше" in (tmp_path / "report-13/report.md").read_text(encoding="utf-8")
