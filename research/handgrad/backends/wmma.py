"""`wmma`: CUDA, with the matrix products on tensor cores through the WMMA interface."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from handgrad.backends.compiled import CompiledBackend, Program, compiler_needed
from handgrad.backends.printers.native import Call, print_plan
from handgrad.errors import BackendUnavailableError
from handgrad.hardware.card import require_card
from handgrad.networks.base import Network
from handgrad.precision import Precision
from handgrad.program.plan import Plan, StageKind, Target
from handgrad.program.recorder import Shape
from handgrad_native import nvcc
from handgrad_native.driver import Graph, Launch
from handgrad_native.tiling import Grid, cuda_grid

_HEADER = "cuda/rowwise.cuh"
_LEAST_CAPABILITY = {"fp16": 70, "bf16": 80}


@dataclass(frozen=True)
class CudaTarget(Target[Grid]):
    multiprocessors: int

    def tile(self, kind: StageKind, shape: Shape, depth: int, count: int) -> Grid:
        return cuda_grid(kind, (*shape, depth), self.multiprocessors)


def launch(call: Call, core: bytes, printed: bytes) -> Launch:
    """The block sizes and the shared memory restate those of the CUDA sources."""
    if call.operands is None or call.kernel != "product":
        return Launch(core if call.operands else printed, call.kernel, call.grid.blocks, 256, 0, call.words)
    a, b = ("row" if abs(tensor.steps[1]) <= abs(tensor.steps[0]) else "column" for tensor in call.operands)
    width = call.grid.block[1]
    shared_bytes = 3 * (128 + width) * (32 + 8) * 2  # stages × lines × padded depth × 2 bytes: the largest layout
    return Launch(core, f"product_{a}_{b}_{width}", call.grid.blocks, 128, shared_bytes, call.words)


class WmmaBackend(CompiledBackend[Grid]):
    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        card = require_card()
        if card.capability < (least := _LEAST_CAPABILITY[precision.name]):
            remedy = "use fp16" if card.capability >= 70 else "use jax or torch in fp32"
            raise BackendUnavailableError(
                f"{precision.name} tensor cores need capability {least / 10}, "
                f"and the {card.name} has {card.capability_text}; {remedy}"
            )
        with compiler_needed():
            nvcc.version(nvcc.find_nvcc())
        self.target = CudaTarget(card.multiprocessors)
        self.capability = self.features = card.capability

    def _cubin(self, source: str) -> bytes:
        return nvcc.build_cubin(source, self.precision.operand, self.capability, self.features).read_bytes()

    def cubins(self, plan: Plan[Grid]) -> tuple[bytes, bytes]:
        """The kernels that every network shares, and this plan's row-wise stages."""
        with ThreadPoolExecutor() as pool:
            core, printed = pool.map(self._cubin, (nvcc.CORE, print_plan(plan, _HEADER)[0]))
        return core, printed

    def programs(self, plan: Plan[Grid]) -> dict[str, Program]:
        (core, printed), phases = self.cubins(plan), print_plan(plan, _HEADER)[1]
        return {phase: Graph([launch(call, core, printed) for call in calls]) for phase, calls in phases.items()}
