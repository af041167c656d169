"""Which ops XLA makes kernels of. Only those have buffers: any other is computed again by each kernel that needs it."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from handgrad.vram.xla_graph import Op, post_order
from handgrad_native.blocks import Limits, ceil_div

_BLOCK_COLUMNS = 32  # of a column sum, and twice that if the columns pair up
# XLA leaves cheap arithmetic in a column sum of fewer rows, and the scaling of one matrix in a sum of more blocks.
_FEW_ROWS, _MANY_BLOCKS = 128, 32


@dataclass(eq=False, slots=True)
class FusedKernel:
    results: list[Op]
    reads: list[Op] = field(default_factory=list)  # results of other kernels
    sources: list["FusedKernel"] = field(default_factory=list)  # those kernels
    nbytes: int = 0  # of its results and scratch


def fused(roots: Sequence[Op], limits: Limits, with_padding: bool = False) -> list[FusedKernel]:
    """Each after its sources. Without `with_padding`, every column sum is taken to split evenly."""
    ops = [op for op in post_order(roots, lambda op: op.args) if op.kind != "held"]
    readers: dict[Op, dict[Op, None]] = defaultdict(dict)  # ordered sets, so that ties always fall the same way
    makers: dict[Op, FusedKernel] = {}
    for op in reversed(ops):
        if op.kind != "loop" or _is_stored(op, list(readers[op]), limits):
            makers[op] = FusedKernel([op])
        for arg in op.args:
            readers[arg] |= {op: None} if op in makers else readers[op]
    stored = [op for op in ops if op in makers]
    for op in stored:
        for reader in readers[op]:
            makers[reader].reads.append(op)
    for op in stored:
        for first, second in itertools.combinations(reversed(readers[op]), 2):
            if not (with_padding and (first.is_padded or second.is_padded)):  # a padded loop matches no other
                _merge_siblings(makers[first], makers[second], makers)
    kernels = post_order([makers[root] for root in roots], lambda kernel: [makers[op] for op in kernel.reads])
    for kernel in kernels:
        kernel.sources = list(dict.fromkeys(makers[op] for op in kernel.reads))
        kernel.nbytes = sum(op.nbytes + op.scratch for op in kernel.results)
    return kernels


def _is_stored(op: Op, readers: list[Op], limits: Limits) -> bool:
    """XLA fuses an op into all of its n readers or none, and does if n · inputs ≤ inputs + (1 + n) · result."""
    if any(reader.kind == "call" for reader in readers):
        return True
    for total in (reader for reader in readers if reader.kind == "column_sum" and op in reader.args):
        if (op.is_costly and len(readers) > 1) or _leaves_card_idle(total, limits):
            return True
    return (len(readers) - 1) * sum(arg.nbytes for arg in op.args) > (len(readers) + 1) * op.nbytes


def _leaves_card_idle(total: Op, limits: Limits) -> bool:
    """Then XLA may give a column sum's arithmetic to a kernel of its own. This errs towards saying that it does."""
    (terms,), columns = total.args, total.elements
    if columns >= _BLOCK_COLUMNS * limits.multiprocessors:
        return False
    reads_one_matrix = sum(arg.elements == terms.elements for arg in terms.args) == 1
    blocks = ceil_div(columns, _BLOCK_COLUMNS * (1 if columns % 2 else 2))
    is_light = terms.elements < _FEW_ROWS * columns or (reads_one_matrix and blocks > _MANY_BLOCKS)
    return terms.is_costly or not (is_light or total.role == "workspace")


def _extent(op: Op) -> int:
    return op.args[0].elements if op.kind in ("row_sum", "column_sum") else op.elements


def _merge_siblings(first: FusedKernel, second: FusedKernel, makers: dict[Op, FusedKernel]) -> None:
    """Two kernels that read one buffer become one, if their loops match and neither waits for the other."""
    kinds = {op.kind for op in first.results + second.results}
    if first is second or kinds & {"call", "update"} or kinds >= {"row_sum", "column_sum"}:
        return
    if _extent(first.results[0]) != _extent(second.results[0]):
        return
    sources = [makers[op] for op in first.reads + second.reads]
    if {first, second} & set(post_order(sources, lambda kernel: [makers[op] for op in kernel.reads])):
        return
    first.results += second.results
    first.reads = list(dict.fromkeys(first.reads + second.reads))
    makers.update(dict.fromkeys(second.results, first))
