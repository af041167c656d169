"""`torch`: PyTorch's autograd on the plain loss, eager."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch.nn import functional

from handgrad.backends import arrays
from handgrad.backends.base import AutodiffBackend, Inputs, Phases, Result
from handgrad.errors import BackendUnavailableError
from handgrad.model import Network, Precision, dropout
from handgrad.model.arrays import Array, ArrayOps, functions_of
from handgrad.system.hardware.builds import ASK_DOCTOR
from handgrad.system.hardware.gpu import require_gpu

Call = Callable[[], Any]
LossFunction = Callable[[dict[str, Any], Any, Any, Any], Any]  # of (params, x, y, keys)


class TorchOps(ArrayOps):
    """With no keys, dropout is PyTorch's own."""

    xp = torch
    functions = functions_of("torch", torch=torch)

    def __init__(self, sums: torch.dtype, device: torch.device, emulate_tf32: bool, keys: Any) -> None:
        super().__init__(keys)
        self.sums, self.device, self.emulate_tf32 = sums, device, emulate_tf32

    def linear(self, a: Array, w: Array, b: Array) -> Array:
        return torch.addmm(b, _to_tf32(a), _to_tf32(w)) if self.emulate_tf32 else torch.addmm(b, a, w)

    def matmul(self, a: Array, w: Array) -> Array:
        return _to_tf32(a) @ _to_tf32(w) if self.emulate_tf32 else a @ w

    def if_positive(self, test: Array, then: Array, otherwise: Array) -> Array:
        return torch.where(test > 0, test.new_full((), then) if isinstance(then, float) else then, otherwise)

    def row_max(self, a: Array) -> Array:
        return a.amax(1, keepdim=True)

    def join(self, *pieces_and_axis: Any) -> Array:
        return torch.cat(pieces_and_axis[:-1], pieces_and_axis[-1])

    def shift(self, a: Array, detail: Any) -> Array:
        by, (rows, _) = detail
        return functional.pad(a, (0, 0, max(by, 0), max(rows - by - a.shape[0], 0)))[max(-by, 0) :][:rows]

    def arange(self, count: int) -> Array:
        return torch.arange(count, device=self.device)

    def dropout(self, a: Array, detail: tuple[int, float]) -> Array:
        site, rate = detail
        if self.keys is None:
            return functional.dropout(a, rate)
        keep = dropout.keep(self.arange(a.shape[0]), self.arange(a.shape[1]), self.keys[site], rate, int)
        return torch.where(keep, a / (1 - rate), 0)

    def mean_squares(self, a: Array) -> Array:
        return a.square().sum(dtype=self.sums) / a.shape[0]

    def mean_sum(self, a: Array) -> Array:
        return a.sum(dtype=self.sums) / a.shape[0]

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        return functional.cross_entropy(logits.to(self.sums), labels)


def _to_tf32(a: torch.Tensor) -> torch.Tensor:
    """Rounds the values, and passes the gradient through."""
    exact = a.detach()
    return a + (((exact.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32) - exact)


@contextmanager
def _matmul_precision(level: str) -> Iterator[None]:
    """PyTorch's switch is global and has two interfaces, which must agree. The caller's setting is put back in both."""
    libraries: tuple[Any, ...] = (torch.backends.cuda, torch.backends.mkldnn)
    switches = [library.matmul for library in libraries]
    new_style, old_style = [switch.fp32_precision for switch in switches], "highest"
    with suppress(RuntimeError):  # raised if the caller has used only the new one
        old_style = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(level)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_style)
        for switch, setting in zip(switches, new_style, strict=True):
            switch.fp32_precision = setting


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """All back ends share one, since cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(torch.device("cuda:0"))


def capture(function: Callable[[], Any]) -> Callable[[], Any]:
    """Returns a function that replays `function`'s kernels from a CUDA graph, and gives the same tensors each time."""
    stream = _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(2):  # compiling and tuning cannot be captured
            function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # JAX's threads may call CUDA
        results = function()

    def replay(keep_alive: object = function) -> Any:
        graph.replay()
        return results

    return replay


class TorchBackend(AutodiffBackend):
    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        if device == "gpu" and not self.can_use_gpu():
            raise BackendUnavailableError(f"this PyTorch cannot use the GPU; {ASK_DOCTOR}")
        self._device = torch.device("cuda:0" if device == "gpu" else "cpu")
        self._level = "high" if precision.name == "tf32" and device == "gpu" else "highest"

    @staticmethod
    def can_use_gpu() -> bool:
        """PyTorch also reports a GPU that is older than all its machine code, and then the first kernel dies."""
        built_for = map(int, re.findall(r"_(\d+)", " ".join(torch.cuda.get_arch_list())))  # sm_70, compute_120
        return torch.cuda.is_available() and require_gpu().capability >= min(built_for, default=0)

    def convert(self, array: Any, dtype: str, x: Any) -> torch.Tensor:
        with torch.inference_mode(False):
            tensor = arrays.to_torch(array, self._device, dtype)
            return tensor.clone() if tensor.is_inference() else tensor

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Turns autograd on and sets the run's precision, whatever mode the caller is in."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast(self._device.type, enabled=False),
            _matmul_precision(self._level),
        ):
            yield

    def loss_function(self, batch: int) -> LossFunction:
        net, scale = self.net, self.loss_scale(batch)
        sums, device = arrays.torch_dtype(self.precision.sums), self._device
        emulate_tf32 = self.precision.name == "tf32" and self.device == "cpu"

        def scaled_loss(params: dict[str, Any], x: Any, y: Any, keys: Any) -> Any:
            loss = net.run_loss(TorchOps(sums, device, emulate_tf32, keys), params, x, y)
            return loss if scale == 1 else loss * scale

        return scaled_loss

    def arguments(self, inputs: Inputs, seed: int | None) -> tuple[dict[str, Any], Any, Any, Any]:
        ours = seed is not None and self.net.dropout_sites
        keys = torch.from_numpy(self.dropout_keys(seed).astype("int64")).to(self._device) if ours else None
        return {name: p.detach().requires_grad_() for name, p in inputs.params.items()}, inputs.x, inputs.y, keys

    def read(self, loss: Any, grads: Any, batch: int) -> Result:
        if (scale := self.loss_scale(batch)) != 1:
            loss, grads = loss / scale, [grad.float() / scale for grad in grads]
        return loss.detach(), dict(zip(self.net.shapes, grads, strict=True))

    def step(self, inputs: Inputs, seed: int) -> Result:
        batch = inputs.x.shape[0]
        # Autograd's own thread may still want the GIL when a short script ends, and the process then aborts.
        with self.settings(), torch.autograd.set_multithreading_enabled(False):
            return self.read(*autograd_step(self.loss_function(batch), self.arguments(inputs, seed)), batch)

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        loss = self.loss_function(inputs.x.shape[0])
        return self.autograd_phases(loss, loss, inputs, seed)

    def autograd_phases(self, whole: LossFunction, split: LossFunction, inputs: Inputs, seed: int | None) -> Phases:
        arguments, loss = self.arguments(inputs, seed), torch.empty(())

        def forward() -> torch.Tensor:
            nonlocal loss
            loss = split(*arguments)
            return loss

        def backward() -> Any:
            return torch.autograd.grad(loss, list(arguments[0].values()), retain_graph=True)

        read = functools.partial(self.read, batch=inputs.x.shape[0])
        return self.phases_of(functools.partial(autograd_step, whole, arguments), forward, backward, read)

    def phases_of(self, plain_step: Call, forward: Call, backward: Call, read: Callable[[Any, Any], Result]) -> Phases:
        """Warms or captures each of them when it is first called."""
        prepare = capture if self.replays_graphs else _warmed

        @functools.cache
        def passes() -> tuple[Callable[[], Any], Callable[[], Any]]:
            with self.preparing_passes():
                return prepare(forward), prepare(backward)

        step = functools.cache(lambda: capture(plain_step))
        return Phases(
            step=(lambda: step()()) if self.replays_graphs else plain_step,
            forward=lambda: passes()[0](),
            backward=lambda: passes()[1](),
            wait=self.wait,
            read=read,
            settings=self.settings,
            graph_replay=self.replays_graphs,
        )

    def preparing_passes(self) -> AbstractContextManager[None]:
        return nullcontext()

    def wait(self, _: Any) -> None:
        if self.device == "gpu":
            torch.cuda.synchronize(self._device)


def _warmed(function: Callable[[], Any]) -> Callable[[], Any]:
    function()
    return function


def autograd_step(loss_function: LossFunction, arguments: tuple[Any, ...]) -> tuple[Any, Any]:
    loss = loss_function(*arguments)
    return loss, torch.autograd.grad(loss, list(arguments[0].values()))
