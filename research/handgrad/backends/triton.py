"""`triton`: our `tl.dot` kernels, with fused endings, replayed from a CUDA graph. On the CPU they are interpreted."""

import functools
import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.backends.compiled import CompiledBackend, Program
from handgrad.backends.memory import Memory
from handgrad.backends.printers.triton import print_plan
from handgrad.errors import BackendUnavailableError
from handgrad.hardware.card import require_card
from handgrad.networks.base import Network
from handgrad.precision import Precision
from handgrad.program.plan import Plan, StageKind
from handgrad.program.recorder import Shape
from handgrad.workers import Worker
from handgrad_kernels import interpreter, tiles
from handgrad_kernels.source import Kernel
from handgrad_kernels.tiles import Limits, Tiles
from handgrad_native.cache import cache_folder
from handgrad_native.words import Slot

# The interpreter's time goes by the number of blocks, so it plans for a card of few multiprocessors.
_INTERPRETER_LIMITS = Limits(capability=90, multiprocessors=4, shared_bytes=232_448)


@dataclass(frozen=True)
class TritonTarget:
    limits: Limits
    precision: str
    fuses: bool = True

    def tile(self, kind: StageKind, shape: Shape, depth: int, count: int) -> Tiles:
        if kind == "product":
            return tiles.product_tiles(*shape, depth, count, self.precision, self.limits)
        if kind == "rowwise":
            return tiles.rowwise_tiles(*shape, self.limits)
        choose = tiles.group_dot_tiles if kind == "group_dot" else tiles.group_outer_tiles
        return choose(*shape, depth, self.limits)


@functools.cache
def _interpreter_process() -> Worker:
    return Worker(interpreter.ENVIRONMENT)


class _Interpreted:
    def __init__(self, launches: list[tuple[Kernel, list[Slot]]]) -> None:
        self._launches = [(kernel, [(slot.index, slot.offset) for slot in slots]) for kernel, slots in launches]

    def bind(self, values: Sequence[Any]) -> None:
        self._values = list(values)

    def run(self, stream: int) -> None:
        after = _interpreter_process().call(interpreter.interpret, self._launches, self._values, cache_folder())
        for array, written in zip(self._values[:2], after, strict=False):  # the arena and the results
            np.copyto(array, written)


class TritonBackend(CompiledBackend[Tiles]):
    target: TritonTarget

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        if importlib.util.find_spec("triton") is None:
            raise BackendUnavailableError("Triton is not installed; run pip install triton (it exists only for Linux)")
        limits = _INTERPRETER_LIMITS
        if device == "gpu":
            card = require_card()
            if card.capability < 80:
                raise BackendUnavailableError(
                    f"Triton reaches tensor cores from capability 8.0, and the {card.name} has {card.capability_text}; "
                    f"use {'wmma in fp16' if card.capability >= 70 else 'jax or torch in fp32'}"
                )
            limits = Limits(card.capability, card.multiprocessors, card.shared_bytes)
        self.target = TritonTarget(limits, precision.name)

    def reference(self, memory: Memory, array: Any) -> Any:
        return array if self.device == "cpu" else memory.address(array)

    def programs(self, plan: Plan[Tiles]) -> dict[str, Program]:
        phases = print_plan(plan, self.precision)
        return {
            phase: _Interpreted(launches) if self.device == "cpu" else self._graph(launches)
            for phase, launches in phases.items()
        }

    def _graph(self, launches: list[tuple[Kernel, list[Slot]]]) -> Program:
        from handgrad_kernels.compiler import HIDDEN_PARAMETERS, compile_kernels
        from handgrad_native.driver import Graph, Launch

        binaries = compile_kernels([kernel for kernel, _ in launches], self.target.limits.capability, cache_folder())
        hidden = [0] * HIDDEN_PARAMETERS
        return Graph(
            [
                Launch(binary.cubin, kernel.name, kernel.blocks, binary.threads, binary.shared_bytes, [*slots, *hidden])
                for (kernel, slots), binary in zip(launches, binaries, strict=True)
            ]
        )
