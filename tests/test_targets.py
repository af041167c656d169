"""Compiles for cards that are not here, and reads the machine code."""

import re
import subprocess
from pathlib import Path

import pytest
import triton

from handgrad.backends.printers import native
from handgrad.backends.printers.triton.launches import print_plan
from handgrad.backends.triton import TritonTarget
from handgrad.backends.wmma import CudaTarget, launch
from handgrad.precision import PRECISIONS
from handgrad.program.planner import plan
from handgrad.program.recorder import record
from handgrad_kernels.compiler import compile_kernels
from handgrad_kernels.tiles import Limits
from handgrad_native import nvcc
from handgrad_native.cache import cache_folder
from support import NAMES, build

CARDS = {
    80: Limits(80, 108, 166_912),
    86: Limits(86, 28, 101_376),
    90: Limits(90, 132, 232_448),
    120: Limits(120, 84, 101_376),
}


def machine_code(cubin, folder):
    """Each kernel's instructions."""
    (folder / "kernels.cubin").write_bytes(cubin)
    disassembler = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
    text = subprocess.run([disassembler, "-c", folder / "kernels.cubin"], capture_output=True, text=True, check=True)
    _, *pieces = re.split(r"^\.text\.(\w+):$", text.stdout, flags=re.MULTILINE)
    return dict(zip(pieces[0::2], pieces[1::2], strict=True))


def planned(net, batch, precision, target):
    return plan(record(net, batch, PRECISIONS[precision]), PRECISIONS[precision], target, split=False)


def triton_binaries(net, batch, precision, limits, only=""):
    launches = print_plan(
        planned(net, batch, precision, TritonTarget(limits, precision)), PRECISIONS[precision], limits
    )
    kernels = [kernel for kernel, _ in launches["step"] if kernel.name.startswith(only)]
    assert kernels
    return zip(kernels, compile_kernels(kernels, limits.capability, cache_folder()), strict=True)


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "tf32"])
def test_triton_products_use_tensor_cores(capability, precision, tmp_path):
    for kernel, binary in triton_binaries(build("12", 2048), 8192, precision, CARDS[capability], "product"):
        assert ("HGMMA" if capability == 90 else "HMMA") in machine_code(binary.cubin, tmp_path)[kernel.name]
        assert binary.shared_bytes <= CARDS[capability].shared_bytes


def test_triton_keeps_fp32_off_the_tensor_cores(tmp_path):
    for kernel, binary in triton_binaries(build("12", 512), 512, "fp32", CARDS[90], "product"):
        code = machine_code(binary.cubin, tmp_path)[kernel.name]
        assert "FFMA" in code and not re.search("HG?MMA", code)


@pytest.mark.parametrize("shared_bytes", [65_536, 101_376])
@pytest.mark.parametrize(("name", "precision"), [("2", "fp16"), ("13", "bf16"), ("4", "tf32")])
def test_triton_tiles_fit_a_small_shared_memory(name, precision, shared_bytes):
    for _, binary in triton_binaries(build(name, 4096), 4096, precision, Limits(86, 28, shared_bytes), "product"):
        assert 0 < binary.shared_bytes <= shared_bytes


@pytest.mark.parametrize("capability", CARDS)
@pytest.mark.parametrize("name", ["3", "7", "13", "17", "18"])
def test_work_on_tiles_fits_every_card(name, capability):
    for _, binary in triton_binaries(build(name, 1024), 65536, "bf16", CARDS[capability], ("product", "thin")):
        assert binary.shared_bytes <= CARDS[capability].shared_bytes


@pytest.mark.parametrize("name", NAMES)
def test_every_network_compiles_in_triton(name):
    limits = list(CARDS.values())[NAMES.index(name) % len(CARDS)]
    for _, binary in triton_binaries(build(name), 37, "bf16", limits):
        assert binary.cubin.startswith(b"\x7fELF") and binary.shared_bytes <= limits.shared_bytes


@pytest.mark.parametrize(
    ("capability", "operand"),
    [(75, "fp16"), (80, "bf16"), (86, "fp16"), (89, "bf16"), (90, "bf16"), (100, "fp16"), (120, "bf16")],
)
def test_wmma_products_use_tensor_cores(capability, operand, tmp_path):
    kernels = machine_code(nvcc.build_cubin(nvcc.CORE, operand, capability).read_bytes(), tmp_path)
    products = [code for name, code in kernels.items() if name.startswith("product")]
    assert products
    for code in products:
        assert re.search(r"HMMA\.\d+\.F32" + (r"\.BF16" if operand == "bf16" else " "), code)
        assert ("LDGSTS" in code) == (capability >= 80)  # cp.async


@pytest.mark.parametrize("name", NAMES)
def test_every_network_compiles_in_cuda(name):
    capability, operand = (75, "fp16") if NAMES.index(name) % 2 else (120, "bf16")
    source, phases = native.print_plan(planned(build(name, 2080), 300, operand, CudaTarget(40)), "cuda/rowwise.cuh")
    printed = nvcc.build_cubin(source, operand, capability).read_bytes()
    for call in phases["step"]:
        assert call.operands or call.kernel.encode() in printed
        assert launch(call, b"", printed).shared_bytes <= 65_536
