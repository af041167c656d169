"""What `check` compares, in the assignment's order: NumPy against autodiff, then the CPU and the GPU against NumPy."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from handgrad.backends import BACKENDS, BackendInfo
from handgrad.bench.check.cases import PROBES, Probe
from handgrad.bench.check.gradcheck import ROWS
from handgrad.model import VARIANTS, Layer, Network, Sizes, mlp, opened_all, parse_network
from handgrad.model.networks import require_effect

# (batch, n, m). The awkward sizes fill no tile. The large one spans several tiles each way, and ends in part of one.
SIZES = {"small": (16, 64, 4), "awkward": (37, 135, 5), "batch 1": (1, 135, 5), "large": (4100, 1056, 32)}
_LARGE_LAYER = (1100, 264, 32)  # a layer is often four times as wide inside, and its reference would take minutes
GRADCHECK = "all branches"  # in place of a size: the derivation alone, at many scales
STEPS = ("NumPy against autodiff", "The CPU against NumPy", "The GPU against the CPU", "One autodiff against the other")
_INTERPRETED_ELEMENTS = 2**18  # of x and the parameters: the most that Triton's interpreter does in a few seconds
PROGRAM = "program: "  # with its command, this is the `backend` in the records of a user's own program


def is_program(backend: str) -> bool:
    return backend.startswith(PROGRAM)


@dataclass(frozen=True)
class Subject:
    """A network at one size."""

    label: str  # the same at every size
    size: str
    net: Network
    batch: int


@dataclass(frozen=True)
class Runner:
    backend: str
    device: str
    precision: str


@dataclass(frozen=True)
class Comparison:
    subject: Subject
    runner: Runner
    against: str  # a key of agreement.REFERENCES
    probe: Probe | None = None

    @property
    def step(self) -> str:
        if not self.subject.net.traced.derivation:
            return STEPS[3]
        return STEPS[0 if self.against != "numpy" else 1 if self.runner.device == "cpu" else 2]


def subjects_like(net: Network) -> list[Subject]:
    """The network at each of SIZES, or as near as it allows. An mlp keeps its layers, and takes only the batches."""
    sizes = SIZES | ({"large": _LARGE_LAYER} if isinstance(net, Layer) else {})
    return [Subject(str(net.name), size, _near(net, n, m), batch) for size, (batch, n, m) in sizes.items()]


def _near(net: Network, n: int, m: int) -> Network:
    if net.family == "mlp" or not net.source:
        return net
    return net.source.near(n, net, {"m": m} if net.family == "variant" else None)


def _small(net: Network) -> Network:
    """Returns the same code at a size where hundreds of runs are quick."""
    _, n, m = SIZES["small"]
    if net.family == "mlp":
        widths = [min(width, n) for name, width in net.sizes.items() if name != "dropout"]
        return mlp(widths, "cross_entropy" if net.target == "labels" else "squared", net.sizes.get("dropout"))
    return net if net.n <= n else _near(net, n, m)


def _mlp_subjects() -> list[Subject]:
    return [
        Subject(label, size, mlp([n, n // 4, n // 8 + 1, m + 2], loss), batch)
        for label, loss in (("mlp", "cross_entropy"), ("mlp, squared loss", "squared"))
        for size, (batch, n, m) in SIZES.items()
    ]


def subjects_named(
    names: Sequence[str], given: tuple[int, int | None, int | None] | None = None, sizes: Sizes | None = None
) -> list[Subject]:
    """The networks as the command line names them, or all. `given` is one (batch, n, m) in place of SIZES."""
    subjects, names = [], opened_all(names, layers=True) or [*map(str, VARIANTS), "mlp"]
    require_effect(names, given[2] if given else None)
    for name in names:
        if given:
            batch, n, m = given
            net = parse_network(f"{n}-256-10" if name == "mlp" and n else name, n, m, sizes=sizes)
            subjects.append(Subject(str(net.name), "given", net, batch))
        else:
            subjects += (
                _mlp_subjects() if name == "mlp" and not sizes else subjects_like(parse_network(name, sizes=sizes))
            )
    return list(dict.fromkeys(subjects))


def runners_of(
    backends: Iterable[BackendInfo], device: str | None = None, precision: str | None = None
) -> list[Runner]:
    return [
        Runner(info.name, on, at)
        for info in backends
        for on in info.devices
        for at in info.precisions
        if device in (None, on) and precision in (None, at)
    ]


def schedule(
    subjects: Sequence[Subject], runners: Sequence[Runner], thorough: bool
) -> tuple[list[Comparison], list[str]]:
    """The comparisons, and a sentence on each kind that is left out for its cost.

    NumPy in float64 is the reference of the later steps, so it is always compared with both autodiffs first.
    """
    comparisons, left_out = [], []
    trusted = Runner("numpy", "cpu", "fp64")
    for subject in subjects:
        if is_derived := bool(subject.net.traced.derivation):
            comparisons += [Comparison(subject, trusted, against) for against in ("torch", "jax-autodiff")]
        else:
            left_out.append(f"{subject.label} has no forward and backward, so there is no derivation to check yet.")
        for runner in runners:
            info = BACKENDS[runner.backend]
            if runner == trusted or (info.by_hand and not is_derived):
                continue
            if reason := _too_slow(subject, runner, runners, thorough):
                left_out.append(reason)
                continue
            probes = PROBES if info.by_hand and subject.batch > 1024 else ()
            against = "numpy" if is_derived else other_autodiff(runner.backend)
            comparisons += [Comparison(subject, runner, against, probe) for probe in (None, *probes)]
    derived = {subject.label: subject.net for subject in reversed(subjects) if subject.net.traced.derivation}
    comparisons += [
        Comparison(Subject(label, GRADCHECK, _small(net), ROWS), trusted, "torch") for label, net in derived.items()
    ]
    return comparisons, list(dict.fromkeys(left_out))


def other_autodiff(backend: str) -> str:
    """The reference for a network that has no derivation."""
    return "jax-autodiff" if backend.startswith("torch") else "torch"


def _too_slow(subject: Subject, runner: Runner, runners: Sequence[Runner], thorough: bool) -> str | None:
    elements = subject.batch * subject.net.n + subject.net.parameter_count
    if BACKENDS[runner.backend].interpreted_on_cpu and runner.device == "cpu" and elements > _INTERPRETED_ELEMENTS:
        return f"{runner.backend} on the CPU is an interpreter, too slow for the large sizes."
    if runner.backend == "torch-compile" and not thorough:
        first = next(other for other in runners if (other.backend, other.device) == (runner.backend, runner.device))
        if subject.size not in ("awkward", "given") or runner != first:
            return "torch-compile compiles for each size and precision, so it ran at one; --thorough runs all."
    return None
