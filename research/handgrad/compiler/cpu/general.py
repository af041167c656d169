"""Traces a network once for all its sizes, where its code allows that, and names its values for generated code."""

import contextlib
import io
import random
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from handgrad.compiler.identifiers import identifier, parameter_identifiers, take_name
from handgrad.compiler.lowering import step_for_any_batch
from handgrad.errors import HandgradError
from handgrad.model import Network, Program, Rewriter, Routine, Value
from handgrad.model.contract import Traced, batch_symbol, users_code
from handgrad.model.sizes import SAMPLES, Symbol, SymbolTable, evaluate, holds

_MOST_DRAWS = 5000


@dataclass(frozen=True)
class General:
    """A program whose sizes may be symbols, and in which every name is an identifier."""

    program: Program
    sizes: dict[str, Symbol]  # the batch, and then the network's free sizes
    names: dict[Value, str]  # as in the derivation; two values may have the same

    @property
    def batch(self) -> Any:
        return self.sizes["batch"]

    @property
    def parameters(self) -> list[str]:
        return [name for name in self.program.inputs if name not in ("x", "y")]

    @property
    def gradients(self) -> dict[str, Value]:
        """Each output but the loss, under its name in the code."""
        return {f"d{name}": value for name, value in self.program.outputs.items() if name != "loss"}

    @property
    def aliases(self) -> dict[str, str]:
        """The input that each of `gradients` overwrites, if it has one."""
        return {f"d{output}": name for output, name in self.program.aliases.items()}

    @property
    def derived_sizes(self) -> list[Symbol]:
        """The derived sizes that have a name, each after the ones that it is made of."""
        return [symbol for symbol in self.batch.table.symbols.values() if symbol.op and symbol.name]

    def sizes_in(self, code: Iterable[str]) -> list[Symbol]:
        """Returns the named sizes that some lines of code use."""
        words = {word for line in code for word in re.findall(r"(?<![.\w])\w+", line)}
        return [size for size in (*self.sizes.values(), *self.derived_sizes) if size.name in words]


def general_step(net: Network) -> General:
    """Returns the step of a network that `generalised` gave."""
    program = step_for_any_batch(net, False)
    names = value_names(program)
    names.setdefault(program.outputs["loss"].args[0].args[0], "row_loss")
    sizes = (program.inputs["x"].shape[0], *net.sizes.values())
    return General(program, {size.name: size for size in sizes if isinstance(size, Symbol)}, names)


def general_program(program: Program) -> General:
    """Returns any other program. Its inputs and outputs keep their order."""
    sizes = (size for value in program.inputs.values() for size in value.shape)
    table = next((size for size in sizes if isinstance(size, Symbol)), batch_symbol()).table
    named = {symbol.name: symbol for symbol in table.symbols.values() if symbol.name}
    program = _renamed(program, parameter_identifiers(program.inputs | program.outputs, named))
    free = {name: symbol for name, symbol in named.items() if not symbol.op}
    return General(program, {"batch": free["batch"], **free}, value_names(program))


def value_names(program: Program) -> dict[Value, str]:
    """Returns the derivation's names. The inputs and the outputs come first, so that no other value takes theirs."""
    names = {value: name for name, value in program.inputs.items()}
    for name, value in program.outputs.items():
        names.setdefault(value, name if name == "loss" else f"new_{name}" if name in program.aliases else f"d{name}")
    named = (value for value in program.values if value.name and value.op not in ("number", "row"))
    return names | {value: identifier(value.name) for value in named if value not in names}


def generalised(net: Network) -> tuple[Network, dict[str, int]]:
    """Returns `net` with a symbol for each size that its code allows to be one, and the value of each such symbol."""
    fixed = "n" if net.source and net.source.only_n else None
    sizes = [name for name, size in net.sizes.items() if type(size) is int and name == identifier(name) != fixed]
    if not (found := _with_symbols(net, sizes)):
        free: list[str] = []
        for name in sizes if len(sizes) > 1 else ():
            if more := _with_symbols(net, [*free, name]):
                found, free = more, [*free, name]
    found = found or net
    values = {size.name: net.sizes[name] for name, size in found.sizes.items() if isinstance(size, Symbol)}
    words = parameter_identifiers(net.shapes, values)
    taken = {*values, *words.values(), *(f"d{word}" for word in words.values())}
    for symbol in found.traced.predict.inputs["x"].shape[0].table.symbols.values():
        symbol.name = take_name(identifier(symbol.name), taken) if symbol.op and symbol.name else symbol.name
    # The output of predict is no gradient, though a parameter may be called "out" too.
    programs = (each and _renamed(each, words, each is found.traced.predict) for each in _programs(found.traced))
    traced = Traced({words[name]: shape for name, shape in found.shapes.items()}, *programs)  # type: ignore[arg-type]
    general = Network.of(net.name, found.sizes, traced, net.source)
    return general.with_dx() if net.gives_dx else general, values


def _with_symbols(net: Network, free: Sequence[str]) -> Network | None:
    """Returns None unless the network's code takes symbols for these sizes, and does what it did with numbers."""
    if not (source := net.source) or not free:
        return None
    draw, choices = random.Random(0).uniform, list[dict[str, Any]]()
    for _ in range(_MOST_DRAWS):  # large enough that no layer has a single unit, which would look like broadcasting
        sizes = net.sizes | {name: int(2 ** (draw(10, 24) if name == "n" else draw(2, 9.9))) for name in free}
        choices += [sizes] * source.allows(sizes)
        if len(choices) == SAMPLES:
            break
    else:
        return None
    table = SymbolTable()
    batch, labels = batch_symbol(table), {"n": "n0"} if net.family == "mlp" else {}
    sizes = net.sizes | {name: table.free(labels.get(name, name), (c[name] for c in choices)) for name in free}
    actual = {"batch": batch.samples[0]} | {labels.get(name, name): net.sizes[name] for name in free}
    with contextlib.suppress(HandgradError), users_code(source.file), contextlib.redirect_stdout(io.StringIO()):
        traced = source.tracer(sizes, batch).run(source.is_derived)
        is_assumed_rightly = all(holds(each, actual) for each in table.assumptions)
        if is_assumed_rightly and _steps(traced, actual) == _steps(net.traced, actual):
            return Network.of(net.name, sizes, traced, source)
    return None


def _programs(traced: Traced) -> tuple[Program | None, ...]:
    return traced.predict, traced.loss, traced.derivation, traced.passes


def _steps(traced: Traced, sizes: Mapping[str, int]) -> list[Any]:
    programs = [Rewriter(program.with_sizes(sizes)).run() for program in _programs(traced) if program]
    routines = [Routine(program, program.outputs.values()) for program in programs]
    return [evaluate(tuple(traced.shapes.items()), sizes), *((each.steps, each.results) for each in routines)]


def _renamed(program: Program, words: Mapping[str, str], keeps_outputs: bool = False) -> Program:
    class Renamer(Rewriter):
        def rule(self, value: Value, args: tuple[Value, ...]) -> Value:
            return self.graph.add(value.op, args, words.get(value.detail, value.detail), value.shape)

    new = Renamer(program).run()
    if keeps_outputs:
        return new
    return replace(
        new,
        outputs={words.get(name, name): value for name, value in new.outputs.items()},
        aliases={words.get(output, output): words.get(name, name) for output, name in new.aliases.items()},
    )
