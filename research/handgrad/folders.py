"""Writes a job's files into the user's folder, and loses nothing that was there."""

import itertools
import tempfile
from collections.abc import Mapping
from pathlib import Path

from handgrad.errors import HandgradError


def require_writable(folder: Path) -> None:
    """Asked before the minutes of timing, and not after them."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if folder.is_file() else error.strerror
        raise HandgradError(f"cannot write into {folder}: {cause}") from None


def write_files(files: Mapping[str, bytes], folder: Path) -> Path | None:
    """Files that it would replace are moved to a subfolder first. Returns that subfolder, if there is one."""
    earlier = None
    if existing := [name for name in files if (folder / name).exists()]:
        earlier = next(path for k in itertools.count(1) if not (path := folder / f"earlier-{k}").exists())
        earlier.mkdir()
        for name in existing:
            (folder / name).rename(earlier / name)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return earlier
