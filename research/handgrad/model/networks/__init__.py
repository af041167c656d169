"""The maths: one short file a network. Nothing here imports a back end."""

import os
import re
from collections.abc import Iterable
from typing import Any

from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model.networks.base import Network
from handgrad.model.networks.own import definition
from handgrad.model.networks.own.source import Source, is_file_name, read_source, require_distinct, source_of_class
from handgrad.model.networks.perceptron import MOST_CLASSES, Perceptron
from handgrad.model.networks.v01_autoencoder import Autoencoder
from handgrad.model.networks.v02_dropout import Dropout
from handgrad.model.networks.v03_mean_feature import MeanFeature
from handgrad.model.networks.v04_many_outputs import ManyOutputs
from handgrad.model.networks.v05_two_branches import TwoBranches
from handgrad.model.networks.v06_shared_groups import SharedGroups
from handgrad.model.networks.v07_tied_branches import TiedBranches
from handgrad.model.networks.v08_own_groups import OwnGroups
from handgrad.model.networks.v09_tied_head import TiedHead
from handgrad.model.networks.v10_halves import Halves
from handgrad.model.networks.v11_shifts import Shifts
from handgrad.model.networks.v12_skip_mean import SkipMean
from handgrad.model.networks.v13_mirror import Mirror
from handgrad.model.networks.v14_weighted_groups import WeightedGroups
from handgrad.model.networks.v15_penalty import Penalty
from handgrad.model.networks.v16_smoothing import Smoothing
from handgrad.model.networks.v17_even_odd import EvenOdd
from handgrad.model.networks.v18_four_activations import FourActivations
from handgrad.model.networks.variant import Variant

_CLASSES: tuple[type[Variant], ...] = (
    Autoencoder,
    Dropout,
    MeanFeature,
    ManyOutputs,
    TwoBranches,
    SharedGroups,
    TiedBranches,
    OwnGroups,
    TiedHead,
    Halves,
    Shifts,
    SkipMean,
    Mirror,
    WeightedGroups,
    Penalty,
    Smoothing,
    EvenOdd,
    FourActivations,
)
VARIANTS = {variant.number: variant for variant in _CLASSES}
DEFAULT_N, DEFAULT_M, DEFAULT_DROPOUT = 1024, 32, 0.1
DEFAULT_MLP = "784-256-10"
_NAMES = "a variant from 1 to 18, layer sizes such as 784-256-10, or a .py file of your own"


def network(
    variant: int | str | os.PathLike[str] | type[definition.Network],
    n: int | None = None,
    m: int = DEFAULT_M,
    dropout: float = DEFAULT_DROPOUT,
) -> Network:
    """One of the assignment's 18 variants, on `n` inputs (1024). `m` matters to 6, 8, 11 and 14, and `dropout` to 2.

    Or a network of your own: a subclass of `handgrad.Network`, or the path of a .py file that has one, which is run.
    """
    if isinstance(name := opened(variant), Source):
        return parse_network(name, n)
    if not re.fullmatch(r"[0-9]{1,2}", name) or int(name) not in VARIANTS:
        raise HandgradError(f"unknown network {variant!r}; the variants are 1 to 18, and a file's name ends in .py")
    return VARIANTS[int(name)](DEFAULT_N if n is None else n, m, dropout)


def opened(name: Any) -> str:
    """A network as the user names it, for `parse_network`. A file's code is run."""
    if isinstance(name, definition.Network):
        raise HandgradError(f"give the class {type(name).__name__} itself, and not an instance of it")
    if isinstance(name, type) and issubclass(name, definition.Network):
        return source_of_class(name)
    if isinstance(name, Source):
        return name
    text = os.fsdecode(name) if isinstance(name, os.PathLike) else str(name)
    return read_source(text) if is_file_name(text) else text


def opened_all(names: Iterable[str]) -> list[str]:
    require_distinct(found := list(map(opened, names)))
    return found


def takes_n(name: str) -> bool:
    """Whether the network's width is free."""
    return name.only_n is None if isinstance(name, Source) else name.strip().isdigit()


def mlp(sizes: Iterable[int], loss: str | None = None) -> Network:
    """A perceptron with these layer sizes, input first.

    `loss` is "cross_entropy" (`y` holds integer labels [B]) or "squared" (`y` is [B, outputs]). It defaults to
    cross-entropy, or with a single output to the squared loss.
    """
    if isinstance(sizes, str | bytes) or not isinstance(sizes, Iterable):
        raise HandgradError(f"sizes must be a list of layer sizes, such as [784, 256, 10], not {sizes!r}")
    widths = tuple(whole_number("a layer size", size) for size in sizes)
    if len(widths) < 2:
        raise HandgradError(f"an mlp needs at least two sizes, its input and its output, not {list(widths)}")
    classifies = widths[-1] > 1 if loss is None else one_of("loss", loss, ("cross_entropy", "squared")) != "squared"
    if classifies:
        whole_number("the number of classes", widths[-1], least=2, most=MOST_CLASSES)
    return Perceptron(widths, classifies)


def sizes_named(text: str) -> int | list[int]:
    """What the command line names: a variant's number, or layer sizes. `mlp` stands for an example of those."""
    name = DEFAULT_MLP if text.strip().lower() == "mlp" else text.strip()
    if re.fullmatch(r"[0-9]{1,20}(-[0-9]{1,20})+", name):
        return [int(size) for size in name.split("-")]
    if not re.fullmatch(r"[0-9]{1,2}", name) or int(name) not in VARIANTS:
        raise HandgradError(f"unknown network {text!r}; give {_NAMES}")
    return int(name)


def parse_network(
    text: str, n: int | None = None, m: int | None = None, dropout: float | None = None, loss: str | None = None
) -> Network:
    """This opens no file, so it is safe for a name from a record. `open_network` is for one that the user gives."""
    if isinstance(text, Source):
        if loss is not None:
            raise HandgradError(f"{text} has a loss of its own, so it takes no --loss")
        return text.at(text.only_n or DEFAULT_N) if n is None else text.at(n)
    if isinstance(sizes := sizes_named(text), int):
        rate = DEFAULT_DROPOUT if dropout is None else dropout
        return network(sizes, DEFAULT_N if n is None else n, DEFAULT_M if m is None else m, rate)
    net = mlp(sizes, loss)
    if n not in (None, net.n):
        raise HandgradError(f"n = {n} contradicts {net}, whose first size is its n")
    return net


def open_network(name: Any, n: int | None = None, m: int | None = None, loss: str | None = None) -> Network:
    return parse_network(opened(name), n, m, None, loss)
