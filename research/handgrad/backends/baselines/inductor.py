"""What `torch.compile`'s C++ builds need of a machine, beyond a compiler."""

import functools
import os
import shlex
import sysconfig
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import cpp_builder, exc

from handgrad.errors import BackendUnavailableError
from handgrad_native.cache import first_error

_REMEDY = "install g++ 10 or later and Python's headers (on Debian and Ubuntu: apt install g++ python3-dev)"


def requoted(command: str, folders: Sequence[str]) -> str:
    """Keeps each of the folders within one word of a shell command, whether or not it was quoted."""
    marks = {f"\0{place}\0": folder for place, folder in enumerate(sorted(folders, key=len, reverse=True))}
    for mark, folder in marks.items():
        command = command.replace(folder, mark)
    words = shlex.split(command)
    for mark, folder in marks.items():
        words = [word.replace(mark, folder) for word in words]
    return shlex.join(words)


@functools.cache
def allow_spaces_in_paths() -> None:
    """PyTorch joins a command with most paths unquoted, and splits it again. It is patched only where that fails."""
    folders = [Path(torch.__file__).parent, sysconfig.get_config_var("LIBDIR"), tempfile.gettempdir()]
    named = [os.path.abspath(folder) for folder in (*folders, os.environ.get("TORCHINDUCTOR_CACHE_DIR")) if folder]
    awkward = [folder for folder in named if set(folder) & set(" \t'\"\\")]
    if awkward and os.name == "posix":
        builder: Any = cpp_builder.CppBuilder
        unquoted = builder.get_command_line
        builder.get_command_line = lambda self: requoted(unquoted(self), awkward)


@contextmanager
def toolchain_needed() -> Iterator[None]:
    """A header or a compiler that is missing shows only in the first build."""
    try:
        yield
    except BackendCompilerFailed as error:
        cause = error.inner_exception
        if not isinstance(cause, exc.CppCompileError | exc.InvalidCxxCompiler):
            raise
        words = first_error(getattr(cause, "output", str(cause)))
        raise BackendUnavailableError(f"torch.compile cannot build its C++ ({words}); {_REMEDY}") from error
