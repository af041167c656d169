"""A network in words: what `list`, `show` and the report say of it."""

import re
import textwrap
from dataclasses import dataclass

from handgrad.model import Network
from handgrad.model.variants import formula_of
from handgrad.report import russian
from handgrad.report.document import Code, Paragraph, Part, Table
from handgrad.report.language import Text, digits, title_in
from handgrad.system.words import printable

_DOCSTRING = re.compile(r'    """.*?"""\n\n', re.DOTALL)
_CONVENTIONS = Text(
    "x is [B, n], one sample a row. FCk(a) = a @ wk + bk, σ is the sigmoid, and [a, b] joins columns. "
    "In the derivation, Σ sums over the batch and ⊙ multiplies elementwise.",
    "x имеет размер [B, n], по одному примеру в строке. FCk(a) = a @ wk + bk, σ — сигмоида, [a, b] — объединение "
    "столбцов. В выводе Σ — сумма по пакету, ⊙ — поэлементное произведение.",
)
_READING = Text(
    "The assignment does not define its usual loss, or say whether layers have a bias. "
    "We use Σ (out − y)² / B, and give every fully connected layer a bias.",
    "Задание не определяет обычную функцию потерь и не говорит, есть ли у слоёв смещение. "
    "Мы берём Σ (out − y)² / B и даём смещение каждому полносвязному слою.",
)
_READINGS = {
    "11": Text("The unshifted layer (k = 0) is one of the m.", "Слой без сдвига (k = 0) входит в число m."),
    "12": Text("The mean is taken before the sigmoid.", "Среднее берётся до сигмоиды."),
    "15": Text(
        "The penalty is averaged over rows, like the loss.", "Штраф усредняется по строкам, как и функция потерь."
    ),
    "16": Text(
        "Both branches end in the one FC2, and the last two smoothed columns are sums of fewer terms.",
        "Обе ветви заканчиваются одним FC2, а в двух последних сглаженных столбцах слагаемых меньше.",
    ),
}
_OWN_CONVENTIONS = Text(
    "x is [B, n], one sample a row. predict is in the code below.",
    "x имеет размер [B, n], по одному примеру в строке. Метод predict приведён в коде ниже.",
)
_CODE = Text(
    "Every hand-derived back end runs this code, in which dloss is 1/B:",
    "Все реализации с выведенным вручную градиентом выполняют этот код, в котором dloss равно 1/B:",
)


@dataclass(frozen=True)
class Description:
    network: str
    title: str
    formula: str
    conventions: str
    reading: str
    shapes: dict[str, tuple[int, ...]]
    parameters: int
    derivation: str
    code: str


def describe(net: Network, language: str = "en") -> Description:
    """The code is the network's whole file, so that a copy of it runs as a network of one's own."""
    source = net.source
    assert source is not None
    formula, derivation, code = formula_of(net), printable(source.derivation), printable(source.text).strip()
    if net.family != "own":
        code = _DOCSTRING.sub("", code, count=1)  # that is the derivation, shown above it
        code = code.replace('target = "labels"', f'target = "{net.target}"')
    readings = [_READING, _READINGS.get(net.name)] if net.family == "variant" else []
    if language == "ru" and net.family != "own":
        equations = next(block for block in derivation.split("\n\n") if "   " in block)  # they stand in columns
        drops = net.family == "mlp" and net.dropout_sites > 0
        prose = textwrap.fill(russian.DERIVATIONS[str(source)] + russian.MASKS * drops, 110)
        formula, derivation = map(russian.phrases_translated, (formula, f"{prose}\n\n{equations}"))
    return Description(
        network=str(net.name),
        title=str(net) if net.family == "own" else title_in(language, str(net)),
        formula=formula,
        conventions=(_OWN_CONVENTIONS if net.family == "own" else _CONVENTIONS)(language),
        reading=" ".join(text(language) for text in readings if text),
        shapes=net.shapes,
        parameters=net.parameter_count,
        derivation=derivation,
        code=code,
    )


def description_parts(about: Description, language: str = "en") -> list[Part]:
    shapes = [[name, str(list(shape))] for name, shape in about.shapes.items()]
    count = digits(f"{about.parameters:,}", language)
    caption = Text("{count} parameters", "Параметров: {count}")(language, {"count": count})
    return [
        Code(f"out = {about.formula}"),
        Paragraph(f"{about.conventions} {about.reading}".strip()),
        Table(Text("parameter|shape", "параметр|размер").split(language), shapes, 2, caption),
        *[Code(about.derivation)] * bool(about.derivation),
        Paragraph(_CODE(language)),
        Code(about.code),
    ]
