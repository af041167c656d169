"""Finds chains: narrow matmuls, and the work between them, that one kernel can do on a tile of rows at a time.

A chain grows in the program's order until the target says that it no longer fits on the chip. The next one starts
there, and what passes between the two is stored. So a deep or a wide network becomes several chains.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from handgrad.compiler.gpu.plan import Target
from handgrad.compiler.gpu.store import WIDE
from handgrad.model import ELEMENTWISE, MATMULS, SUMS, Program, Value, base, untransposed
from handgrad.model.primitives import ROW_REDUCTIONS
from handgrad_kernels.chain_tiles import LEAST_ROWS, WIDEST, ChainProblem, padded

_MOST_TENSORS = 90  # that a chain loads or sums into, so that its launch has room for the arguments


def factors(matmul: Value) -> tuple[Value, ...]:
    """Returns its own two operands, if it is one of a pair."""
    return matmul.args if len(matmul.args) == 2 else matmul.args[2 * matmul.detail :][:2]


def is_gradient(value: Value) -> bool:
    """Whether it is aᵀ b, and so a sum over the rows of a and b."""
    return value.op == "matmul" and factors(value)[0].op == "transpose"


def is_layer(value: Value) -> bool:
    return value.op == "matmul" and not is_gradient(value)


def is_total(value: Value) -> bool:
    return is_gradient(value) or value.op in SUMS - ROW_REDUCTIONS


def tiles_of(value: Value) -> tuple[Value, ...]:
    """Returns what a chain computes it from, apart from a weight."""
    if value.op != "matmul":
        return value.args
    left, right = factors(value)
    return (left.args[0], right) if is_gradient(value) else (left,)


def is_sign_test(user: Value, value: Value) -> bool:
    """Whether `user` needs only the sign of `value`. A chain takes that at once, and holds one byte."""
    return user.op == "if_positive" and value not in user.args[1:]


def is_made_transposed(gradient: Value, loaded: Collection[Value]) -> bool:
    """Whether hᵀ dz is made as (dzᵀ h)ᵀ. A computed h then waits for its dz in shared memory, and not in registers."""
    h, dz = tiles_of(gradient)
    return padded(dz.shape[1]) >= WIDE and (h not in loaded or padded(h.shape[1]) < WIDE)


@dataclass(frozen=True)
class Chain:
    program: Program
    operand: str
    rows: int
    members: list[Value]  # what no other stage computes
    stored: Collection[Value]  # the members of the chains before it

    @cached_property
    def body(self) -> list[Value]:
        """The members, each after what must be loaded or computed from memory for it."""
        order: dict[Value, None] = {}

        def add(value: Value) -> None:
            if value not in order:
                for arg in tiles_of(value) if self._is_computed(value) else ():
                    add(arg)
                order[value] = None

        for member in self.members:
            add(member)
        return list(order)

    @cached_property
    def leaves(self) -> list[Value]:
        return [value for value in self.body if not self._is_computed(value)]

    @cached_property
    def weights(self) -> list[Value]:
        return list(dict.fromkeys(untransposed(factors(value)[1]) for value in self.members if is_layer(value)))

    def _is_computed(self, value: Value) -> bool:
        return value in self.members or (not self._is_kept(value) and self._follows_from_memory(value))

    def _is_kept(self, value: Value) -> bool:
        return value in self.stored or value in self.program.saved or base(value).op == "input"

    def _follows_from_memory(self, value: Value) -> bool:
        seen, waiting = {value}, [value]
        while waiting:
            if (each := waiting.pop()).op not in ELEMENTWISE:
                return False
            waiting += [arg for arg in each.args if arg not in seen and not self._is_kept(arg)]
            seen.update(each.args)
        return True

    def takes_rounded(self, user: Value, value: Value) -> bool:
        """Whether `value` will do in the operand type, which takes half the registers. bf16 keeps every sign."""
        if user.op == "matmul":
            return True
        is_test = is_sign_test(user, value) and self.operand == "bf16"
        is_late = self._is_saved_rounded(value) and user.op != "square_sum" and user in self.program.backward
        return is_late or (is_test and value in self._operands)

    def _is_saved_rounded(self, value: Value) -> bool:
        return value in self.program.saved and value.shape[1] >= WIDE and value not in self.program.tied

    @cached_property
    def _operands(self) -> set[Value]:
        return {tile for value in self.program.values if value.op == "matmul" for tile in tiles_of(value)}

    @cached_property
    def uses(self) -> list[tuple[Value, Value]]:
        """Each (user, argument), in order."""
        return [(user, arg) for user in self.body if user not in self.leaves for arg in tiles_of(user)]

    @cached_property
    def rounded_uses(self) -> set[tuple[Value, Value]]:
        """Those that take the argument in the operand type. The gradient of a wide bias is a matmul with ones."""
        staged = {arg for user, arg in self.uses if is_gradient(user) and arg.shape[1] >= WIDE}
        return {
            (user, arg)
            for user, arg in self.uses
            if (arg in staged if user.op == "column_sum" else arg.shape[0] > 1 and self.takes_rounded(user, arg))
        }

    def type_to_load(self, value: Value) -> str:
        is_exact = any(use[1] is value and use not in self.rounded_uses for use in self.uses)
        return "fp32" if is_exact and not self._is_saved_rounded(value) else self.operand

    def types_to_store(self, value: Value, users: Collection[Value]) -> set[str]:
        """Returns the types in which these users want it from memory."""
        is_saved = self._is_saved_rounded(value)

        def wanted(user: Value, arg: Value) -> Iterator[str]:
            if user.op == "transpose" and user not in self.program.outputs.values():
                for later in (later for later in users if user in later.args):
                    yield from wanted(later, user)
            else:
                is_rounded = is_saved or self.takes_rounded(user, arg)
                yield self.operand if is_rounded else "fp32"

        return {dtype for user in users if value in user.args for dtype in wanted(user, value)}

    @cached_property
    def problem(self) -> ChainProblem:
        body, rounded = self.body, self.rounded_uses
        by_dot = {user for user, _ in rounded if is_total(user)}

        def size_in_registers(user: Value, arg: Value) -> int:
            """Returns the bytes of an element. A gradient's right operand waits in shared memory, and takes none."""
            if is_gradient(user) and arg is tiles_of(user)[not is_made_transposed(user, self.leaves)]:
                return 0
            return 1 if is_sign_test(user, arg) else 2 if (user, arg) in rounded else 4

        uses = [(user, arg) for user, arg in self.uses if arg.shape[0] > 1]
        last = {(arg, size_in_registers(user, arg)): body.index(user) for user, arg in uses}
        # The tensor cores read a loaded tile where the pipeline has put it.
        kept = [(value, size) for value, size in last if value not in self.leaves or size in (1, 4)]
        spans = [(body.index(value), last[value, size], padded(value.shape[1]), size) for value, size in kept]
        held, staged = [0], [0]
        for at, value in enumerate(body):
            if value.op == "matmul":
                live = [(width, size) for start, end, width, size in spans if start < at <= end]
                own = padded(value.shape[1]) if is_layer(value) else WIDE  # its result, or its transposed operand
                held.append(sum(width * size for width, size in live) + 4 * own)
                staged.append(sum(2 * width for width, size in live if not size))
        loads = [leaf for leaf in self.leaves if leaf.shape[0] > 1]
        totals = [value for value in self.members if is_total(value)]
        return ChainProblem(
            self.rows,
            widest=max(padded(value.shape[1]) for value in body),
            layers=sum(map(is_layer, self.members)),
            gradients=sum(map(is_gradient, self.members)),
            weight_bytes=sum(2 * padded(w.shape[0]) * padded(w.shape[1]) for w in self.weights),
            gradient_elements=sum(map(_accumulators, by_dot)),
            summed_columns=sum(max(8, padded(v.shape[1])) for v in totals if v not in by_dot),
            held=max(held),
            staged=max(staged) + 2 * max(padded(value.shape[1]) for value in self.members),
            loaded=sum(padded(leaf.shape[1]) * (4 if (leaf, 4) in last else 2) for leaf in loads),
        )

    def fits(self, target: Target[Any]) -> bool:
        tensors = len(self.leaves) + len(self.weights) + sum(map(is_total, self.members))
        return tensors <= _MOST_TENSORS and target.chain_tiling(self.problem) is not None


def first_chain(
    calls: Sequence[Value], program: Program, operand: str, target: Target[Any], stored: Collection[Value] = ()
) -> tuple[list[Value], Chain] | None:
    """Returns the first chain among `calls` that pays, after the calls that must be placed before it."""
    rows = max((value.shape[0] for value in calls if is_layer(value) and _is_narrow(value)), default=0)
    if rows < LEAST_ROWS or not target.takes_chains:
        return None
    passed: set[Value] = set()
    while members := _grown(calls, rows, passed):
        ends = [at for at, value in enumerate(members) if value.op == "matmul"]
        chain = None
        for end in (*ends[1:], len(members)):
            if not (longer := Chain(program, operand, rows, members[:end], stored)).fits(target):
                break
            chain = longer
        if chain and target.chain_pays(chain.problem):
            later = set(chain.members)
            for value in calls:
                later.update([value] if later.intersection(value.args) else [])
            last = next(value for value in chain.members[::-1] if value.op != "square_sum")
            return [value for value in calls[: calls.index(last)] if value not in later], chain
        passed.update(chain.members if chain else members[:1])
    return None


def is_one_chain(program: Program, operand: str, target: Target[Any]) -> bool:
    """Whether one kernel makes all of its matmuls."""
    found = first_chain([*program.forward, *program.backward], program, operand, target)
    return found is not None and all(value in found[1].members for value in program.values if value.op in MATMULS)


def _accumulators(total: Value) -> int:
    """Every warp takes 16 rows of a result. If that has too few, warps hold copies."""
    short, long = sorted(max(16, padded(size)) for size in total.shape)
    return short * max(long, WIDE)


def _is_narrow(matmul: Value) -> bool:
    sizes = matmul.shape if is_gradient(matmul) else factors(matmul)[1].shape
    return all(1 < size <= WIDEST for size in sizes)


def _grown(calls: Sequence[Value], rows: int, passed: Collection[Value]) -> list[Value]:
    """Returns the longest chain that the order of the work allows. None of it needs a result that has left the chip."""
    members: list[Value] = []
    tiles: set[Value] = set()  # the members that have a row for each sample
    operands: set[Value] = set()
    outside: set[Value] = set()  # what follows from the chain, and is no tile of it
    for value in calls:
        needs = tiles_of(value)
        if value.op == "matmul":
            joins = _is_narrow(value) and needs[0].shape[0] == rows
            if is_layer(value):
                needs = (*needs, factors(value)[1])
                joins = joins and needs[1] not in tiles
        elif value.op in SUMS:
            joins = needs[0] in tiles or (value.op == "column_sum" and needs[0] in operands)
        else:
            joins = value.op in ELEMENTWISE and value.shape[1] <= WIDEST and not tiles.isdisjoint(needs)
        if joins and value not in passed and outside.isdisjoint(needs):
            # fp16's checks come last in the program, and would hold their matrices until then.
            members.insert(members.index(needs[0]) + 1 if value.op == "square_sum" else len(members), value)
            operands.update(tiles_of(value) if value.op == "matmul" else ())
            (outside if is_total(value) else tiles).add(value)
        elif any(arg in tiles or arg in outside for arg in value.args):
            outside.add(value)
    return members
