"""Keeps what had to be converted, so that it is converted once.

data/<source>/<state>-<options>/ appears by a rename, so it is whole or absent. One lock guards each <source>.
"""

import hashlib
import json
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from handgrad.errors import HandgradError
from handgrad.system.words import Note
from handgrad.training.data.files import naming_faults
from handgrad_native.cache import cache_folder

_VERSION = 8  # raise it when the same file and options would be converted differently
_SPARE_BYTES, _MOST_BYTES = 2**26, 2**40
_COPY = r"unfinished|[0-9a-f]{16}-[0-9a-f]{16}"
_LOCK_SECONDS = 3600  # for another job that converts the same file


class CacheEntry:
    """A folder that is being filled."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self._name, self._written = folder, name, 0

    def require(self, size: int) -> None:
        if self._written + size > _MOST_BYTES:
            raise HandgradError(f"{self._name} unpacks to more than 1 TiB, which is the limit")
        if size + _SPARE_BYTES > (free := shutil.disk_usage(self.folder).free):
            raise self.failure(f"it needs {(size + _SPARE_BYTES) / 1e6:,.1f} MB more, and {free / 1e6:,.1f} MB is free")

    def append(self, file: str, content: bytes | np.ndarray) -> None:
        flat = content if isinstance(content, bytes) else np.ascontiguousarray(content).reshape(-1).view(np.uint8).data
        self.require(len(flat))
        with (self.folder / file).open("ab") as out:
            self._written += out.write(flat)

    def failure(self, cause: str | None) -> HandgradError:
        return HandgradError(
            f"cannot convert {self._name} into {self.folder.parent.parent}: {cause}; "
            "make room, or set HANDGRAD_CACHE to a folder on another disk"
        )


def cached(
    paths: Sequence[Path], name: str, options: Any, convert: Callable[[CacheEntry], Any], note: Note
) -> tuple[Any, dict[str, np.ndarray]]:
    """What `convert` returned, through JSON, and the bytes of each file that it appended to, mapped."""
    first = paths[0].resolve()
    home = cache_folder() / "data" / _digest([str(first), len(paths) > 1])
    state = _state(paths)
    entry = CacheEntry(home / "unfinished", name)
    finished = home / f"{state}-{_digest(options)}"
    try:
        home.parent.mkdir(exist_ok=True)
        with FileLock(home.with_suffix(".lock"), timeout=_LOCK_SECONDS):
            with suppress(OSError, ValueError, KeyError):
                found = _load(finished)
                note(f"Reading {name} from its converted copy in {finished}.")
                return found
            _remove_stale(home, state)
            shutil.rmtree(finished, ignore_errors=True)
            entry.folder.mkdir(parents=True, exist_ok=True)
            (home / "source").write_bytes(os.fsencode(first))
            note(f"Converting {name} once, into {finished}.")
            try:
                facts = convert(entry)
                if _state(paths) != state:
                    raise HandgradError(f"{name} changed while it was being read; try again when it is complete")
                sizes = {file.name: file.stat().st_size for file in entry.folder.iterdir()}
                (entry.folder / "facts.json").write_text(json.dumps({"sizes": sizes, "facts": facts}))
                entry.folder.rename(finished)
            finally:
                shutil.rmtree(entry.folder, ignore_errors=True)
            return _load(finished)
    except Timeout:
        raise OSError(f"another job is still converting {name}; try again when it has finished, or end it") from None
    except OSError as error:
        raise entry.failure(error.strerror) from None


def remembered(paths: Sequence[Path], question: Any, answer: Callable[[], Any]) -> Any:
    """`answer()`, which is called again only when the size or time of a file has changed."""
    return cached(paths, str(paths[0]), question, lambda _: answer(), lambda _: None)[0] if paths else answer()


def _load(folder: Path) -> tuple[Any, dict[str, np.ndarray]]:
    saved = json.loads((folder / "facts.json").read_bytes())
    files = {file: np.memmap(folder / file, mode="r", shape=size) for file, size in saved["sizes"].items() if size}
    return saved["facts"], defaultdict(lambda: np.empty(0, np.uint8), files)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=vars).encode()).hexdigest()[:16]


def _state(paths: Sequence[Path]) -> str:
    """A file's first bytes count too, since a clock's tick can be longer than a small file takes to rewrite."""
    states: list[Any] = [_VERSION]
    for path in paths:
        with naming_faults(path), path.open("rb") as file:
            stat, head = os.fstat(file.fileno()), hashlib.sha256(file.read(2**16)).hexdigest()
        states.append([path.name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, head])
    return _digest(states)


def _remove_stale(home: Path, state: str) -> None:
    """The copies of this source in another state, and those of sources that have been deleted or moved.

    The cache may be a folder of the user's. So a folder is ours only if it is named by its source's digest.
    """
    for record in list(home.parent.glob("[0-9a-f]" * 16 + "/source")):
        with suppress(OSError):
            other, source = record.parent, os.fsdecode(record.read_bytes())
            is_ours = other.name in (_digest([source, False]), _digest([source, True]))
            if other == home or (is_ours and not os.path.exists(source)):
                for folder in other.glob("*/"):
                    if re.fullmatch(_COPY, folder.name) and not (other == home and folder.name.startswith(state)):
                        shutil.rmtree(folder, ignore_errors=True)
                record.unlink()
                other.rmdir()
