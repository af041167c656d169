"""Stored records. The samples are files that a release wrote: add one for each new format, and never edit one."""

import dataclasses
import json

import pytest

import handgrad
from handgrad.bench.check.run import CheckRecord
from handgrad.bench.suite.record import SuiteRecord
from handgrad.bench.sweep.record import SweepRecord
from handgrad.bench.timing.record import TimingRecord
from handgrad.report.paradoxes.finding import ParadoxFinding
from handgrad.system.storage import as_json, as_lines, read_records
from project import TESTS

SAMPLES = TESTS / "samples"


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("results.jsonl", TimingRecord),
        ("checks.jsonl", CheckRecord),
        ("suite.jsonl", SuiteRecord),
        ("sweep/results.jsonl", SweepRecord),
        ("findings.jsonl", ParadoxFinding),
    ],
)
def test_format_1_opens_whole(name, kind):
    stored = [json.loads(line) for line in (SAMPLES / "format-1" / name).read_text().splitlines()]
    assert stored
    for record, fields in zip(read_records(SAMPLES / "format-1" / name, kind), stored, strict=True):
        assert {key: as_json(record)[key] for key in fields} == fields


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"format_version": 99}', "format version is 99"),
        ('{"format_version": 1, "netw', ""),
        ("[1]", ""),
        ('{"format_version": 1}', "network is missing"),
        ('{"format_version": 1, "step_ms": [1e999]}', "not a finite number"),
        ('{"format_version": 1, "n": "many"}', "n must be a whole number, not 'many'"),
        ('{"format_version": 1, "step_ms": [NaN]}', "NaN, which is not a finite number"),
        ('{"format_version": 1, "nn": 1}', "unknown field 'nn'"),
    ],
)
def test_a_line_that_cannot_be_read_is_named(line, cause, tmp_path):
    good = (SAMPLES / "format-1/results.jsonl").read_text().splitlines()[0]
    (tmp_path / "results.jsonl").write_text(f"{good}\n{line}\n")
    with pytest.raises(handgrad.HandgradError, match=f"line 2, cannot be read: .*{cause}"):
        read_records(tmp_path / "results.jsonl", TimingRecord)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_any_text_survives_with_or_without_a_byte_order_mark(encoding, tmp_path):
    record = read_records(SAMPLES / "format-1/results.jsonl", TimingRecord)[0]
    record = dataclasses.replace(record, reason="кот\u2028\x85\n")
    (tmp_path / "results.jsonl").write_text(as_lines([record] * 2), encoding, newline="\r\n")
    assert read_records(tmp_path / "results.jsonl", TimingRecord) == [record] * 2


def test_another_encoding_is_refused_with_the_remedy(tmp_path):
    (tmp_path / "results.jsonl").write_text((SAMPLES / "format-1/results.jsonl").read_text(), "utf-16")
    with pytest.raises(handgrad.HandgradError, match=r"line 1, cannot be read: .*save the file as UTF-8"):
        read_records(tmp_path / "results.jsonl", TimingRecord)
