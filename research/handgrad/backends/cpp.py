"""`cpp`: C++ with no libraries. One build of a network serves all its sizes."""

import functools
import math
from typing import Any

from handgrad.backends.compiled import CompiledBackend, Program, compiler_needed
from handgrad.compiler.codegen.cpp.cpu_model import cpu_headers, generate_cpu_model
from handgrad.compiler.codegen.cpp.shapes import generate_shapes
from handgrad.compiler.codegen.expressions import Slots
from handgrad.compiler.cpu.general import General, record_for_all_sizes
from handgrad.compiler.cpu.listing import Listing, list_phases
from handgrad.compiler.gpu.arena import place_in_order
from handgrad.compiler.gpu.plan import Plan
from handgrad.compiler.gpu.store import boundary_tensors
from handgrad.model.networks.base import Network
from handgrad.model.precision import PRECISIONS, Precision
from handgrad.model.recorder import record
from handgrad.model.sizes import evaluate
from handgrad.system.hardware.host import cpu_count, require_memory
from handgrad_native import cpu, cxx
from handgrad_native.words import Word

_PHASES = ("step", "forward", "backward")  # in the order of cpu/entry.hpp


@functools.lru_cache(64)
def _listed(net: Network) -> tuple[General, dict[str, Listing]]:
    general = record_for_all_sizes(net, PRECISIONS["fp32"])
    return general, list_phases(general, _PHASES)


def source_of(net: Network) -> str:
    general, listings = _listed(net)
    includes = "".join(f'#include "{header}"\n' for header in cpu_headers(listings))
    entry = f'constexpr int kFreeSizes = {len(general.sizes)};\n#include "cpu/entry.hpp"\n'
    return "\n".join([includes, generate_shapes(general), generate_cpu_model(general, listings), entry])


class CppBackend(CompiledBackend[Any]):
    direct_kind = "numpy"

    def __init__(self, net: Network, precision: Precision, device: str, threads: int | None = None) -> None:
        super().__init__(net, precision, device)
        self.threads = threads or cpu_count()
        with compiler_needed():
            cxx.find_compiler()

    @functools.cached_property
    def _model(self) -> cpu.Model:
        return cpu.Model(source_of(self.net), self.threads)

    def _scratch_floats(self, batch: int, split: bool) -> int:
        """Roughly. Blocks that fit the cache take next to nothing."""
        general, listings = _listed(self.net)

        def total(terms: list[Any]) -> int:
            return sum(evaluate(term, {"batch": batch, **self.net.free_sizes}) for term in terms)

        shared, row = map(total, listings["step"].floats(general.batch))
        saved = total([math.prod(value.shape) for value in listings["backward"].saved]) if split else 0
        return saved if shared <= cpu.MOST_SHARED_FLOATS else shared // 2 + batch * (row - self.net.n)

    def plan(self, batch: int, split: bool) -> Plan[Any]:
        """Only the inputs and results: the steps are in the printed model, which also holds its own scratch memory."""
        require_memory(4 * self._scratch_floats(batch, split), "the step")
        inputs, results = boundary_tensors(record(self.net, batch, self.precision), self.precision.operand)
        return Plan(
            phases={phase: [] for phase in (_PHASES[1:] if split else _PHASES[:1])},
            inputs={name: tensor.buffer for name, tensor in inputs.items()},
            results={name: tensor.buffer for name, tensor in results.items()},
            arena_bytes=0,
            results_bytes=place_in_order(tensor.buffer for tensor in results.values()),
        )

    def programs(self, plan: Plan[Any]) -> dict[str, Program]:
        slots, x = Slots(plan), plan.inputs["x"]
        words: list[Word] = [x.elements // self.net.n, *self.net.free_sizes.values()]
        words += map(slots.address, (plan.results["loss"], x, plan.inputs.get("y", x)))
        words += (slots.address(buffers[name]) for buffers in (plan.inputs, plan.results) for name in self.net.shapes)
        words += [plan.keys_in_memory, *map(slots.key, range(self.net.dropout_sites)), 0]
        return {phase: cpu.CpuProgram(self._model, [_PHASES.index(phase), *words]) for phase in plan.phases}
