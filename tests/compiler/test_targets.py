"""Compiles for GPUs that are not here, and reads the machine code."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

import handgrad
from gpu_builds import CARDS, WMMA_CARDS, cuda_cubin, cuda_kernels, planned, triton_binaries
from handgrad.backends.cublas import CublasTarget
from handgrad.backends.cuda import CudaTarget, build_launches
from handgrad.backends.triton import TritonTarget, gpu_launches
from handgrad.compiler.codegen.cuda.launches import grouped
from handgrad.compiler.codegen.triton.launches import generate_plan
from handgrad.compiler.gpu.plan import Slots
from handgrad.model.precision import PRECISIONS
from handgrad_kernels.compiler import RESERVED_STACK, stack_bytes
from handgrad_native import nvcc
from handgrad_native.blocks import Limits
from support import NAMES, build, exhaustive, sampled

TOOLS = Path(triton.__file__).parent / "backends/nvidia/bin"


def machine_code(cubin, folder):
    """Each kernel's instructions."""
    (folder / "kernels.cubin").write_bytes(cubin)
    text = subprocess.check_output([TOOLS / "nvdisasm", "-c", folder / "kernels.cubin"], text=True)
    _, *pieces = re.split(r"^\.text\.(\w+):$", text, flags=re.MULTILINE)
    return dict(zip(pieces[0::2], pieces[1::2], strict=True))


@pytest.mark.parametrize(
    ("precision", "capability"),
    [("bf16", capability) for capability in CARDS]
    + [exhaustive(precision, capability) for precision in ("fp16", "tf32") for capability in (86, 90)],
)
def test_triton_matmuls_use_tensor_cores(capability, precision, tmp_path):
    for kernel, binary in triton_binaries(build("12", 2048), 8192, precision, CARDS[capability], "matmul"):
        assert ("HGMMA" if capability == 90 else "HMMA") in machine_code(binary.cubin, tmp_path)[kernel.name]
        assert binary.shared_bytes <= CARDS[capability].shared_bytes


def test_triton_keeps_fp32_off_the_tensor_cores(tmp_path):
    for kernel, binary in triton_binaries(build("12", 512), 512, "fp32", CARDS[90], "matmul"):
        code = machine_code(binary.cubin, tmp_path)[kernel.name]
        assert "FFMA" in code and not re.search("HG?MMA", code)


@pytest.mark.exhaustive
def test_small_fp32_matmuls_do_not_spill():
    for _, binary in triton_binaries(handgrad.mlp([765, 54, 50, 67]), 78, "fp32", CARDS[90], "matmul"):
        assert stack_bytes(binary.cubin) < RESERVED_STACK / 4


@pytest.mark.exhaustive
def test_a_kernel_whose_stack_is_too_large_gets_more_warps():
    for _, binary in triton_binaries(handgrad.network(7, n=2200), 15, "fp32", CARDS[90], "rowwise"):
        assert stack_bytes(binary.cubin) <= RESERVED_STACK


@pytest.mark.parametrize("shared_bytes", [65_536, exhaustive(101_376)])
@pytest.mark.parametrize(("name", "precision"), [("2", "fp16"), ("13", "bf16"), ("4", "tf32")])
def test_triton_tiles_fit_a_small_shared_memory(name, precision, shared_bytes):
    for _, binary in triton_binaries(build(name, 4096), 4096, precision, Limits(86, 28, shared_bytes), "matmul"):
        assert 0 < binary.shared_bytes <= shared_bytes


@pytest.mark.parametrize(
    ("name", "capability"),
    [("7", 90), ("18", 90), exhaustive("7", 80), exhaustive("13", 80), exhaustive("3", 120), exhaustive("17", 120)]
    + [exhaustive(name, 90) for name in ("3", "13", "17")]
    + [exhaustive(name, 86) for name in ("3", "7", "13", "17", "18")],
)
def test_work_on_tiles_fits_every_gpu(name, capability):
    """All on 9.0, whose kernels differ most, and on 8.6, which has the least shared memory."""
    for _, binary in triton_binaries(build(name, 1024), 65536, "bf16", CARDS[capability], ("matmul", "thin")):
        assert binary.shared_bytes <= CARDS[capability].shared_bytes


@pytest.mark.parametrize(
    ("name", "batch", "n", "capability"),
    [
        ("13", 64, 512, 86),
        exhaustive("10", 8192, 8192, 90),
        exhaustive("10", 8192, 4352, 90),
        exhaustive("13", 4096, 1024, 90),
    ],
)
def test_shared_launches_narrow_edges_and_mirrors_fit_the_card(name, batch, n, capability):
    limits = CARDS[capability]
    steps = planned(build(name, n), batch, "bf16", TritonTarget(limits, "bf16"))
    launches = gpu_launches(steps, PRECISIONS["bf16"], limits)["step"]
    assert 0 < max(launch.shared_bytes for launch in launches) <= limits.shared_bytes


def test_kernels_that_cannot_fit_are_refused():
    steps = planned(build("12", 2048), 8192, "bf16", TritonTarget(CARDS[86], "bf16"))
    with pytest.raises(handgrad.BackendUnavailableError, match="shared memory"):
        generate_plan(steps, PRECISIONS["bf16"], CARDS[86], lambda kernels: [2**20] * len(kernels))


@sampled("2", "8", "11", "13", "mlp")
def test_every_network_compiles_in_triton(name):
    limits = list(CARDS.values())[NAMES.index(name) % len(CARDS)]
    for _, binary in triton_binaries(build(name), 37, "bf16", limits):
        assert binary.cubin.startswith(b"\x7fELF") and binary.shared_bytes <= limits.shared_bytes


@pytest.mark.parametrize("capability", [each if each in (75, 90) else exhaustive(each) for each in WMMA_CARDS])
def test_wmma_matmuls_use_tensor_cores(capability, tmp_path):
    operand = "fp16" if capability in (75, 86, 100) else "bf16"
    kernels = cuda_kernels(build("12", 8192), 8192, operand, capability, "matmul".__eq__)
    codes = machine_code(cuda_cubin(kernels, operand, capability), tmp_path)
    assert len(codes) == len({kernel.source for kernel in kernels})
    for code in codes.values():
        assert re.search(r"HMMA\.\d+\.F32" + (r"\.BF16" if operand == "bf16" else " "), code)
        assert ("LDGSTS" in code, "UTMALDG" in code) == (capability not in (75, 90), capability == 90)  # cp.async, TMA
        assert "LDSM" in code and not re.search(r"\bMOVM|\bSTL", code)  # no slow load of a fragment, and no spill


ONE_MATMUL = """
#include "cuda/matmul.cuh"
template <bool kARowMajor, bool kBRowMajor> __global__ void one_matmul(float* out) {
    Fragment<wmma::matrix_a, kARowMajor> a;
    Fragment<wmma::matrix_b, kBRowMajor> b;
    wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums;
    wmma::fill_fragment(sums, 0.0f);
    load_fragment(a, reinterpret_cast<Operand*>(shared_bytes), 24);
    load_fragment(b, reinterpret_cast<Operand*>(shared_bytes) + 1024, 24);
    wmma::mma_sync(sums, a, b, sums);
    wmma::store_matrix_sync(out, sums, 16, wmma::mem_row_major);
}
template __global__ void one_matmul<true, true>(float*);
template __global__ void one_matmul<false, true>(float*);
template __global__ void one_matmul<true, false>(float*);
"""


@pytest.mark.parametrize("capability", [90, exhaustive(80), exhaustive(120)])
def test_bf16_fragments_lie_as_fp16_fragments_do(capability, tmp_path):
    """Then the two builds differ only in the type that the tensor-core instruction names."""
    fp16, bf16 = (
        sorted(
            re.findall(r"\*/\s+(.+);", code.replace(".BF16", ""))
            for code in machine_code(nvcc.build_cubin(ONE_MATMUL, operand, capability).read_bytes(), tmp_path).values()
        )
        for operand in ("fp16", "bf16")
    )
    assert len(fp16) == 3 and "HMMA" in str(fp16) and fp16 == bf16


def test_the_back_ends_own_build_gives_each_launch_its_kernel():
    limits = Limits(120, 40, WMMA_CARDS[120])
    steps = planned(build("8", 2080), 300, "bf16", CudaTarget(limits))
    launches = build_launches(grouped(steps.phases["step"]), Slots(steps), "bf16", limits, 120)
    assert launches and all(launch.kernel.encode() in launch.cubin for launch in launches)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("capability", "operand", "names"), [(120, "bf16", NAMES[::2]), (75, "fp16", NAMES[1::2])])
def test_every_network_compiles_in_cuda(capability, operand, names):
    kernels = [kernel for name in names for kernel in cuda_kernels(build(name, 2080), 300, operand, capability)]
    assert b"matmul_kernel" in cuda_cubin(kernels, operand, capability)


def test_the_kernels_beside_cublas_compile_in_fp32():
    kernels = cuda_kernels(build("14", 2080), 300, "fp32", 75, "matmul".__ne__, CublasTarget)
    assert b"group_dot_kernel" in cuda_cubin(kernels, "fp32", 75)
