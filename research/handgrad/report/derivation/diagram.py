"""A picture of a network's plain formula: a box for each layer and each function, from the input down to the loss."""

import itertools
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass, field

from matplotlib.figure import Figure as Canvas
from matplotlib.font_manager import FontProperties
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch
from matplotlib.path import Path
from matplotlib.textpath import text_to_path

from handgrad.compiler.cpu.general import generalised
from handgrad.model import ARITHMETIC, Network, Program, Value
from handgrad.report import latex
from handgrad.report.derivation import notation
from handgrad.report.derivation.notation import Formula
from handgrad.report.derivation.steps import plain_formula
from handgrad.report.document import Figure
from handgrad.report.language import Text, formula
from handgrad.system.figures import png_of

MOST_BOXES = 80  # a picture of more could not be read
_LONGEST = 90  # characters of LaTeX in a box that holds several operations
_FONT_SIZE, _HEIGHT, _ROW, _GAP, _MARGIN = 12, 24, 45, 34, 46  # in points
_LOW, _LOWER = re.compile(r"\\(sum|dfrac|left|right)"), {r"\sum": r"\Sigma", r"\dfrac": r"\frac"}  # to fit a box
_DPI = 192  # twice a page's
_INPUT, _WEIGHTED, _PLAIN = "#ffffff", "#dcebf7", "#f3f1ea"
_CAPTION = Text(
    "The network. • is what arrives by an arrow, and the label of an arrow is its number of columns. The blue boxes "
    "have parameters.",
    "Схема сети. Знак • обозначает то, что пришло по стрелке; у стрелки подписано число столбцов. В голубых блоках "
    "есть обучаемые параметры.",
)


@dataclass(eq=False)
class _Box:
    """One with no label only keeps room for an arrow that passes its row."""

    label: str
    sources: list["_Box"] = field(default_factory=list)
    columns: str = ""
    colour: str = _PLAIN
    row: int = 0
    x: float = 0
    width: float = 0


def _boxes(program: Program) -> list[_Box]:
    """Only what depends on x has a box. Arithmetic joins the box above it, if nothing else needs that one's result."""
    x, users = program.inputs["x"], defaultdict[Value, set[Value]](set)
    for value in program.values:
        for arg in value.args:
            users[arg].add(value)
    formulas = {value: Formula(notation.symbol(name)) for name, value in program.inputs.items()}
    weighted = {value for name, value in program.inputs.items() if name not in ("x", "y")}
    boxes = {x: _Box("x", [], notation.size(x.shape[1]).latex, _INPUT)}
    for value in (value for value in program.values if value.op != "input"):
        above = [arg for arg in dict.fromkeys(value.args) if arg in boxes]
        weighted |= {value} if weighted.intersection(value.args) and not above else set()
        inner = [arg for arg in above if arg is not x and users[arg] == {value} and _may_join(value, arg)]
        sources = list(
            dict.fromkeys(s for arg in above for s in (boxes[arg].sources if arg in inner else [boxes[arg]]))
        )
        if len(sources) > 1:
            inner, sources = [], [boxes[arg] for arg in above]
        dots = {arg: Formula(r"{\bullet}") for arg in boxes if arg not in inner}
        formulas[value] = notation.formula(value, formulas | dots)
        if inner and len(formulas[value].latex) > _LONGEST:
            inner, sources = [], [boxes[arg] for arg in above]
            formulas[value] = notation.formula(value, formulas | dict.fromkeys(boxes, Formula(r"{\bullet}")))
        if above:
            colours = [boxes.pop(arg).colour for arg in inner]
            colour = _WEIGHTED if _WEIGHTED in colours or weighted.intersection(value.args) else _PLAIN
            columns = notation.size(value.shape[1]).latex if value.shape else ""
            boxes[value] = _Box(formulas[value].latex, sources, columns, colour, 1 + max(s.row for s in sources))
        if len(boxes) > MOST_BOXES:
            return []
    if (result := next(iter(program.outputs.values()))) in boxes and not result.shape:
        boxes[result].label, boxes[result].colour = f"L = {boxes[result].label}", _INPUT
    return list(boxes.values())


def _may_join(value: Value, arg: Value) -> bool:
    """An activation function keeps its own box, and so does the difference from the target."""
    if not value.shape:
        return arg.op == "-"
    is_target = any(each.op == "input" and each.detail in ("x", "y") for each in value.args)
    is_operator = value.op in (*"+-*/", "negate", "if_positive") and not (value.op == "-" and is_target)
    return is_operator or (value.op in ARITHMETIC and notation.power_of(value) is not None)


def _rows(boxes: list[_Box]) -> list[list[_Box]]:
    """Places each box under the mean of its sources, as far as its neighbours allow."""
    rows: list[list[_Box]] = [[] for _ in range(1 + max(box.row for box in boxes))]
    for box in boxes:
        for place, source in enumerate(box.sources):
            for passed in range(source.row + 1, box.row):
                rows[passed].append(source := _Box("", [source], row=passed))
            box.sources[place] = source
        rows[box.row].append(box)
    order = _left_to_right(boxes[-1])
    for row in rows[1:]:
        for box in row:
            box.x = statistics.mean(source.x for source in box.sources)
        wanted = statistics.mean(box.x for box in row)
        row.sort(key=lambda box: (round(box.x), order.get(box, 0)))
        for left, right in itertools.pairwise(row):
            right.x = max(right.x, left.x + (left.width + right.width) / 2 + _GAP)
        shift = wanted - statistics.mean(box.x for box in row)
        for box in row:
            box.x += shift
    return rows


def _left_to_right(last: _Box) -> dict[_Box, int]:
    """Numbers the boxes so that a first operand comes before a second one."""
    order, waiting = dict[_Box, int](), [last]
    while waiting:
        if (box := waiting.pop()) not in order:
            order[box] = len(order)
            waiting += box.sources[::-1]
    return order


def diagram(net: Network, language: str = "en") -> Figure | None:
    """Returns None for a network with more than MOST_BOXES boxes."""
    traced = generalised(net)[0].traced
    for size in traced.predict.inputs["x"].shape[0].table.symbols.values():
        size.name = "" if size.op else size.name  # the picture has no legend, so it says n/16 and not "hidden"
    if not (boxes := _boxes(plain_formula(net, traced))):
        return None
    font = FontProperties(size=_FONT_SIZE, math_fontfamily=latex.FONT)
    for box in boxes:
        low = _LOW.sub(lambda found: _LOWER.get(found[0], ""), box.label)
        box.label = latex.for_matplotlib(formula(low, language).strip("$"))
        box.width = 18 + text_to_path.get_text_width_height_descent(box.label, font, ismath=True)[0]
    rows = _rows(boxes)
    placed = [box for row in rows for box in row]
    left = min(box.x - box.width / 2 for box in placed) - _MARGIN
    width, height = max(box.x + box.width / 2 for box in placed) + _MARGIN - left, _ROW * (len(rows) - 1) + _HEIGHT + 14
    canvas = Canvas(figsize=(width / 72, height / 72))
    axes = canvas.add_axes((0, 0, 1, 1), xlim=(left, left + width), ylim=(height - _HEIGHT / 2 - 7, -_HEIGHT / 2 - 7))
    axes.set_axis_off()
    for box in boxes:
        y, corner = _ROW * box.row, (box.x - box.width / 2, _ROW * box.row - _HEIGHT / 2)
        shape = FancyBboxPatch(corner, box.width, _HEIGHT, "round,pad=0,rounding_size=5", lw=0.7)
        axes.add_patch(shape).set(facecolor=box.colour, edgecolor="#555555")
        axes.text(box.x, y, box.label, fontproperties=font, ha="center", va="center")
        for place, source in enumerate(sorted(box.sources, key=lambda source: source.x)):
            end = box.x + box.width * 0.6 * ((place + 0.5) / len(box.sources) - 0.5)
            axes.add_patch(_arrow(source, end, y - _HEIGHT / 2))
        if box.columns and (below := [each.x for each in placed if box in each.sources]):
            goes_right = min(below) >= box.x - 1 and max(below) > box.x + 1
            forks = min(below) < box.x - 1 and max(below) > box.x + 1
            spot = (
                (box.x + box.width / 2 + 4, y + 4)
                if forks
                else (box.x + (-5 if goes_right else 5), y + _HEIGHT / 2 + 10)
            )
            label = axes.text(spot[0], spot[1], f"${box.columns}$", ha="right" if goes_right else "left")
            label.set(fontsize=9, math_fontfamily=latex.FONT, color="#555555")
    return Figure("network", png_of(canvas, _DPI), _CAPTION(language), round(width * 96 / 72))


def _arrow(source: _Box, x: float, y: float) -> FancyArrowPatch:
    points = [(x, y)]
    while not source.label:
        points += [(source.x, _ROW * source.row + side * _HEIGHT / 2) for side in (1, -1)]
        (source,) = source.sources
    points.append((source.x, _ROW * source.row + _HEIGHT / 2))
    return FancyArrowPatch(path=Path(points[::-1]), arrowstyle="-|>", mutation_scale=8, lw=0.7, color="#555555")
