"""`wmma`: CUDA kernels that nvcc builds from the plan, with the matmuls on tensor cores through WMMA."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from handgrad.backends.compiled import CompiledBackend, Executable, compiler_needed
from handgrad.compiler.codegen.cuda.launches import generate_kernel, grouped
from handgrad.compiler.codegen.cuda.stage import is_aligned
from handgrad.compiler.gpu.plan import Factors, Plan, Slots, Stage, StageKind, Target, Tensor
from handgrad.model import Network, Precision, Shape
from handgrad.system.hardware.gpu import require_gpu
from handgrad.system.hardware.host import cpu_count
from handgrad_native import nvcc, tiling
from handgrad_native.blocks import Limits
from handgrad_native.driver import CudaGraph, Launch
from handgrad_native.tiling import Grid


@dataclass(frozen=True)
class CudaTarget(Target[Grid]):
    limits: Limits

    def tile(self, kind: StageKind, shape: Shape, size_k: int, factors: Factors) -> Grid:
        if kind == "matmul":
            return tiling.matmul_grid(*shape, size_k, factors.count, self.limits)
        choose = {"rowwise": tiling.rowwise_grid, "group_dot": tiling.group_dot_grid}.get(kind, tiling.group_outer_grid)
        return choose(*shape, size_k, self.limits)

    def takes_epilogue(self, stage: Stage[Grid]) -> bool:
        return not stage.tiling.tiling or stage.tiling.tiling.holds(len(stage.matmuls))

    def repacks(self, operand: Tensor, terms: int) -> bool:
        return not is_aligned(operand) and min(operand.shape) > 1 and terms >= 2**24


class CudaBackend(CompiledBackend[Grid]):
    target_type = CudaTarget
    target: CudaTarget
    unrolls = True

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        gpu = require_gpu()
        with compiler_needed():
            nvcc.version(nvcc.find_nvcc())
        self._capability, self.target = gpu.capability, self.target_type(gpu.limits)

    def programs(self, plan: Plan[Grid]) -> dict[str, Executable]:
        def launches(phase: str) -> list[Launch]:
            return [one for each in plan.tries for one in self.launches(grouped(each.phases[phase]), Slots(each))]

        return {phase: CudaGraph(plan.unrolling.of(launches(phase))) for phase in plan.phases}

    def launches(self, groups: Sequence[Sequence[Stage[Grid]]], slots: Slots) -> list[Launch]:
        return build_launches(groups, slots, self.precision.operand, self.target.limits, self._capability)


def build_launches(
    groups: Sequence[Sequence[Stage[Grid]]], slots: Slots, operand: str, limits: Limits, capability: int
) -> list[Launch]:
    """Returns a launch for each group, as machine code for `capability`. No GPU has to be present."""

    def build(stages: Sequence[Stage[Grid]]) -> Launch:
        kernel = generate_kernel(stages, slots, limits)
        cubin = nvcc.build_cubin(kernel.source, operand, capability, limits.capability).read_bytes()
        sizes = (kernel.blocks, kernel.threads, kernel.shared_bytes)
        return Launch(cubin, kernel.name, *sizes, kernel.words, overlaps=limits.overlaps_launches)

    with ThreadPoolExecutor(cpu_count()) as pool:
        return list(pool.map(build, groups))
