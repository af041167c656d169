"""Writes a job's files into the user's folder, and loses nothing that was there."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from handgrad.errors import HandgradError


def require_writable(folder: Path) -> None:
    """Creates the folder. Jobs call this first, so that they do not fail after minutes of work."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise HandgradError(f"cannot write into {folder}: {cause}") from None


@contextmanager
def alone_in(folder: Path, job: str) -> Iterator[None]:
    """Locks the folder against jobs of every kind. The operating system releases the lock if the process is killed."""
    from filelock import FileLock, Timeout

    require_writable(folder)
    path, holder = folder / ".handgrad.lock", ""
    try:
        lock = FileLock(path).acquire(timeout=0)
    except Timeout:
        with suppress(OSError, ValueError):
            holder = path.read_text()
        raise HandgradError(
            f"another {holder if holder.isalpha() else 'job'} is writing into {folder}; "
            "wait for it, or choose another --out"
        ) from None
    with lock:
        with suppress(OSError):  # the name is only for the message above
            path.write_text(job)
        yield


def set_aside(names: Iterable[str], folder: Path) -> Path | None:
    """Moves those of the files that exist to a new subfolder, and returns that."""
    if not (existing := [name for name in names if (folder / name).exists()]):
        return None
    earlier = next(path for k in itertools.count(1) if not (path := folder / f"earlier-{k}").exists())
    earlier.mkdir()
    for name in existing:
        (folder / name).rename(earlier / name)
    return earlier


def write_files(files: Mapping[str, bytes], folder: Path) -> Path | None:
    """Files that it would replace are moved to a subfolder first. Returns that subfolder, if there is one."""
    earlier = set_aside(files, folder)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return earlier


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then replaces `path` atomically, even in a power cut."""
    staging = path.with_name(f".{path.name}.unfinished")  # a folder, since a writer may make temporary files of its own
    staging.mkdir(exist_ok=True)
    try:
        (unfinished := staging / path.name).touch()
        usual_mode = unfinished.stat().st_mode
        yield unfinished
        with suppress(OSError):  # not every file system has modes
            unfinished.chmod(usual_mode)
        _flush(unfinished, os.O_RDWR)
        unfinished.replace(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):  # Windows and some network file systems cannot flush a folder
        _flush(path.parent, os.O_RDONLY)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as unfinished:
        unfinished.write_bytes(content)


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
