"""What `cpp`, `triton`, `wmma` and `cublas` share: they plan a program, build its kernels, and bind and run those."""

import functools
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from handgrad.backends import arrays, retries
from handgrad.backends.base import Backend, Inputs, Phases, Result
from handgrad.backends.memory import HOST, Memory, gpu_memory
from handgrad.compiler.gpu.casts import with_casts
from handgrad.compiler.gpu.plan import Buffer, Plan, Stage, Target, TilingT
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.gpu.step import Tries, plan_step
from handgrad.compiler.loss_scaling import SCALES
from handgrad.compiler.lowering import lowered, step_program, with_checked_labels
from handgrad.compiler.optimizers import Optimizer, with_update
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.model import DTYPES, Network, Precision, Program, dropout
from handgrad.system.hardware.gpu import cuda_devices, describe_device, require_gpu
from handgrad_native.cache import BuildError
from handgrad_native.script import Script

T = TypeVar("T")


class Executable(Protocol):
    def bind(self, values: Sequence[Any]) -> None:
        """Takes the call's values, in the order of `Slots`."""

    def run(self, stream: int) -> None: ...

    def script(self) -> Script:
        """Returns the steps that bind and run it, for a caller in C++."""


@contextmanager
def compiler_needed() -> Iterator[None]:
    try:
        yield
    except BuildError as error:
        raise BackendUnavailableError(str(error)) from None


def on_other_gpu(script: Script, gpu: int) -> Executable:
    """Returns the same kernels on the GPU of this number. They were planned and compiled for GPU 0."""
    if script.for_gpu is None:
        raise HandgradError(f"this handgrad back end cannot run on GPU {gpu}, where these arrays are")
    first, other = require_gpu(), describe_device(cuda_devices()[gpu])
    if other.capability != first.capability:
        raise HandgradError(
            f"handgrad's kernels were built for GPU 0 ({first.name}), and cannot run on GPU {gpu} ({other.name}); "
            "give each model of GPU its own process, with CUDA_VISIBLE_DEVICES"
        )
    return script.for_gpu(gpu)


def cached_by_batch(method: Callable[..., T]) -> Callable[..., T]:
    """Holds the method's object weakly: in a cycle, its native memory would wait for the garbage collector."""
    weak: Any = weakref.WeakMethod(method)
    return functools.lru_cache(32)(lambda *args: weak()(*args))


def cut_result(results: Any, buffer: Buffer, shape: tuple[int, ...]) -> Any:
    """Returns one output, from the float32 vector that holds them all."""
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
    # What it launches in fp16 for a caller that should not wait. A second try needs kernels that can return at once.
    queued_tries: Tries = "both"
    has_stages = True  # whether the GPU's planner makes its plans. Such a plan casts its inputs and checks its labels
    unrolls = False  # whether its executables follow `Plan.unrolling`
    joins_command_buffers = True  # whether XLA may capture its launches into a CUDA graph

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        if device == "gpu":
            self.replays_graphs, self.direct_kind = True, "torch"
            self.jitted_kinds = ("jax",) * self.joins_command_buffers
        self.shared_step = cached_by_batch(self.build_step)
        self.lock = threading.Lock()  # a caller holds it from binding a shared executable until it has started it
        _open_backends.add(self)

    @abstractmethod
    def programs(self, plan: Plan[TilingT]) -> dict[str, Executable]:
        """Builds an executable for each phase of the plan."""

    def plan_program(self, program: Program, split: bool = False) -> Plan[TilingT]:
        return plan(program, self.precision, self.target, split)

    def plan(self, batch: int, split: bool, tries: Tries = "first") -> Plan[TilingT]:
        def plan_try(step: Program, split: bool) -> Plan[TilingT]:
            has_labels = self.net.target == "labels"
            return self.plan_program(with_checked_labels(step, self.net.outputs) if has_labels else step, split)

        return plan_step(plan_try, self.net, batch, self.precision, split, tries)

    def taking(self, planned: Plan[TilingT], types: Mapping[str, str]) -> Plan[TilingT]:
        """Returns the plan for inputs of these types. The old plan is spoilt."""
        return with_casts(planned, types, self.target, self.can_round) if self.has_stages else planned

    def can_round(self, stage: Stage[TilingT], buffer: Buffer) -> bool:
        """Whether the stage's kernel can load the buffer in fp32, and round it to the type of operands."""
        return False

    def in_launch_order(self, stages: Sequence[Stage[TilingT]]) -> list[list[Stage[TilingT]]]:
        """Matmuls that share a launch are in one group."""
        return [[stage] for stage in stages]

    def plan_update(self, batch: int, optimizer: Optimizer) -> Plan[TilingT]:
        """Plans a step that updates the weights in place. It cannot be skipped or tried again, as fp16 needs."""
        step = step_program(self.net, batch, self.precision)
        return self.plan_program(with_update(step, optimizer, self.precision.operand))

    def plan_gather(self, shape: tuple[int, int], dtype: str, batch: int) -> Plan[TilingT] | None:
        """Plans the gathering and standardising of a batch, from data of this shape and type. None leaves it to XLA."""
        return None

    def compile(self, program: Program) -> Callable[..., dict[str, Any]]:
        """Returns `run(inputs, seed=0)`, which takes and gives arrays by name. A scalar input may be a number.

        An input that an output is aliased to may be overwritten, so the caller must not use it again.
        """
        planned = self.plan_program(program := lowered(program))
        executable = self.build(planned)["step"]
        shapes = {name: value.shape for name, value in program.outputs.items()}

        def run(inputs: Mapping[str, Any], seed: int = 0) -> dict[str, Any]:
            given = {name: np.reshape(a, (1, 1)) if np.isscalar(a) else a for name, a in inputs.items()}
            memory = self.memory(max(given.values(), key=arrays.on_gpu))
            held = {name: memory.convert(given[name], buffer.dtype) for name, buffer in planned.inputs.items()}
            for name, array in held.items():
                if (shape := program.inputs[name].shape) != tuple(array.shape):
                    raise HandgradError(f"{name} has shape {list(array.shape)}, and must have {list(shape)}")
            keys = dropout.site_words(seed, program.dropout_sites)
            results = self._run(planned, executable, memory, held.values(), keys)
            return {
                name: held[place.home] if place.home in held else cut_result(results, place, shapes[name])
                for name, place in planned.results.items()
            }

        return run

    def build(self, planned: Plan[TilingT]) -> dict[str, Executable]:
        with compiler_needed():
            return self.programs(planned)

    def build_step(self, batch: int, tries: Tries) -> tuple[Plan[Any], Executable]:
        return (planned := self.plan(batch, False, tries)), self.build(planned)["step"]

    def memory(self, x: Any) -> Memory:
        return gpu_memory(x) if self.device == "gpu" else HOST

    def convert(self, array: Any, dtype: str, x: Any) -> Any:
        return self.memory(x).convert(array, dtype)

    def reference(self, memory: Memory, array: Any) -> Any:
        """Returns what an executable is bound to for this array."""
        return memory.address(array)

    def _bind(
        self, planned: Plan[Any], executables: Iterable[Executable], memory: Memory, held: Any, keys: list[int]
    ) -> tuple[Any, Any]:
        """Binds them to a new arena and a new vector of results. The caller must keep both while they run."""
        arena, results = memory.empty(planned.arena_bytes // 4), memory.empty(planned.results_bytes // 4)
        for executable in executables:
            executable.bind([self.reference(memory, array) for array in (arena, results, *held)] + keys)
        return arena, results

    def _run(self, planned: Plan[Any], executable: Executable, memory: Memory, held: Any, keys: list[int]) -> Any:
        with self.lock:
            _arena, results = self._bind(planned, [executable], memory, held, keys)
            executable.run(memory.stream())
            memory.hand_over()
        return results

    def read(self, planned: Plan[Any], results: Any, with_scales: bool = False) -> Result:
        """Cuts the vector of results, in any library, into the loss and the gradients."""
        shapes = self.net.shapes | ({SCALES: (1, -1)} if with_scales else {})
        grads = {name: cut_result(results, planned.results[name], shape) for name, shape in shapes.items()}
        return cut_result(results, planned.results["loss"], ()), grads

    def step(self, inputs: Inputs, seed: int) -> Result:
        if self.precision.name == "fp16" and not (inputs.is_queued and self.queued_tries == "both"):
            return self._settled(inputs, seed)[1]
        return self.read(*self._launched(inputs, seed, self.queued_tries))

    def _settled(self, inputs: Inputs, seed: int) -> tuple[Any, Result]:
        """Returns the scales that fit, and the result."""

        def attempt(scales: Any) -> Result:
            tries: Tries = "first" if scales is None else "later"
            return self.read(*self._launched(self._scaled(inputs, scales), seed, tries), with_scales=True)

        return retries.on_host(attempt)

    def _scaled(self, inputs: Inputs, scales: Any) -> Inputs:
        """The scales are copied, since they are a view of a try's results."""
        if scales is None:
            return inputs
        return inputs.with_scales(self.convert(arrays.to_numpy(scales).copy(), "fp32", inputs.x))

    def _launched(self, inputs: Inputs, seed: int, tries: Tries) -> tuple[Plan[Any], Any]:
        with self.lock:  # or two threads would build the same kernels
            planned, executable = self.shared_step(inputs.x.shape[0], tries)
        keys = dropout.site_words(seed, self.net.dropout_sites)
        return planned, self._run(planned, executable, self.memory(inputs.x), inputs.in_order(), keys)

    def phases(self, inputs: Inputs, seed: int | None) -> Phases:
        memory = self.memory(inputs.x)
        stream, keys = memory.stream(), dropout.site_words(seed or 0, self.net.dropout_sites)

        @functools.cache
        def settled() -> Inputs:
            """In fp16, the phases are those of the one try whose scales fit."""
            scales = self._settled(inputs, seed or 0)[0] if self.precision.name == "fp16" else None
            return self._scaled(inputs, scales)

        @functools.cache
        def prepared(split: bool) -> tuple[Plan[Any], dict[str, Executable], Any, Any]:
            """Builds executables of its own, and binds them once to memory of their own."""
            tries: Tries = "later" if SCALES in settled().params else "first"
            executables = self.build(planned := self.plan(inputs.x.shape[0], split, tries))
            return planned, executables, *self._bind(planned, executables.values(), memory, settled().in_order(), keys)

        def run(phase: str) -> tuple[Plan[Any], Any]:
            planned, executables, _, results = prepared(phase != "step")
            executables[phase].run(stream)
            return planned, results

        def read(_: Any, outcome: tuple[Plan[Any], Any]) -> Result:
            memory.hand_over()
            return self.read(*outcome)

        return Phases(
            step=lambda: (None, run("step")),
            forward=functools.partial(run, "forward"),
            backward=functools.partial(run, "backward"),
            wait=lambda _: memory.wait(),
            read=read,
            graph_replay=self.replays_graphs,
        )
