"""What is asked about, and the form of every answer."""

from dataclasses import dataclass

from handgrad.compiler import optimizers
from handgrad.model import Network, Precision
from handgrad_native.blocks import Limits

H100 = Limits(capability=90, multiprocessors=132, shared_bytes=232_448)
# The fp32 values that the optimizer keeps for each parameter.
MOMENTS = {name: len(moments) for name, moments in optimizers.MOMENTS.items()}


@dataclass(frozen=True)
class Job:
    net: Network
    batch: int
    optimizer: str
    precision: Precision
    backend: str
    limits: Limits = H100


@dataclass(frozen=True)
class Footprint:
    """Bytes on the GPU. The first six are the tensors that are alive at the peak, so one may be 0 there."""

    weights: int = 0  # with their 16-bit copies
    gradients: int = 0
    optimizer: int = 0  # its state, and the temporaries of its update
    activations: int = 0  # and their gradients
    batch: int = 0  # x and y, in every copy
    workspace: int = 0  # cuBLAS's, partial sums, and gaps within an allocation
    reserve: int = 0  # what the allocator holds beyond the peak of the tensors
    context: int = 0

    def __add__(self, other: "Footprint") -> "Footprint":
        return Footprint(
            *(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def tensor_bytes(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.batch + self.workspace

    @property
    def reserved_bytes(self) -> int:
        return self.tensor_bytes + self.reserve

    @property
    def total_bytes(self) -> int:
        return self.reserved_bytes + self.context

    def sums(self) -> dict[str, int]:
        return {name: getattr(self, name) for name in ("tensor_bytes", "reserved_bytes", "total_bytes")}
