"""Builds native code on first use, into a cache that any number of processes may share."""

import atexit
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from handgrad_native.processes import end_process

SOURCES = Path(__file__).parent / "src"
TOOL_SECONDS = 1800  # for one run of a compiler


class BuildError(Exception):
    """A compiler is missing or has failed. The message says which, and what to do."""


@functools.cache
def _private_folder() -> Path:
    folder = tempfile.mkdtemp(prefix="handgrad-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def is_writable(folder: Path) -> bool:
    """Makes the folder if it is missing."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(folder, os.W_OK)


def cache_folder() -> Path:
    """$HANDGRAD_CACHE, or `handgrad` in the user's cache folder. If that cannot be written, one for this process."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "handgrad"
    try:
        folder = Path(os.environ.get("HANDGRAD_CACHE") or default).expanduser().absolute()
    except RuntimeError:  # a user without a home, as in many containers
        return _private_folder()
    return folder if is_writable(folder) else _private_folder()


def first_error(output: str) -> str:
    """The line of a compiler's output that says most."""
    lines = output.strip().splitlines() or [""]
    return next((line for line in lines if "error" in line or "fatal" in line), lines[-1]).strip()


def run_tool(command: Sequence[str | Path]) -> str:
    """The standard output of a compiler."""
    name, pipe = Path(command[0]).name, subprocess.PIPE
    try:
        tool = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, errors="replace")
    except OSError as error:
        raise BuildError(f"{command[0]} cannot be run: {error.strerror}") from error
    try:
        output, errors = tool.communicate(timeout=TOOL_SECONDS)
    except subprocess.TimeoutExpired:
        raise BuildError(f"{name} has not finished in {TOOL_SECONDS:g} s, so it was stopped") from None
    finally:
        end_process(tool)
        for stream in filter(None, (tool.stdout, tool.stderr)):
            stream.close()
    if tool.returncode:
        raise BuildError(f"{name} failed with status {tool.returncode}: {first_error(errors)}")
    return output


def build(command: Sequence[str], identity: str, source: str, suffixes: tuple[str, str]) -> Path:
    """Compiles `source`, which may include any of our sources, and returns the output file.

    The file is named after all that decides its bytes: the command, `identity` (the compiler's version and target),
    the source, and everything under src/. It appears by a rename, so it is whole or absent.
    """
    from filelock import FileLock, Timeout  # not at the top, since the set-up script imports this module

    digest = hashlib.sha256("\0".join([*command, identity, source]).encode())
    for path in sorted(SOURCES.rglob("*.*")):
        digest.update(path.read_bytes())
    stem = cache_folder() / digest.hexdigest()[:32]
    source_file, output = stem.with_suffix(suffixes[0]), stem.with_suffix(suffixes[1])
    if not output.exists():
        try:
            lock = FileLock(stem.with_suffix(".lock")).acquire(timeout=2 * TOOL_SECONDS)
        except Timeout as error:
            raise BuildError(f"another process has held {error.lock_file} for too long; end that process") from None
        with lock:
            if not output.exists():
                source_file.write_text(source, encoding="utf-8")
                unfinished = stem.with_suffix(f".{os.getpid()}{suffixes[1]}")
                try:
                    run_tool([*command, "-I", SOURCES, source_file, "-o", unfinished])
                    unfinished.replace(output)
                finally:
                    unfinished.unlink(missing_ok=True)
    return output
