"""LaTeX as plain text for a terminal, and as SVG for a page, which then needs no script, font or network.

The formulas keep to what Matplotlib, Jupyter and GitHub can all typeset.
"""

import html
import re
from collections.abc import Callable, Iterator
from typing import Any

FONT = "cm"  # Computer Modern, which comes with Matplotlib
_TOKEN = re.compile(r"\\[A-Za-z]+ ?|\\.|.")
_SIGNS = {
    **{"top": "ᵀ", "odot": "⊙ ", "cdot": "· ", "times": "× ", "sum": "Σ", "partial": "∂", "sigma": "σ", "pm": "± "},
    **{"vert": "|", "Vert": "‖", "leq": "≤ ", "lfloor": "⌊", "rfloor": "⌋", "lceil": "⌈", "rceil": "⌉", "ldots": "…"},
    **{"bullet": "•", "colon": ":", "to": " → ", "left": "", "right": "", "mathrm": "", ",": " ", ";": " "},
}
_RAISED = {"ᵀ": "ᵀ", "2": "²"}
_LOWERED = {"+": "₊", "−": "₋", "±": "±"}
_EM = 100  # of the outlines, in their own units
_SIZE = 1.1  # of a formula against the text around it, since Computer Modern looks small


def each_formula(text: str, of_words: Callable[[str], str], of_formula: Callable[[str], str]) -> str:
    return "".join((of_formula if k % 2 else of_words)(piece) for k, piece in enumerate(text.split("$")))


def plain(text: str) -> str:
    """Returns text that has formulas between dollar signs, with those in Unicode."""
    return each_formula(text, str, lambda latex: " ".join("".join(_pieces(iter(_TOKEN.findall(latex)))).split()))


def _pieces(tokens: Iterator[str]) -> Iterator[str]:
    """Yields the text of each token or group, up to the end of the group that is being read."""

    def operand() -> str:
        text = next(_pieces(tokens))
        return f"({text})" if re.search("[ /]", text) else text

    for token in tokens:
        command = token[1:].strip() if token.startswith("\\") else None
        if token == "}":
            return
        if token == "{":
            yield "".join(_pieces(tokens)).strip()
        elif command in ("frac", "dfrac"):
            yield ("({}/{})" if command == "frac" else "{}/{}").format(operand(), operand())
        elif command == "sqrt":
            yield f"√{operand()}"
        elif token == "^":
            yield _RAISED.get(power := operand(), f"^{power}")
        elif token == "_":
            yield index if (index := operand()).isdecimal() else _LOWERED.get(index, f"_{index}")
        else:
            yield token.replace("-", "−") if command is None else _SIGNS.get(command, command)


def for_matplotlib(latex: str) -> str:
    """Matplotlib leaves room around a transpose's sign, and none around a sum's."""
    latex = re.sub(r"\\(sum|max|Sigma)_\{[^}]*\}", r"\\,\g<0>\\,", latex.replace(r"{\top}", r"{\!\top\!}"))
    return f"${latex}$"


class Typesetter:
    """Draws the formulas of one page. They share the outlines of their glyphs, which `definitions` gives."""

    def __init__(self) -> None:
        self._outlines: dict[str, Any] = {}

    def svg(self, latex: str) -> str:
        from matplotlib.font_manager import FontProperties
        from matplotlib.textpath import text_to_path

        font = FontProperties(size=_EM, math_fontfamily=FONT)
        text = for_matplotlib(latex)
        width, height, depth = text_to_path.get_text_width_height_descent(text, font, ismath=True)
        glyphs, outlines, rules = text_to_path.get_glyphs_mathtext(font, text, self._outlines, True)
        self._outlines |= outlines
        numbers = {name: number for number, name in enumerate(self._outlines)}
        shapes = [
            f'<use href="#glyph-{numbers[name]}" transform="translate({x:.0f} {y:.0f}) scale({scale:.3g})"/>'
            for name, x, y, scale in glyphs
        ]
        shapes += [f'<path d="{_path(*rule)}"/>' for rule in rules]
        wide, high, low = (f"{length * _SIZE / _EM:.2f}em" for length in (width, height, -depth))
        return (
            f'<svg class="maths" role="img" aria-label="{html.escape(plain(f"${latex}$"))}" '
            f'viewBox="0 {depth - height:.0f} {width:.0f} {height:.0f}" '
            f'style="width: {wide}; height: {high}; vertical-align: {low}">'
            f'<g transform="scale(1 -1)">{"".join(shapes)}</g></svg>'
        )

    def definitions(self) -> str:
        paths = (f'<path id="glyph-{k}" d="{_path(*outline)}"/>' for k, outline in enumerate(self._outlines.values()))
        return f'<svg class="glyphs"><defs>{"".join(paths)}</defs></svg>' if self._outlines else ""


def _path(points: Any, codes: Any) -> str:
    from matplotlib.path import Path

    if not len(points):
        return ""
    letters = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE3: "Q", Path.CURVE4: "C"}
    return "".join(
        letters[code] + " ".join(f"{number:.1f}" for number in numbers) if code in letters else "Z"
        for numbers, code in Path(points, codes).iter_segments(simplify=False)
    )
