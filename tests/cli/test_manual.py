"""The manual's links, commands and headline figures."""

import os
import re
import shutil
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from handgrad.bench.suite.run import SuiteRecord
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.report.suite_summary import matches
from handgrad.system.storage import read_records
from project import ROOT
from support import python

PAGES = [ROOT / "README.md", ROOT / "experiments/README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The manual's `check` and `report` run at one small size, and so compile each back end once for both.
AT_A_SMALL_SIZE = """
handgrad() {
    case $1 in
        check | report) command handgrad "$@" --n 64 --batch 32 ;;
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


@pytest.mark.parametrize("page", PAGES, ids=lambda page: f"{page.parent.name}/{page.name}")
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for link in re.findall(r"\]\(([^)]+)\)", prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_names_every_page():
    assert [page.name for page in PAGES[2:] if f"(docs/{page.name})" not in text_of("README.md")] == []


def test_the_headline_ratios_are_those_of_the_records():
    rows = [line.split("|")[1:-1] for line in re.findall(r"(?m)^\| `.*", text_of("README.md"))]
    for row, folder in zip(rows, ("suite-h100", "suite-h100", "suite-cpu", "suite-cpu-16"), strict=True):
        found = matches(read_records(ROOT / "experiments" / folder / "suite.jsonl", SuiteRecord))
        quoted = dict(zip(("small", "tall", "wide"), map(str.strip, row[2:]), strict=True))
        assert {shape: ratio for shape, ratio in quoted.items() if ratio} == {
            shape: f"{statistics.geometric_mean(match.speed_up for match in own):.2f}"
            for (backend, shape), own in found.items()
            if backend == row[0].strip(" `")
        }


def test_the_readmes_python_runs():
    done = python("-c", blocks("README.md", "python")[0] + "assert loss > 0 and grads.keys() == params.keys()")
    assert done.returncode == 0, done.stderr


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
    assert "## Первый вызов гораздо медленнее" in (tmp_path / "report-13/report.md").read_text(encoding="utf-8")
    findings = read_records(tmp_path / "report-13/findings.jsonl", ParadoxFinding)
    assert "untested" not in {finding.verdict for finding in findings}
