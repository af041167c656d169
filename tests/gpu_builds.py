"""Compiles kernels for GPUs that are not here."""

from dataclasses import replace

from handgrad.backends.cuda import CudaTarget
from handgrad.backends.triton import TritonTarget
from handgrad.compiler.codegen.cuda.launches import generate_kernel, grouped
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.plan import Slots
from handgrad.compiler.gpu.planner import plan
from handgrad.compiler.gpu.step import plan_step
from handgrad.model.precision import PRECISIONS
from handgrad_kernels.compiler import compile_kernels
from handgrad_native import nvcc
from handgrad_native.blocks import Limits
from handgrad_native.cache import cache_folder
from native_builds import in_namespaces

CARDS = {
    80: Limits(80, 108, 166_912),
    86: Limits(86, 28, 101_376),
    90: Limits(90, 132, 232_448),
    120: Limits(120, 84, 101_376),
}
WMMA_CARDS = {75: 65_536, 80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


def planned(net, batch, precision, target, tries="first"):
    chosen = PRECISIONS[precision]
    return plan_step(lambda program, split: plan(program, chosen, target, split), net, batch, chosen, tries=tries)


def triton_binaries(net, batch, precision, limits, only=""):
    launches = generate_plan(
        planned(net, batch, precision, TritonTarget(limits, precision)), PRECISIONS[precision], limits
    )
    kernels = [kernel for kernel, _ in launches["step"] if kernel.name.startswith(only)]
    assert kernels
    return zip(kernels, compile_kernels(kernels, limits.capability, cache_folder()), strict=True)


def cuda_kernels(net, batch, operand, capability, wanted=lambda kind: True, target=CudaTarget):
    """The step's kernels, not yet compiled."""
    limits = Limits(capability, 40, WMMA_CARDS[capability])
    steps = planned(net, batch, operand, target(limits))
    groups = [group for group in grouped(steps.phases["step"]) if wanted(group[0].kind)]
    kernels = [generate_kernel(group, Slots(steps), limits) for group in groups]
    assert kernels
    assert all(kernel.shared_bytes <= limits.shared_bytes and len(kernel.words) <= 512 for kernel in kernels)
    return kernels


def numbered(kernels):
    """Gives CUDA kernels names of their own, so that they can share a translation unit."""
    for index, kernel in enumerate(kernels):
        name = f"{kernel.name}_{index}"
        yield replace(kernel, name=name, source=kernel.source.replace(f"{kernel.name}(", f"{name}("))


def cuda_cubin(kernels, operand, capability):
    """One build for all, since nvcc takes longer over its headers than over a kernel."""
    distinct = {kernel.source: kernel for kernel in kernels}.values()
    source = in_namespaces([kernel.source for kernel in numbered(distinct)])
    return nvcc.build_cubin(source, operand, capability).read_bytes()
