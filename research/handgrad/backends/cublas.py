"""`cublas`: the CUDA program of `wmma`, with cuBLAS doing the matmuls. So no epilogue joins a matmul."""

from dataclasses import dataclass, replace

from handgrad.backends.compiled import Executable, compiler_needed
from handgrad.backends.cuda import CudaBackend, CudaTarget
from handgrad.compiler.codegen.cuda.launches import grouped
from handgrad.compiler.gpu.plan import Factors, Plan, Slots, Stage, StageKind, Tensor
from handgrad.model import Network, Precision, Program, Shape
from handgrad_native import cublas
from handgrad_native.driver import Launch
from handgrad_native.tiling import Grid
from handgrad_native.words import Slot


def _pitch(tensor: Tensor) -> int | None:
    """Returns the stride from one row to the next, if its rows are dense and follow each other."""
    (rows, columns), (row_step, column_step) = tensor.shape, tensor.strides
    pitch = row_step if rows > 1 else columns
    return pitch if (columns == 1 or column_step == 1) and pitch >= columns else None


def _matrix(tensor: Tensor, slots: Slots) -> cublas.CublasMatrix:
    pitch = (of_rows := _pitch(tensor)) or _pitch(tensor.T)
    assert pitch is not None
    return cublas.CublasMatrix(slots.start(tensor), pitch, is_column_major=not of_rows)


def _matmul(stage: Stage[Grid], slots: Slots, precision: str) -> cublas.Matmul:
    (write,) = stage.writes
    left, right, out = (_matrix(tensor, slots) for tensor in (*stage.operands, write.tensor))
    return cublas.Matmul((*stage.shape, stage.size_k), left, right, out, precision)


@dataclass(frozen=True)
class CublasTarget(CudaTarget):
    def tile(self, kind: StageKind, shape: Shape, size_k: int, factors: Factors) -> Grid:
        whole = (*shape, size_k)
        return Grid(whole, *whole, (1, 1)) if kind == "matmul" else super().tile(kind, shape, size_k, factors)

    def takes_epilogue(self, stage: Stage[Grid]) -> bool:
        return stage.kind != "matmul"

    def repacks(self, operand: Tensor, terms: int) -> bool:
        return not (_pitch(operand) or _pitch(operand.T)) or super().repacks(operand, terms)


class CublasBackend(CudaBackend):
    target_type = CublasTarget
    queued_tries = "first"
    unrolls = False
    joins_command_buffers = False

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        with compiler_needed():
            cublas.library()
        self._workspace_bytes = self.target.limits.cublas_workspace

    def plan_program(self, program: Program, split: bool = False) -> Plan[Grid]:
        """cuBLAS's workspace ends the arena, so that it allocates nothing at a call."""
        planned = super().plan_program(program, split)
        return replace(planned, arena_bytes=planned.arena_bytes + self._workspace_bytes)

    def programs(self, plan: Plan[Grid]) -> dict[str, Executable]:
        slots, workspace = Slots(plan), Slot(0, plan.arena_bytes - self._workspace_bytes)
        programs: dict[str, Executable] = {}
        for phase, stages in plan.phases.items():
            groups = grouped(stages)
            launches = iter(self.launches([group for group in groups if group[0].kind != "matmul"], slots))
            steps: list[Launch | cublas.Matmul] = []
            for group in groups:
                is_matmul = group[0].kind == "matmul"
                steps += [_matmul(s, slots, self.precision.name) for s in group] if is_matmul else [next(launches)]
            programs[phase] = cublas.Interleaved(steps, workspace, self._workspace_bytes, slots.key(0).index + 1)
        return programs
