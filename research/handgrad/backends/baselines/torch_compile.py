"""`torch-compile`: the plain loss under `torch.compile`, and on a GPU replayed from a CUDA graph."""

import functools
import os
import shlex
import sysconfig
import tempfile
import types
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import torch._inductor.config
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor import cpp_builder, exc

from handgrad.backends.base import Inputs, Phases, Result
from handgrad.backends.baselines.torch import LossFunction, TorchBackend, autograd_step, capture
from handgrad.errors import BackendUnavailableError
from handgrad.model import Network, Precision
from handgrad_native import cxx
from handgrad_native.cache import BuildError, first_error

_REMEDY = "install g++ 10 or later and Python's headers (on Debian and Ubuntu: apt install g++ python3-dev)"


class CompiledTorchBackend(TorchBackend):
    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        try:
            cxx.find_compiler()
        except BuildError as error:
            raise BackendUnavailableError(f"torch.compile needs a compiler, and {error}") from None
        allow_spaces_in_paths()
        self.replays_graphs = device == "gpu"
        self._compiled = functools.lru_cache(16)(self._compile)
        self._captured: dict[int, tuple[list[Any], Callable[[], Any]]] = {}

    @contextmanager
    def settings(self) -> Iterator[None]:
        """A missing header or compiler shows only in the first build, so it is caught here."""
        try:
            with super().settings():
                yield
        except BackendCompilerFailed as error:
            cause = error.inner_exception
            if not isinstance(cause, exc.CppCompileError | exc.InvalidCxxCompiler):
                raise
            words = first_error(getattr(cause, "output", str(cause)))
            raise BackendUnavailableError(f"torch.compile cannot build its C++ ({words}); {_REMEDY}") from error

    def _compile(self, batch: int, split: bool) -> LossFunction:
        """PyTorch keeps compiled code on a function's code object, and gives up after eight. So each gets its own."""
        loss: Any = self.loss_function(batch)
        own = types.FunctionType(loss.__code__.replace(), loss.__globals__, closure=loss.__closure__)
        return torch.compile(own, fullgraph=True, dynamic=False)

    def step(self, inputs: Inputs, seed: int) -> Result:
        batch = inputs.x.shape[0]
        with self.settings():
            arguments = self.arguments(inputs, seed)
            if self.device == "cpu":
                return self.read(*autograd_step(self._compiled(batch, False), arguments), batch)
            if batch not in self._captured:
                params, *rest = arguments
                copies = (None if tensor is None else tensor.clone() for tensor in rest)
                fixed = ({k: v.detach().clone().requires_grad_() for k, v in params.items()}, *copies)
                replay = capture(functools.partial(autograd_step, self._compiled(batch, False), fixed))
                self._captured = dict(list(self._captured.items())[-3:]) | {batch: (_tensors(fixed), replay)}
            places, replay = self._captured[batch]
            for place, tensor in zip(places, _tensors(arguments), strict=True):
                place.copy_(tensor)
            loss, grads = replay()
            return self.read(loss.detach().clone(), [grad.clone() for grad in grads], batch)

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        batch = inputs.x.shape[0]
        return self.autograd_phases(self._compiled(batch, False), self._compiled(batch, True), inputs, seed)

    @contextmanager
    def preparing_passes(self) -> Iterator[None]:
        """A backward pass that is repeated must not write over what forward saved, as the step's may.

        PyTorch's caches do not tell the two kinds apart, so they are off.
        """
        with (
            torch._functorch.config.patch(donated_buffer=False, enable_autograd_cache=False),
            torch._inductor.config.patch(fx_graph_cache=False),
        ):
            yield


def _tensors(arguments: tuple[Any, ...]) -> list[torch.Tensor]:
    params, *rest = arguments
    return [tensor.detach() for tensor in (*params.values(), *rest) if tensor is not None]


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
