"""`cpp`: C++ with no libraries. One build of a network serves all its sizes."""

import ctypes
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from handgrad.backends.base import Result
from handgrad.backends.compiled import CompiledBackend, Executable, cached_by_batch, compiler_needed
from handgrad.backends.memory import HOST
from handgrad.compiler.codegen.cpp.cpu_model import generate_source
from handgrad.compiler.cpu.general import General, general_program, general_step, generalised
from handgrad.compiler.cpu.listing import Listing, list_phases
from handgrad.compiler.gpu.arena import place_in_order
from handgrad.compiler.gpu.plan import Buffer, Plan, Slots, Tensor
from handgrad.compiler.gpu.step import Tries
from handgrad.compiler.gpu.store import boundary_tensors
from handgrad.compiler.lowering import step_program
from handgrad.compiler.optimizers import Optimizer, with_update
from handgrad.errors import HandgradError
from handgrad.model import ITEMSIZES, Network, Precision, Program, dropout, evaluate
from handgrad.system.hardware.host import require_memory, usable_cores
from handgrad_native import cpu, cxx
from handgrad_native.words import Word

_PHASES = ("step", "forward", "backward")  # in the order of cpu/entry.hpp
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True)
class _Listed:
    """A program as C++, which holds its own scratch memory."""

    general: General
    listings: dict[str, Listing]

    @functools.cached_property
    def source(self) -> str:
        return generate_source(self.general, self.listings)


_generalised = functools.lru_cache(64)(generalised)


@functools.lru_cache(64)
def listed_step(net: Network) -> _Listed:
    return _Listed(general := general_step(_generalised(net)[0]), list_phases(general, _PHASES))


@functools.lru_cache(64)
def _listed_program(program: Program, split: bool) -> _Listed:
    if {*program.dtypes.values(), *program.output_dtypes.values()} - {"fp32"}:
        raise HandgradError("cpp holds every input and output in fp32")
    return _Listed(general := general_program(program), list_phases(general, _PHASES if split else _PHASES[:1]))


@functools.lru_cache(64)
def _listed_update(net: Network, optimizer: Optimizer) -> _Listed:
    return _listed_program(with_update(listed_step(net).general.program, optimizer, "fp32"), False)


@dataclass(frozen=True, kw_only=True)
class CppPlan(Plan[Any]):
    """It has no stages: the steps are in the source."""

    source: str
    sizes: list[int]  # the value of each of the source's free sizes
    tensors: list[Tensor | None]  # the loss, x and y, then the other inputs, and then the other outputs
    dropout_sites: int


class CppBackend(CompiledBackend[Any]):
    direct_kind = "numpy"
    has_stages = False

    def __init__(self, net: Network, precision: Precision, device: str, threads: int | None = None) -> None:
        super().__init__(net, precision, device)
        self.threads = threads or usable_cores()
        self._models: dict[str, cpu.Model] = {}  # by their source
        with compiler_needed():
            cxx.find_compiler()

    def _sizes(self, batch: int) -> dict[str, int]:
        return {"batch": batch, **_generalised(self.net)[1]}

    def _scratch_floats(self, batch: int, split: bool) -> int:
        """Estimates the scratch memory. Blocks of rows that fit the cache take next to nothing."""
        sizes, listed = self._sizes(batch), listed_step(self.net)
        shared, row = (
            sum(evaluate(tuple(terms), sizes)) for terms in listed.listings["step"].floats(listed.general.batch)
        )
        saved = sum(math.prod(evaluate(value.shape, sizes)) for value in listed.listings["backward"].saved) * split
        return saved if shared <= cpu.MOST_SHARED_FLOATS else shared // 2 + batch * (row - self.net.n)

    def plan(self, batch: int, split: bool, tries: Tries = "first") -> CppPlan:
        require_memory(4 * self._scratch_floats(batch, split), "the step")
        return _plan(step_program(self.net, batch, self.precision), listed_step(self.net), self._sizes(batch), split)

    def plan_program(self, program: Program, split: bool = False) -> CppPlan:
        return self.plan_symbolic(program, {"batch": 1}, split)

    def plan_symbolic(self, program: Program, sizes: Mapping[str, int], split: bool = False) -> CppPlan:
        """Plans a program whose shapes hold symbols, for these values of them. All values share one build."""
        return _plan(program.with_sizes(sizes), _listed_program(program, split), sizes, split)

    def plan_update(self, batch: int, optimizer: Optimizer) -> CppPlan:
        require_memory(4 * self._scratch_floats(batch, False), "the step")
        program = with_update(step_program(self.net, batch, self.precision), optimizer, "fp32")
        return _plan(program, _listed_update(self.net, optimizer), self._sizes(batch), False)

    def plan_gather(self, shape: tuple[int, int], dtype: str, batch: int) -> CppPlan:
        forms = {"data": (dtype, shape), "picks": ("i32", (1, batch))}
        forms |= dict.fromkeys(("fill", "shift", "factor"), ("fp32", (1, shape[1])))
        inputs = {name: _dense(name, name, *form) for name, form in forms.items()}
        x = _dense("x", "results", "fp32", (batch, shape[1]))
        return CppPlan(
            phases={"step": []},
            inputs={name: tensor.buffer for name, tensor in inputs.items()},
            results={"x": x.buffer},
            arena_bytes=0,
            results_bytes=x.buffer.nbytes,
            source='#include "cpu/gather.cpp"\n',
            sizes=[ITEMSIZES[dtype]],
            tensors=[None, None, None, *inputs.values(), x],
            dropout_sites=0,
        )

    def programs(self, plan: Plan[Any]) -> dict[str, Executable]:
        assert isinstance(plan, CppPlan)
        if plan.source not in self._models:
            self._models[plan.source] = cpu.Model(plan.source, self.threads)
        slots = Slots(plan)
        words: list[Word] = [*plan.sizes]
        for tensor in plan.tensors:
            words += [slots.start(tensor), *tensor.shape] if tensor else [0, 0, 0]
        words += [plan.keys_in_memory, *map(slots.key, range(plan.dropout_sites)), 0]
        return {
            phase: cpu.CpuProgram(self._models[plan.source], [_PHASES.index(phase), *words]) for phase in plan.phases
        }


def _plan(program: Program, listed: _Listed, sizes: Mapping[str, int], split: bool) -> CppPlan:
    """The source's inputs and outputs are those of `program` in order, though they may have other names."""
    inputs, results = boundary_tensors(program, "fp32")
    ours = dict(zip(listed.general.program.inputs, inputs.values(), strict=True))
    outputs = dict(zip(listed.general.program.outputs, results.values(), strict=True))
    loss = outputs.pop("loss", None)
    buffers = {name: tensor.buffer for name, tensor in results.items()}
    for output, name in program.aliases.items():
        buffers[output].home = name
    return CppPlan(
        phases={phase: [] for phase in (_PHASES[1:] if split else _PHASES[:1])},
        inputs={name: tensor.buffer for name, tensor in inputs.items()},
        results=buffers,
        arena_bytes=0,
        results_bytes=place_in_order(buffer for buffer in buffers.values() if buffer.home == "results"),
        source=listed.source,
        sizes=[sizes[name] for name in listed.general.sizes],
        tensors=[loss, ours.pop("x", None), ours.pop("y", None), *ours.values(), *outputs.values()],
        dropout_sites=program.dropout_sites,
    )


def _dense(name: str, home: str, dtype: str, shape: tuple[int, int]) -> Tensor:
    return Tensor(Buffer(name, home, dtype, math.prod(shape)), shape, (shape[1], 1))


def _address(array: Any, shape: tuple[int, ...]) -> int:
    """Returns 0 unless the kernels can read the array as it lies."""
    if type(array) is not np.ndarray or array.dtype != _FLOAT32 or array.shape != shape:
        return 0
    if array.flags.carray:  # the quicker way, which takes only writable arrays
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))
    return array.ctypes.data if array.flags.c_contiguous and array.flags.aligned else 0


class DirectHostCall:
    """The fast path from float32 NumPy arrays to the step. The general path costs more than a small step does."""

    def __init__(self, backend: CompiledBackend[Any]) -> None:
        self._backend, self._net, self._shapes = backend, backend.net, backend.net.shapes
        self._layout = cached_by_batch(self._lay_out)

    def _lay_out(self, batch: int) -> tuple[Any, ...]:
        """Returns the executable, the floats of the results, and each result's slice and shape."""
        plan, program = self._backend.shared_step(batch, self._backend.queued_tries)
        views = [
            (slice(start := plan.results[name].offset // 4, start + math.prod(shape)), shape)
            for name, shape in {"loss": (), **self._shapes}.items()
        ]
        return program, plan.results_bytes // 4, views

    def __call__(self, params: Mapping[str, Any], x: np.ndarray, y: Any, seed: int) -> Result | None:
        """Returns None unless each argument can be used as it is. The general path then converts or refuses it."""
        net, shapes = self._net, self._shapes
        if x.ndim != 2 or not (batch := len(x)) or type(params) is not dict or params.keys() != shapes.keys():
            return None
        addresses = [_address(x, (batch, net.n))]
        if net.target == "values":
            addresses.append(_address(y, (batch, net.outputs)))
        elif net.target == "labels" and self._are_labels(y, batch):
            addresses.append(_address(y := y.astype(_FLOAT32), (batch,)))
        elif net.target == "labels" or y is not None:
            return None
        addresses += [_address(params[name], shape) for name, shape in shapes.items()]
        if not all(addresses):
            return None
        program, floats, views = self._layout(batch)
        results = HOST.empty(floats)
        keys = dropout.site_words(seed, net.dropout_sites) if net.dropout_sites else ()
        with self._backend.lock:
            program.bind([0, _address(results, (floats,)), *addresses, *keys])
            program.run(0)
        loss, *grads = [results[part].reshape(shape) for part, shape in views]
        return loss, dict(zip(shapes, grads, strict=True))

    def _are_labels(self, y: Any, batch: int) -> bool:
        is_whole = type(y) is np.ndarray and y.dtype.kind in "iu" and y.shape == (batch,)
        return is_whole and y.min() >= 0 and y.max() < self._net.outputs
