"""The means by which a run fits a GPU, and what each keeps where."""

from dataclasses import dataclass, field

from handgrad.model import Precision
from handgrad.system.words import count

SLOTS = 3  # of a stream: one for the running call, one for the next, and one being filled
# The kinds of state that a matrix of weights has. Only a run in 16 bits has copies.
OPTIMIZER, WEIGHTS, COPIES, GRADIENTS = "optimizer", "weights", "copies", "gradients"
KINDS = {
    OPTIMIZER: "the optimizer's state",
    WEIGHTS: "the fp32 weights",
    COPIES: "their 16-bit copies",
    GRADIENTS: "the accumulated gradients",
}
UNCUT = 2**31  # columns of a block that no layer is wider than
BLOCKS_A_CALL = 16  # at most, in a pass whose blocks all live on the GPU. Otherwise each has a call of its own


@dataclass(frozen=True)
class MemoryPlan:
    """With `block_columns` the step runs pass by pass, which the last two fields need. run.json holds one of these."""

    streams: bool = True
    micro_batch: int | None = None
    block_columns: int | None = None
    recomputes: bool = False
    on_host: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        sizes = (size for size in (self.micro_batch, self.block_columns) if size is not None)
        needs_blocks = self.recomputes or self.on_host
        if min(sizes, default=1) < 1 or set(self.on_host) - set(KINDS) or (needs_blocks and not self.block_columns):
            raise ValueError(f"its plan cannot be {vars(self)}")

    @property
    def splits(self) -> bool:
        return bool(self.micro_batch or self.block_columns)

    @property
    def slots(self) -> int:
        """Of a stream. Passes start by copying their rows out, so the running call needs none."""
        return SLOTS - bool(self.block_columns)

    def means(self) -> list[str]:
        """In words, from the cheapest."""
        means = ["the data streamed"] if self.streams else []
        if self.micro_batch:
            means.append(f"micro-batches of {count(self.micro_batch, 'row')}")
        if self.recomputes:
            means.append("activations recomputed")
        if self.block_columns:
            is_cut = self.block_columns < UNCUT
            means.append(f"layers in blocks of {self.block_columns:,} columns" if is_cut else "one layer at a time")
        if self.on_host:
            *others, last = (KINDS[kind] for kind in self.on_host)
            means.append(f"CPU offload of {', '.join(others)}{' and ' * bool(others)}{last}")
        return means

    def __str__(self) -> str:
        return "; ".join(self.means()) or "everything on the GPU"


def fuses_update(backend: str, precision: Precision, devices: int, plan: MemoryPlan) -> bool:
    """Whether the back end's kernels update the weights. Else the gradients must first be tested, summed or shared."""
    is_compiled = backend in ("cpp", "triton", "wmma", "cublas")
    return is_compiled and precision.name != "fp16" and devices == 1 and not plan.splits


def operand_kind(precision: Precision) -> str:
    """The kind of state that matmuls read."""
    return WEIGHTS if precision.operand == "fp32" else COPIES
