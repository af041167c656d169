"""Finds a network by what the user calls it: a variant's number, layer sizes, a layer's name, a file or a class."""

import functools
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

from handgrad.errors import HandgradError, checked_rate, one_of, whole_number
from handgrad.model.contract import MOST_CLASSES
from handgrad.model.layer import Layer
from handgrad.model.layers import FORMULAS
from handgrad.model.network import Network, is_traced
from handgrad.model.source import NetworkSource, Sizes, is_file_name, read_source, require_distinct, source_of_class

_FOLDER = Path(__file__).with_name("variants")
VARIANTS = {int(path.name[1:3]): path for path in sorted(_FOLDER.glob("v[0-9][0-9]_*.py"))}
DEFAULT_MLP = "784-256-10"
_NAMES = "a variant from 1 to 18, layer sizes such as 784-256-10, a layer such as swiglu, or a .py file of your own"


def network(
    variant: int | str | os.PathLike[str] | type[Network],
    n: int | None = None,
    m: int | None = None,
    dropout: float | None = None,
    **sizes: float,
) -> Network:
    """Returns one of the assignment's 18 variants, on `n` inputs (1024 by default). `m` (32) matters to variants 6, 8,
    11 and 14, and `dropout` (0.1) to variant 2.

    It also takes a network of your own: a subclass of `handgrad.Network`, or the path of a .py file that has one,
    which is run. The keywords of its `shapes` are keywords here.
    """
    if not isinstance(name := opened(variant), NetworkSource) and not _is_variant(name):
        raise HandgradError(f"unknown network {variant!r}; the variants are 1 to 18, and a file's name ends in .py")
    return parse_network(name, n, m, dropout, sizes=sizes)


def layer(name: str | os.PathLike[str] | type[Layer], n: int | None = None, **sizes: float) -> Layer:
    """Returns a layer on `n` inputs (1024 by default), for `layer_fn` and `torch_module`.

    The built-in ones are rms_norm, layer_norm, swiglu, gelu_mlp, lora, narrow_mlp and linear_cross_entropy. It also
    takes a layer of your own: a subclass of `handgrad.Layer`, or the path of a .py file that has one, which is run.
    The keywords of its `shapes` are keywords here.
    """
    if not isinstance(source := opened(name, layers=True), NetworkSource):
        source = _layer_source(one_of("layer", source, FORMULAS))
    if not source.is_layer:
        raise HandgradError(f"{source} is a network with a loss of its own; a layer subclasses handgrad.Layer")
    return cast(Layer, source.at(n, sizes))


def mlp(sizes: Iterable[int], loss: str | None = None, dropout: float | None = None) -> Network:
    """Returns a perceptron with these layer sizes, input first.

    `loss` is "cross_entropy" (`y` holds integer labels [B]) or "squared" (`y` is [B, outputs]). It defaults to
    cross-entropy, or with a single output to the squared loss. `dropout` is the share of each hidden layer's values
    that a training step drops.
    """
    if isinstance(sizes, str | bytes) or not isinstance(sizes, Iterable):
        raise HandgradError(f"sizes must be a list of layer sizes, such as [784, 256, 10], not {sizes!r}")
    widths = tuple(whole_number("a layer size", size) for size in sizes)
    if len(widths) < 2:
        raise HandgradError(f"an mlp needs at least two sizes, its input and its output, not {list(widths)}")
    classifies = widths[-1] > 1 if loss is None else one_of("loss", loss, ("cross_entropy", "squared")) != "squared"
    if classifies:
        whole_number("the number of classes", widths[-1], least=2, most=MOST_CLASSES)
    layers = {f"n{k}": width for k, width in enumerate(widths) if k}
    target, rate = "labels" if classifies else "values", 0 if dropout is None else checked_rate(dropout)
    if not rate:
        return built_in_source(0, target).at(widths[0], layers)
    if len(widths) < 3:
        raise HandgradError(f"dropout has no effect on mlp {widths[0]}-{widths[1]}, which has no hidden layer")
    return built_in_source(0, target, drops=True).at(widths[0], {**layers, "dropout": rate})


@functools.cache
def built_in_source(number: int, target: str = "", drops: bool = False) -> NetworkSource:
    """Returns a variant's source, or with 0 the perceptron's."""
    perceptron = _FOLDER / ("perceptron_with_dropout.py" if drops else "perceptron.py")
    source = read_source(str(VARIANTS.get(number, perceptron)), str(number or "mlp"))
    source.family, source.target = "variant" if number else "mlp", target or source.target
    return source


@functools.cache
def _layer_source(name: str) -> NetworkSource:
    source = read_source(str(_FOLDER.with_name("layers") / f"{name}.py"), name)
    source.family = "layer"
    return source


def is_layer(name: str) -> bool:
    return name.is_layer if isinstance(name, NetworkSource) else name in FORMULAS


def opened(name: Any, layers: bool = False) -> str:
    """Turns a user's name for a network into one for `parse_network`. A file's code is run.

    `layers` says whether the caller can work with a layer too.
    """
    found = name.name if isinstance(name, Layer) and is_traced(name) and not layers else _opened(name)
    if is_layer(found) and not layers:
        raise HandgradError(
            f"{found} is a layer, and this needs a whole network; open a layer with handgrad.layer, and put it in "
            "your model with handgrad.layer_fn or handgrad.torch_module"
        )
    return found


def _opened(name: Any) -> str:
    if isinstance(name, Network):
        raise HandgradError(f"give the class {type(name).__name__} itself, and not an instance of it")
    if isinstance(name, type) and issubclass(name, Network):
        return source_of_class(name)
    if isinstance(name, NetworkSource):
        return name
    text = os.fsdecode(name) if isinstance(name, os.PathLike) else str(name)
    return read_source(text) if is_file_name(text) else text


def opened_all(names: Iterable[str], layers: bool = False) -> list[str]:
    require_distinct(found := [opened(name, layers) for name in names])
    return found


def _is_variant(name: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,2}", name)) and int(name) in VARIANTS


def source_named(name: str) -> NetworkSource | None:
    """Returns None if the name is layer sizes."""
    if isinstance(name, NetworkSource):
        return name
    if is_layer(name):
        return _layer_source(name)
    return built_in_source(number) if isinstance(number := sizes_named(name), int) else None


def size_defaults(name: str) -> dict[str, Any]:
    """Returns the network's sizes besides n, with their defaults."""
    return source.defaults if (source := source_named(name)) else {}


def takes_n(name: str) -> bool:
    """Whether the network's width is free."""
    return name.only_n is None if isinstance(name, NetworkSource) else name.strip().isdigit() or is_layer(name)


def sizes_named(text: str) -> int | list[int]:
    """Returns what the command line names: a variant's number, or layer sizes. `mlp` stands for an example of those."""
    name = DEFAULT_MLP if text.strip().lower() == "mlp" else text.strip()
    if re.fullmatch(r"[0-9]{1,20}(-[0-9]{1,20})+", name):
        return [int(size) for size in name.split("-")]
    if not _is_variant(name):
        raise HandgradError(f"unknown network {text!r}; give {_NAMES}")
    return int(name)


def parse_network(
    text: str,
    n: int | None = None,
    m: int | None = None,
    dropout: float | None = None,
    loss: str | None = None,
    sizes: Sizes | None = None,
) -> Network:
    """This opens no file, so it is safe for a name from a record. `open_network` is for one that the user gives.

    `m` and `dropout` matter only to a network that has such a size. Each of `sizes` must be one that it has.
    """
    sizes = dict(sizes or {})
    n = sizes.pop("n", n)
    for name, size in (("m", m), ("dropout", dropout)):
        if size is not None and name in sizes and sizes[name] != size:
            raise HandgradError(f"{name} is given twice, as {size} and as {sizes[name]}")
    if (source := source_named(text)) is None:
        net = mlp(sizes_named(text), loss, sizes.pop("dropout", dropout))  # type: ignore[arg-type]
        if n not in (None, net.n):
            raise HandgradError(f"n = {n} contradicts {net}, whose first size is its n")
        if sizes:
            raise HandgradError(f"{net} has no size {next(iter(sizes))!r}; its name gives its sizes")
        return net
    usual = {"m": m if m is None else whole_number("m", m), "dropout": dropout and checked_rate(dropout)}
    given = {name: size for name, size in usual.items() if size is not None and name in source.defaults}
    if loss is not None and source.family in ("own", "layer"):
        raise HandgradError(f"{text} has a loss of its own, so it takes no --loss")
    if loss is not None and one_of("loss", loss, ("cross_entropy", "squared")) != "squared":
        raise HandgradError(f"variant {text} has the squared loss; for classes, use layer sizes or mlp")
    return source.at(n, given | sizes)


def open_network(
    name: Any,
    n: int | None = None,
    m: int | None = None,
    loss: str | None = None,
    sizes: Sizes | None = None,
    layers: bool = False,
) -> Network:
    require_effect([name := opened(name, layers)], m)
    return parse_network(name, n, m, None, loss, sizes)


def require_effect(names: Sequence[str], m: int | None, dropout: float | None = None) -> None:
    """Refuses a command's --m or --dropout, if none of its networks has that size."""
    sources = list(map(source_named, names))
    sizes = {size for source in sources for size in (source.defaults if source else ["dropout"])}
    titles = ", ".join(source.title() if source else name for source, name in zip(sources, names, strict=True))
    for size, value, takers in (("m", m, "variants 6, 8, 11 and 14"), ("dropout", dropout, "perceptrons, variant 2")):
        if value is not None and size not in sizes:
            raise HandgradError(
                f"--{size} has no effect on {titles}; it is for {takers}, and your own networks that have it"
            )
