"""An estimate in words, tables and bars."""

from handgrad.backends import BACKENDS
from handgrad.bench.doctor.prospects import prospect
from handgrad.bench.estimate.job import USABLE, MemoryEstimate
from handgrad.report.document import Code, Paragraph, Part, Table
from handgrad.report.style import backend_label
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.vram.amounts import GIB, in_gib
from handgrad.vram.run import IN_BLOCKS

_PARTS = {
    "weights": "weights",
    "gradients": "gradients",
    "optimizer": "optimizer state",
    "activations": "activations",
    "batch": "the batch",
    "workspace": "workspace",
    "tensor_bytes": "= tensors",
    "reserve": "the allocator's reserve",
    "reserved_bytes": "= reserved",
    "context": "the CUDA context",
    "total_bytes": "= total",
}
_UNSPLIT = "With no micro-batches, recomputation or CPU offload"
_BAR = 40  # characters


def title(estimate: MemoryEstimate) -> str:
    way = "a plain PyTorch loop" if estimate.backend == "torch" else backend_label(estimate.backend)
    return f"{estimate.network}: {way} in {estimate.precision}, {estimate.optimizer}"


def summary(estimate: MemoryEstimate) -> list[Part]:
    under = " with the plan below" * bool(estimate.plan)
    data = "The data set" + (f", {in_gib(estimate.data_bytes)}," if estimate.data_bytes else "")
    parts: list[Part] = [
        Paragraph(
            f"{title(estimate)}, batch {estimate.batch:,}, {estimate.parameters:,} parameters. "
            f"It needs {in_gib(estimate.total_bytes)}{under}. {data} need not be on the GPU, so its size adds nothing."
        ),
        _breakdown(estimate),
        Code(_bars(estimate)),
        Code(_verdicts(estimate)),
    ]
    gpu = gpu_named(estimate.card) if estimate.card else None
    splitting = [name for name in IN_BLOCKS if not gpu or prospect(BACKENDS[name], gpu.capability, gpu.name).available]
    if splitting and estimate.backend not in IN_BLOCKS and not all(size["fits"] for size in estimate.cards):
        names = " or ".join(filter(None, (", ".join(splitting[:-1]), splitting[-1])))
        parts.append(Paragraph(f"With --backend {names}, handgrad train can fit smaller GPUs."))
    if not splitting:
        parts.append(Paragraph(f"On the {estimate.card} it {estimate.verdict}."))
    elif estimate.budget_bytes:
        place = f"{in_gib(estimate.budget_bytes)}" + (f" of the {estimate.card}" if estimate.card else "")
        largest = f"up to {estimate.largest_batch:,} rows fit" if estimate.largest_batch else "not even one row fits"
        parts.append(Paragraph(f"In {place} it {estimate.verdict}. {_UNSPLIT}, {largest} in a batch."))
    return parts


def _breakdown(estimate: MemoryEstimate) -> Table:
    predicted, measured = vars(estimate) | estimate.breakdown, estimate.measured or {}
    rows = [[words, f"{predicted[key] / GIB:,.3f}"] for key, words in _PARTS.items()]
    if not measured:
        return Table(["in use at the peak", "GiB"], rows, 1)
    for row, key in zip(rows, _PARTS, strict=True):
        known = measured.get(key)
        row += [f"{known / GIB:,.3f}", f"{predicted[key] / known - 1:+.1%}"] if known else ["", ""]
    return Table(["in use at the peak", "predicted, GiB", "measured, GiB", "error"], rows, 1)


def _bars(estimate: MemoryEstimate) -> str:
    most = max(point["total_bytes"] for point in estimate.curve)
    labels = [(f"{point['batch']:,}", f"{point['total_bytes'] / GIB:,.2f}") for point in estimate.curve]
    left, right = (max(5, *map(len, column)) for column in zip(*labels, strict=True))
    lines = [f"{'batch':>{left}}  {'GiB':>{right}}  total memory. {_UNSPLIT}"]
    for (batch, size), point in zip(labels, estimate.curve, strict=True):
        lines.append(f"{batch:>{left}}  {size:>{right}}  {'#' * max(1, round(_BAR * point['total_bytes'] / most))}")
    return "\n".join(lines)


def _verdicts(estimate: MemoryEstimate) -> str:
    """Not a table, since a plan is a long line that the terminal may wrap."""
    lines = [f" GPU  largest batch  verdict, if {USABLE:.0%} of the GPU's memory is free"]
    for gpu in estimate.cards:
        largest = f"{gpu['largest_batch']:,}" if gpu["largest_batch"] else "none"
        lines.append(f"{gpu['size_gb']:>2} GB  {largest:>13}  {gpu['verdict']}")
    return "\n".join(lines)
