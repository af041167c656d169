"""Names, sizes and values as LaTeX, with no more brackets than a reader needs."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from handgrad.compiler.identifiers import identifier
from handgrad.model import Cut, Shape, Symbol, Value
from handgrad.model.primitives import PRIMITIVES

_GREEK = ("alpha", "beta", "gamma", "delta", "epsilon", "lambda", "mu", "phi", "rho", "tau", "theta")
_INDICES = {"plus": "+", "minus": "-"}
_TALL = re.compile(r"\\sum|\\max|\\dfrac")


class Rank(IntEnum):
    """How tightly a formula holds together, from the loosest."""

    SUM = 0
    REDUCTION = 1
    ELEMENTWISE = 2
    SCALED = 3
    MATMUL = 4
    POWER = 5
    ATOM = 6


class Formula(NamedTuple):
    latex: str
    rank: Rank = Rank.ATOM
    is_number: bool = False

    def within(self, rank: Rank) -> str:
        return self.latex if self.rank >= rank else _bracketed(self.latex)


def _bracketed(latex: str, ends: str = "()") -> str:
    return rf"\left{ends[0]}{latex}\right{ends[1]}" if _TALL.search(latex) else f"{ends[0]}{latex}{ends[1]}"


def symbol(name: str) -> str:
    """`w1` and `w_gate` get subscripts, and a word is set upright, so that it is not read as a product of letters."""
    name = name.strip("_") if re.fullmatch(r"_*[A-Za-z]\w*", name, re.ASCII) else identifier(name)
    stem, *indices = re.findall(r"[A-Za-z]+|\d+", name)
    return _word(stem) + f"_{{{','.join(_INDICES.get(word) or _word(word) for word in indices)}}}" * bool(indices)


def _word(word: str) -> str:
    return rf"\{word} " if word in _GREEK else word if len(word) == 1 or word.isdecimal() else rf"\mathrm{{{word}}}"


def size(of: Any, define: bool = False) -> Formula:
    """Writes a size or a number. With `define`, a size that has a name is written by its formula."""
    if not isinstance(of, Symbol):
        return _number(of)
    if of.name and not (of.op and define):
        return Formula("B" if of.name == "batch" else symbol(of.name), is_number=True)
    if of.op in "+-" and isinstance(inner := of.args[1], Symbol) and not inner.name and inner.op in "+-":
        for other in (each for each in of.table.symbols.values() if each.name):  # −1 + (n + 2) is n + 1
            if len(gaps := {a - b for a, b in zip(of.samples, other.samples, strict=True)}) == 1 and (gap := min(gaps)):
                return _arithmetic("+" if gap > 0 else "-", size(other), _number(abs(gap)))
    a, b = map(size, of.args)
    if of.op == "//":
        return Formula(rf"\lfloor {a.within(Rank.SCALED)}/{b.within(Rank.ATOM)}\rfloor ", is_number=True)
    if of.op == "%":
        return Formula(rf"{a.within(Rank.ATOM)}\;\mathrm{{mod}}\;{b.within(Rank.ATOM)}", Rank.SUM, True)
    return _arithmetic(of.op, a, b)


def _number(number: float) -> Formula:
    """1.1111… is written as the 1/0.9 that it came from."""
    if number < 0:
        return Formula(f"-{_number(-number).latex}", Rank.SUM, True)
    if number == int(number) and number < 1e9:
        return Formula(str(int(number)), is_number=True)
    if float(f"{number:.4g}") != number and abs(float(inverse := f"{1 / number:.4g}") * number - 1) < 1e-12:
        return Formula(rf"\frac{{1}}{{{_number(float(inverse)).latex}}}", Rank.POWER, True)
    digits, _, power = f"{number:.6g}".partition("e")
    if not power:
        return Formula(digits, is_number=True)
    return Formula(rf"{digits} \cdot " * (digits != "1") + f"10^{{{int(power)}}}", Rank.SCALED, True)


def shape(of: Shape) -> str:
    return r" \times ".join(size(each).within(Rank.SCALED) for each in of or (1, 1))


def _arithmetic(op: str, a: Formula, b: Formula) -> Formula:
    is_number = a.is_number and b.is_number
    if op in "+-":
        is_loose = op == "-" or b.latex.startswith("-")
        return Formula(f"{a.latex} {op} {b.within(Rank.REDUCTION) if is_loose else b.latex}", Rank.SUM, is_number)
    if op == "/" and b.is_number and not is_number:
        return _scaled(Formula(rf"\frac{{1}}{{{b.latex}}}", Rank.POWER, True), a)
    if op == "/":
        return Formula(rf"\{'frac' if is_number else 'dfrac'}{{{a.latex}}}{{{b.latex}}}", Rank.POWER, is_number)
    if a.is_number or b.is_number:
        return _scaled(a, b) if a.is_number else _scaled(b, a)
    factors = (_bracketed(each.latex) if each.rank == Rank.MATMUL else each.within(Rank.ELEMENTWISE) for each in (a, b))
    return Formula(r" \odot ".join(factors), Rank.ELEMENTWISE)


def _scaled(factor: Formula, a: Formula) -> Formula:
    for top, fraction in ((factor, a), (a, factor)):
        if top.latex.isdecimal() and fraction.latex == PRIMITIVES["dloss"].latex:
            return _arithmetic("/", top, Formula("B", is_number=True))
    body = a.within(Rank.REDUCTION)
    gap = r" \cdot " if re.match(r"\d|\\d?frac", body) else r"\,"
    rank = a.rank if a.rank in (Rank.REDUCTION, Rank.ELEMENTWISE, Rank.MATMUL) else Rank.SCALED
    if (number := factor.latex.removeprefix("-")) != factor.latex and re.fullmatch(r"[\d.]+", number):
        return Formula(f"-{body}" if number == "1" else f"-{number}{gap}{body}", Rank.SUM, a.is_number)
    return Formula(factor.within(Rank.SCALED) + gap + body, rank, a.is_number)


def is_column_test(value: Value) -> bool:
    return value.op == "-" and (value.args[0].op, value.args[1].op) == ("column_index", "number")


def _by_column(value: Value, formulas: Mapping[Value, Formula]) -> Formula | None:
    """Writes nested choices that give each column a formula of its own as one sum, with a term for each column."""
    choices, rest = list[Value](), value
    while rest.op == "if_positive" and is_column_test(test := rest.args[0]) and test.shape == (1, value.shape[1]):
        if test.args[1].detail != value.shape[1] - 2 - len(choices) or (choices and formulas[rest].rank != Rank.SUM):
            return None
        choices, rest = [rest.args[1], *choices], rest.args[2]
    if not choices or len(choices) + 1 != value.shape[1]:
        return None
    terms = (_arithmetic("*", Formula(f"[j = {k}]"), formulas[each]) for k, each in enumerate([rest, *choices]))
    return Formula(" + ".join(term.latex for term in terms), Rank.SUM)


def _selected(value: Value, args: Sequence[Formula], formulas: Mapping[Value, Formula]) -> Formula:
    """Writes if_positive with Iverson's brackets: [a > b] is 1 where that holds, and 0 elsewhere."""
    test = value.args[0]
    is_difference = test.op == "-" and args[0].rank == Rank.SUM
    left, right = (formulas[arg].latex for arg in test.args) if is_difference else (args[0].latex, "0")
    terms = []
    for sign, side in zip((">", r"\leq"), args[1:], strict=True):
        holds = Formula(_bracketed(f"{left} {sign} {right}", "[]"))
        terms += [] if side.latex == "0" else [holds if side.latex == "1" else _arithmetic("*", holds, side)]
    if len(terms) < 2:
        return terms[0] if terms else Formula("0")
    second = terms[1].latex
    return Formula(f"{terms[0].latex} {f'- {second[1:]}' if second[0] == '-' else f'+ {second}'}", Rank.SUM)


def _cuts(value: Value) -> str:
    """Writes a slice as NumPy does. A bound that is an end of the matrix is left out."""

    def bounds(cut: Cut, length: Any) -> str:
        end, is_rising = cut.first + cut.length * cut.step, cut.step > 0
        reaches_edge = any(end == (length + past if is_rising else -1 - past) for past in range(abs(cut.step)))
        first = "" if cut.first == (0 if is_rising else length - 1) else size(cut.first).latex
        step = [str(cut.step).replace("-", "{-}")] * (cut.step != 1)
        return r"{\colon}".join([first, "" if reaches_edge else size(end).latex, *step])

    rows, columns = map(bounds, value.cuts, value.args[0].shape)
    return f"[{rows}]" if columns == r"{\colon}" else rf"[{rows},\,{columns}]"


def formula(value: Value, formulas: Mapping[Value, Formula]) -> Formula:
    """Writes one value. `formulas` has the symbol or the formula of each earlier one."""
    args = [formulas[arg] for arg in value.args]
    match value.op:
        case "*" if value.args[0] is value.args[1]:
            return Formula(f"{args[0].within(Rank.ATOM)}^{{2}}", Rank.POWER, args[0].is_number)
        case "+" | "-" | "*" | "/":
            return _arithmetic(value.op, *args)
        case "exp" if base := power_of(value):
            exponent = formulas[value.args[0].args[0]].latex
            return Formula(f"{formulas[base].within(Rank.ATOM)}^{{{exponent}}}", Rank.POWER)
        case "negate":
            return Formula(f"-{args[0].within(Rank.REDUCTION)}", Rank.SUM, args[0].is_number)
        case "matmul":
            return Formula(rf"{args[0].within(Rank.SCALED)}\,{args[1].within(Rank.POWER)}", Rank.MATMUL)
        case "transpose":
            return Formula(rf"{args[0].within(Rank.ATOM)}^{{\top}}", Rank.POWER)
        case "slice":
            return Formula(args[0].within(Rank.ATOM) + _cuts(value))
        case "join":
            return Formula(_bracketed((r",\;" if value.detail else r";\;").join(arg.latex for arg in args), "[]"))
        case "if_positive":
            return _by_column(value, formulas) or _selected(value, args, formulas)
        case "number":
            return size(value.detail)
        case "row":
            return args[0]
    return _from_table(value, args)


def power_of(value: Value) -> Value | None:
    """Returns `a` if the value is `a ** c`, which is traced as exp(c log a)."""
    if value.op == "exp" and (product := value.args[0]).op == "*":
        exponent, logarithm = product.args
        if (exponent.op, logarithm.op) == ("number", "log") and not (product.name or logarithm.name):
            return logarithm.args[0]
    return None


def _from_table(value: Value, args: Sequence[Formula]) -> Formula:
    places = ", ".join(f"#{k + 1}" for k in range(len(args)))
    template = PRIMITIVES[value.op].latex or rf"\mathrm{{{value.op.replace('_', '')}}}({places})"
    detail = value.detail[0] if isinstance(value.detail, tuple) else value.detail
    template = template.replace("#d", str(detail))
    if template.endswith(" #1"):
        operand = args[0].latex if args[0].rank == Rank.REDUCTION else args[0].within(Rank.MATMUL)
        return Formula(template.replace("#1", operand), Rank.REDUCTION)
    template = template.replace(f"({places})", _bracketed(",\\;".join(arg.latex for arg in args)) if args else "")
    latex = re.sub(r"#(\d)", lambda found: args[int(found[1]) - 1].latex, template)
    rank = Rank.SCALED if template.endswith("^{2}") else Rank.POWER if "frac" in template[:6] else Rank.ATOM
    return Formula(latex, rank, value.op in ("batch", "dloss"))
