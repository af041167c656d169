"""Cuts a program into stages. It follows fixed rules, and does not search.

1. A matmul starts a stage of its own, after the stages so far, or beside the last matmul if it can. Matmuls that
   are only added up share that stage.
2. Elementwise work on what a stage holds in registers stays in that stage: it is the matmul's epilogue.
3. A sum along a row stays in registers too if the row fits one tile. Any other is written as partial sums, which a
   later stage adds up as it reads them. A norm gets tiles of whole rows, and a softmax's sum is taken online.
4. Elementwise work that depends only on memory belongs to no stage: whichever stage needs it computes it. That may
   be a matmul, on the tiles of x as they arrive, for its left operand or for a sum along K (a side sum).
   Any other operand of a weight gradient is stored by an epilogue that loads the same matrices, if there is one.
5. What a later stage needs from an earlier one's registers is stored: the value that forward saved, if it follows
   from one, or else the value itself.
6. A weight gradient joins the stage that made its dz, if that stage still holds whole rows of x.
7. Narrow matmuls that follow each other, with their weight gradients, are one stage: a chain (`chains.py`).

The target says which of these its kernels can do. Matmuls that share an operand are paired first.
"""

import math
from dataclasses import replace
from typing import Any, Generic

from handgrad.compiler.gpu import arena, chains, patterns
from handgrad.compiler.gpu.aliases import overwrite_inputs
from handgrad.compiler.gpu.plan import Factors, Plan, Prologue, Stage, StageKind, Target, Tensor, TilingT, Write
from handgrad.compiler.gpu.store import (
    Copy,
    Store,
    boundary_tensors,
    is_aligned_as_scratch,
    pieces,
    rounded_saved,
    viewed,
)
from handgrad.model import (
    ELEMENTWISE,
    MATMULS,
    MOVES,
    SUMS,
    VIEWS,
    Precision,
    Program,
    Shape,
    Value,
    base,
    untransposed,
    walk,
)
from handgrad_kernels.chain_tiles import WIDEST

_SHORT = 8  # rows under this length would be mostly padding, so a thin matmul's weights and gradient are column-major
_MOST_TENSORS = 90  # that a row-wise stage reads and writes, so that they fit in the 4 KiB of a launch's arguments
_FEW_PARTIALS = 4  # more than these are added up before a shift or a roll reads them, since those read out of order
_MANY_PARTIALS = 16  # more than these are added up once, and not again by each stage that needs their sum


def plan(program: Program, precision: Precision, target: Target[TilingT], split: bool) -> Plan[TilingT]:
    """Plans a whole step, or if `split`, a forward and a backward pass that run apart."""

    def can_add(matmul: Value) -> bool:
        size_k = matmul.args[0].shape[1]
        may_chain = target.takes_chains and max(size_k, matmul.shape[1]) <= WIDEST
        return not may_chain and target.adds_matmuls(target.tile("matmul", matmul.shape, size_k, Factors()))

    program = patterns.with_summed_matmuls(patterns.with_paired_matmuls(program), can_add)
    return _Planner(program, precision, target, split).run()


def _has_room(stage: Stage[Any], value: Value) -> bool:
    results = [value, *(write.value for write in stage.writes)]
    formulas = walk(results, lambda each: each.op not in ELEMENTWISE)
    return len(results) + sum(each.op not in ELEMENTWISE for each in formulas) <= _MOST_TENSORS


def _is_awaited(rowwise: Stage[Any]) -> bool:
    """Whether a matmul's epilogue may want its results. It seldom wants the rows' losses, or a bias's gradient."""
    return rowwise.shape[1] > 1 and not (rowwise.writes and all(_is_sum_of_input(write) for write in rowwise.writes))


def _is_sum_of_input(write: Write) -> bool:
    return write.how == "column_sum" and write.value.op == "input"


def _shapes_in_prologues(stage: Stage[Any]) -> set[Shape]:
    return {leaf.shape for left, _ in stage.matmuls.values() if isinstance(left, Prologue) for leaf in left.loads}


def _size_k(matmul: Value, kind: StageKind) -> Any:
    left, right = matmul.args[:2]
    return {"group_dot": right.shape[1], "group_outer": left.shape[0]}.get(kind, left.shape[1])


class _Planner(Generic[TilingT]):
    def __init__(self, program: Program, precision: Precision, target: Target[TilingT], split: bool) -> None:
        self.program, self.target, self.operand, self.split = program, target, precision.operand, split
        self.stages: list[Stage[TilingT]] = []
        self.floor = 0  # the lowest level open to new work
        self.store = Store(program.tied)
        self.homes: dict[Value, Stage[TilingT]] = {}  # the stage whose registers hold a value
        self.levels: dict[Value, int] = {}  # the first level that can compute an elementwise value or a row's sum
        self.partials: dict[Value, int] = {}  # the most partial sums that are added up each time a value is computed
        self.placed: set[Value] = set()  # the calls that have been given their place
        self.chained: set[Value] = set()
        self.inputs, self.results = boundary_tensors(program, self.operand)
        self.outputs, self.users = program.outputs, patterns.users_of(program)
        self.norms = patterns.normalising_sums(program)
        self.gradient_operands = {
            v.args[0].args[0] for v in program.values if v.op == "matmul" and v.args[0].op == "transpose"
        }
        for name, value in program.inputs.items():
            self.store.add(value, self.inputs[name], 0)

    def run(self) -> Plan[TilingT]:
        self._place_phase(self.program.forward + ([] if self.split else self.program.backward))
        names = list(self.outputs)
        if self.split:
            self._store_results([names.pop(0)])
        backward_level = self.floor = self._next_level() if self.split else 0
        if self.split:
            self._place_phase(self.program.backward)
        self._store_results(names)
        # Last to first, since a stage may ask an earlier one to store a value.
        for stage in sorted(self.stages, key=lambda stage: -stage.level):
            for write in stage.writes:
                self._include(stage, write.value)
        stages = [stage for stage in self.stages if stage.writes]
        pairs = {output: (self.inputs[name], self.results[output]) for output, name in self.program.aliases.items()}
        places = self.results | overwrite_inputs(stages, pairs, self.target)
        stages.sort(key=lambda stage: stage.level)
        forward = [stage for stage in stages if stage.level < backward_level]
        results = {name: tensor.buffer for name, tensor in places.items()}
        results_bytes = arena.place_in_order(buffer for buffer in results.values() if buffer.home == "results")
        return Plan(
            phases={"forward": forward, "backward": stages[len(forward) :]} if self.split else {"step": stages},
            inputs={name: tensor.buffer for name, tensor in self.inputs.items()},
            results=results,
            arena_bytes=arena.place_by_lifetime(arena.lifetimes(stages, backward_level), {"results": results_bytes}),
            results_bytes=results_bytes,
        )

    # Giving each op call its place

    def _place_all(self, calls: list[Value]) -> None:
        """Views and joins need no place: they take one when something reads them."""
        calls = [value for value in calls if value not in self.placed]
        self.placed.update(calls)
        calls = self._with_gradients_after_hosts(calls)
        for value in calls:
            if value.op in ELEMENTWISE:
                self._place_elementwise(value)
            elif value.op == patterns.MATMUL_SUM:
                self._place_matmuls(value, "matmul")
            elif value.op == "square_sum":
                self._place_square_sum(value)
            elif value.op in SUMS:
                if not (self._place_side_sum(value, calls) or self._place_exp_sum(value)):
                    self._place_sum(value)
            elif value.op in MATMULS and not (self._has_place(value) or self._place_beside_x(value)):
                self._place_matmuls(value)

    def _with_gradients_after_hosts(self, calls: list[Value]) -> list[Value]:
        """Puts off a weight gradient hᵀ dz until an epilogue that could store its h has been placed (rule 4)."""
        for gradient in [value for value in calls if value.op == "matmul" and value.args[0].op == "transpose"]:
            h = gradient.args[0].args[0]
            if h.op not in ELEMENTWISE or not patterns.formula_leaves(h) or len(gradient.args) > 2:
                continue
            if self.target.takes_prologue(self._tiling_of(gradient, "matmul")):
                continue
            later = {gradient}
            for value in calls:
                later.update([value] if later.intersection(value.args) else [])
            for at, value in enumerate(calls):
                if at > calls.index(gradient) and value not in later and self._is_epilogue_on(value, h):
                    before = [each for each in calls[: at + 1] if each not in later]
                    calls = before + [each for each in calls if each not in before]
                    break
        return calls

    def _is_epilogue_on(self, value: Value, h: Value) -> bool:
        """Whether `value` is a function of a matmul's result, and of all the matrices that `h` is a function of."""
        if value.op not in ELEMENTWISE or value.shape != h.shape:
            return False
        own, shared = patterns.matrices_of(value), patterns.matrices_of(h)
        return shared < own and all(each.op == "matmul" for each in own - shared)

    def _place_phase(self, calls: list[Value]) -> None:
        while found := chains.first_chain(calls, self.program, self.operand, self.target, self.chained):
            before, chain = found
            self._place_all(before)
            self._place_chain(chain)
            self.placed.update(chain.members)
            self.chained.update(chain.members)
            calls = [value for value in calls if value not in self.placed]
        self._place_all(calls)

    def _place_chain(self, chain: chains.Chain) -> None:
        """No work joins it later, so it stores at once all that other stages will need."""
        loads, tiling = {}, self.target.chain_tiling(chain.problem)
        assert tiling is not None
        for value in (*chain.leaves, *chain.weights):
            whole = (copy for copy in self.store.copies(value) if not copy.tensor.combine)
            kept = next(whole, None) if value in self.chained or base(value).op == "input" else None
            loads[value] = kept or self._in_memory(value, chain.type_to_load(value))
        level = max(self.floor, *(copy.level for copy in loads.values()))
        self.stages.append(stage := Stage("matmul_chain", level, tiling.whole[:2], 1, tiling, body=chain.body))
        stage.loads, stage.rounded_uses = {value: copy.tensor for value, copy in loads.items()}, chain.rounded_uses
        others = [value for value in self.program.values if value not in chain.members]
        for value in chain.members:
            if chains.is_total(value):
                how = "outer" if value.op == "matmul" else value.op
                self._write_partials(stage, how, value, value, tiling.row_blocks)
                continue
            dtypes = chain.types_to_store(value, others)
            for name in (name for name, output in self.outputs.items() if output is value):
                if name in self.program.aliases:  # a later stage copies it, once the input has been read
                    dtypes.add("fp32")
                else:
                    self._write(stage, "store", value, value, self.results[name])
            for dtype in sorted(dtypes - {copy.tensor.buffer.dtype for copy in self.store.copies(value)}):
                self._write(stage, "store", value, value, self.store.scratch(value.shape, dtype))

    def _has_place(self, matmul: Value) -> bool:
        return any(matmul in stage.matmuls for stage in self.stages)

    def _place_elementwise(self, value: Value) -> None:
        levels = [self.floor]
        for arg in value.args:
            most = _MANY_PARTIALS if math.prod(value.shape) <= 2**20 else _MANY_PARTIALS // 2
            if arg.shape != value.shape and self._partials(arg) > most:
                levels.append(self._in_memory(arg, "fp32").level)  # add up once, not again for every element
                continue
            levels.append(self._level(arg))
            self.partials[value] = max(self._partials(arg), self.partials.get(value, 1))
        level = max(levels)
        homes = list({self.homes[arg] for arg in value.args if arg in self.homes and self.homes[arg].level == level})
        if len(homes) == 1 and value.shape in (homes[0].shape, (homes[0].shape[0], 1)):
            self.homes[value] = homes[0]
        elif homes:
            level += 1
        self.levels[value] = level

    def _place_sum(self, value: Value) -> None:
        stage = self._stage_for(value.args[0], in_epilogue=value.op != "column_sum")
        if value.op == "column_sum":
            self._write_partials(stage, value.op, value.args[0], value, stage.tiling.row_blocks)
        elif self.target.keeps_row_sums(stage):
            self.homes[value], self.levels[value] = stage, stage.level
        else:
            self._write_partials(stage, value.op, value.args[0], value, stage.tiling.column_blocks)

    def _place_exp_sum(self, value: Value) -> bool:
        """An online softmax: the stage that finds each tile's maxima sums the exponentials relative to those."""
        top = patterns.softmax_maximum(value)
        stage = self.homes.get(top.args[0]) if top else None
        if not (top and stage and self.target.takes_online_softmax) or stage.level < self.floor or top in self.homes:
            return False
        maxima = next(write.tensor for write in stage.writes if (write.how, write.value) == ("row_max", top.args[0]))
        sums = self.store.scratch(value.shape, "fp32", maxima.partials, "sum")
        self._write(stage, "exp_sum", top.args[0], value, replace(sums, maxima=maxima, tile_width=stage.tiling.block_n))
        return True

    def _place_square_sum(self, value: Value) -> None:
        """It is taken where its matrix is rounded, since the rounded copy would hide what has been lost."""
        (matrix,) = value.args
        writers = (s for s in self.stages for w in s.writes if w.value is matrix and w.tensor.buffer.dtype != "fp32")
        stage = next(writers, None) or self._stage_for(matrix)
        self._write_partials(stage, value.op, matrix, value, stage.tiling.row_blocks * stage.tiling.column_blocks)

    def _place_side_sum(self, value: Value, calls: list[Value]) -> bool:
        host, summed = patterns.host_matmul(value, calls), value.args[0]
        if host is None or self._has_place(host) or not self.target.takes_side_sums:
            return False
        self._operand(untransposed(host.args[0]), host)
        leaves = {
            leaf: self._in_memory(leaf, None if leaf.shape == summed.shape else "fp32")
            for leaf in patterns.formula_leaves(summed)
        }
        stage = self._place_matmuls(host, "matmul", earliest=max(copy.level for copy in leaves.values()))
        stage.side_sums[value] = Prologue(summed, {leaf: copy.tensor for leaf, copy in leaves.items()})
        if value.op == "row_sum" and self._takes_epilogue(stage) and self.target.takes_prologue(stage.tiling):
            self.homes[value], self.levels[value] = stage, stage.level
        else:
            self._write_partials(stage, "side_sum", value, value, stage.tiling.split_k)
        return True

    def _place_beside_x(self, value: Value) -> bool:
        """Makes a weight gradient in the stage that holds its dz and whole rows of x, if there is one (rule 6)."""
        left, dz = value.args[:2]
        stage = self.homes.get(dz)
        if stage is None or stage.level < self.floor or dz.shape != stage.shape or len(value.args) > 2:
            return False
        x = next(iter(stage.matmuls)).args[0] if stage.matmuls else None
        if value.op == "group_outer":
            beside = stage.kind == "group_dot" and left is x and stage.tiling.block_k >= stage.size_k
        else:
            beside = stage.kind == "thin_matmul" and left.op == "transpose" and left.args[0] is x
        if beside:
            self._write_partials(stage, "outer", dz, value, stage.tiling.row_blocks)
        return beside

    def _kind_of(self, matmul: Value) -> StageKind:
        if matmul.op != "matmul":
            return "group_dot" if matmul.op == "group_dot" else "group_outer"
        x = self.store.readable(matmul.args[0], 0)
        thin = not self.split and x and x.window == x and self.target.holds_rows(matmul.shape, x.shape[1])
        return "thin_matmul" if thin and patterns.has_row_gradient(matmul, self.program.backward) else "matmul"

    def _place_matmuls(self, first: Value, kind: StageKind | None = None, earliest: int = 0) -> Stage[TilingT]:
        kind, values = kind or self._kind_of(first), self._pair_of(first)
        tiling, pairs = self._tiling_of(first, kind), list(zip(first.args[0::2], first.args[1::2], strict=True))
        stage = Stage(kind, 0, first.shape, _size_k(first, kind), tiling)
        ready = [earliest, self.floor]
        for left, right in pairs[len(values) :]:
            one, other = self._operand(left, first), self._operand(right, first)
            ready += [one.level, other.level]
            stage.addends.append((one.tensor, other.tensor))
        for value, (left, right) in zip(values, pairs, strict=False):
            a = self._prologue(left, stage) or self._operand(left, first)
            if kind == "thin_matmul" and not self.store.copies(right):
                self._stored(right, self.operand, down=right.shape[1] < _SHORT)
            b = self._in_memory(right, "fp32") if kind == "group_outer" else self._operand(right, first)
            ready += [copy.level for copy in (a, b) if isinstance(copy, Copy)]
            stage.matmuls[value] = (a.tensor if isinstance(a, Copy) else a, b.tensor)
        # Row-wise work comes first, so that the epilogue finds its results.
        before = [other.level + (not other.matmuls) for other in self.stages if other.matmuls or _is_awaited(other)]
        # Its epilogue may then store over a matrix that a prologue has read.
        before += [other.level + 1 for other in self.stages if first.shape in _shapes_in_prologues(other)]
        if all(self.users[value] == [value] for value in values) and first.args[0].op == "transpose":  # it has none
            before = [other.level for other in self.stages if other.matmuls]
        stage.level = max(ready + before)
        self.stages.append(stage)
        for value in values:
            result = next((self.results[name] for name, output in self.outputs.items() if output is value), None)
            if self._takes_epilogue(stage):
                self.homes[value], self.levels[value] = stage, stage.level
            elif result and stage.tiling.split_k == 1 and self.target.stores_as(result.buffer.dtype):
                self._write(stage, "store", value, value, result)
            else:
                self._write_partials(stage, "store", value, value, stage.tiling.split_k)
        return stage

    def _tiling_of(self, first: Value, kind: StageKind) -> TilingT:
        factors = Factors()
        if first.op != patterns.MATMUL_SUM:
            factors = Factors(len(first.args) // 2, len(set(first.args[1::2])), self._is_computed(first.args[0]))
        tiling = self.target.tile(kind, first.shape, _size_k(first, kind), factors)
        return (
            self.target.before_norm(tiling) if kind == "matmul" and self._feeds_norm(self._pair_of(first)) else tiling
        )

    def _feeds_norm(self, matmuls: list[Value]) -> bool:
        """Whether a norm takes a lone matmul's result together with another matrix, as its backward pass does."""
        return len(matmuls) == 1 and any(patterns.matrices_of(total.args[0]) > set(matmuls) for total in self.norms)

    def _pair_of(self, matmul: Value) -> list[Value]:
        if matmul.op == patterns.MATMUL_SUM:
            return [matmul]
        return [value for value in self.program.values if (value.op, value.args) == (matmul.op, matmul.args)]

    def _is_computed(self, left: Value) -> bool:
        if copies := self.store.copies(left):
            return copies[0].tensor.is_rearranged
        return bool(patterns.formula_leaves(untransposed(left)))

    def _prologue(self, left: Value, stage: Stage[TilingT]) -> Prologue | None:
        """Returns the left operand as a function of inputs, if the matmul is to compute it."""
        value = untransposed(left)
        if stage.kind != "matmul" or value.op not in ELEMENTWISE or self.store.copies(value):
            return None
        leaves = patterns.formula_leaves(value)
        loads = {leaf: t for leaf in leaves if (t := self.store.readable(leaf, 0)) and t.window}
        if leaves and len(loads) == len(leaves) and self.target.takes_prologue(stage.tiling):
            return Prologue(left, loads)
        return None

    def _operand(self, value: Value, matmul: Value) -> Copy:
        copy = self._in_memory(value, self.operand)
        terms = math.prod(matmul.shape) * matmul.args[0].shape[1]
        if matmul.op.startswith("group") or not self.target.repacks(copy.tensor, terms):
            return copy
        stored = self._stored(untransposed(value), self.operand)
        return Copy(stored.tensor.T, stored.level) if value.op == "transpose" else stored

    def _store_results(self, names: list[str]) -> None:
        """Results that only need adding up all wait for the last level, which makes them one launch."""
        wanted = [piece for name in names for piece in pieces(self.outputs[name], self.results[name])]
        wanted = [(v, tensor) for v, tensor in wanted if all(c.tensor != tensor for c in self.store.copies(v))]
        last = max((self._level(value) for value, _ in wanted if value not in self.homes), default=0)
        for value in self.program.values if self.target.shares_launches else ():
            if value.op == "square_sum" and self._level(value) < last:  # or one block would add them all up in turn
                self._in_memory(value, "fp32")
        for value, tensor in wanted:
            self._stage_for(value, last).writes.append(Write("store", value, tensor))

    # Stages

    def _next_level(self) -> int:
        return max([self.floor, *(stage.level + 1 for stage in self.stages)])

    def _takes_epilogue(self, stage: Stage[TilingT]) -> bool:
        is_whole = stage.kind not in ("rowwise", "group_outer") and stage.tiling.split_k == 1
        return is_whole and self.target.takes_epilogue(stage) and not self._leaves_norm(stage)

    def _leaves_norm(self, stage: Stage[TilingT]) -> bool:
        """Whether a norm follows that its own tiles are too narrow for. Tiles of whole rows do it in one pass."""
        needs_rows = self._feeds_norm(list(stage.matmuls)) and not self.target.keeps_row_sums(stage)
        return needs_rows and self.target.whole_row_tiling(stage.shape) is not None

    def _stage_for(self, value: Value, earliest: int = 0, in_epilogue: bool = False) -> Stage[TilingT]:
        """Returns the stage that is to store `value` or sum it. With `in_epilogue`, any matmul's will do."""
        if value in self.homes and self.homes[value].level >= self.floor:
            return self.homes[value]
        level, partials = max(self._level(value), self.floor, earliest), self._partials(value)
        if value.op in ELEMENTWISE and patterns.formula_leaves(value) and value in self.gradient_operands:
            for other, stage in self.homes.items():
                if stage.matmuls and stage.level >= level and self._is_epilogue_on(other, value):
                    return stage
        for stage in self.stages:
            if stage.kind == "matmul_chain":
                continue
            if stage.matmuls:
                fits = in_epilogue and self._takes_epilogue(stage) and partials == 1
            elif value.shape[0] == 1:  # each long sum has blocks of its own, or their waits would add up
                fits = max(partials, stage.size_k) <= _MANY_PARTIALS or self._adds_up_alike(stage, value)
            else:  # tiles for a few partial sums would be slow to add up many
                fits = partials <= _MANY_PARTIALS or stage.size_k > _MANY_PARTIALS
            is_alike = (stage.level, stage.shape) == (level, value.shape)
            if is_alike and fits and (stage.matmuls or _has_room(stage, value)):
                return stage
        tiling = self.target.tile("rowwise", value.shape, partials, Factors())
        if partials == 1 and tiling.column_blocks > 1 and self._awaits_norm(value.shape):
            tiling = self.target.whole_row_tiling(value.shape) or tiling
        self.stages.append(Stage("rowwise", level, value.shape, partials, tiling))
        return self.stages[-1]

    def _awaits_norm(self, shape: Shape) -> bool:
        unplaced = (total for total in self.norms if total not in self.homes and not self.store.copies(total))
        return any(total.args[0].shape == shape for total in unplaced)

    def _adds_up_alike(self, stage: Stage[TilingT], value: Value) -> bool:
        """Whether the stage already adds up all the partial sums that `value` needs, as for a bias and its moments."""

        def sums(*roots: Value) -> set[Value]:
            formulas = walk(roots, lambda each: each.op not in ELEMENTWISE)
            return {each for each in formulas if each.op not in ELEMENTWISE and self._partials(each) > 1}

        return set() < sums(value) <= sums(*(write.value for write in stage.writes))

    def _level(self, value: Value) -> int:
        is_in_fp32 = any(copy.tensor.buffer.dtype == "fp32" for copy in self.store.copies(value))
        if value in self.levels and not (is_in_fp32 and self.partials.get(value, 1) > _MANY_PARTIALS // 2):
            return self.levels[value]
        if value.op in MOVES:
            (source,) = value.args
            return self._in_memory(source, "fp32" if self._partials(source) > _FEW_PARTIALS else None).level
        return self._in_memory(value).level

    def _partials(self, value: Value) -> int:
        if value.op == "square_sum":  # a whole block adds up its partial sums, whatever the stage's tiles are
            return 1
        if copies := self.store.copies(value):
            return copies[0].tensor.partials
        return self._partials(value.args[0]) if value.op in VIEWS else self.partials.get(value, 1)

    # Memory

    def _in_memory(self, value: Value, whole_as: str | None = None) -> Copy:
        """Returns a copy of `value`, stored now if need be. With `whole_as`, it has that type and no partial sums."""
        for copy in self.store.copies(value):
            if whole_as is None or (copy.tensor.buffer.dtype == whole_as and copy.tensor.partials == 1):
                return copy
        if value.op in VIEWS:
            source = self._in_memory(value.args[0], whole_as)
            return Copy(viewed(value, source.tensor), source.level)
        return self._stored(value, whole_as or "fp32")

    def _stored(self, value: Value, dtype: str, down: bool = False) -> Copy:
        result = None if down else self._readable_result(value, dtype)
        tensor, level = result or self.store.scratch(value.shape, dtype, down=down), 0
        for piece, place in pieces(value, tensor):
            stage = self._stage_for(piece)
            stage.writes.append(Write("store", piece, place))
            level = max(level, stage.level + 1)
        return self.store.add(value, tensor, level)

    def _readable_result(self, value: Value, dtype: str) -> Tensor | None:
        """Returns its place among the results, if later stages can read it there as quickly as from a copy."""
        names = (name for name, output in self.outputs.items() if output is value and name not in self.program.aliases)
        places = (self.results[name] for name in names if self.results[name].buffer.dtype == dtype)
        return next((place for place in places if is_aligned_as_scratch(place)), None)

    def _write(self, stage: Stage[TilingT], how: str, source: Value, result: Value, tensor: Tensor) -> None:
        stage.writes.append(Write(how, source, tensor, result.detail if how == "square_sum" else None))
        self.store.add(result, tensor, stage.level + 1)

    def _write_partials(self, stage: Stage[TilingT], how: str, source: Value, result: Value, partials: int) -> None:
        down = stage.kind == "thin_matmul" and how == "outer" and result.shape[1] < _SHORT
        tensor = self.store.scratch(result.shape, "fp32", partials, "max" if how == "row_max" else "sum", down)
        self._write(stage, how, source, result, tensor)

    # Filling in what each stage loads and computes

    def _include(self, stage: Stage[TilingT], value: Value) -> None:
        if value in stage.body:
            return
        home = self.homes.get(value, stage)
        if home is not stage and not self.store.readable(value, stage.level) and not self._follows(value, stage):
            dtype = self.operand if value in rounded_saved(self.program) else "fp32"
            if (result := self._readable_result(value, dtype)) and Write("store", value, result) in home.writes:
                self.store.add(value, result, home.level + 1)
            else:
                place = self._relative_to_maxima(value, home) or self.store.scratch(value.shape, dtype)
                self._write(home, "store", value, value, place)
        if tensor := self.store.readable(value.args[0] if value.op in MOVES else value, stage.level):
            stage.loads[value] = tensor
        elif value not in stage.matmuls and value not in stage.side_sums:
            for arg in value.args:
                self._include(stage, arg)
        stage.body.append(value)

    def _relative_to_maxima(self, z: Value, home: Stage[TilingT]) -> Tensor | None:
        """If later stages want z only for its softmax, z − m will do in fp16. That is finest where exp is largest."""

        def will_do(user: Value) -> bool:
            later = {each.op for each in self.users[user]}
            is_shift = user.op == "-" and (user.args[1].op, user.args[1].args) == ("row_max", (z,))
            return user.op == "row_max" or (later == {"exp"} if is_shift else user in self.homes and later <= SUMS)

        sums = next((write.tensor for write in home.writes if (write.how, write.value) == ("exp_sum", z)), None)
        if sums is None or self.operand != "bf16" or z in self.program.tied or not all(map(will_do, self.users[z])):
            return None
        return replace(self.store.scratch(z.shape, "fp16"), maxima=sums.maxima, tile_width=sums.tile_width)

    def _follows(self, value: Value, stage: Stage[TilingT]) -> bool:
        """Whether `stage` can compute an unsaved `value` from memory and from saved values."""
        if value in self.program.saved or value.op not in ELEMENTWISE:
            return False
        unsaved = (arg for arg in value.args if arg in self.homes and arg not in self.program.saved)
        return all(self.store.readable(arg, stage.level) or self._follows(arg, stage) for arg in unsaved)
