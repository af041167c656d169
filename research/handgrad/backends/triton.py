"""`triton`: our `tl.dot` kernels, with fused epilogues, replayed from a CUDA graph. On the CPU they are interpreted."""

import functools
import importlib.util
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from handgrad.backends.compiled import CompiledBackend, Executable
from handgrad.backends.memory import Memory
from handgrad.compiler.codegen.triton.launches import Launches, by_launch, generate_plan
from handgrad.compiler.gpu.casts import is_only_loaded
from handgrad.compiler.gpu.plan import Buffer, Factors, Plan, Prologue, Slots, Stage, StageKind, Target, Tensor
from handgrad.compiler.gpu.store import straddles_lines
from handgrad.errors import BackendUnavailableError
from handgrad.model import ITEMSIZES, Network, Precision, Shape
from handgrad.system.hardware.gpu import require_gpu
from handgrad.system.workers import Worker
from handgrad_kernels import chain_tiles, interpreter, tiles
from handgrad_kernels.source import TritonKernel
from handgrad_kernels.tiles import Tiles
from handgrad_native.blocks import Limits
from handgrad_native.cache import cache_folder
from handgrad_native.words import TensorMap, Word

if TYPE_CHECKING:
    from handgrad_kernels.compiler import Binary
    from handgrad_native.driver import Launch

# The interpreter's time goes by the number of CTAs, so it plans for a GPU of few multiprocessors.
_INTERPRETER_LIMITS = Limits(capability=90, multiprocessors=4, shared_bytes=232_448)


@dataclass(frozen=True)
class TritonTarget(Target[Tiles]):
    limits: Limits
    precision: str

    def tile(self, kind: StageKind, shape: Shape, size_k: int, factors: Factors) -> Tiles:
        if kind == "matmul":
            return tiles.matmul_tiles(tiles.MatmulProblem(*shape, size_k, self.precision, self.limits, **vars(factors)))
        choose = {
            "rowwise": tiles.rowwise_tiles,
            "thin_matmul": tiles.thin_matmul_tiles,
            "group_dot": tiles.group_dot_tiles,
            "group_outer": tiles.group_outer_tiles,
        }[kind]
        chosen = choose(*shape, size_k, self.limits)
        assert chosen is not None
        return chosen

    @property
    def _in_16_bits(self) -> bool:
        return self.precision in ("fp16", "bf16")

    @property
    def takes_side_sums(self) -> bool:
        return self._in_16_bits

    @property
    def shares_launches(self) -> bool:
        return True

    def takes_prologue(self, tiling: Tiles) -> bool:
        return self._in_16_bits and tiling.computes_once

    def takes_epilogue(self, stage: Stage[Tiles]) -> bool:
        return not stage.tiling.apart

    def stores_as(self, dtype: str) -> bool:
        return True

    def whole_row_tiling(self, shape: Shape) -> Tiles | None:
        return tiles.whole_row_tiles(*shape, self.limits)

    def before_norm(self, tiling: Tiles) -> Tiles:
        return tiling.with_norm()

    def adds_matmuls(self, tiling: Tiles) -> bool:
        return tiling.split_k == tiling.tiles_per_cta == 1

    @property
    def takes_online_softmax(self) -> bool:
        return True

    @property
    def works_in_place(self) -> bool:
        return True

    def keeps_row_sums(self, stage: Stage[Tiles]) -> bool:
        """A kernel with a prologue, whose accumulators fill half the registers, would spill in a long epilogue."""
        tiling, computes = stage.tiling, any(isinstance(left, Prologue) for left, _ in stage.matmuls.values())
        sums_of_a_thread = len(stage.matmuls) * tiling.block_m * tiling.block_n // (32 * tiling.warps)
        return tiling.column_blocks == 1 and not (computes and sums_of_a_thread >= 128)

    def repacks(self, operand: Tensor, terms: int) -> bool:
        if not self._in_16_bits or min(operand.shape) == 1 or terms < 2**24:
            return False
        is_used_often = terms >= tiles.USES_WORTH_A_COPY * math.prod(operand.shape)
        return not operand.window or (is_used_often and straddles_lines(operand))

    def holds_rows(self, shape: Shape, size_k: int) -> bool:
        return self._in_16_bits and tiles.thin_matmul_tiles(*shape, size_k, self.limits) is not None

    @property
    def takes_chains(self) -> bool:
        return self._in_16_bits

    def chain_tiling(self, problem: chain_tiles.ChainProblem) -> Tiles | None:
        return chain_tiles.chain_tiles(problem, self.limits)

    def chain_pays(self, problem: chain_tiles.ChainProblem) -> bool:
        return chain_tiles.chain_pays(problem, self.limits)


def gpu_launches(plan: Plan[Tiles], precision: Precision, limits: Limits) -> "dict[str, list[Launch]]":
    """Compiles the kernels of each phase, and lays out their arguments. No GPU has to be present."""
    from handgrad_kernels.compiler import HAS_GLUON, compile_kernels

    def binaries(kernels: Sequence[TritonKernel]) -> "list[Binary]":
        return compile_kernels(kernels, limits.capability, cache_folder())

    phases = generate_plan(
        plan, precision, limits, lambda kernels: [binary.shared_bytes for binary in binaries(kernels)], HAS_GLUON
    )
    return {
        phase: _laid_out(launches, binaries([kernel for kernel, _ in launches]), limits)
        for phase, launches in phases.items()
    }


def _laid_out(launches: Launches, binaries: "list[Binary]", limits: Limits) -> "list[Launch]":
    from handgrad_kernels.compiler import HIDDEN_PARAMETERS
    from handgrad_native.driver import Launch

    compiled = []
    for (kernel, slots), binary in zip(launches, binaries, strict=True):
        boxes = iter(binary.boxes)
        words: list[Word | TensorMap] = []
        for parameter, slot in zip(kernel.parameters, slots, strict=True):
            if window := parameter.window:
                box = next(boxes)
                itemsize = ITEMSIZES[parameter.kind.removeprefix("*")]
                words += [TensorMap(slot, window.shape, window.pitch, box.shape, box.swizzle, itemsize)]
                words += [*window.shape, window.pitch, 1]
            else:
                words.append(slot)
        words += [0] * HIDDEN_PARAMETERS
        sizes = (kernel.ctas, binary.threads, binary.shared_bytes)
        compiled.append(Launch(binary.cubin, kernel.name, *sizes, words, limits.overlaps_launches))
    return compiled


@functools.cache
def _interpreter_process() -> Worker:
    return Worker(interpreter.ENVIRONMENT)


class _Interpreted:
    def __init__(self, launches: Launches, plan: Plan[Tiles]) -> None:
        overwritten = (*plan.results.values(), *(plan.inputs[name] for name in plan.donated))
        self._written = {0, 1, *(Slots(plan).address(buffer).index for buffer in overwritten)}
        self._launches = [(kernel, [(slot.index, slot.offset) for slot in slots]) for kernel, slots in launches]

    def bind(self, values: Sequence[Any]) -> None:
        self._values = list(values)

    def run(self, stream: int) -> None:
        after = _interpreter_process().call(interpreter.interpret, self._launches, self._values, cache_folder())
        for index in self._written:  # the arena, the results, and each input that is overwritten
            np.copyto(self._values[index], after[index])

    def script(self) -> NoReturn:
        raise BackendUnavailableError("Triton's interpreter needs Python")


class TritonBackend(CompiledBackend[Tiles]):
    target: TritonTarget
    unrolls = True

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        if importlib.util.find_spec("triton") is None:
            raise BackendUnavailableError("Triton is not installed; run pip install triton (it exists only for Linux)")
        limits = require_gpu().limits if device == "gpu" else _INTERPRETER_LIMITS
        self.target = TritonTarget(limits, precision.name)

    def can_round(self, stage: Stage[Tiles], buffer: Buffer) -> bool:
        """A matmul's loop loads its tiles straight into shared memory. A thin matmul's weights are loaded once."""
        if stage.kind == "thin_matmul":
            return stage.operands[0].buffer is not buffer
        return stage.kind != "matmul" or is_only_loaded(stage, buffer)

    def in_launch_order(self, stages: Sequence[Stage[Tiles]]) -> list[list[Stage[Tiles]]]:
        return by_launch(stages, self.target.limits)

    def reference(self, memory: Memory, array: Any) -> Any:
        return array if self.device == "cpu" else memory.address(array)

    def programs(self, plan: Plan[Tiles]) -> dict[str, Executable]:
        subject = plan, self.precision, self.target.limits
        if self.device == "cpu":
            return {phase: _Interpreted(launches, plan) for phase, launches in generate_plan(*subject).items()}
        from handgrad_native.driver import CudaGraph

        return {phase: CudaGraph(plan.unrolling.of(launches)) for phase, launches in gpu_launches(*subject).items()}
