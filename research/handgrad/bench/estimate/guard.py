"""Stops a PyTorch model's file that trains or saves. It would replace a checkpoint with weights that have no values."""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from handgrad.errors import HandgradError

_WRITERS = ("torch.autograd.backward", "torch.save", "safetensors.torch.save_file", "builtins.open")


def _overwrites(file: Any, mode: str = "r", *_: Any, **__: Any) -> bool:
    """Takes the arguments of `open`, through which pickle, joblib and NumPy save."""
    return {"w", "b"} <= {*mode} and not isinstance(file, int) and os.path.isfile(file) and os.path.getsize(file) > 0


@contextlib.contextmanager
def only_building() -> Iterator[None]:
    is_active = True  # a library that the file imports may keep a guarded function

    def guarded(function: Callable[..., Any], is_open: bool) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            if is_active and (not is_open or _overwrites(*arguments, **options)):
                remedy = 'put that under if __name__ == "__main__":'
                raise HandgradError(f"it trains or saves when it is imported; {remedy}")
            return function(*arguments, **options)

        return call

    with contextlib.ExitStack() as patches:
        for name in _WRITERS:
            patches.enter_context(mock.patch(name, guarded(pkgutil.resolve_name(name), name == "builtins.open")))
        try:
            yield
        finally:
            is_active = False
