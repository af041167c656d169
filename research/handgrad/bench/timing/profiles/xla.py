"""JAX's profiler. Its events name instructions of the compiled HLO, whose text gives their shapes."""

import math
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from handgrad.bench.timing.profiles.operations import Matmul, Operation, operation

_COMPUTATION = re.compile(r"^(?:ENTRY )?%?([\w.-]+) .*\{\n((?:  .*\n|\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%?([\w.-]+) = (.*?) ([a-z][\w-]*)\((.*)", re.MULTILINE)
_ARRAY = re.compile(r"\w+\[([\d,]*)\](\{0,1)?")  # with the start of a column-major layout
_HOLD_OTHERS = ("while", "conditional", "call")


class Instruction(NamedTuple):
    opcode: str
    shape: list[int]  # of its first result
    is_column_major: bool
    rest: str  # its operands and attributes


def _numbers(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]


class Module:
    """The text of a compiled HLO module."""

    def __init__(self, text: str) -> None:
        self.instructions: dict[str, Instruction] = {}
        self._bodies: dict[str, dict[str, Instruction]] = {}
        for computation, lines in _COMPUTATION.findall(text):
            body = self._bodies[computation] = {}
            for name, result, opcode, rest in _INSTRUCTION.findall(lines):
                sizes, layout = next(iter(_ARRAY.findall(result)), ("", ""))
                body[name] = self.instructions[name] = Instruction(opcode, _numbers(sizes), bool(layout), rest)

    def matmul(self, instruction: Instruction, scope: dict[str, Instruction] | None = None) -> Matmul | None:
        """That of a dot, of a call of cuBLAS, or of a fusion that holds a dot. XLA's split-K is a batch axis."""
        if instruction.opcode == "fusion" and (called := re.search(r"calls=%?([\w.-]+)", instruction.rest)):
            body = self._bodies.get(called[1], {})
            return next(filter(None, (self.matmul(each, body) for each in body.values())), None)

        def axes(side: str, role: str) -> list[int]:
            found = re.search(rf'{side}_{role}_dim(?:s=\{{|ensions":\[)([^]}}]*)', instruction.rest)
            return _numbers(found[1]) if found else []

        if not axes("lhs", "contracting"):
            return None
        a, b = ((scope or self.instructions)[name] for name in re.findall(r"%([\w.-]+)", instruction.rest)[:2])
        size_k = math.prod(a.shape[axis] for axis in axes("lhs", "contracting") + axes("lhs", "batch"))
        left = (len(a.shape) - 1 not in axes("lhs", "contracting")) != a.is_column_major
        right = (len(b.shape) - 1 in axes("rhs", "contracting")) != b.is_column_major
        return Matmul(math.prod(a.shape) // size_k, size_k, math.prod(b.shape) // size_k, left, right)

    def largest_shape(self, instruction: Instruction) -> list[int]:
        """Among its result and its operands, since a sum's work is in what it reads."""
        operands = re.findall(r"%([\w.-]+)", instruction.rest.partition(")")[0])
        shapes = (self.instructions[name].shape for name in operands if name in self.instructions)
        return max([instruction.shape, *shapes], key=math.prod)


def record(run: Callable[[], object]) -> Any:
    import jax

    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory(prefix="handgrad-") as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            run()
        return jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))


def _on_cpu(trace: Any) -> Iterator[tuple[str, float, str]]:
    """An instruction that uses the thread pool returns at once, and another thread marks its end."""
    events = [(event, dict(event.stats)) for plane in trace.planes for line in plane.lines for event in line.events]
    ends = {stats.get("_c"): event.start_ns for event, stats in events if event.name.startswith("end: ")}
    for event, stats in sorted(events, key=lambda pair: pair[0].start_ns):
        if "hlo_op" in stats:
            end = ends.get(stats.get("_p", ""), 0)
            yield stats["hlo_op"], max(event.duration_ns, end - event.start_ns) / 1e6, ""


def _on_gpu(trace: Any) -> Iterator[tuple[str, float, str]]:
    lines = (line for plane in trace.planes if plane.name.startswith("/device:GPU") for line in plane.lines)
    events = (event for line in lines if line.name.startswith("Stream") for event in line.events)
    for event in sorted(events, key=lambda event: event.start_ns):
        yield dict(event.stats).get("hlo_op", ""), event.duration_ns / 1e6, event.name


def launches(trace: Any, module: Module, device: str, precision: str, calls: int) -> list[Operation]:
    """Within a CUDA graph, an event names only the graph. A fusion's kernel is then told by its name, and those of
    cuBLAS by their order, if there is one for each of its calls.
    """
    as_kernels = {re.sub(r"[.-]", "_", name): name for name in module.instructions}
    events = _on_cpu(trace) if device == "cpu" else _on_gpu(trace)
    named = [(as_kernels.get(kernel, given), ms, kernel) for given, ms, kernel in events]
    known = {name: each for name, each in module.instructions.items() if each.opcode not in _HOLD_OTHERS}
    seen = {name for name, _, _ in named}
    unseen = [
        name
        for name, each in known.items()
        if each.opcode == "custom-call" and name not in seen and module.matmul(each)
    ]
    unnamed = [
        k
        for k, (name, _, kernel) in enumerate(named)
        if name not in known and operation("", 0, kernel=kernel).kind == "matmul"
    ]
    in_order = dict(zip(unnamed, calls * unseen, strict=True)) if len(unnamed) == calls * len(unseen) else {}
    found = []
    for k, (given, ms, kernel) in enumerate(named):
        if instruction := known.get(name := in_order.get(k, given)):
            shape, matmul = module.largest_shape(instruction), module.matmul(instruction)
            found.append(operation(name, ms, shape, matmul, kernel, precision))
        elif kernel:
            found.append(operation(kernel, ms, kernel=kernel, precision=precision))
    return found
