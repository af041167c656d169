"""A sweep's record, and what makes two records' machines the same."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from handgrad.bench.config import spec_of
from handgrad.bench.timing.record import TimingRecord
from handgrad.errors import HandgradError
from handgrad.model import NetworkSource, parse_network

# The host's memory is not among them: its reported size varies from one boot to the next.
_HARDWARE = ("system", "cpu", "cores", "gpu", "capability", "gpu_memory_bytes")
_PAST_BELIEF = 2  # times the measured ceiling; our own kernels can pass the libraries' rate by a little

Item = TypeVar("Item")
Machine = Mapping[str, Any]  # a record's `hardware`, `versions` and `handgrad_version`


@dataclass(frozen=True)
class SweepRecord(TimingRecord):
    """A stored format, like its base. A report's records open as these too."""

    host: str | None = None
    node: str | None = None  # Ray's name for it
    card: str | None = None  # as CUDA_VISIBLE_DEVICES names it on that host
    cores: list[int] | None = None
    started: float | None = None  # seconds since 1970; the GPU and the cores were its case's until `finished`
    finished: float | None = None
    ceilings: dict[str, float] | None = None

    @property
    def has_failed(self) -> bool:
        return self.status not in ("ok", "skipped") or self.is_too_fast

    @property
    def is_too_fast(self) -> bool:
        """If a step is faster than the hardware allows, the clock has timed the launch, and not the work."""
        if not (self.step_ms and self.step_flops and self.ceilings) or self.ceilings.get("noisy"):
            return False
        return 1000 * self.step_flops / self.median() > _PAST_BELIEF * self.ceilings["flops_per_second"]


def grouped(records: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The groups are in the order of their first records."""
    groups: dict[Hashable, list[Item]] = {}
    for record in records:
        groups.setdefault(key(record), []).append(record)
    return list(groups.values())


def attached(records: Iterable[SweepRecord], names: Iterable[str], remedy: str) -> list[SweepRecord]:
    """Each record of a user's network that is among `names` can then build it. That must be the one that was timed."""
    sources = {str(name): name for name in names if isinstance(name, NetworkSource)}
    found = []
    for record in records:
        if source := sources.get(record.network):
            sizes = {
                name: size for name, size in record.sizes.items() if name in source.defaults or source.takes_any_size
            }
            net = parse_network(source, source.only_n or record.n, record.m, sizes=sizes)
            if net.digest != record.network_digest:
                raise HandgradError(f"{source.file} has changed since it was timed at n = {record.n}; {remedy}")
            record = replace(record, **vars(spec_of(net)))  # with the sizes that the record leaves to their defaults
        found.append(record)
    return found


def machine_name(record: SweepRecord) -> str:
    return " with ".join(str(record.hardware[part]) for part in ("gpu", "cpu") if record.hardware.get(part))


def is_from(record: TimingRecord, machine: Machine) -> bool:
    """Only the hardware is compared, and not the versions."""
    return all(record.hardware.get(key) == machine["hardware"].get(key) for key in _HARDWARE)


def differences(one: Machine, other: Machine) -> list[str]:
    """A library that only one of them has is no difference."""
    pairs = {key: (one["hardware"].get(key), other["hardware"].get(key)) for key in _HARDWARE}
    pairs["handgrad"] = one["handgrad_version"], other["handgrad_version"]
    for name, version in one["versions"].items():
        if version and other["versions"].get(name):
            pairs[name] = version, other["versions"][name]
    return [
        f"{name}: {this or 'none'} against {that or 'none'}" for name, (this, that) in pairs.items() if this != that
    ]
