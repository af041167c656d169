"""A network in words: what `list`, `show` and the report say of it."""

import inspect
import textwrap
from dataclasses import dataclass

from handgrad.document import Code, Paragraph, Part, Table
from handgrad.networks import DEFAULT_MLP, VARIANTS, parse_network
from handgrad.networks.base import Network
from handgrad.networks.variant import Variant

_CONVENTIONS = (
    "x is [B, n], one sample a row. FCk(a) = a @ wk + bk, σ is the sigmoid, and [a, b] joins columns. "
    "In the derivation, Σ sums over the batch and ⊙ multiplies elementwise."
)
_READING = (
    "The assignment does not define its usual loss, or say whether layers have a bias. "
    "We use Σ (out − y)² / B, and give every fully connected layer a bias."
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


def describe(net: Network) -> Description:
    kind = type(net)
    return Description(
        network=net.name,
        title=str(net),
        formula=net.formula,
        conventions=_CONVENTIONS,
        reading=f"{_READING} {net.reading}".strip() if isinstance(net, Variant) else "",
        shapes=net.shapes,
        parameters=net.parameter_count,
        derivation=inspect.cleandoc(kind.__doc__ or ""),
        code="\n".join(textwrap.dedent(inspect.getsource(method)) for method in (kind.forward, kind.backward)).strip(),
    )


def description_parts(about: Description) -> list[Part]:
    shapes = [[name, str(list(shape))] for name, shape in about.shapes.items()]
    return [
        Code(f"out = {about.formula}"),
        Paragraph(f"{about.conventions} {about.reading}".strip()),
        Table(["parameter", "shape"], shapes, 2, f"{about.parameters:,} parameters"),
        Code(about.derivation),
        Paragraph("Every hand-derived back end runs this code, in which dloss is 1/B:"),
        Code(about.code),
    ]


def catalogue() -> list[dict[str, str]]:
    rows = [
        {"network": str(number), "formula": variant.formula, "sizes": variant.size_rule()}
        for number, variant in VARIANTS.items()
    ]
    formula = parse_network(DEFAULT_MLP).formula
    return [*rows, {"network": "mlp", "formula": formula, "sizes": f"any, such as {DEFAULT_MLP}"}]
