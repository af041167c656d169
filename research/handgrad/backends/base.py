"""What every back end provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from handgrad.backends import arrays
from handgrad.compiler.loss_scaling import SCALES
from handgrad.errors import DoesNotFitError
from handgrad.model import Network, Precision, dropout

Result = tuple[Any, dict[str, Any]]  # the loss, and the gradients in the shapes of the parameters
_LEAST_NORMAL = 2.0**-14  # in fp16


@dataclass(frozen=True)
class Inputs:
    """A step's arrays on the back end's device, in the run's precision, and in the shapes that users give."""

    params: dict[str, Any]
    x: Any
    y: Any
    is_queued: bool = False  # whether the caller's tensors are on a stream of the GPU, which the step must not wait for

    def with_scales(self, scales: Any) -> "Inputs":
        """Returns the inputs of one try in fp16. The first try's scales are None."""
        return replace(self, params={**self.params, SCALES: scales})

    def in_order(self) -> list[Any]:
        """Returns the arrays as the step's program takes them."""
        return [array for array in (self.x, self.y, *self.params.values()) if array is not None]


@dataclass(frozen=True)
class Phases:
    """What is timed, on fixed inputs. Each call starts its work, and returns something for `wait` and `read`.

    `backward` uses what the last `forward` saved, any number of times.
    """

    step: Callable[[], tuple[Any, Any]]
    forward: Callable[[], Any]
    backward: Callable[[], Any]
    wait: Callable[[Any], object] = lambda _: None
    read: Callable[[Any, Any], Result] = lambda loss, grads: (loss, grads)  # valid until the next call
    settings: Callable[[], AbstractContextManager[None]] = nullcontext  # must be in force around the calls
    graph_replay: bool = False


class Backend(ABC):
    """One network in one precision on one device. The constructor raises BackendUnavailableError if it cannot run."""

    by_hand = True  # whether it runs the derivation
    replays_graphs = False  # whether `phases` are replays of CUDA graphs; PyTorch's back ends can do either
    jitted_kinds: tuple[str, ...] = ()  # the libraries whose arrays can go straight into a jitted step
    direct_kind = ""  # the library whose arrays have a fast path to the kernels, if any

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        self.net, self.precision, self.device = net, precision, device

    @staticmethod
    def can_use_gpu() -> bool:
        """Whether the library behind it can use the GPU, given that there is one."""
        return True

    @abstractmethod
    def convert(self, array: Any, dtype: str, x: Any) -> Any:
        """Returns `array` on the device, as `dtype`. The batch `x` shows which library the caller works in."""

    def place(self, params: Mapping[str, Any], x: Any, y: Any) -> Inputs:
        operand = self.precision.operand
        return Inputs(
            {name: self.convert(params[name], operand, x) for name in self.net.shapes},
            self.convert(x, operand, x),
            None if y is None else self.convert(y, self.y_type, x),
            arrays.is_cuda_tensor(x),
        )

    @property
    def y_type(self) -> str:
        """The derivation knows only floats, so it takes labels as floats too."""
        return self.precision.sums

    @abstractmethod
    def step(self, inputs: Inputs, seed: int) -> Result:
        """Returns new arrays, which later calls leave alone."""

    @abstractmethod
    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        """With no seed, an autodiff back end draws its dropout masks in its own library's way."""

    def dropout_keys(self, seed: int | None) -> np.ndarray:
        return dropout.key_array(seed or 0, self.net.dropout_sites)


class AutodiffBackend(Backend):
    """A baseline: it differentiates the network's plain loss."""

    by_hand = False

    @property
    def y_type(self) -> str:
        return "labels" if self.net.target == "labels" else self.precision.sums

    def loss_scale(self, batch: int) -> float:
        """In fp16 the loss is scaled, or 1/B would flush the gradients to 0. A larger scale would overflow."""
        return float(min(1 << (batch.bit_length() - 1), 1024)) if self.precision.name == "fp16" else 1.0

    def may_be_out_of_range(self, grads: Mapping[str, Any], batch: int) -> bool:
        """Whether these gradients overflowed fp16, or are so small that their terms may have underflowed.

        A gradient sums B terms of either sign, so those are about √B times smaller than it.
        """
        least = _LEAST_NORMAL * math.sqrt(batch) / self.loss_scale(batch)
        return not all(least**2 <= float((grad * grad).mean()) < math.inf for grad in grads.values())


def is_out_of_memory(error: Exception) -> bool:
    """Every library has its own way to say it."""
    signs = ("out of memory", "out_of_memory", "resource_exhausted", "can't allocate memory")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)


def does_not_fit(net: Network, batch: int, error: Exception) -> DoesNotFitError:
    detail = str(error).strip().partition("\n")[0][:120]
    return DoesNotFitError(f"{net} at batch {batch:,} does not fit in the device's memory: {detail}")


@contextmanager
def out_of_memory_as_error(net: Network, batch: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise does_not_fit(net, batch, error) from error
        raise
