"""What `cpp`, `triton`, `wmma` and `cublas` share: they plan a program, build its kernels, and bind and run those."""

import functools
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from handgrad.backends import arrays
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.backends.memory import HOST, Memory, gpu_memory
from handgrad.compiler.gpu.plan import Buffer, Plan, Target, TilingT
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.lowering import lowered, step_program
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.model import dropout
from handgrad.model.ir import Program
from handgrad.model.network import Network
from handgrad.model.precision import DTYPES, Precision
from handgrad_native.cache import BuildError
from handgrad_native.script import Script

T = TypeVar("T")


class Executable(Protocol):
    def bind(self, values: Sequence[Any]) -> None:
        """Takes the call's values, in the order of `codegen.expressions.Slots`."""

    def run(self, stream: int) -> None: ...

    def script(self) -> Script:
        """Binding and running, for a caller in C++."""


@dataclass(frozen=True)
class _Built:
    plan: Plan[Any]
    programs: dict[str, Executable]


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


def _cut(results: Any, buffer: Buffer, shape: tuple[int, ...]) -> Any:
    """One output, from the float32 vector that holds them all."""
    part = results[buffer.offset // 4 : -(-(buffer.offset + buffer.nbytes) // 4)]
    if buffer.dtype != "fp32":
        dtype = arrays.torch_dtype(buffer.dtype) if arrays.kind_of(part) == "torch" else DTYPES[buffer.dtype]
        part = part.view(dtype)[: buffer.elements]
    return part.reshape(shape)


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
        self.replays_graphs = device == "gpu"
        if device == "gpu":
            self.direct_kind = "torch"
        self._built = cached_by_batch(self._build)
        self.lock = threading.Lock()  # a program holds one call's pointers at a time
        _open_backends.add(self)

    @abstractmethod
    def programs(self, plan: Plan[TilingT]) -> dict[str, Executable]:
        """One for each phase of the plan."""

    def plan_program(self, program: Program, split: bool = False) -> Plan[TilingT]:
        return plan(program, self.precision, self.target, split)

    def plan(self, batch: int, split: bool) -> Plan[TilingT]:
        """Of the network's step."""
        return self.plan_program(step_program(self.net, batch, self.precision), split)

    def compile(self, program: Program) -> Callable[..., dict[str, Any]]:
        """Any program as `run(inputs, seed=0)`, from arrays by name to arrays by name. A scalar may be a number.

        An input that an output is aliased to may be overwritten, so the caller must not use it again.
        """
        planned = self.plan_program(program := lowered(program))
        with compiler_needed():
            executable = self.programs(planned)["step"]

        def run(inputs: Mapping[str, Any], seed: int = 0) -> dict[str, Any]:
            given = {name: np.reshape(a, (1, 1)) if np.isscalar(a) else a for name, a in inputs.items()}
            memory = self.memory(max(given.values(), key=arrays.on_gpu))
            held = {name: memory.convert(given[name], buffer.dtype) for name, buffer in planned.inputs.items()}
            for name, array in held.items():
                if (shape := program.inputs[name].shape) != tuple(array.shape):
                    raise HandgradError(f"{name} has shape {list(array.shape)}, and must have {list(shape)}")
            with self.lock:
                results = self._run(
                    planned, executable, memory, held.values(), dropout.site_words(seed, program.dropout_sites)
                )
            return {
                name: held[buffer.home] if buffer.home in held else _cut(results, buffer, program.outputs[name].shape)
                for name, buffer in planned.results.items()
            }

        return run

    def _build(self, batch: int, split: bool) -> _Built:
        planned = self.plan(batch, split)
        with compiler_needed():
            return _Built(planned, self.programs(planned))

    def step_executable(self, batch: int) -> tuple[Plan[Any], Executable]:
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

    def _arguments(self, inputs: Inputs, seed: int) -> tuple[list[Any], list[int]]:
        held = [inputs.x, *([] if inputs.y is None else [inputs.y]), *inputs.params.values()]
        return held, dropout.site_words(seed, self.net.dropout_sites)

    def _values(
        self, planned: Plan[Any], memory: Memory, held: Iterable[Any], keys: list[int]
    ) -> tuple[Any, Any, list[Any]]:
        """A new arena and a new vector of results, and what an executable is bound to."""
        arena, results = memory.empty(planned.arena_bytes // 4), memory.empty(planned.results_bytes // 4)
        return arena, results, [self.reference(memory, array) for array in (arena, results, *held)] + keys

    def _run(
        self, planned: Plan[Any], executable: Executable, memory: Memory, held: Iterable[Any], keys: list[int]
    ) -> Any:
        _arena, results, values = self._values(planned, memory, held, keys)
        executable.bind(values)
        executable.run(memory.stream())
        memory.hand_over()
        return results

    def read(self, planned: Plan[Any], results: Any) -> Result:
        """Cuts the vector of results, in any library, into the loss and the gradients."""
        grads = {name: _cut(results, planned.results[name], shape) for name, shape in self.net.shapes.items()}
        return _cut(results, planned.results["loss"], ()), grads

    def step(self, inputs: Inputs, seed: int) -> Result:
        with self.lock:
            planned, executable = self.step_executable(inputs.x.shape[0])
            results = self._run(planned, executable, self.memory(inputs.x), *self._arguments(inputs, seed))
        return self.read(planned, results)

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        memory = self.memory(inputs.x)
        stream = memory.stream()

        @functools.cache
        def prepared(split: bool) -> tuple[_Built, Any, Any]:
            """Programs of its own, bound once to memory of their own."""
            built = self._build(inputs.x.shape[0], split)
            arena, results, values = self._values(built.plan, memory, *self._arguments(inputs, seed or 0))
            for program in built.programs.values():
                program.bind(values)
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
