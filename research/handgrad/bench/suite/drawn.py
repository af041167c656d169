"""Cases that nobody has tuned for: seeded random shapes of variants, of perceptrons and of the files in `networks/`."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

from handgrad.bench.check.schedule import Subject
from handgrad.errors import HandgradError
from handgrad.model import VARIANTS, Network, Sizes, parse_network, read_source, takes_n
from handgrad.model.networks import size_defaults, source_named

RANDOM = "random"
FILES = sorted(Path(__file__).with_name("networks").glob("[a-z]*.py"))
_VARIANTS, _PERCEPTRONS = 6, 4  # how many of each are drawn
_BATCHES = {"gpu": (64, 65536), "cpu": (16, 8192)}
_WIDTHS = {"gpu": (64, 8192), "cpu": (32, 2048)}
_MOST_VALUES = {"gpu": 2**26, "cpu": 2**22}  # in a batch of the widest layer, as at the standard shapes
_MOST_TERMS = {"gpu": 2**36, "cpu": 2**31}  # rows times parameters
_DRAWS = 1000


def _size(draws: random.Random, least: int, most: int) -> int:
    """Its logarithm is uniform. As among people's own sizes, half are multiples of 64, and a quarter are any number."""
    size = least * (most / least) ** draws.random()
    unit = min((64, 64, 8, 1)[int(4 * draws.random())], 2 ** int(math.log2(size)))
    return unit * round(size / unit)


def _perceptron(draws: random.Random, device: str) -> str:
    least, most = _WIDTHS[device]
    widths = [_size(draws, least, most // 2) for _ in range(2 + int(3 * draws.random()))]
    return "-".join(map(str, [*widths, _size(draws, 2, 1000)]))


def _default_networks(device: str, seed: int) -> list[str]:
    draws = random.Random(seed)  # of its methods, only `random` is promised to stay the same in every Python
    variants = sorted(sorted(VARIANTS, key=lambda _: draws.random())[:_VARIANTS])
    perceptrons = [_perceptron(draws, device) for _ in range(_PERCEPTRONS)]
    return [*map(str, variants), *perceptrons, *(read_source(str(path), path.name) for path in FILES)]


def _fits(net: Network, batch: int, device: str) -> bool:
    widest = max(net.n, net.widest_layer)
    return batch * widest <= _MOST_VALUES[device] and batch * net.parameter_count <= _MOST_TERMS[device]


def _drawn_case(name: str, device: str, given: Sizes, seed: int) -> Subject:
    """It draws the batch, and `n` and `hidden` where they are free, until the network allows them."""
    draws, source = random.Random(f"{seed} {name}"), source_named(name)
    free = ["n"] * takes_n(name) + ["hidden"] * ("hidden" in size_defaults(name))
    for _ in range(_DRAWS):
        batch = _size(draws, *_BATCHES[device])
        sizes = {size: _size(draws, *_WIDTHS[device]) for size in free} | dict(given)
        if source and "n" in sizes and given.keys() <= {"n", *source.defaults} and not source.allows(sizes):
            continue
        if _fits(net := parse_network(name, sizes=sizes), batch, device):
            return Subject(net.name, RANDOM, net, batch)
    raise HandgradError(f"no random shape suits {name}; give its shape as BATCHxN")


def drawn_cases(names: Sequence[str], device: str, sizes: Sizes, seed: int) -> list[Subject]:
    """One case for each network. A network gets the same shape from a seed, whichever others are named."""
    return [_drawn_case(name, device, sizes, seed) for name in names or _default_networks(device, seed)]
