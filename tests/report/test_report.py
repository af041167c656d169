"""The main job, end to end, and its page in a real browser."""

import dataclasses
import json
import os
import re

import pytest
from matplotlib.figure import Figure as Canvas

import handgrad
from handgrad.bench.check.run import CheckRecord
from handgrad.bench.timing.record import TimingRecord
from handgrad.report import render
from handgrad.report.assignment import conclusions, job
from handgrad.report.assignment.sections import sections
from handgrad.report.description import describe
from handgrad.report.document import Table
from handgrad.report.language import Text
from handgrad.report.paradoxes.finding import ParadoxFinding, withheld
from handgrad.report.timing_summary import missing_rows
from handgrad.system.hardware.contention import Contention
from handgrad.system.storage import read_records
from pages import HOSTILE, Page, in_browser
from project import ROOT, TESTS
from support import NAMES, build, cli

SAMPLES = TESTS / "samples" / "format-1"
TIMINGS = read_records(SAMPLES / "results.jsonl", TimingRecord)
CHECKS = read_records(SAMPLES / "checks.jsonl", CheckRecord)
NET = handgrad.network(7, n=TIMINGS[0].n)
ENGLISH = re.compile(r"\b(the|of|in|is|and|for|with|where|else|variant|batch|step|ms|loss|group|half|same)\b")


@pytest.fixture
def no_pictures(monkeypatch):
    """Drawing takes most of a report's time."""
    monkeypatch.setattr(Canvas, "savefig", lambda *_, **__: None)


def row(backend, setting):
    return next(record for record in TIMINGS if (record.backend, record.setting) == (backend, setting))


@pytest.mark.exhaustive
def test_with_no_gpu_and_no_compiler_it_finishes_with_the_rest(tmp_path):
    bare = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CXX": "no-such-compiler", "NVCC": "no-such-nvcc"}
    done = cli("report", "24-8-3", "--batch", 16, "--no-explain", "--out", tmp_path / "мой отчёт", "--json", env=bare)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["passed"] and "Checking" in done.stderr and "Timing" in done.stderr
    records = read_records(tmp_path / "мой отчёт/results.jsonl", TimingRecord)
    assert [r.backend for r in records if r.status == "ok"] == ["numpy", "torch", "jax-autodiff", "jax"]
    page = "".join(Page((tmp_path / "мой отчёт/report.html").read_text()).texts)
    assert re.search(r"cpp \(CPU fp32\), skipped: .*no-such-compiler.*install g\+\+", page)
    assert (
        re.search(r"All the GPU rows, skipped: no GPU, since .*NVIDIA GPU", page) and page.count("skipped: no GPU") == 1
    )
    for figure in re.findall(r"\]\((\S+\.png)\)", (tmp_path / "мой отчёт/report.md").read_text()):
        assert (tmp_path / "мой отчёт" / figure).read_bytes().startswith(b"\x89PNG")


@pytest.mark.exhaustive
def test_a_browser_shows_the_page_alone_and_text_stays_text(tmp_path):
    failed = dataclasses.replace(TIMINGS[0], status="failed", reason=HOSTILE)
    job.write_report(NET, CHECKS, [*TIMINGS, failed], tmp_path)
    assert "<script>" not in (tmp_path / "report.md").read_text().replace("\\<", "")
    page = in_browser(tmp_path / "report.html", tmp_path)
    widths = next(attrs["id"] for tag, attrs in page.tags if tag == "body").split(",")
    assert len(widths) == 5 and min(map(int, widths)) > 400
    assert all(attrs.get("src", "data:").startswith("data:") for _, attrs in page.tags)
    assert any(HOSTILE in text for text in page.texts) and "taken" not in page.texts
    for title in ("The network and its derivation", "Gradient check", "Ten timings", "Achieved rates"):
        assert title in page.texts


@pytest.mark.parametrize(
    ("language", "titles", "labels"),
    [
        ("en", "The five implementations|Ten timings|Paradoxes|Conclusions", "(a) low|(b) Py|(c) Py|(d) C++|(e) CUDA"),
        ("ru", "Пять реализаций|Десять замеров|Парадоксы|Выводы", "а) низко|б) Py|в) Py|г) C++|д) CUDA с тензорными"),
    ],
)
def test_it_answers_the_assignment_first(language, titles, labels, no_pictures):
    findings = read_records(SAMPLES / "findings.jsonl", ParadoxFinding)
    first, ten, *_ = found = sections(NET, CHECKS, TIMINGS, findings, language)
    assert all(section.title.startswith(title) for section, title in zip(found, titles.split("|"), strict=False))
    names = [cells[0] for part in first.parts if isinstance(part, Table) for cells in part.rows if cells[0]]
    assert all(name.startswith(label) for name, label in zip(names, labels.split("|"), strict=True))
    for table, phase in zip(ten.parts, ("forward", "backward"), strict=False):
        shown = [float(cell.replace(",", ".")) for cell in table.rows[-1][1:11]]
        assert len(table.rows) == 6 and shown == pytest.approx(row("wmma", "GPU bf16").samples(phase), rel=0.01)


def test_a_missing_gpu_is_said_once():
    reason = "{} cannot run on the GPU: no GPU: no NVIDIA driver is installed"
    rows = [
        dataclasses.replace(r, status="skipped", reason=reason.format(r.backend)) for r in TIMINGS if r.device == "gpu"
    ]
    assert missing_rows([*TIMINGS[:2], *rows], "ru") == [
        "Время на GPU не измерено: нет видеокарты NVIDIA или не установлен её драйвер."
    ]


def test_torch_compile_runs_on_the_cpu_only_if_it_is_named():
    assert [r.device for r in job.report_runners("bf16") if r.backend == "torch-compile"] == ["gpu"]
    assert [r.device for r in job.report_runners("bf16", ["torch-compile"])] == ["cpu", "gpu"]


def test_the_gradients_are_not_called_right_if_a_timed_row_was_wrong():
    wrong = dataclasses.replace(TIMINGS[0], status="failed", reason="after the step, w1 is off by 1")
    first, second = (conclusions.conclusions(CHECKS, rows, [], "en")[0] for rows in (TIMINGS, [*TIMINGS, wrong]))
    assert "gradients are right" in first and "gradients are right" not in second


def test_a_russian_noun_agrees_with_its_number():
    words = Text("", "{count:поток/потока/потоков}")
    forms = [words("ru", {"count": count}).split()[-1] for count in (1, 2, 5, 11, 14, 21, 104, 112, 2.5, 125.0)]
    assert " ".join(forms) == "поток потока потоков потоков потоков поток потока потоков потока потоков"


def test_all_russian_text_has_the_assignments_terms():
    text = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "research/handgrad/report").rglob("*.py"))
    assert not re.findall(r"(?i)пакет\w*|\bпроход(?:а|е|у|ом|ы|ов)?\b|функци\w+ потерь", text)


def test_an_earlier_report_is_kept(tmp_path, no_pictures):
    job.write_report(NET, CHECKS, TIMINGS[:2], tmp_path)
    earlier = job.write_report(NET, CHECKS, TIMINGS[:1], tmp_path)
    assert read_records(earlier / "results.jsonl", TimingRecord) == TIMINGS[:2]
    assert read_records(tmp_path / "results.jsonl", TimingRecord) == TIMINGS[:1]


def test_a_report_in_which_nothing_could_be_timed(tmp_path, no_pictures):
    job.write_report(NET, [], [dataclasses.replace(TIMINGS[0], status="timeout", reason="no answer")], tmp_path)
    assert "timeout: no answer" in (tmp_path / "report.md").read_text()


@pytest.mark.exhaustive
def test_the_russian_page_has_the_same_numbers_and_no_english(tmp_path, no_pictures):
    findings = read_records(SAMPLES / "findings.jsonl", ParadoxFinding)
    no_card = dataclasses.replace(TIMINGS[0], status="skipped", reason="torch cannot run: no GPU: no NVIDIA driver")
    busy = Contention(1, 2, programs=1, stolen=0.5, throttled=0.5, gpu=0.5)
    disturbed = dataclasses.replace(TIMINGS[0], noisy=True, disturbed_samples=10, contention=busy)
    timings, pages = [disturbed, dataclasses.replace(TIMINGS[1], noisy=True), *TIMINGS[2:], no_card], {}
    findings.append(withheld(next(finding for finding in findings if finding.cause)))
    for language in ("en", "ru"):
        job.write_report(NET, CHECKS, timings, tmp_path, language, findings)
        pages[language] = (tmp_path / "report.md").read_text()
    assert read_records(tmp_path / "findings.jsonl", ParadoxFinding) == findings and "Причина —" in pages["ru"]
    assert not ENGLISH.search(
        re.sub(r"\$.*?\$|\(\S+\.png\)|^    .*|\((forward|backward)\)", "", pages["ru"], flags=re.M)
    )
    english, russian = (
        re.findall(r"(?<=\| )\d[\d, ]*\.?\d*(?= \|)", page.rsplit("\n## ", 2)[0]) for page in pages.values()
    )
    assert len(english) > 400 and [float(n.replace(",", "")) for n in english] == [
        float(n.replace(" ", "").replace(",", ".")) for n in russian
    ]


@pytest.mark.parametrize("name", NAMES)
def test_every_network_is_described_in_russian(name):
    about = describe(build(name), "ru")
    steps = re.sub(r"\$.*?\$", "", render.markdown(about.steps))
    assert "обратный ход" in steps and not ENGLISH.search(" ".join([about.title, about.formula, about.reading, steps]))


def test_an_unlike_comparison_says_so():
    eager = row("torch", "GPU bf16")
    assert "the precisions differ (bf16 against fp32)" in conclusions.compare(eager, row("torch", "GPU fp32"))
    assert "0.50 times the arithmetic; its kernels are replayed" in conclusions.compare(row("wmma", "GPU bf16"), eager)
    assert conclusions.compare(row("jax-autodiff", "GPU bf16"), eager).endswith(")")


@pytest.mark.parametrize(
    ("fields", "english", "russian"),
    [
        (
            {"step_ms": [2.5] * 5 + [2.4] * 5},
            "2.45 times as fast as torch (6.00 ms; 95% interval 2.40–2.50)",
            "2,40–2,50",
        ),
        ({"step_ms": [12] * 10}, "2.00 times slower than", "в 2,00 раза медленнее"),
        ({"step_ms": [5, 8] * 5}, "within the noise of torch", "быстрее это или медленнее"),
        ({"step_ms": [1, 3] * 5}, "faster than torch (6.00 ms), but the noise hides by how much", "во сколько раз"),
        ({"step_ms": [1] * 10, "disturbed_samples": 10}, "not compared with torch", "невозможно"),
    ],
)
def test_a_sentence_claims_only_what_is_past_the_noise(fields, english, russian):
    eager = dataclasses.replace(row("torch", "CPU fp32"), step_ms=[6.0] * 10)
    ours = dataclasses.replace(eager, **fields)
    assert english in conclusions.compare(ours, eager) and russian in conclusions.compare(ours, eager, "ru")
