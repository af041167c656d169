"""The printed CUDA kernels on the stand-in of tests/cuda_on_cpu, which shows wrong indices and misaligned vectors."""

import ctypes

import pytest

from backends.test_matmuls import LAYOUTS, assert_exact
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.cuda import CudaTarget
from handgrad.bench.check.agreement import compute_reference
from handgrad.bench.check.cases import draw_case
from handgrad.bench.timing.measure import check_phases
from handgrad.compiler.codegen.cuda.launches import generate_kernel, grouped
from handgrad.compiler.codegen.expressions import Slots
from handgrad.model.precision import PRECISIONS
from handgrad_native.blocks import Limits
from handgrad_native.cache import build as build_native
from handgrad_native.words import Arguments
from project import TESTS
from support import NAMES, build

STAND_IN = TESTS / "cuda_on_cpu"
COMMAND = ["g++", "-O1", "-march=native", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
COMMAND += ["-fvisibility=hidden", "-fsanitize=alignment", "-fno-sanitize-recover", "-DOPERAND=__half", f"-I{STAND_IN}"]
ENTRY = """
extern "C" __attribute__((visibility("default"))) int start(const Stages* stages, int blocks, int threads, int bytes) {
    shared_limit = kMostSharedBytes;
    run_on_fibers(KERNEL, blocks, threads, bytes, *stages);
    return cudaGetLastError();
}
"""


class OnFibers:
    def __init__(self, kernels):
        self.kernels = [(kernel, Arguments(kernel.words)) for kernel in kernels]

    def bind(self, values):
        for _, arguments in self.kernels:
            arguments.fill(values)

    def run(self, stream):
        identity = "".join(path.read_text() for path in sorted(STAND_IN.iterdir()))
        for kernel, arguments in self.kernels:
            source = "#include <cuda_runtime.h>\n" + kernel.source + ENTRY.replace("KERNEL", kernel.name)
            start = ctypes.CDLL(build_native(COMMAND, identity, source, (".cpp", ".so"))).start
            assert start(ctypes.c_void_p(arguments.address), kernel.blocks, kernel.threads, kernel.shared_bytes) == 0


class StandIn(CompiledBackend):
    def __init__(self, net, limits):
        super().__init__(net, PRECISIONS["fp16"], "cpu")
        self.target = CudaTarget(limits)

    def programs(self, plan):
        return {
            phase: OnFibers([generate_kernel(group, Slots(plan), self.target.limits) for group in grouped(stages)])
            for phase, stages in plan.phases.items()
        }


def assert_agrees_on_stand_in(net, batch, limits, passes=False):
    backend = StandIn(net, limits)
    case = draw_case(net, batch, backend.precision)
    bound = backend.precision.bound
    assert check_phases(backend, case, compute_reference(net, case), bound, passes)["max_error"] <= bound


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", NAMES)
def test_unaligned_rows(name):
    assert_agrees_on_stand_in(build(name), 37, Limits(75, 40, 65_536), passes=name in ("4", "8"))


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "12" else pytest.mark.exhaustive) for n in NAMES])
def test_vectors_large_tiles_and_many_parts(name):
    n, multiprocessors = (640, 132) if name in ("6", "8", "11", "14", "18") else (1280, 2)
    assert_agrees_on_stand_in(build(name, n, 5), 2300 if n == 640 else 530, Limits(80, multiprocessors, 232_448))


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("capability", [75, 86])
def test_matmuls_alone(layout, capability):
    backend = StandIn(build("mlp"), Limits(capability, 40, 101_376))
    assert_exact(backend, 33, 17, 65, layout, offset=16, padding=7)
    for sizes in [(1, 1, 1), (5, 1, 9), (7, 16, 1), (48, 16, 80), (200, 504, 136)]:
        assert_exact(backend, *sizes, layout)
