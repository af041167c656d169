"""Every file that a command writes is whole or absent, and never goes over another's."""

import contextlib
import errno
import os
import resource

import pytest

from handgrad import HandgradError
from handgrad.system.folders import alone_in, append_whole, creating, write_files
from handgrad.training import prediction
from project import TESTS
from support import cli_in_process

SAMPLES = TESTS / "samples/format-1"


@contextlib.contextmanager
def files_end_at(size):
    """The system then refuses a write as it does on a full disk: part of it goes through."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def contents(folder):
    """Of the files, and None for each folder. A lock is no result."""
    paths = (path for path in folder.rglob("*") if path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None for path in paths}


@pytest.fixture(params=["hard links", "no hard links"])
def any_file_system(request, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, os.strerror(errno.EPERM))

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", refuse)


@pytest.mark.parametrize(
    ("command", "room"),
    [
        (["export", 7, "--out", "."], 20_000),  # nn.py fits
        (["compare", SAMPLES / "stress", "--out", "."], 5000),
        (["memory", "8-2", "--plot", "memory.png"], 5000),
    ],
    ids=["export", "compare", "memory"],
)
def test_a_full_disk_or_another_job_leaves_the_folder_as_it_was(command, room, tmp_path):
    assert cli_in_process(*command, cwd=tmp_path).returncode == 0
    before = contents(tmp_path)
    with files_end_at(room):
        done = cli_in_process(*command, cwd=tmp_path)
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1) and any(name in done.stderr for name in before)
    with alone_in(tmp_path, "sweep"):
        done = cli_in_process(*command, cwd=tmp_path)
    assert done.returncode == 2 and "another sweep is writing" in done.stderr
    assert contents(tmp_path) == before


def test_predictions_are_whole_or_absent_and_spare_a_file_that_appears(any_file_system, tmp_path, monkeypatch):
    def beaten(*arguments, real=prediction.as_csv):
        (tmp_path / "p.csv").write_text("another's")
        return real(*arguments)

    def without_room(*arguments, real=prediction.as_csv):
        lines = list(real(*arguments))
        stack.enter_context(files_end_at(50))
        return lines

    command = "predict", SAMPLES / "run", SAMPLES / "plants.csv", "--out", "p.csv"
    monkeypatch.setattr(prediction, "as_csv", without_room)
    with contextlib.ExitStack() as stack:
        done = cli_in_process(*command, cwd=tmp_path)
    assert (done.returncode, contents(tmp_path)) == (1, {}) and "p.csv" in done.stderr
    monkeypatch.setattr(prediction, "as_csv", beaten)
    done = cli_in_process(*command, cwd=tmp_path)
    assert (done.returncode, contents(tmp_path)) == (2, {"p.csv": b"another's"}) and "p.csv meanwhile" in done.stderr


def test_two_writers_of_one_name_do_not_mix(any_file_system, tmp_path):
    with pytest.raises(HandgradError, match="meanwhile"), creating(tmp_path / "a") as slower:
        slower.write_text("slower")
        with creating(tmp_path / "a") as faster:
            faster.write_text("faster")
    assert contents(tmp_path) == {"a": b"faster"}


def test_a_link_is_moved_aside_and_not_written_through(tmp_path):
    (tmp_path / "a").symlink_to(tmp_path / "absent")
    assert (write_files({"a": b"new"}, tmp_path) / "a").is_symlink() and not (tmp_path / "absent").exists()


def test_a_log_on_a_full_disk_ends_with_a_whole_line(tmp_path):
    append_whole(tmp_path / "log", b"first\n")
    with pytest.raises(OSError, match="log"), files_end_at(9):
        append_whole(tmp_path / "log", b"second\n")
    append_whole(tmp_path / "log", b"third\n")
    assert (tmp_path / "log").read_bytes() == b"first\nthird\n"
