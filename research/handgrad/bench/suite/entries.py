"""What is timed: the ways of calling us, their contenders, and the cases."""

import re
from collections.abc import Collection, Sequence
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
ALL_LAYERS, STANDARD = "layers", "standard"  # in place of a network's name, and of a shape's
LAYERS: list[tuple[str, int, dict[str, int]]] = [  # each with its rows on a GPU. A CPU takes a sixteenth of those
    ("swiglu", 32768, {"n": 256, "hidden": 704}),
    ("swiglu", 8192, {"n": 1024, "hidden": 2816}),
    ("swiglu", 8192, {"n": 4096, "hidden": 14336}),
    ("gelu_mlp", 65536, {"n": 96, "hidden": 384}),
    ("gelu_mlp", 16384, {"n": 768, "hidden": 3072}),
    ("lora", 8192, {"n": 4096, "rank": 16}),
    ("narrow_mlp", 262144, {"n": 64, "hidden": 64}),
    ("linear_cross_entropy", 8192, {"n": 768, "classes": 50257}),
    ("linear_cross_entropy", 8192, {"n": 2048, "classes": 128256}),
]
_MOST_CPU_PARAMETERS = 2**26
# A step's fixed seconds, FLOP/s and bytes a second, very roughly. They decide only how many steps are timed at once.
_RATES = {"gpu": (1e-5, 5e14, 2e12), "cpu": (2e-5, 2e11, 2e10)}


class Way(NamedTuple):
    title: str
    baseline_way: str  # the way in which its baselines are timed
    backends: tuple[str, ...]
    precisions: tuple[str, ...] = tuple(PRECISIONS)
    of_layers: bool = False


_OURS = tuple(name for name, info in BACKENDS.items() if info.by_hand)
WAYS = {
    "train": Way("train, a whole step", "train", _OURS, ("fp32", "tf32", "fp16", "bf16")),
    "scan": Way("loss_fn with Adam in a scan", "scan", ("jax", "cpp", "triton", "wmma")),
    "graph": Way("value_and_grad in your CUDA graph", "step", ("triton", "wmma", "cublas")),
    "call": Way("value_and_grad", "step", _OURS),
    "call-fp32": Way("value_and_grad on float32 weights", "step", _OURS, ("fp16", "bf16")),
    "module-graph": Way("torch_module in your CUDA graph", "module", ("triton", "wmma"), of_layers=True),
    "module": Way("torch_module", "module", ("numpy", "cpp", "triton", "wmma"), of_layers=True),
    "layer-fn": Way("layer_fn under jax.jit", "layer-fn", ("jax", "cpp", "triton", "wmma"), of_layers=True),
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
    elif way not in ("scan", "layer-fn"):
        in_torch = [(name, graph) for name in ("torch", "torch-compile") for graph in (False, True)[: 1 + on_gpu]]
    named = [*in_torch, ("jax-autodiff", None)]
    return [Contender(Runner(name, device, precision), graph, way) for name, graph in named]


def chosen_contenders(
    names: str | None,
    device: str | None,
    precision: str | None,
    ways: str | None = None,
    is_whole: bool = False,
    kinds: Collection[bool] = (False,),
) -> list[Contender]:
    """Ours in each way, and then each baseline once. By default, only the whole benchmark includes an optimizer.

    `kinds` holds True if there are layers to time, and False if there are networks.
    """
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
        if named and name in named and way.of_layers not in kinds:
            raise HandgradError(f"the way {name} is for {'layers' if way.of_layers else 'networks'}, and none is named")
        if name in named if named else way.of_layers in kinds and (is_whole or name not in ("train", "scan")):
            backends = [info.name for info in infos] + ["jax"] * (name == "train" and not names)  # its default
            able = [backend for backend in backends if backend in way.backends and precision in way.precisions]
            if named and not able:
                needs = f"one of {', '.join(way.backends)}, in one of {', '.join(way.precisions)}"
                raise HandgradError(f"{', '.join(backends)} in {precision} has no way {name}, which needs {needs}")
            ours += [Contender(Runner(backend, device, precision), way=name) for backend in able]
    if lacking := set(kinds) - {WAYS[each.way].of_layers for each in ours}:
        raise HandgradError(f"none of these ways and back ends times {'a layer' if lacking.pop() else 'a network'}")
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
    subjects, left_out, names = [], [], opened_all(names, layers=True)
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


def standard_layers(names: Sequence[str], device: str) -> list[Subject]:
    """The standard cases of those built-in layers that have any."""
    listed = ((parse_network(name, sizes=sizes), rows) for name, rows, sizes in LAYERS if name in names)
    return [
        Subject(net.name, STANDARD, net, rows if device == "gpu" else rows // 16)
        for net, rows in listed
        if device == "gpu" or net.parameter_count <= _MOST_CPU_PARAMETERS
    ]


def trained_cases(device: str) -> list[Subject]:
    nets = {parse_network(name): batch for name, batch in TRAINED[device].items()}
    return [Subject(net.name, f"{batch}x{net.n}", net, batch) for net, batch in nets.items()]


def steps_within(seconds: float, net: Network, batch: int, runner: Runner) -> int:
    """About how many steps with Adam take this long. It is the same for every contender, and on every machine."""
    (fixed, flops, bandwidth), cost = _RATES[runner.device], step_cost(net, batch, PRECISIONS[runner.precision])
    return int(seconds / (fixed + cost.flops / flops + (cost.least_bytes + 24 * net.parameter_count) / bandwidth))
