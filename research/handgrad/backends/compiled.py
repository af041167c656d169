"""What `cpp`, `triton` and `wmma` share: they record the derivation, plan it, build its kernels and run those."""

import functools
import math
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.backends.memory import HOST, Memory, gpu_memory
from handgrad.compiler.gpu.plan import Plan, Target, TilingT
from handgrad.compiler.gpu.planner import plan
from handgrad.errors import BackendUnavailableError
from handgrad.model import dropout
from handgrad.model.networks.base import Network
from handgrad.model.precision import Precision
from handgrad.model.recorder import record
from handgrad_native.cache import BuildError
from handgrad_native.script import Script

T = TypeVar("T")


class Program(Protocol):
    def bind(self, values: Sequence[Any]) -> None:
        """Takes the call's values, in the order of `generators.expressions.Slots`."""

    def run(self, stream: int) -> None: ...

    def script(self) -> Script:
        """Binding and running, for a caller in C++."""


@dataclass(frozen=True)
class _Built:
    plan: Plan[Any]
    programs: dict[str, Program]


@contextmanager
def compiler_needed() -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise BackendUnavailableError(str(error)) from None


def cached_by_batch(method: Callable[..., T]) -> Callable[..., T]:
    """Holds the method's object weakly: in a cycle, its native memory would wait for the garbage collector."""
    weak: Any = weakref.WeakMethod(method)
    return functools.lru_cache(32)(lambda *args: weak()(*args))


def _renew_locks() -> None:
    """A forked child may inherit a lock from a thread that it does not have."""
    for backend in _open_backends:
        backend.lock = threading.Lock()


_open_backends: "weakref.WeakSet[CompiledBackend[Any]]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)


class CompiledBackend(Backend, Generic[TilingT]):
    target: Target[TilingT]

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        self._shapes, self.replays_graphs = net.shapes, device == "gpu"
        if device == "gpu":
            self.direct_kind = "torch"
        self._built = cached_by_batch(self._build)
        self.lock = threading.Lock()  # a program holds one call's pointers at a time
        _open_backends.add(self)

    @abstractmethod
    def programs(self, plan: Plan[TilingT]) -> dict[str, Program]:
        """One for each phase of the plan."""

    def plan(self, batch: int, split: bool) -> Plan[TilingT]:
        return plan(record(self.net, batch, self.precision), self.precision, self.target, split)

    def _build(self, batch: int, split: bool) -> _Built:
        planned = self.plan(batch, split)
        with compiler_needed():
            return _Built(planned, self.programs(planned))

    def step_program(self, batch: int) -> tuple[Plan[Any], Program]:
        """Shared by all callers, who hold `lock` from binding it until they have started it."""
        built = self._built(batch, False)
        return built.plan, built.programs["step"]

    def script(self, batch: int, phase: str) -> tuple[Plan[Any], Script]:
        """A program of its own for "step" or "forward", which takes its dropout keys from memory."""
        return self.script_of(self.plan(batch, split=phase != "step"), phase)

    def script_of(self, planned: Plan[TilingT], phase: str) -> tuple[Plan[Any], Script]:
        planned = replace(planned, phases={phase: planned.phases[phase]}, keys_in_memory=True)
        with compiler_needed():
            return planned, self.programs(planned)[phase].script()

    def memory(self, x: Any) -> Memory:
        return gpu_memory(x) if self.device == "gpu" else HOST

    def convert(self, array: Any, dtype: str, x: Any) -> Any:
        return self.memory(x).convert(array, dtype)

    def reference(self, memory: Memory, array: Any) -> Any:
        """How a program is told of an array."""
        return memory.address(array)

    def _values(self, memory: Memory, arena: Any, results: Any, inputs: Inputs, seed: int) -> list[Any]:
        held = (arena, results, inputs.x, *([] if inputs.y is None else [inputs.y]), *inputs.params.values())
        return [self.reference(memory, array) for array in held] + dropout.site_words(seed, self.net.dropout_sites)

    def read(self, planned: Plan[Any], results: Any) -> Result:
        """Cuts the vector of results, in any library, into the loss and the gradients."""

        def cut(name: str, shape: tuple[int, ...]) -> Any:
            start = planned.results[name].offset // 4
            return results[start : start + math.prod(shape)].reshape(shape)

        return cut("loss", ()), {name: cut(name, shape) for name, shape in self._shapes.items()}

    def step(self, inputs: Inputs, seed: int) -> Result:
        memory = self.memory(inputs.x)
        with self.lock:
            planned, program = self.step_program(inputs.x.shape[0])
            arena, results = memory.empty(planned.arena_bytes // 4), memory.empty(planned.results_bytes // 4)
            program.bind(self._values(memory, arena, results, inputs, seed))
            program.run(memory.stream())
            memory.hand_over()
        return self.read(planned, results)

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        memory = self.memory(inputs.x)
        stream = memory.stream()

        @functools.cache
        def prepared(split: bool) -> tuple[_Built, Any, Any]:
            """Programs of its own, bound once to memory of their own."""
            built = self._build(inputs.x.shape[0], split)
            arena, results = memory.empty(built.plan.arena_bytes // 4), memory.empty(built.plan.results_bytes // 4)
            for program in built.programs.values():
                program.bind(self._values(memory, arena, results, inputs, seed or 0))
            return built, arena, results

        def phase(name: str) -> Callable[[], Any]:
            def run() -> tuple[Plan[Any], Any]:
                built, _, results = prepared(name != "step")
                built.programs[name].run(stream)
                return built.plan, results

            return run

        def read(_: Any, outcome: tuple[Plan[Any], Any]) -> Result:
            memory.hand_over()
            return self.read(*outcome)

        step = phase("step")
        return Phases(
            step=lambda: (None, step()),
            forward=phase("forward"),
            backward=phase("backward"),
            wait=lambda _: memory.wait(),
            read=read,
            graph_replay=self.replays_graphs,
        )
