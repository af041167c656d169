"""A training loop's settings, and what every kind of model answers about them."""

import inspect
import re
import sys
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from handgrad.errors import HandgradError
from handgrad.model import Network, Precision
from handgrad.vram.feeding import DataSize
from handgrad.vram.footprint import H100, Footprint, Job
from handgrad.vram.plan import MemoryPlan
from handgrad.vram.run import Run
from handgrad_native.blocks import Limits

Input = tuple[tuple[int, ...], str]  # the shape of one sample, and the name of its type
BY_XLA, UPPER_BOUND = "XLA's compiler", "upper bound"
_FRAMEWORKS = {"torch", "keras", "jax", "flax", "equinox", "optax", "numpy", "handgrad", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Loop:
    batch: int
    optimizer: str
    precision: Precision
    limits: Limits = H100
    micro_batch: int | None = None  # the rows of each pass, if gradients are accumulated
    checkpoints: bool = False

    @property
    def rows(self) -> int:
        return self.micro_batch or self.batch


class Model(ABC):
    name: str
    parameters: int
    backend: str
    way: str  # who trains it, in words
    net: Network | None = None  # these two are for a network of ours
    data: DataSize | None = None
    method = ""  # how its memory is found
    why_bound: str | None = None  # if that is only an upper bound
    optimizer, precision = "adam", "fp32"  # unless the user names others
    own_type: str | None = None  # of its weights, if they have 16 bits. It computes in that type with no autocast
    has_own_step = False  # then its optimizer and its precision are not ours to choose
    checkpointed: str | None = None  # the parts that a loop with checkpoints runs again, if it can have any

    @abstractmethod
    def footprint(self, loop: Loop) -> Footprint: ...


class OwnNetwork(Model):
    """A network under `handgrad.train`."""

    net: Network
    data: DataSize

    def __init__(self, net: Network, backend: str, data: DataSize) -> None:
        self.net, self.backend, self.data = net, backend, data
        self.name, self.parameters, self.way = str(net), net.parameter_count, f"handgrad train on {backend}"

    def run(self, loop: Loop) -> Run:
        return Run(Job(self.net, loop.batch, loop.optimizer, loop.precision, self.backend, loop.limits), self.data)

    def footprint(self, loop: Loop) -> Footprint:
        return self.run(loop).footprint(MemoryPlan(micro_batch=loop.micro_batch))


def required_arguments(loss: Callable[..., object]) -> int:
    """A user's loss takes the outputs, and maybe the targets too."""
    parameters = inspect.signature(getattr(loss, "forward", loss)).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters)


class UntraceableError(HandgradError):
    """A model has failed on tensors that have shapes and no values."""


def untraceable(name: str, error: BaseException, operation: str | None, inputs: Sequence[object]) -> UntraceableError:
    """Names the innermost line that is not a framework's own."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [each for each in frames if each[0].f_globals.get("__name__", "").partition(".")[0] not in _FRAMEWORKS]
    if not own and error.__context__:  # Keras raises another error in place of the user's
        return untraceable(name, error.__context__, operation, inputs)
    place = f"{Path(own[-1][0].f_code.co_filename).name}, line {own[-1][1]}" if own else ""
    kind, lines = type(error).__name__, list(filter(None, re.sub(r"\x1b\[[0-9]*m", "", str(error)).splitlines()))
    if layer := re.match(r"Exception encountered when calling (.+)\.$", lines[0] if lines else ""):  # as Keras says it
        operation, lines = layer[1], lines[1:]
    words = lines[0].strip()[:300] if lines else kind
    if any(sign in kind for sign in ("DataDependent", "DynamicOutputShape", "Tracer", "Concret", "NonConcrete")):
        words = "it needs the values of a tensor, and only shapes are known without running the model"
    at = ", in ".join(filter(None, (place, operation)))
    shapes = " and ".join(map(str, inputs))
    return UntraceableError(f"{name} cannot be traced{f' at {at}' * bool(at)}, on a batch of shape {shapes}: {words}")
