"""A network's step as a list of equations. Nothing is fused or reordered, so that they read as the derivation does."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from handgrad.compiler.codegen.equations import Names, formula
from handgrad.compiler.cpu.general import General, generalised, value_names
from handgrad.errors import HandgradError
from handgrad.model import VIEWS, Cut, Network, Program, Rewriter, Symbol, Value, dropout, evaluate, is_whole, needed
from handgrad.model.arrays import OPERATORS
from handgrad.model.sizes import SAMPLES, holds

_DROPOUTS = ("dropout", "dropout_keep")


class Mask(NamedTuple):
    """An input of the step: 1 where dropout keeps a value, and 0 elsewhere."""

    name: str
    site: int
    rate: float
    columns: Any


class Equation(NamedTuple):
    value: Value
    name: str
    text: str  # the right side


@dataclass(frozen=True)
class Step:
    net: Network  # with symbols for its sizes, and identifiers for its parameters
    defaults: dict[str, int]  # the batch, and each size that is a symbol
    rules: list[Symbol]  # what other sizes must meet
    files: dict[str, str]  # each parameter's name under `--case`
    masks: list[Mask]
    derivation: General  # gives the mean "loss", and each parameter's gradient
    plain: General  # gives the "loss" by the plain formula

    def allows(self, sizes: Mapping[str, int]) -> bool:
        return all(holds(rule, sizes) for rule in self.rules)

    def small_sizes(self) -> dict[str, int]:
        """Returns small sizes that the rules allow, and that are no multiples of a tile. Else the defaults serve."""
        others = [name for name in self.defaults if name not in ("batch", "n", "n0")]
        for n, other in itertools.product((75, 70, 135, 270), (5, 21, None)):
            sizes = dict.fromkeys(self.defaults, n) | {name: other or self.defaults[name] for name in others}
            if self.allows(sizes := sizes | {"batch": 7}):
                return sizes
        return self.defaults | {"batch": 7}


def step_of(net: Network, batch: int, files: Iterable[str]) -> Step:
    """`files` has the name of each parameter's file under `--case`."""
    if net.traced.derivation is None:
        raise HandgradError(f"{net.name} has no forward and backward; write them, and then export it")
    net, free = generalised(net)
    derivation, plain, defaults = net.traced.derivation, net.traced.loss, {"batch": batch, **free}
    assert derivation and plain
    rows = derivation.inputs["x"].shape[0]
    sizes = {size.name: size for size in (rows, *net.sizes.values()) if isinstance(size, Symbol)}
    masks = _masks([*plain.values, *derivation.values], defaults)
    derived, formula_alone = (_Plain(each, net, masks).run() for each in (_with_mean_loss(derivation, net), plain))
    return Step(
        net=net,
        defaults=defaults,
        rules=rows.table.conditions(),
        files=dict(zip(net.shapes, files, strict=True)),
        masks=list(masks.values()),
        derivation=General(derived, sizes, _numbered(derived, value_names(derived))),
        plain=General(formula_alone, sizes, _numbered(formula_alone, _plain_names(formula_alone))),
    )


def equations(
    program: Program, names: Names, results: list[Value], given: Collection[Value] = (), language: str = "numpy"
) -> list[Equation]:
    """Returns an equation for each value that has a name, is a result, or is used twice."""
    computed = [v for v in needed(program.values, results, given) if v not in given and v.op != "input"]
    uses, found = Counter(arg for value in computed for arg in value.args), []
    for value in computed:
        if (
            value in names
            or value in results
            or (uses[value] > 1 and value.op not in VIEWS | {"number", "column_index"})
        ):
            text = str(formula(value, names, language))
            found.append(Equation(value, names[value], text))
    return found


def passes(general: General, names: Names) -> tuple[list[Equation], list[Equation]]:
    """Returns the equations of forward, and those of backward, which may use any value that forward has named."""
    program = general.program
    forward = equations(program, names, [program.outputs["loss"], *program.saved])
    given = {equation.value for equation in forward}
    return forward, equations(program, names, list(general.gradients.values()), given)


def _with_mean_loss(derivation: Program, net: Network) -> Program:
    rows = Value("batch", (), (1, 1))
    shares = Value("/", (derivation.outputs["loss"], rows), derivation.outputs["loss"].shape)
    mean = Value("column_sum", (shares,), (1, 1))
    outputs = {"loss": mean} | {name: derivation.outputs[name] for name in net.shapes}
    return replace(derivation, values=(*derivation.values, rows, shares, mean), outputs=outputs)


def _mask_key(value: Value) -> tuple[int, int]:
    site, level = value.detail
    return site, dropout.threshold(level) if value.op == "dropout" else level


def _masks(values: Iterable[Value], sizes: Mapping[str, int]) -> dict[tuple[int, int], Mask]:
    """A site that is used at several widths has the widest mask, of which the others take the first columns."""
    widths: dict[tuple[int, int], list[Any]] = {}
    for value in (value for value in values if value.op in _DROPOUTS):
        widths.setdefault(_mask_key(value), []).append(value.shape[1])
    masks: dict[tuple[int, int], Mask] = {}
    for (site, threshold), columns in sorted(widths.items()):
        widest = max(columns, key=lambda width: evaluate(width, sizes))
        for other in (width for width in columns if width is not widest):
            if symbol := next((size for size in (widest, other) if isinstance(size, Symbol)), None):
                symbol.table.assume(">=", widest, other)
        earlier = sum(mask.site == site for mask in masks.values())  # at other rates
        name = f"mask{site}" + f"_{earlier + 1}" * bool(earlier)
        masks[site, threshold] = Mask(name, site, round(threshold / 2**32, 8), widest)
    return masks


def _numbered(program: Program, names: dict[Value, str]) -> dict[Value, str]:
    """A loop over layers binds one name many times. Forward counts these up from 1, and backward down to 1."""
    numbered = dict(names)
    ends = {*program.inputs.values(), *program.outputs.values()}
    for values in (program.forward, program.backward[::-1]):
        groups: dict[str, list[Value]] = {}
        for value in (value for value in values if value in names and value not in ends):
            groups.setdefault(names[value], []).append(value)
        for name, group in groups.items():
            if len(group) > 1 and not name[-1].isdigit():
                numbered |= {value: f"{name}{k}" for k, value in enumerate(group, 1)}
    return numbered


def _plain_names(plain: Program) -> dict[Value, str]:
    """The network's output is called `out`, if it has no other name."""
    names, y = value_names(plain), plain.inputs.get("y", plain.inputs["x"])
    outs = (value.args[0] for value in plain.values if value.op in ("-", "cross_entropy") and value.args[1] is y)
    if (out := next(outs, None)) and out.op != "number":
        names.setdefault(out, "out")
    return names


def _reciprocal_of(number: Any) -> Symbol | None:
    is_reciprocal = isinstance(number, Symbol) and number.op == "/" and number.args[0] == 1
    return number.args[1] if is_reciprocal and is_whole(number.args[1]) else None


class _Plain(Rewriter):
    """Makes each parameter a matrix and each dropout mask an input, and computes what is made of numbers alone."""

    def __init__(self, program: Program, net: Network, masks: Mapping[tuple[int, int], Mask]) -> None:
        super().__init__(program)
        self._shapes, self._masks, self._batch = net.matrix_shapes, masks, program.inputs["x"].shape[0]
        self._spelt_out: dict[float, Symbol] = {}  # 1 / (1 − 0.1) says more than 1.1111111111111112 does
        for rate in (mask.rate for mask in masks.values() if mask.rate < 1):
            kept = Symbol((1 - rate,) * SAMPLES, self._batch.table, "", "-", (1, rate))
            scale = Symbol((1 / (1 - rate),) * SAMPLES, self._batch.table, "", "/", (1, kept))
            self._spelt_out |= {1 - rate: kept, 1 / (1 - rate): scale}

    def run(self) -> Program:
        masks = {m.name: self.graph.add("input", (), m.name, (self._batch, m.columns)) for m in self._masks.values()}
        program = super().run()
        values = dict.fromkeys([*masks.values(), *program.values])
        return replace(program, values=tuple(values), inputs=program.inputs | masks)

    def rule(self, value: Value, args: tuple[Value, ...]) -> Value:
        add = self.graph.add
        if args and all(arg.op == "number" for arg in args):
            return self._folded(value.op, *(arg.detail for arg in args))
        match value.op:
            case "input":
                return add("input", (), value.detail, self._shapes.get(value.detail, value.shape))
            case "number":
                return self._number(value.detail)
            case "batch" | "dloss":
                return self._number(self._batch if value.op == "batch" else 1 / self._batch)
            case "row" | "reshape":
                return args[0]
            case "dropout_keep":
                return self._mask(value)
            case "dropout":
                return add("/", (add("*", (args[0], self._mask(value))), self._number(1 - value.detail[1])))
            case "*":
                for factor, other in (args, args[::-1]):
                    if factor.op == "number" and (divisor := _reciprocal_of(factor.detail)) is not None:
                        return add("/", (other, self._number(divisor)))
        return super().rule(value, args)

    def _mask(self, value: Value) -> Value:
        mask = self._masks[_mask_key(value)]
        whole = self.graph.add("input", (), mask.name, (self._batch, mask.columns))
        return self.graph.add("slice", (whole,), (None, Cut(0, value.shape[1])))

    def _folded(self, op: str, *numbers: Any) -> Value:
        """2 · (1 / batch) is written 2 / batch."""
        result = OPERATORS[op](*numbers)
        if op == "*" and isinstance(result, Symbol) and (divisor := _reciprocal_of(numbers[1])) is not None:
            result = Symbol(result.samples, result.table, "", "/", (numbers[0], divisor))
        return self._number(result)

    def _number(self, number: Any) -> Value:
        if isinstance(number, float):
            is_small_integer = number.is_integer() and abs(number) < 2**24
            number = int(number) if is_small_integer else self._spelt_out.get(number, number)
        return self.graph.add("number", (), number)
