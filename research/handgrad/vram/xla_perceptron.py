"""A closed form for the temporaries of a perceptron's gradient on the `jax` back end.

Layer k takes hₖ₋₁ to zₖ, and h₀ is x. Forward keeps each hₖ in the operands' type, and a byte for each slope of a ReLU.
cuBLAS writes its results in fp32, but for the gradients that `backends/jax_training.py` narrows. That file also pads
the matmuls and fixes their order. XLA packs the buffers into one allocation, much as our own arena is packed.
"""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from handgrad.compiler.gpu.arena import aligned, place_by_lifetime
from handgrad.compiler.gpu.plan import Buffer
from handgrad.compiler.small_matmuls import is_thin, padded, partial_sums, split_k
from handgrad.model import ITEMSIZES
from handgrad.vram.footprint import Footprint, Job

_GAPS = 0.05  # within XLA's one allocation
_MOST_PACKED = 300  # buffers. To pack more would take long, and their gaps are a small share
_LARGE_VECTOR_MATMUL = 10**7  # elements of the matrix. From there, cuBLAS also gets one row of 16-bit values


@dataclass(frozen=True)
class _Layer:
    """All but `outputs` are bytes."""

    outputs: int
    before: int  # hₖ₋₁, or dzₖ₋₁
    after: int  # hₖ, or dzₖ
    wide_before: int  # those two in fp32
    wide_after: int
    mask: int  # of hₖ₋₁
    copy: int  # of wₖ, in 16 bits
    gradient: int  # 0 if cuBLAS adds it to its sum in place
    unpadded: int  # a second copy of that
    workspaces: tuple[int, ...]  # of the matmuls for zₖ, dwₖ and dhₖ₋₁, with any partial sums
    column_sums: int  # the partial sums of dzₖ₋₁
    transposed: int  # a copy of hₖ₋₁ or of wₖ, for a matmul that is a multiplication and a sum


class _Kernels:
    """The buffers that kernels write, one kernel after another. Each is named after its field of Footprint."""

    def __init__(self) -> None:
        self._spans: dict[Buffer, tuple[int, int]] = {}
        self._count = 0

    def add(self, reads: Iterable[Buffer], *writes: tuple[str, int]) -> list[Buffer]:
        self._count += 1
        self._spans |= {buffer: (self._spans[buffer][0], self._count) for buffer in reads}
        written = [Buffer(kind, "arena", "fp32", -(-nbytes // 4)) for kind, nbytes in writes]
        self._spans |= dict.fromkeys(written, (self._count, self._count))
        return written

    def packed(self) -> Footprint:
        """The buffers that are alive at the peak. The gaps between them count as workspace."""
        spans = {buffer: span for buffer, span in self._spans.items() if buffer.elements}
        changes = [0] * (self._count + 2)
        for buffer, (first, last) in spans.items():
            changes[first] += buffer.nbytes
            changes[last + 1] -= buffer.nbytes
        alive, kinds = [*itertools.accumulate(changes)], Counter[str]()
        peak = alive.index(max(alive))
        for buffer, (first, last) in spans.items():
            kinds[buffer.name] += buffer.nbytes * (first <= peak <= last)
        gaps = place_by_lifetime(spans, {}) - alive[peak] if len(spans) <= _MOST_PACKED else 0
        return Footprint(**kinds) + Footprint(workspace=gaps)


def _layer(job: Job, inputs: int, outputs: int, is_first: bool, accumulates: bool, is_shared: bool) -> _Layer:
    size, sides = ITEMSIZES[job.precision.operand], (job.batch, inputs, outputs)
    is_fused = is_thin(*sides)
    is_matmul = min(sides) > 1 and not is_fused
    is_for_cublas = is_matmul or (size == 2 and job.batch == 1 and inputs * outputs >= _LARGE_VECTOR_MATMUL)
    rows, fan_in, fan_out = (padded(side, job.precision) if is_matmul else side for side in sides)
    is_padded, gradient_size = fan_in * fan_out > inputs * outputs, 4 if accumulates or is_shared or is_fused else size

    def scratch(m: int, n: int, k: int) -> int:
        parts = split_k(m, n, k, job.precision)
        return job.limits.cublas_workspace * is_for_cublas + 4 * m * n * (parts - 1) * is_matmul

    return _Layer(
        outputs=outputs,
        before=size * rows * fan_in,
        after=size * rows * fan_out,
        wide_before=4 * rows * fan_in,
        wide_after=4 * rows * fan_out,
        mask=job.batch * inputs * (not is_first),
        copy=2 * fan_in * fan_out * (size == 2),
        gradient=gradient_size * fan_in * fan_out * (not accumulates or is_shared or is_padded),
        unpadded=gradient_size * inputs * outputs * is_padded,
        workspaces=(scratch(rows, fan_out, fan_in), scratch(fan_in, fan_out, rows), scratch(rows, fan_in, fan_out)),
        column_sums=4 * inputs * partial_sums(job.batch),
        transposed=4 * inputs * max(job.batch, outputs) * (is_fused and min(sides) > 1),
    )


def perceptron_temporaries(job: Job, accumulates: bool, is_shared: bool) -> Footprint:
    """The reserve is what any other order or layout could need more."""
    widths, is_narrow = itertools.pairwise(map(int, job.net.name.split("-"))), job.precision.operand != "fp32"
    layers = [_layer(job, *pair, not place, accumulates, is_shared) for place, pair in enumerate(widths)]
    x, y = layers[0].before, 4 * job.batch * job.net.target_columns
    x_again = x * (x > ITEMSIZES[job.precision.operand] * job.batch * job.net.n)  # before it is padded
    peak = _kernels(layers, job.batch, y, x_again, is_narrow, accumulates).packed()
    peak += Footprint(gradients=sum(aligned(4 * layer.outputs) for layer in layers))
    kept = sum(each.mask + 2 * each.after + each.copy + each.gradient + each.transposed for each in layers)
    # dhₖ is apart from dzₖ if dzₖ is narrower, or comes from a kernel that also makes partial sums.
    passing = max(max(each.wide_after * (is_narrow or each.column_sums > 0), each.unpadded) for each in layers)
    vectors = sum(aligned(4 * shape[-1]) + aligned(4 * job.batch) for shape in job.net.shapes.values())
    most = vectors + x + x_again + y + kept + passing + max(max(each.workspaces) + each.column_sums for each in layers)
    return peak + Footprint(reserve=max(0, round((1 + _GAPS) * most) - peak.tensor_bytes))


def _kernels(layers: list[_Layer], batch: int, y: int, x_again: int, is_narrow: bool, accumulates: bool) -> _Kernels:
    """A layer with one output has no matmul. It reads zₖ₋₁ in place of hₖ₋₁, and makes dzₖ₋₁ with no dhₖ₋₁."""
    add, activation = (kernels := _Kernels()).add, "activations"
    copies = add([], *(("weights", layer.copy) for layer in layers))
    *x, targets = add([], ("batch", x_again), ("batch", y))
    inputs, masks, gradients = add(x, ("batch", layers[0].before)), list[Buffer](), []
    for layer, copy, following in itertools.zip_longest(layers, copies, layers[1:]):
        read = [inputs[-1], copy, *add([inputs[-1], copy], (activation, layer.transposed))]
        z, _ = add(read, (activation, layer.wide_after), ("workspace", layer.workspaces[0]))
        if following:
            h, mask = add([z], (activation, layer.after * (following.outputs > 1)), (activation, following.mask))
            inputs, masks = [*inputs, h if following.outputs > 1 else z], [*masks, mask]
    (dz,), put_off = add([z, targets], (activation, layers[-1].after)), []

    def weight_gradient(layer: _Layer, h: Buffer, dz: Buffer) -> None:
        dw, _ = add([h, dz], ("gradients", layer.gradient), ("workspace", layer.workspaces[1]))
        (unpadded,) = add([dw], ("gradients", layer.unpadded * (not accumulates)))
        gradients.append(unpadded if accumulates or layer.unpadded else dw)

    for layer in reversed(layers):
        h, copy = inputs.pop(), copies.pop()
        if is_now := layer.outputs <= batch:
            weight_gradient(layer, h, dz)
        else:
            put_off.append((layer, h, dz))
        if not masks:
            break
        if layer.outputs > 1:
            dz, _ = add([dz, copy], (activation, layer.wide_before), ("workspace", layer.workspaces[2]))
        is_apart = is_narrow or is_now or layer.column_sums > 0  # else dzₖ₋₁ overwrites dhₖ₋₁
        apart, _ = add([dz, masks.pop()], (activation, layer.before * is_apart), ("workspace", layer.column_sums))
        dz = apart if is_apart else dz
    for operands in put_off:
        weight_gradient(*operands)
    add(gradients)
    return kernels
