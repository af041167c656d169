"""What is timed: the ways of calling us, their contenders, and the cases."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from handgrad.backends import BACKENDS, device_named
from handgrad.bench.check.schedule import Runner, Subject
from handgrad.bench.config import chosen_backends, require_timeable
from handgrad.bench.suite.drawn import RANDOM, drawn_cases
from handgrad.compiler.cost import step_cost
from handgrad.errors import HandgradError, checked_seed, one_of, whole_number
from handgrad.model import PRECISIONS, VARIANTS, Network, Sizes, opened_all, parse_network, takes_n
from handgrad.system.hardware.gpu import find_gpu, require_gpu

SHAPES = {  # (batch, n)
    "gpu": {"small": (256, 1024), "tall": (65536, 1024), "wide": (8192, 8192)},
    "cpu": {"small": (64, 256), "tall": (8192, 512), "wide": (1024, 4096)},
}
TRAINED = {  # perceptrons, with their batches
    "gpu": {"784-256-10": 256, "784-1024-1024-10": 4096, "10000-30000-10": 256},
    "cpu": {"784-256-10": 256, "784-1024-1024-10": 1024},
}
# A step's fixed seconds, FLOP/s and bytes a second, very roughly. They decide only how many steps are timed at once.
_RATES = {"gpu": (1e-5, 5e14, 2e12), "cpu": (2e-5, 2e11, 2e10)}


class Way(NamedTuple):
    title: str
    baseline_way: str  # the way in which its baselines are timed
    backends: tuple[str, ...]
    precisions: tuple[str, ...] = tuple(PRECISIONS)


_OURS = tuple(name for name, info in BACKENDS.items() if info.by_hand)
WAYS = {
    "train": Way("train, a whole step", "train", _OURS, ("fp32", "tf32", "fp16", "bf16")),
    "scan": Way("loss_fn with Adam in a scan", "scan", ("jax", "cpp", "triton", "wmma")),
    "graph": Way("value_and_grad in your CUDA graph", "step", ("triton", "wmma", "cublas")),
    "call": Way("value_and_grad", "step", _OURS),
    "call-fp32": Way("value_and_grad on float32 weights", "step", _OURS, ("fp16", "bf16")),
    "step": Way("the kernels alone", "step", _OURS),
}


@dataclass(frozen=True)
class Contender:
    runner: Runner
    graph: bool | None = None  # for PyTorch, which is timed both with and without a CUDA graph
    way: str = "step"


def baselines(way: str, device: str, precision: str) -> list[Contender]:
    """A training loop on a GPU is compiled and captured, since eager PyTorch is several times slower there."""
    way, on_gpu = WAYS[way].baseline_way, device == "gpu"
    in_torch: list[tuple[str, bool | None]] = []
    if way == "train" and on_gpu:
        in_torch = [("torch-compile", True)]
    elif way != "scan":
        in_torch = [(name, graph) for name in ("torch", "torch-compile") for graph in (False, True)[: 1 + on_gpu]]
    named = [*in_torch, ("jax-autodiff", None)]
    return [Contender(Runner(name, device, precision), graph, way) for name, graph in named]


def chosen_contenders(
    names: str | None, device: str | None, precision: str | None, ways: str | None = None, is_whole: bool = False
) -> list[Contender]:
    """Ours in each way, and then each baseline once. By default, only the whole benchmark includes an optimizer."""
    named = None if ways is None else {one_of("way", way.strip(), WAYS) for way in ways.split(",")}
    device = device_named(device or ("gpu" if find_gpu() else "cpu"))
    precision = precision or ("bf16" if device == "gpu" else "fp32")
    infos, _ = chosen_backends(names or ("triton" if device == "gpu" else "cpp"), device, precision)
    for info in infos:
        if not info.by_hand:
            raise HandgradError(f"{info.name} is a baseline, and those are always timed; name hand-derived back ends")
        require_timeable(Runner(info.name, device, precision))
    ours = []
    for name, way in WAYS.items():
        if name in named if named else is_whole or way.baseline_way == "step":
            backends = [info.name for info in infos] + ["jax"] * (name == "train" and not names)  # its default
            able = [backend for backend in backends if backend in way.backends and precision in way.precisions]
            if named and not able:
                needs = f"one of {', '.join(way.backends)}, in one of {', '.join(way.precisions)}"
                raise HandgradError(f"{', '.join(backends)} in {precision} has no way {name}, which needs {needs}")
            ours += [Contender(Runner(backend, device, precision), way=name) for backend in able]
    if device == "gpu":
        require_gpu()
    return ours + list(dict.fromkeys(each for own in ours for each in baselines(own.way, device, precision)))


def _sizes(shape: str, device: str) -> tuple[int, int]:
    if given := re.fullmatch(r"([0-9]{1,20})x([0-9]{1,20})", shape):
        return whole_number("batch", int(given[1])), whole_number("n", int(given[2]))
    return SHAPES[device][one_of("shape", shape, [*SHAPES[device], RANDOM, "BATCHxN such as 8191x8200"])]


def cases(
    names: Sequence[str], shapes: Sequence[str], device: str, sizes: Sizes | None = None, seed: int = 0
) -> tuple[list[Subject], list[str]]:
    """Each network at each shape, and why any is left out. An mlp takes only the batch from a shape."""
    subjects, left_out, names = [], [], opened_all(names)
    for shape in shapes:
        if shape == RANDOM:
            subjects += drawn_cases(names, device, sizes or {}, checked_seed(seed))
            continue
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


def trained_cases(device: str) -> list[Subject]:
    nets = {parse_network(name): batch for name, batch in TRAINED[device].items()}
    return [Subject(net.name, f"{batch}x{net.n}", net, batch) for net, batch in nets.items()]


def steps_within(seconds: float, net: Network, batch: int, runner: Runner) -> int:
    """About how many steps with Adam take this long. It is the same for every contender, and on every machine."""
    (fixed, flops, bandwidth), cost = _RATES[runner.device], step_cost(net, batch, PRECISIONS[runner.precision])
    return int(seconds / (fixed + cost.flops / flops + (cost.least_bytes + 24 * net.parameter_count) / bandwidth))
