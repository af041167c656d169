"""The config of a timing job, and the choice of its back end, device and precision."""

from dataclasses import dataclass, field

from handgrad.backends import BACKENDS, BackendInfo, backend_named, check_support, device_named
from handgrad.bench.check.schedule import Runner, other_autodiff
from handgrad.errors import BackendUnavailableError, HandgradError
from handgrad.model import Network, parse_network, precision_named
from handgrad.system.hardware.host import cpu_count
from handgrad.system.words import count


@dataclass(frozen=True)
class NetworkSpec:
    """All that is needed to build a network again. These are the first fields of every cell and timing record."""

    network: str
    n: int
    m: int | None
    sizes: dict[str, int | float] = field(default_factory=dict, hash=False, kw_only=True)  # any others, by name

    @property
    def net(self) -> Network:
        return parse_network(self.network, self.n, self.m, sizes=self.sizes)


def spec_of(net: Network) -> NetworkSpec:
    return NetworkSpec(net.name, net.n, net.sizes.get("m"), sizes=net.named_sizes)


@dataclass(frozen=True)
class Cell(NetworkSpec):
    """One network at one batch size, on one back end."""

    batch: int
    backend: str
    device: str
    precision: str
    threads: int

    @property
    def runner(self) -> Runner:
        return Runner(self.backend, self.device, self.precision)

    @property
    def reference(self) -> str:
        """A derivation is checked against autograd, and autodiff against the derivation. Neither has to compile."""
        if not self.net.traced.derivation:
            return other_autodiff(self.backend)
        return "torch" if BACKENDS[self.backend].by_hand else "numpy"

    @property
    def setting(self) -> str:
        return f"{self.device.upper()} {self.precision}"

    def __str__(self) -> str:
        return f"{self.net}, batch {self.batch}, {self.backend}, {self.setting}, {count(self.threads, 'thread')}"


def cell_of(net: Network, batch: int, runner: Runner) -> Cell:
    """The cell has all the cores that this process may use."""
    return Cell(**vars(spec_of(net)), batch=batch, **vars(runner), threads=cpu_count())


def default_runner(info: BackendInfo, device: str | None, precision: str | None, has_gpu: bool) -> Runner:
    on_gpu = "gpu" in info.devices and (has_gpu or "cpu" not in info.devices or info.interpreted_on_cpu)
    return Runner(info.name, device or ("gpu" if on_gpu else "cpu"), precision or info.precisions[0])


def require_timeable(runner: Runner) -> None:
    info = BACKENDS[runner.backend]
    try:
        check_support(info, runner.precision, runner.device)
    except HandgradError as error:
        raise BackendUnavailableError(str(error)) from None
    if info.interpreted_on_cpu and runner.device == "cpu":
        raise BackendUnavailableError(f"{info.name} on the CPU is an interpreter, for checks only; time it on a GPU")


def chosen_backends(
    names: str | None, device: str | None, precision: str | None
) -> tuple[list[BackendInfo], str | None]:
    """The back ends, and the device in its usual spelling. A back end that is named must suit the other options."""
    device = None if device is None else device_named(device)
    if precision is not None:
        precision_named(precision)
    if names is None:
        return list(BACKENDS.values()), device
    backends = [backend_named(name) for name in dict.fromkeys(name.strip() for name in names.split(",")) if name]
    if not backends:
        raise HandgradError(f"--backends names no back end; choose from {', '.join(BACKENDS)}")
    for info in backends:
        check_support(info, precision, device)
    return backends, device
