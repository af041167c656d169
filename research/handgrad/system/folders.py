"""Writes a job's files into the user's folder. Each file is whole or absent, and nothing that was there is lost.

A file is written in a hidden folder beside its place, and gets its name only once all of it is on the disk.
"""

import errno
import itertools
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from handgrad.errors import HandgradError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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
    if not (existing := [name for name in names if os.path.lexists(folder / name)]):
        return None
    for number in itertools.count(1):
        with suppress(FileExistsError):
            (earlier := folder / f"earlier-{number}").mkdir()
            break
    for name in existing:
        (folder / name).rename(earlier / name)
    return earlier


def write_files(files: Mapping[str, bytes], folder: Path) -> Path | None:
    """Writes all of the files, or none. Those that it would replace move to a subfolder, which it returns.

    The caller should be `alone_in` the folder, or it could move the files of a job that is still running.
    """
    with _staging(folder) as staging:
        for name, content in files.items():
            with _named_in_errors(folder / name):
                (staging / name).write_bytes(content)
                _flush(staging / name, os.O_RDWR)
        earlier = set_aside(files, folder)
        for name in files:
            _publish(staging / name, folder / name)
    return earlier


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then appears at `path`, unless another file has taken that name."""
    with _staging(path.parent) as staging, _named_in_errors(path):
        yield (unfinished := staging / path.name)
        _flush(unfinished, os.O_RDWR)
        _publish(unfinished, path)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then replaces `path`. It is for a job's own files, in a folder that it holds."""
    with _staging(path.parent, path.name) as staging, _named_in_errors(path):
        (unfinished := staging / path.name).touch()
        usual_mode = unfinished.stat().st_mode
        yield unfinished
        with suppress(OSError):  # not every file system has modes
            unfinished.chmod(usual_mode)
        _flush(unfinished, os.O_RDWR)
        unfinished.replace(path)


def replace_file(path: Path, content: bytes) -> None:
    with replacing(path) as unfinished:
        unfinished.write_bytes(content)


def append_whole(path: Path, content: bytes, flush: bool = True) -> None:
    """Adds all of `content` to a job's own log, or none of it. With `flush`, it then outlasts a power cut."""
    with _named_in_errors(path), path.open("ab", buffering=0) as file:
        size, left = file.tell(), memoryview(content)
        try:
            while left:
                left = left[file.write(left) :]
        except BaseException:
            file.truncate(size)
            raise
        if flush:
            os.fsync(file.fileno())


@contextmanager
def _staging(folder: Path, name: str | None = None) -> Iterator[Path]:
    """It is a folder, since a writer may make temporary files of its own. Without a `name`, no other job shares it."""
    staging = folder / f".{name or secrets.token_hex(8)}.unfinished"
    with _named_in_errors(folder):
        staging.mkdir(exist_ok=True)
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    with suppress(OSError):  # Windows and some network file systems cannot flush a folder
        _flush(folder, os.O_RDONLY)


def _publish(unfinished: Path, path: Path) -> None:
    """A rename would replace a file that has appeared meanwhile. A hard link refuses to."""
    try:
        try:
            os.link(unfinished, path)
        except OSError:  # FAT and many network drives have no hard links, so there an empty file claims the name
            path.touch(exist_ok=False)
            unfinished.replace(path)
    except FileExistsError:
        raise HandgradError(
            f"another program has made {path} meanwhile, and it is kept; choose another --out"
        ) from None


@contextmanager
def _named_in_errors(path: Path) -> Iterator[None]:
    """The system's error for a full disk names no file, or only the hidden one."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from None


def _flush(path: Path, mode: int) -> None:
    descriptor = os.open(path, mode)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
