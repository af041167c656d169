"""Turns a program into straight-line code: matmuls, and loops of elementwise work between them.

The steps fall into three sections: what needs only the weights, what is done for each block of rows, and what needs
the sums over the whole batch. A value is stored if a matmul, a view or a loop of another shape reads it, or if
forward saved it. Any other is computed by each loop that needs it. Work joins the first loop of its shape that can
do it, and goes straight to where it is wanted: into its place in a join or in a gradient. An output that is aliased
to an input is written last, when nothing else needs that input, so it can always be written in place.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

from handgrad.compiler.cpu.general import General
from handgrad.model import ARITHMETIC, ELEMENTWISE, MATMULS, MOVES, SUMS, VIEWS, Cut, Shape, Value, base, needed, walk

_FEW_COLUMNS = 8  # a matrix with fewer lies column by column, and its loops run down, so that vectors are full


class CodeSection(IntEnum):
    WEIGHTS = 0
    ROWS = 1
    TOTALS = 2


def is_narrow(shape: Shape) -> bool:
    return isinstance(shape[1], int) and shape[1] < _FEW_COLUMNS and not isinstance(shape[0], int)


@dataclass(frozen=True, eq=False)
class View:
    """Where a matrix lies. With no `source` it is memory of its own; else the source's transpose, or cuts of it."""

    shape: Shape
    adjacent: tuple[bool, bool]  # whether the next row, and the next column, is the next float in memory
    value: Value | None = None  # what it holds, where that is known
    home: str = ""  # for memory of its own: "input", "result", "saved" or "scratch"
    name: str = ""  # of an input or a result
    source: View | None = None
    cuts: tuple[Cut, Cut] | None = None

    @property
    def memory(self) -> View:
        return self.source.memory if self.source else self

    @property
    def is_given(self) -> bool:
        """Whether it is memory that outlives the pass: an input, a result, or what forward saves."""
        return self.source is None and self.home != "scratch"

    def lies_in(self, other: View) -> bool:
        return self is other or (self.source is not None and self.source.lies_in(other))

    def transposed(self, value: Value | None = None) -> View:
        return View(self.shape[::-1], self.adjacent[::-1], value, source=self)

    def cut(self, cuts: tuple[Cut, Cut], value: Value | None = None) -> View:
        rows, columns = (self.adjacent[axis] and cuts[axis].step == 1 for axis in (0, 1))
        return View((cuts[0].length, cuts[1].length), (rows, columns), value, source=self, cuts=cuts)


def _memory(value: Value, home: str, name: str = "") -> View:
    if home in ("input", "result"):  # these are dense
        return View(value.shape, (value.shape[1] == 1, True), value, home, name)
    down = is_narrow(value.shape) and not value.op.startswith("group")
    return View(value.shape, (down, not down), value, home)


@dataclass(frozen=True)
class LoopWrite:
    how: str  # "store", or the op of a sum
    term: Value  # what is stored or summed
    result: Value
    view: View


@dataclass(eq=False)
class Loop:
    shape: Shape
    writes: list[LoopWrite] = field(default_factory=list)

    @property
    def sums(self) -> list[LoopWrite]:
        """The sums along rows, and then the sums over rows."""
        return sorted((w for w in self.writes if w.how != "store"), key=lambda write: write.how == "column_sum")


@dataclass(frozen=True)
class Listing:
    sections: dict[CodeSection, list[Value | Loop]]  # a Value is a matmul
    views: dict[Value, View]  # of all that is in memory
    saved: list[Value]  # what it takes from the forward pass

    def matmuls(self) -> list[Value]:
        return [step for steps in self.sections.values() for step in steps if isinstance(step, Value)]

    def floats(self, batch: Any) -> tuple[list[Any], list[Any]]:
        """Returns the terms of two counts: the floats that all blocks of rows share, and those that each row needs."""
        matmuls = [step for step in self.sections[CodeSection.ROWS] if isinstance(step, Value)]
        shapes = [value.shape for matmul in matmuls for value in (matmul, matmul.args[1])]
        stored = [view.shape for view in self.views.values() if view.source is None]
        shared = [rows * columns for rows, columns in shapes if rows is not batch]
        return shared, [columns for rows, columns in stored if rows is batch]

    def body(self, loop: Loop) -> tuple[list[Value], list[Value]]:
        """Returns what the loop reads from memory, and what it computes, each value after its arguments."""
        made = {write.result for write in loop.writes if write.view is self.views.get(write.result)}
        order = _loop_values([write.term for write in loop.writes], self.views.keys() - made)
        read = [value for value in order if value in self.views and value not in made]
        return read, [value for value in order if value not in read]


def _loop_values(terms: Iterable[Value], in_memory: Collection[Value]) -> list[Value]:
    """Returns what a loop reads or computes for these terms. A shift or a roll reads its argument by itself."""
    return walk(terms, lambda value: value in in_memory or value.op in MOVES)


def _is_constant(value: Value) -> bool:
    if value.op == "column_index":
        return value.shape[1] != 1  # a single column would take the numbers of a wider loop's columns
    return value.op == "number" or (value.op in ARITHMETIC and all(map(_is_constant, value.args)))


def list_phases(general: General, phases: Sequence[str]) -> dict[str, Listing]:
    """Lists the steps of each of `phases`, which may be "step", "forward" and "backward"."""
    program, gradients = general.program, general.gradients
    loss = {name: value for name, value in program.outputs.items() if name == "loss"}
    step = _Lister(general, loss | gradients)
    if list(phases) == ["step"]:
        return {"step": step.run()}
    saved = {base(value) for value in program.saved} - set(program.inputs.values())
    backward = _Lister(general, gradients, given=saved).run()
    passes = {"step": step, "forward": _Lister(general, loss, to_save=backward.saved)}
    return {phase: passes[phase].run() if phase in passes else backward for phase in phases}


class _Lister:
    def __init__(
        self, general: General, results: dict[str, Value], given: Collection[Value] = (), to_save: Iterable[Value] = ()
    ) -> None:
        self.general, self.results, self.to_save = general, results, to_save
        program = general.program
        calls = needed(program.values, [*results.values(), *to_save], given)
        self.saved = [value for value in calls if value in given]
        self.views = {value: _memory(value, "input", name) for name, value in program.inputs.items()}
        self.views |= {value: _memory(value, "saved") for value in self.saved}
        self.calls = [value for value in calls if value not in self.views]
        self.copies: dict[Value, list[View]] = {}  # where else a value is wanted
        self.written: dict[View, tuple[CodeSection, int]] = {}  # by which step
        self.sections: dict[CodeSection, list[Value | Loop]] = {section: [] for section in CodeSection}
        self.section: dict[Value, CodeSection] = {}
        for value in program.values:
            self.section[value] = self._section(value)

    def run(self) -> Listing:
        inputs, aliases = self.general.program.inputs, self.general.aliases
        updates = {}
        for name, value in self.results.items():
            view = _memory(value, "result", name)
            if name in aliases:
                updates[inputs[aliases[name]]] = LoopWrite("store", value, value, view)
            else:
                self._route(value, view)
        for value in self.to_save:
            self._route(value, _memory(value, "saved"))
        for value in [value for value in reversed(self.calls) if value.op == "join"] + list(self._must_be_stored()):
            if value not in self.views:
                self._route(value, _memory(value, "scratch"))
        optional = [v for v in self.calls if v in self.general.program.saved and v.op in ELEMENTWISE]
        optional = [value for value in optional if value not in self.views]
        self.views |= {value: _memory(value, "scratch") for value in optional}
        for value in self.calls:
            if value.op in VIEWS:
                source = self.views[value.args[0]]
                self.views[value] = source.cut(value.cuts, value) if value.detail else source.transposed(value)
        for value in [*(value for value in self.copies if value not in self.calls), *self.calls]:
            self._schedule(value)
        self._schedule_updates(updates)
        listing = Listing(self.sections, self.views, self.saved)
        self._drop_unread(optional, listing)
        return listing

    # Where values lie

    def _must_be_stored(self) -> Iterator[Value]:
        for value in self.calls:
            if value.op in MATMULS | SUMS:
                yield value
            for arg in value.args:
                is_repeated = value.op in ELEMENTWISE and arg.shape != value.shape and not _is_constant(arg)
                if is_repeated or value.op in MATMULS | VIEWS | MOVES:
                    yield base(arg)

    def _route(self, value: Value, view: View) -> None:
        """Has `value` written to `view`."""
        if value.op == "transpose":
            return self._route(value.args[0], view.transposed(value.args[0]))
        if value in self.views or value.op == "slice" or (value.op in MATMULS and view.source):
            return self.copies.setdefault(value, []).append(view)
        self.views[value], first = view, 0
        for piece in value.args if value.op == "join" else ():
            along, across = Cut(first, piece.shape[value.detail]), Cut(0, piece.shape[1 - value.detail])
            self._route(piece, view.cut((across, along) if value.detail else (along, across), piece))
            first += along.length
        return None

    # When they are computed

    def _section(self, value: Value) -> CodeSection:
        """Returns the first section in which `value` is known."""
        batch, sections = self.general.batch, [self.section[arg] for arg in value.args]
        if CodeSection.ROWS not in sections and batch not in value.shape:
            return max(sections, default=CodeSection.WEIGHTS)
        return CodeSection.ROWS if batch in value.shape else CodeSection.TOTALS

    def _schedule(self, value: Value) -> None:
        section, view = self.section[value], self.views.get(value)
        if any(self.section[arg] == CodeSection.ROWS for arg in value.args):
            section = CodeSection.ROWS  # a sum over the batch is taken there
        if view and value in self.calls:
            if value.op in MATMULS:
                self.written[view] = (section, len(self.sections[section]))
                self.sections[section].append(value)
            elif value.op in SUMS:
                self._join_a_loop(section, LoopWrite(value.op, value.args[0], value, view))
            elif value.op in ELEMENTWISE | MOVES:
                self._join_a_loop(section, LoopWrite("store", value, value, view))
        for other in self.copies.get(value, []):
            self._join_a_loop(self.section[value], LoopWrite("store", value, value, other))

    def _ready(self, value: Value) -> tuple[CodeSection, int]:
        """Returns the last step that writes any part of `value`."""
        memory = self.views[base(value)]
        steps = (step for view, step in self.written.items() if view.lies_in(memory))
        return max(steps, default=(CodeSection.WEIGHTS, -1))

    def _join_a_loop(self, section: CodeSection, write: LoopWrite) -> None:
        steps, earliest = self.sections[section], 0
        leaves = self.views.keys() - ({write.result} if write.view is self.views.get(write.result) else set())
        for value in _loop_values([write.term], leaves):
            if value in leaves or value.op in MOVES:
                when, step = self._ready(value if value in leaves else value.args[0])
                in_registers = value in leaves and value.op in ELEMENTWISE | MOVES and value.shape == write.term.shape
                earliest = max(earliest, step + (not in_registers) if when == section else 0)
        fitting = (step for step in steps[earliest:] if isinstance(step, Loop) and step.shape == write.term.shape)
        if (loop := next(fitting, None)) is None:
            steps.append(loop := Loop(write.term.shape))
        loop.writes.append(write)
        self.written[write.view] = (section, steps.index(loop))

    def _schedule_updates(self, updates: dict[Value, LoopWrite]) -> None:
        """Takes the write that replaces each input. Those that read one another's inputs share a loop.

        A loop loads all that it needs at a place before it stores there. So only a result that needs such an input
        at another place goes through scratch memory.
        """
        replaced = {self.views[value] for value in updates}
        groups: list[tuple[set[Value], list[LoopWrite]]] = []
        for old, write in updates.items():
            values = _loop_values([write.term], self.views)
            sources = [value.args[0] if value.op in MOVES and value not in self.views else value for value in values]
            reads = {value for value in sources if value in self.views and self.views[value].memory in replaced}
            if sources != values or any(value not in updates or value.shape != old.shape for value in reads):
                held = Value("input", (), old.shape)
                self.views[held], reads = _memory(held, "scratch"), set()
                self._append([replace(write, view=self.views[held])])
                write = LoopWrite("store", held, held, write.view)
            used, writes = {old, *reads}, [write]
            for group in [group for group in groups if group[0] & used]:
                groups.remove(group)
                used, writes = group[0] | used, group[1] + writes
            groups.append((used, writes))
        for _, writes in groups:
            self._append(writes)

    def _append(self, writes: list[LoopWrite]) -> None:
        shape = writes[0].term.shape
        section = CodeSection.ROWS if self.general.batch in shape else CodeSection.TOTALS
        self.sections[section].append(Loop(shape, writes))

    def _drop_unread(self, optional: list[Value], listing: Listing) -> None:
        loops = [step for steps in self.sections.values() for step in steps if isinstance(step, Loop)]
        unread = set(optional).difference(*(listing.body(loop)[0] for loop in loops))
        dropped = [self.views.pop(value) for value in unread]
        for loop in loops:
            loop.writes[:] = [write for write in loop.writes if write.view not in dropped]
