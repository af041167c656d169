"""A network in words: what `list`, `show` and the report say of it."""

import re
from dataclasses import dataclass, field

from handgrad.model import Layer, Network
from handgrad.model.variants import formula_of
from handgrad.report.derivation.section import derivation_parts
from handgrad.report.document import Code, Paragraph, Part, Table
from handgrad.report.language import Text, digits, title_in
from handgrad.system.words import printable

_DOCSTRING = re.compile(r'    """.*?"""\n\n', re.DOTALL)
_CONVENTIONS = Text(
    "x is [B, n], one sample a row. FCk(a) = a @ wk + bk is a layer, σ is the sigmoid, and [a, b] joins columns.",
    "Вход x — матрица [B, n], по одному примеру в строке. FCk(a) = a @ wk + bk — полносвязный слой, σ — сигмоида, "
    "[a, b] — объединение по столбцам.",
)
_READING = Text(
    "The assignment does not define its usual loss, or say whether layers have a bias. "
    "We use Σ (out − y)² / B, and give every fully connected layer a bias.",
    "В задании не определены ни «обычная» функция ошибок, ни наличие смещений. Принято, что функция ошибок равна "
    "Σ (out − y)² / B, а смещение есть у каждого полносвязного слоя.",
)
_READINGS = {
    "11": Text("The unshifted layer (k = 0) is one of the m.", "Слой без сдвига (k = 0) считается одним из m слоёв."),
    "12": Text("The mean is taken before the sigmoid.", "Среднее берётся до сигмоиды."),
    "15": Text(
        "The penalty is averaged over rows, like the loss.", "Штраф усредняется по батчу, как и сама функция ошибок."
    ),
    "16": Text(
        "Both branches end in the one FC2, and the last two smoothed columns are sums of fewer terms.",
        "Обе ветви подаются на один слой FC2; в двух последних координатах smooth слагаемых меньше трёх.",
    ),
}
_OWN_CONVENTIONS = Text(
    "x is [B, n], one sample a row. predict is in the code below.",
    "Вход x — матрица [B, n], по одному примеру в строке. Метод predict приведён в коде ниже.",
)
_LAYER_CONVENTIONS = Text(
    "x is [B, n], one sample a row. rms(x) = x / √(mean(x²) + 1e-6) and std(x) = (x − mean) / √(variance + 1e-5), "
    "both along a row. gelu is the tanh form.",
    "Вход x — матрица [B, n], по одному примеру в строке. rms(x) = x / √(mean(x²) + 1e-6) и std(x) = (x − mean) / "
    "√(variance + 1e-5) берутся по строке. Функция gelu вычисляется через tanh.",
)
_LAYER_CODE = Text(
    "Every hand-derived back end runs this code:", "Все реализации с ручным градиентом построены по этому коду:"
)
_CODE = Text(
    "Every hand-derived back end runs this code, in which dloss is 1/B:",
    "Все реализации с ручным градиентом построены по этому коду; dloss в нём равно 1/B:",
)
_PHRASES = {  # of the formulas
    "with x as the target": "целевое значение — сам x",
    "over group k": "по группе k",
    "group k": "группа k",
    "one FC1 for all groups": "один FC1 на все группы",
    "first half": "первая половина",
    "second half": "вторая половина",
    "the loss gains": "к функции ошибок добавляется",
    "with w frozen": "матрица w заморожена",
    "the mean cross-entropy of x w, over the rows whose label is not −100": (
        "средняя кросс-энтропия для x w по строкам, метка которых не равна −100"
    ),
    "into softmax cross-entropy or the squared loss": "затем softmax с кросс-энтропией или квадратичная ошибка",
}


@dataclass(frozen=True)
class Description:
    network: str
    title: str
    formula: str
    conventions: str
    reading: str
    shapes: dict[str, tuple[int, ...]]
    parameters: int
    derivation: str  # in the words of the network's file
    code: str
    is_layer: bool
    steps: list[Part] = field(repr=False)  # the derivation that is made from its program


def describe(net: Network, language: str = "en") -> Description:
    """The code is the network's whole file, so that a copy of it runs as a network of one's own."""
    source = net.source
    assert source is not None
    formula, derivation, code = formula_of(net), printable(source.derivation), printable(source.text).strip()
    if net.family != "own":
        code = _DOCSTRING.sub("", code, count=1)  # the steps that are shown above it say the same
        code = code.replace('target = "labels"', f'target = "{net.target}"')
    readings = [_READING, _READINGS.get(net.name)] if net.family == "variant" else []
    if language == "ru" and net.family != "own":
        for english, russian in _PHRASES.items():
            formula = formula.replace(english, russian)
    return Description(
        network=str(net.name),
        title=str(net) if net.family == "own" else title_in(language, str(net)),
        formula=formula,
        conventions={"own": _OWN_CONVENTIONS, "layer": _LAYER_CONVENTIONS}.get(net.family, _CONVENTIONS)(language),
        reading=" ".join(text(language) for text in readings if text),
        shapes=net.shapes,
        parameters=net.parameter_count,
        derivation=derivation,
        code=code,
        is_layer=isinstance(net, Layer),
        steps=derivation_parts(net, language),
    )


def formula_parts(about: Description, language: str = "en") -> list[Part]:
    shapes = [[name, str(list(shape))] for name, shape in about.shapes.items()]
    count = digits(f"{about.parameters:,}", language)
    caption = Text("{count} parameters", "Всего {count:параметр/параметра/параметров}")(language, {"count": count})
    return [
        Code(f"out = {about.formula}"),
        Paragraph(f"{about.conventions} {about.reading}".strip()),
        Table(Text("parameter|shape", "параметр|размер").split(language), shapes, 2, caption),
    ]


def code_parts(about: Description, language: str = "en") -> list[Part]:
    return [Paragraph((_LAYER_CODE if about.is_layer else _CODE)(language)), Code(about.code)] if about.code else []


def description_parts(about: Description, language: str = "en") -> list[Part]:
    return [*formula_parts(about, language), *about.steps, *code_parts(about, language)]
