"""A closed form for the temporaries of a perceptron's gradient on the `jax` back end.

Layer k takes hₖ₋₁ to zₖ, and h₀ is x. Forward keeps each hₖ in the operands' type, and a byte for each slope of a ReLU.
cuBLAS writes its results in fp32, but for the gradients that `backends/jax_training.py` narrows. In 16 bits XLA pads
each side of its matmuls to a multiple of 8.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from handgrad.compiler.gpu.arena import aligned
from handgrad.compiler.small_matmuls import is_thin, partial_sums, split_k
from handgrad.model import ITEMSIZES
from handgrad.vram.footprint import Footprint, Job

_GAPS = 0.05  # within XLA's one allocation
_LARGE_VECTOR_MATMUL = 10**7  # elements of the matrix. From there, cuBLAS also gets one row of 16-bit values


@dataclass(frozen=True)
class _Layer:
    """Bytes."""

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


def _layer(job: Job, inputs: int, outputs: int, is_first: bool, accumulates: bool, is_shared: bool) -> _Layer:
    size, sides = ITEMSIZES[job.precision.operand], sorted((job.batch, inputs, outputs))
    is_fused = is_thin(*sides)
    is_matmul = sides[0] > 1 and not is_fused
    is_for_cublas = is_matmul or (size == 2 and job.batch == 1 and inputs * outputs >= _LARGE_VECTOR_MATMUL)
    rows, fan_in, fan_out = (side + -side % 8 * (size == 2 and is_matmul) for side in (job.batch, inputs, outputs))
    is_padded, gradient_size = fan_in * fan_out > inputs * outputs, 4 if accumulates or is_shared or is_fused else size

    def scratch(m: int, n: int, k: int) -> int:
        parts = split_k(m, n, k, job.precision)
        return job.limits.cublas_workspace * is_for_cublas + 4 * m * n * (parts - 1) * is_matmul

    return _Layer(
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
        transposed=size * inputs * max(job.batch, outputs) * (is_fused and sides[0] > 1),
    )


def perceptron_temporaries(job: Job, accumulates: bool, is_shared: bool) -> Footprint:
    """The peak in XLA's usual order of the kernels. The reserve is what any other order or layout could need more."""
    widths, is_narrow = itertools.pairwise(map(int, job.net.name.split("-"))), job.precision.operand != "fp32"
    layers = [_layer(job, *pair, not place, accumulates, is_shared) for place, pair in enumerate(widths)]
    x, y = layers[0].before, 4 * job.batch * job.net.target_columns
    x_again = x * (x > ITEMSIZES[job.precision.operand] * job.batch * job.net.n)  # before it is padded
    peak = max(_moments(layers, y, x_again, is_narrow, accumulates), key=lambda moment: moment.tensor_bytes)
    peak += Footprint(gradients=sum(aligned(4 * shape[0]) for shape in job.net.shapes.values() if len(shape) == 1))
    kept = sum(each.mask + 2 * each.after + each.copy + each.gradient + 2 * each.transposed for each in layers)
    # dhₖ is apart from dzₖ if dzₖ is narrower, or comes from a kernel that also makes partial sums.
    passing = max(max(each.wide_after * (is_narrow or each.column_sums > 0), each.unpadded) for each in layers)
    vectors = sum(aligned(4 * shape[-1]) + aligned(4 * job.batch) for shape in job.net.shapes.values())
    most = vectors + x + x_again + y + kept + passing + max(max(each.workspaces) + each.column_sums for each in layers)
    return peak + Footprint(reserve=max(0, round((1 + _GAPS) * most) - peak.tensor_bytes))


def _moments(layers: list[_Layer], y: int, x_again: int, is_narrow: bool, accumulates: bool) -> Iterator[Footprint]:
    """What is alive at each kernel. A gradient of weights is put off to the end if making it would take more room."""
    first, last = layers[0], layers[-1]
    batch, activations, copies, gradients = first.before + y, 0, 0, 0

    def now(more: int = 0, gradient: int = 0, workspace: int = 0) -> Footprint:
        return Footprint(copies, gradients + gradient, 0, activations + more, batch, workspace)

    def weight_gradient(layer: _Layer, frees_dz: bool) -> Iterator[Footprint]:
        nonlocal batch, activations, gradients
        yield now(gradient=layer.gradient, workspace=layer.workspaces[1] or layer.column_sums)
        batch -= layer.before * (layer is first)
        activations -= layer.before * (layer is not first) + layer.after * frees_dz
        yield now(gradient=layer.gradient + layer.unpadded * (not accumulates))
        gradients += layer.gradient * (not accumulates)

    yield now(workspace=x_again)
    for layer in layers:
        activations, copies = activations + layer.mask, copies + layer.copy
        yield now(layer.wide_after, workspace=layer.workspaces[0])
        copies -= layer.copy * (layer is first)
        yield now(2 * last.wide_after if layer is last else layer.after + layer.wide_after * is_narrow)
        activations += layer.after
    batch, put_off = batch - y, []
    for layer in reversed(layers):
        room = layer.before + (layer.wide_before - layer.copy if is_narrow else layer.after)
        is_now = layer.gradient <= room
        goes_first = is_now and (is_narrow or layer.before > layer.workspaces[1])  # before dhₖ₋₁
        if goes_first:
            yield from weight_gradient(layer, frees_dz=layer is first)
        if layer is not first:
            yield now(layer.wide_before, workspace=layer.workspaces[2])
            copies, activations = copies - layer.copy, activations - layer.after * goes_first
            is_apart = is_narrow or (goes_first and any(layer.workspaces))  # else dzₖ₋₁ overwrites dhₖ₋₁
            yield now(layer.before + layer.wide_before * is_apart, workspace=layer.column_sums)
            activations += layer.before - layer.mask
        if not is_now:
            put_off.append(layer)
        elif not goes_first:
            yield from weight_gradient(layer, frees_dz=True)
    for layer in sorted(put_off, key=lambda layer: layer.gradient - layer.before - layer.after):
        yield from weight_gradient(layer, frees_dz=True)
