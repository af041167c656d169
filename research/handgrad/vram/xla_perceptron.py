"""A closed form for the temporaries of a perceptron's gradient on the `jax` back end.

Layer k takes hₖ₋₁ to zₖ, and h₀ is x. Forward keeps each hₖ in the operands' type, and a byte for each slope of a ReLU.
cuBLAS writes every result in fp32, and in 16 bits XLA pads each side of a matmul to a multiple of 8.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from handgrad.compiler.gpu.arena import aligned
from handgrad.model import ITEMSIZES
from handgrad.vram.footprint import Footprint, Job

_GAPS = 0.05  # within XLA's one allocation
_LARGE_VECTOR_MATMUL = 10**7  # elements of its operands. From there, cuBLAS gets them in fp32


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
    workspace: int


def _layers(job: Job, in_place: bool) -> Iterator[_Layer]:
    size = ITEMSIZES[job.precision.operand]

    def padded(count: int) -> int:
        return count + -count % 8 if size == 2 and count > 1 else count

    rows = padded(job.batch)
    for place, (inputs, outputs) in enumerate(itertools.pairwise(map(int, job.net.name.split("-")))):
        sides = sorted((job.batch, inputs, outputs))
        weights, is_matmul = padded(inputs) * padded(outputs), sides[0] > 1
        is_widened = size == 2 and not is_matmul and sides[1] * sides[2] >= _LARGE_VECTOR_MATMUL
        is_padded = is_matmul and weights > inputs * outputs
        yield _Layer(
            before=size * rows * padded(inputs),
            after=size * rows * padded(outputs),
            wide_before=4 * rows * padded(inputs),
            wide_after=4 * rows * padded(outputs),
            mask=job.batch * inputs * (place > 0),
            copy=2 * weights * (size == 2),
            gradient=4 * weights * (not in_place or is_padded),
            unpadded=4 * inputs * outputs * is_padded,
            workspace=job.limits.cublas_workspace * (is_matmul or is_widened) + 4 * sides[1] * sides[2] * is_widened,
        )


def perceptron_temporaries(job: Job, accumulates: bool, in_place: bool) -> Footprint:
    """The peak in XLA's usual order of the kernels. The reserve is what any other order could need more."""
    layers, is_narrow = list(_layers(job, in_place)), job.precision.operand != "fp32"
    x, y = layers[0].before, 4 * job.batch * job.net.target_columns
    x_again = x * (x > ITEMSIZES[job.precision.operand] * job.batch * job.net.n)  # before it is padded
    peak = max(_moments(layers, y, x_again, is_narrow, accumulates), key=lambda moment: moment.tensor_bytes)
    kept = sum(each.mask + 2 * each.after + each.copy + each.gradient for each in layers)
    passing = max(max(each.wide_after * is_narrow, each.unpadded) for each in layers)
    vectors = sum(aligned(4 * shape[-1]) + aligned(4 * job.batch) for shape in job.net.shapes.values())
    most = vectors + x + x_again + y + kept + passing + max(each.workspace for each in layers)
    return peak + Footprint(reserve=max(0, round((1 + _GAPS) * most) - peak.tensor_bytes))


def _moments(layers: list[_Layer], y: int, x_again: int, is_narrow: bool, accumulates: bool) -> Iterator[Footprint]:
    """What is alive at each kernel. A gradient of weights is put off to the end if making it would take more room."""
    first, last = layers[0], layers[-1]
    batch, activations, copies, gradients = first.before + y, 0, 0, 0

    def now(more: int = 0, gradient: int = 0, workspace: int = 0) -> Footprint:
        return Footprint(copies, gradients + gradient, 0, activations + more, batch, workspace)

    def weight_gradient(layer: _Layer, frees_dz: bool) -> Iterator[Footprint]:
        nonlocal batch, activations, gradients
        yield now(gradient=layer.gradient, workspace=layer.workspace)
        batch -= layer.before * (layer is first)
        activations -= layer.before * (layer is not first) + layer.after * frees_dz
        yield now(gradient=layer.gradient + layer.unpadded * (not accumulates))
        gradients += layer.gradient * (not accumulates)

    yield now(workspace=x_again)
    for layer in layers:
        activations, copies = activations + layer.mask, copies + layer.copy
        yield now(layer.wide_after, workspace=layer.workspace)
        copies -= layer.copy * (layer is first)
        yield now(2 * last.wide_after if layer is last else layer.after + layer.wide_after * is_narrow)
        activations += layer.after
    batch, put_off = batch - y, []
    for layer in reversed(layers):
        room = layer.before + (layer.wide_before - layer.copy if is_narrow else layer.after)
        is_now = layer.gradient <= room
        if is_now and is_narrow:
            yield from weight_gradient(layer, frees_dz=layer is first)
        if layer is not first:
            yield now(layer.wide_before, workspace=layer.workspace)
            copies, activations = copies - layer.copy, activations - layer.after * (is_now and is_narrow)
            yield now(layer.before + layer.wide_before * is_narrow)
            activations += layer.before - layer.mask
        if not is_now:
            put_off.append(layer)
        elif not is_narrow:
            yield from weight_gradient(layer, frees_dz=True)
    for layer in sorted(put_off, key=lambda layer: layer.gradient - layer.before - layer.after):
        yield from weight_gradient(layer, frees_dz=True)
