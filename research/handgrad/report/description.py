"""A network in words: what `list`, `show` and the report say of it."""

import inspect
import textwrap
from dataclasses import dataclass

from handgrad.model.networks import DEFAULT_MLP, VARIANTS, parse_network
from handgrad.model.networks.base import Network
from handgrad.model.networks.own.source import Source
from handgrad.model.networks.variant import Variant
from handgrad.report import russian
from handgrad.report.document import Code, Paragraph, Part, Table
from handgrad.report.language import Text, digits, title_in
from handgrad.system.words import printable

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


def _describe_own(net: Network, source: Source, language: str) -> Description:
    words = _OWN_CONVENTIONS(language), "", net.shapes, net.parameter_count, printable(source.derivation)
    return Description(str(source), str(net), net.formula, *words, code=printable(source.text).strip())


def describe(net: Network, language: str = "en") -> Description:
    if isinstance(net.name, Source):
        return _describe_own(net, net.name, language)
    kind, is_variant = type(net), isinstance(net, Variant)
    formula, reading, derivation = net.formula, net.reading, inspect.cleandoc(kind.__doc__ or "")
    if language == "ru":
        equations = next(block for block in derivation.split("\n\n") if "   " in block)  # they stand in columns
        prose = textwrap.fill(russian.DERIVATIONS[net.name if is_variant else "mlp"], 110)
        formula, derivation = map(russian.phrases_translated, (formula, f"{prose}\n\n{equations}"))
        reading = reading and russian.READINGS[net.name]
    return Description(
        network=net.name,
        title=title_in(language, str(net)),
        formula=formula,
        conventions=_CONVENTIONS(language),
        reading=f"{_READING(language)} {reading}".strip() if is_variant else "",
        shapes=net.shapes,
        parameters=net.parameter_count,
        derivation=derivation,
        code="\n".join(textwrap.dedent(inspect.getsource(method)) for method in (kind.forward, kind.backward)).strip(),
    )


def description_parts(about: Description, language: str = "en") -> list[Part]:
    shapes = [[name, str(list(shape))] for name, shape in about.shapes.items()]
    caption = Text("{count} parameters", "Параметров: {count}")(
        language, {"count": digits(f"{about.parameters:,}", language)}
    )
    return [
        Code(f"out = {about.formula}"),
        Paragraph(f"{about.conventions} {about.reading}".strip()),
        Table(Text("parameter|shape", "параметр|размер").split(language), shapes, 2, caption),
        *[Code(about.derivation)] * bool(about.derivation),
        Paragraph(_CODE(language)),
        Code(about.code),
    ]


def catalogue() -> list[dict[str, str]]:
    rows = [
        {"network": str(number), "formula": variant.formula, "sizes": variant.size_rule()}
        for number, variant in VARIANTS.items()
    ]
    formula = parse_network(DEFAULT_MLP).formula
    return [*rows, {"network": "mlp", "formula": formula, "sizes": f"any, such as {DEFAULT_MLP}"}]
