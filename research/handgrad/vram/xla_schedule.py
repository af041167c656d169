"""The three orders of a program's kernels that XLA tries, and the measure by which it keeps one."""

from collections import Counter

from handgrad.vram.xla_fusion import FusedKernel
from handgrad.vram.xla_graph import Op, post_order

Readers = dict[FusedKernel, list[FusedKernel]]

_TIE, _NEAR_TIE = 2**17, 2**20  # bytes
_NEAR_SHARE = 0.02  # of the peak, where that is more


def schedules(kernels: list[FusedKernel]) -> list[list[FusedKernel]]:
    """`kernels` are in plain post-order, which is the third."""
    readers: Readers = {kernel: [] for kernel in kernels}
    for kernel in kernels:
        for source in kernel.sources:
            readers[source].append(kernel)
    return [_greedy(readers), _busiest_first(readers), kernels]


def last_readers(order: list[FusedKernel]) -> dict[Op, FusedKernel]:
    return {op: kernel for kernel in order for op in kernel.reads}


def maybe_kept(orders: list[list[FusedKernel]]) -> list[list[FusedKernel]]:
    """The likeliest first. The earlier order wins a tie, but buffers that are too small to model may decide."""
    peaks = [_estimated_peak(order) for order in orders]
    if peaks[0] == min(peaks):
        return orders[:1]
    near = [k for k, peak in enumerate(peaks) if peak <= min(peaks) + max(_NEAR_TIE, _NEAR_SHARE * min(peaks))]
    return [orders[k] for k in sorted(near, key=lambda k: peaks[k] > min(peaks) + _TIE)]


def _estimated_peak(order: list[FusedKernel]) -> int:
    """XLA's estimate knows neither of gaps nor of donation: an update's result counts beside what it replaces."""
    last, alive, peak = last_readers(order), 0, 0
    for kernel in order:
        peak = max(peak, alive + kernel.nbytes)
        alive += sum(op.nbytes for op in kernel.results if op in last)
        alive -= sum(op.nbytes for op in kernel.reads if last[op] is kernel)
    return peak


def _greedy(readers: Readers) -> list[FusedKernel]:
    """Takes a scalar, or else the kernel that frees the most beyond what it makes, and of equals the latest."""
    unread = Counter(op for kernel in readers for op in kernel.reads)
    missing = {kernel: len(kernel.sources) for kernel in readers}
    ready, order = [kernel for kernel in readers if not missing[kernel]], []

    def merit(kernel: FusedKernel) -> tuple[bool, int, int]:
        freed = sum(op.nbytes for op in kernel.reads if unread[op] == 1)
        return kernel.nbytes <= 4, freed - kernel.nbytes, len(readers[kernel])

    while ready:
        best = max(reversed(ready), key=merit)
        ready.remove(best)
        order.append(best)
        for op in best.reads:
            unread[op] -= 1
        for reader in readers[best]:
            missing[reader] -= 1
            if not missing[reader]:
                ready.append(reader)
    return order


def _busiest_first(readers: Readers) -> list[FusedKernel]:
    """Depth first, starting with the source that has the most forks behind it, and then the most bytes."""
    behind: dict[FusedKernel, tuple[int, int]] = {}
    for kernel, its_readers in readers.items():
        forks = max(0, len(its_readers) - 1) + sum(behind[source][0] for source in kernel.sources)
        behind[kernel] = forks, kernel.nbytes + sum(behind[source][1] for source in kernel.sources)

    def in_order(kernels: list[FusedKernel]) -> list[FusedKernel]:
        return sorted(kernels, key=behind.__getitem__, reverse=True)

    roots = [kernel for kernel in readers if not readers[kernel]]
    return post_order(in_order(roots), lambda kernel: in_order(kernel.sources))
