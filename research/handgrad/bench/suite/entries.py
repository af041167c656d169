"""What is timed: the cases, and the contenders."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from handgrad.backends import BACKENDS, device_named
from handgrad.bench.check.schedule import Runner, Subject
from handgrad.bench.config import chosen_backends, require_timeable
from handgrad.errors import HandgradError, one_of, whole_number
from handgrad.model import VARIANTS, Sizes, opened_all, parse_network, takes_n
from handgrad.system.hardware.gpu import find_gpu, require_gpu

SHAPES = {  # (batch, n)
    "gpu": {"small": (256, 1024), "tall": (65536, 1024), "wide": (8192, 8192)},
    "cpu": {"small": (64, 256), "tall": (8192, 512), "wide": (1024, 4096)},
}


@dataclass(frozen=True)
class Contender:
    runner: Runner
    graph: bool | None = None  # for PyTorch, which is timed both with and without a CUDA graph


def contenders(backends: Sequence[str], device: str, precision: str) -> list[Contender]:
    """`backends`, and every baseline."""
    graphs = (False, True) if device == "gpu" else (False,)
    ways: list[tuple[str, bool | None]] = [(name, None) for name in backends if BACKENDS[name].by_hand]
    ways += [(name, graph) for name in ("torch", "torch-compile") for graph in graphs] + [("jax-autodiff", None)]
    return [Contender(Runner(name, device, precision), graph) for name, graph in ways]


def chosen_contenders(names: str | None, device: str | None, precision: str | None) -> list[Contender]:
    device = device_named(device or ("gpu" if find_gpu() else "cpu"))
    precision = precision or ("bf16" if device == "gpu" else "fp32")
    ours, _ = chosen_backends(names or ("triton" if device == "gpu" else "cpp"), device, precision)
    for info in ours:
        if not info.by_hand:
            raise HandgradError(f"{info.name} is a baseline, and those are always timed; name hand-derived back ends")
        require_timeable(Runner(info.name, device, precision))
    if device == "gpu":
        require_gpu()
    return contenders([info.name for info in ours], device, precision)


def _sizes(shape: str, device: str) -> tuple[int, int]:
    if given := re.fullmatch(r"([0-9]{1,20})x([0-9]{1,20})", shape):
        return whole_number("batch", int(given[1])), whole_number("n", int(given[2]))
    return SHAPES[device][one_of("shape", shape, [*SHAPES[device], "BATCHxN such as 8191x8200"])]


def cases(
    names: Sequence[str], shapes: Sequence[str], device: str, sizes: Sizes | None = None
) -> tuple[list[Subject], list[str]]:
    """Each network at each shape, and why any is left out. An mlp takes only the batch from a shape."""
    subjects, left_out, names = [], [], opened_all(names)
    for shape in shapes:
        batch, n = _sizes(shape, device)
        for name in names or map(str, VARIANTS):
            try:
                net = parse_network(name, n if takes_n(name) else None, sizes=sizes)
            except HandgradError as error:
                if names:
                    raise
                left_out.append(f"{error}.")
            else:
                subjects.append(Subject(net.name, shape, net, batch))
    return list(dict.fromkeys(subjects)), left_out
