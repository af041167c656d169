"""`cpp`: C++ with no libraries."""

from dataclasses import dataclass

from handgrad.backends.compiled import CompiledBackend, Program, compiler_needed
from handgrad.backends.printers.native import print_plan
from handgrad.hardware.host import cpu_count
from handgrad.networks.base import Network
from handgrad.precision import Precision
from handgrad.program.plan import Plan, StageKind, Target
from handgrad.program.recorder import Shape
from handgrad_native import cpu
from handgrad_native.tiling import Grid, cpu_grid


@dataclass(frozen=True)
class CpuTarget(Target[Grid]):
    threads: int

    def tile(self, kind: StageKind, shape: Shape, depth: int, count: int) -> Grid:
        return cpu_grid(kind, (*shape, depth), self.threads)


class CppBackend(CompiledBackend[Grid]):
    target: CpuTarget

    def __init__(self, net: Network, precision: Precision, device: str) -> None:
        super().__init__(net, precision, device)
        self.target = CpuTarget(cpu_count())
        with compiler_needed():
            cpu.find_compiler()

    def programs(self, plan: Plan[Grid]) -> dict[str, Program]:
        source, phases = print_plan(plan, "cpu/rowwise.hpp")
        printed = cpu.load(source)
        return {
            phase: cpu.Program(
                [(cpu.core() if call.operands else printed, call.kernel, call.words) for call in calls],
                self.target.threads,
            )
            for phase, calls in phases.items()
        }
