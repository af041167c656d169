"""Stops a model's file where it trains, saves or deletes. It is run only to build the model, which has no values."""

import builtins
import contextlib
import functools
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from handgrad.errors import HandgradError

# These train, or write from compiled code, which raises no audit event.
_STOPPED = (
    ("torch", "autograd.backward"),
    ("torch", "save"),
    ("safetensors.torch", "save_file"),
    ("keras", "Model.fit"),
    ("keras", "Model.save"),
    ("keras", "Model.save_weights"),
)
_CACHES = {"__pycache__", ".cache"}
_TICK_SECONDS = 0.02  # by which the clock that stamps files may lag
_began: list[float] = []  # empty while no file is run. An audit hook stays for good, and so may a guarded function


def _refusal(deed: str) -> HandgradError:
    return HandgradError(f'it {deed} when it is imported; put that under if __name__ == "__main__":')


def _keep(path: Any, folder: int = -1) -> None:
    """Refuses the loss of a file that was there before. `folder` is a descriptor, or negative for none."""
    try:
        found = os.stat(path := os.fsdecode(path), dir_fd=folder if folder >= 0 else None)
    except (OSError, TypeError, ValueError):
        return
    is_earlier = stat.S_ISREG(found.st_mode) and found.st_size and found.st_ctime <= _began[0]
    if is_earlier and _CACHES.isdisjoint(Path(path).parts):
        raise _refusal(f"overwrites or deletes {path}")


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if not _began:
        return
    if event == "open" and arguments[2] & os.O_TRUNC:
        _keep(arguments[0])
    elif event == "os.rename":
        _keep(arguments[1], arguments[3])
    elif event == "os.remove":
        _keep(*arguments)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_audit)


def _guarded(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if _began:
            raise _refusal("trains or saves")
        return function(*arguments, **options)

    return call


@contextlib.contextmanager
def only_building() -> Iterator[None]:
    """A framework is guarded as soon as it has been imported, by the file or by any other."""
    waiting, plain_import = set(_STOPPED), builtins.__import__

    def guard_imported() -> None:
        for module, path in [each for each in waiting if each[0] in sys.modules]:
            with contextlib.suppress(AttributeError, KeyError):  # it is still being imported
                *owners, name = path.split(".")
                function = getattr(owner := functools.reduce(getattr, owners, sys.modules[module]), name)
                waiting.remove((module, path))
                patches.enter_context(mock.patch.object(owner, name, _guarded(function)))

    def importing(*arguments: Any, **options: Any) -> Any:
        module = plain_import(*arguments, **options)
        guard_imported()
        return module

    _listen()
    with contextlib.ExitStack() as patches:
        _began.append(time.time())
        patches.callback(_began.pop)
        time.sleep(_TICK_SECONDS)
        guard_imported()
        patches.enter_context(mock.patch("builtins.__import__", importing))
        yield
