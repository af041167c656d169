"""`wmma`: CUDA, with the matmuls on tensor cores through the WMMA interface."""

from handgrad.backends.compiled import Executable
from handgrad.backends.cuda import CudaBackend, CudaTarget
from handgrad.compiler.codegen.cuda.launches import grouped
from handgrad.compiler.codegen.expressions import Slots
from handgrad.compiler.gpu.plan import Plan
from handgrad.model.network import Network
from handgrad.model.precision import Precision
from handgrad_native.driver import CudaGraph
from handgrad_native.tiling import Grid


class WmmaBackend(CudaBackend):
    name = "wmma"

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device, CudaTarget)

    def programs(self, plan: Plan[Grid]) -> dict[str, Executable]:
        return {phase: CudaGraph(self.launches(grouped(own), Slots(plan))) for phase, own in plan.phases.items()}
