"""An estimate in words, tables and bars."""

import re
from typing import Any

from handgrad.backends import BACKENDS
from handgrad.bench.doctor.prospects import prospect
from handgrad.bench.estimate.job import CANNOT_RUN, CARD_SIZES, NO_TENSOR_CORES, USABLE, MemoryEstimate, smallest_card
from handgrad.report.document import Code, Paragraph, Part, Table
from handgrad.system.hardware.builds import OLD_TORCH_BUILD
from handgrad.system.hardware.catalogue import gpu_named
from handgrad.system.words import count
from handgrad.vram.amounts import GIB, MIB, in_units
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
_JAX_POOL = "JAX takes only 75% of a GPU unless you set XLA_PYTHON_CLIENT_MEM_FRACTION higher."
_REMARKS = f"^{CANNOT_RUN}|{OLD_TORCH_BUILD}|{NO_TENSOR_CORES}"  # in a verdict, which the table of GPUs does not show
_BAR = 40  # characters


def title(estimate: MemoryEstimate) -> str:
    settings = f" in {estimate.precision}, {estimate.optimizer}" * bool(estimate.optimizer)
    return f"{estimate.network}: {estimate.loop}{settings}"


def summary(estimate: MemoryEstimate) -> list[Part]:
    data = "The data set" + (f", {in_units(estimate.data_bytes)}," if estimate.data_bytes else "")
    is_perceptron = estimate.is_own and estimate.network.startswith("mlp ")
    job = f"The job is {estimate.loop}" + f", in {estimate.precision} with {estimate.optimizer}" * bool(
        estimate.optimizer
    )
    about = [
        f"{job}, on {estimate.parameters:,} parameters.",
        "The network is a perceptron; mnist-cnn, cifar10-cnn and resnet50 are convolutional." * is_perceptron,
        f"{data} need not be on the GPU, so its size adds nothing.",
        f"These figures are an upper bound, and the job may need much less. {estimate.why_bound}."
        * bool(estimate.why_bound),
        _JAX_POOL * (estimate.backend == "jax" and not estimate.is_own),
    ]
    return [
        Paragraph(_lead(estimate)),
        *_budgets(estimate),
        *_remedies(estimate),
        *_offloading(estimate),
        Paragraph(" ".join(filter(None, about))),
        _breakdown(estimate),
        Code(_bars(estimate)),
        _largest_batches(estimate),
    ]


def _lead(estimate: MemoryEstimate) -> str:
    size, bound = estimate.smallest_card_gb, "at most " * bool(estimate.why_bound)
    needs = f"{estimate.network} needs {bound}{in_units(estimate.plain_bytes)} to train at batch {estimate.batch:,}"
    if estimate.card and not str(estimate.verdict).startswith(CANNOT_RUN):  # its kernels and its context count
        needs += f" on a GPU like the {estimate.card.rpartition(' ')[0]}"
    if size is None:
        return f"{needs}, which {'may be' if bound else 'is'} more than a GPU of {CARD_SIZES[-1]} GB holds."
    return (
        f"{needs}, so {f'a GPU of {size} GB is enough' if bound else f'the smallest usual GPU for it has {size} GB'}."
    )


def _budgets(estimate: MemoryEstimate) -> list[Part]:
    if len(estimate.named_cards) > 1:
        cards = estimate.named_cards
        rows = [
            ["it can use", *(in_units(card["budget_bytes"]) for card in cards)],
            ["the job takes", *(in_units(card["total_bytes"]) for card in cards)],
            ["fits", *("with a plan" if card["plan"] else "yes" if card["fits"] else "no" for card in cards)],
            ["largest batch", *(_rows(card["largest_batch"]) for card in cards)],
        ]
        told = [card for card in cards if card["plan"] or re.search(_REMARKS, card["verdict"])]
        table = Table(["GPU", *(card["card"] for card in cards)], rows, 1)
        return [table, *(Paragraph(f"On the {card['card']} it {card['verdict']}.") for card in told)]
    if not estimate.budget_bytes:
        return []
    if str(estimate.verdict).startswith(CANNOT_RUN):
        return [Paragraph(f"On the {estimate.card} it {estimate.verdict}.")]
    largest = f" The largest batch that fits as it is has {count(estimate.largest_batch or 0, 'row')}."
    return [Paragraph(f"In {_budget(estimate)} it {estimate.verdict}.{largest * bool(estimate.largest_batch)}")]


def _budget(estimate: MemoryEstimate) -> str:
    return in_units(estimate.budget_bytes or 0) + (f" of the {estimate.card}" if estimate.card else "")


def _remedies(estimate: MemoryEstimate) -> list[Part]:
    if not estimate.remedies:
        return []
    goals = {card["budget_bytes"]: f"the {card['card']}" for card in estimate.named_cards}
    goals[estimate.budget_bytes] = _budget(estimate)
    goal = goals.get(estimate.remedy_bytes, f"a GPU of {smallest_card(estimate.remedy_bytes or 0)} GB")
    rows = [
        [
            remedy["change"],
            in_units(remedy["total_bytes"]),
            "yes" if remedy["fits"] else "no",
            f"{remedy['smallest_card_gb']} GB" if remedy["smallest_card_gb"] else "none",
        ]
        for remedy in estimate.remedies
    ]
    return [Table([f"to fit {goal}", "needs", "enough", "smallest GPU"], rows, 1)]


def _offloading(estimate: MemoryEstimate) -> list[Part]:
    """Not a table, since a plan is a long line that the terminal may wrap."""
    offloaded = [gpu for gpu in estimate.cards if gpu["plan"] and gpu["plan"]["block_columns"]]
    if offloaded:
        lines = (f"{gpu['size_gb']:>2} GB: {gpu['verdict'].partition(' with ')[2]}" for gpu in offloaded)
        words = "These GPUs need the blocks or the offloading of handgrad train, which your own loop does not have:"
        return [Paragraph(words), Code("\n".join(lines))]
    if not estimate.is_own or estimate.backend in IN_BLOCKS or all(size["fits"] for size in estimate.cards):
        return []
    gpu = gpu_named(estimate.card) if estimate.card else None
    splitting = [name for name in IN_BLOCKS if not gpu or prospect(BACKENDS[name], gpu.capability, gpu.name).available]
    names = " or ".join(filter(None, (", ".join(splitting[:-1]), *splitting[-1:])))
    return [Paragraph(f"With --backend {names}, handgrad train can fit smaller GPUs by offloading.")] * bool(names)


def _breakdown(estimate: MemoryEstimate) -> Table:
    predicted, measured = vars(estimate) | estimate.breakdown, estimate.measured or {}
    unit, name, digits = (GIB, "GiB", 3) if estimate.tensor_bytes >= GIB else (MIB, "MiB", 1)
    parts = dict(_PARTS)
    if estimate.backend == "jax" and not estimate.is_own:  # XLA gives one figure for all that a step makes
        parts = {key: words for key, words in parts.items() if predicted[key]} | {
            "activations": "the step's temporaries"
        }
        parts |= {} if estimate.optimizer else {"weights": "weights and other state"}
    rows = [[words, f"{predicted[key] / unit:,.{digits}f}"] for key, words in parts.items()]
    first = "in use at the peak" + ", under the plan" * bool(estimate.plan)
    if not measured:
        return Table([first, name], rows, 1)
    for row, key in zip(rows, parts, strict=True):
        known = measured.get(key)
        row += [f"{known / unit:,.{digits}f}", f"{predicted[key] / known - 1:+.1%}"] if known else ["", ""]
    return Table([first, f"predicted, {name}", f"measured, {name}", "error"], rows, 1)


def shown_curve(estimate: MemoryEstimate) -> list[dict[str, int]]:
    """Batches that no usual GPU comes near are left out."""
    most = 2 * CARD_SIZES[-1] * GIB
    return [point for point in estimate.curve if point["total_bytes"] <= most or point["batch"] <= estimate.batch]


def _bars(estimate: MemoryEstimate) -> str:
    curve = shown_curve(estimate)
    most = max(point["total_bytes"] for point in curve)
    labels = [(f"{point['batch']:,}", in_units(point["total_bytes"])) for point in curve]
    left, right = (max(5, *map(len, column)) for column in zip(*labels, strict=True))
    lines = [f"{'batch':>{left}}  {'total':>{right}}"]
    for (batch, size), point in zip(labels, curve, strict=True):
        lines.append(f"{batch:>{left}}  {size:>{right}}  {'#' * max(1, round(_BAR * point['total_bytes'] / most))}")
    return "\n".join(lines)


def _largest_batches(estimate: MemoryEstimate) -> Table:
    def verdict(gpu: dict[str, Any]) -> str:
        if gpu["plan"]:
            return "only with handgrad's offloading" if gpu["plan"]["block_columns"] else "only in micro-batches"
        return "yes" if gpu["fits"] else "no"

    rows = [[f"{gpu['size_gb']} GB", verdict(gpu), _rows(gpu["largest_batch"])] for gpu in estimate.cards]
    return Table([f"GPU, {USABLE:.0%} free", "fits", "largest batch"], rows, 2)


def _rows(batch: int) -> str:
    return f"{batch:,}" if batch else "none"
