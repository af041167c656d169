"""Stops a model's file where it trains, saves or deletes. It is run only to build the model, which has no values."""

import builtins
import contextlib
import functools
import io
import os
import stat
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from handgrad.errors import HandgradError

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


def _trains(*_: Any) -> None:
    raise _refusal("trains or saves")


def _saves(*arguments: Any) -> None:
    """A buffer in memory may be written to."""
    if any(
        isinstance(each, str | os.PathLike | io.FileIO | io.BufferedWriter | io.BufferedRandom) for each in arguments
    ):
        raise _refusal("trains or saves")


def _opens_hdf5(_: Any, name: Any = None, *others: Any) -> None:
    if "w" in others:
        _keep(name)


# Compiled code raises no audit event when it writes. Each check is given the values of a call's arguments.
_CHECKS: dict[tuple[str, str], Callable[..., None]] = {
    ("torch", "autograd.backward"): _trains,
    ("torch", "save"): _saves,
    ("torch", "jit.RecursiveScriptModule.save"): _saves,
    ("torch", "jit.save"): _saves,
    ("torch", "export.save"): _saves,
    ("safetensors.torch", "save_file"): _saves,
    ("safetensors.numpy", "save_file"): _saves,
    ("keras", "Model.fit"): _trains,
    ("keras", "Model.save"): _saves,
    ("keras", "Model.save_weights"): _saves,
    ("h5py", "File.__init__"): _opens_hdf5,
}


def _guarded(function: Callable[..., Any], check: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        if _began:
            check(*arguments, *options.values())
        return function(*arguments, **options)

    return call


@contextlib.contextmanager
def only_building() -> Iterator[None]:
    """A framework is guarded as soon as it has been imported, by the file or by any other. Logs go nowhere."""
    waiting, plain_import = set(_CHECKS), builtins.__import__

    def guard_imported() -> None:
        for module, path in [each for each in waiting if each[0] in sys.modules]:
            with contextlib.suppress(AttributeError, KeyError):  # it is still being imported
                *owners, name = path.split(".")
                function = getattr(owner := functools.reduce(getattr, owners, sys.modules[module]), name)
                waiting.remove((module, path))
                patches.enter_context(mock.patch.object(owner, name, _guarded(function, _CHECKS[module, path])))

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
        patches.enter_context(mock.patch("logging.FileHandler._open", lambda _: io.StringIO()))
        patches.enter_context(mock.patch("builtins.__import__", importing))
        yield
