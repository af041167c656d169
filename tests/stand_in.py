"""Runs the generated CUDA kernels on the CPU, with the headers of tests/cuda_on_cpu in place of CUDA's."""

import ctypes
import functools

from gpu_builds import numbered
from handgrad.backends.compiled import CompiledBackend
from handgrad.backends.cuda import CudaTarget
from handgrad.bench.check.bounds import draw_trial
from handgrad.bench.timing.measure import check_phases
from handgrad.compiler.codegen.cuda.launches import generate_kernel, grouped
from handgrad.compiler.gpu.plan import Slots
from handgrad.model.precision import PRECISIONS
from handgrad_native.cache import build as build_native
from handgrad_native.script import python_script
from handgrad_native.words import Arguments
from native_builds import in_namespaces
from project import TESTS

STAND_IN = TESTS / "cuda_on_cpu"
COMMAND = ["g++", "-O1", "-march=native", "-shared", "-fPIC", "-U_FORTIFY_SOURCE", "-fno-strict-aliasing"]
COMMAND += ["-fvisibility=hidden", "-fsanitize=alignment", "-fno-sanitize-recover", "-DOPERAND=__half", f"-I{STAND_IN}"]
ENTRY = """
extern "C" __attribute__((visibility("default")))
int start_{0}(const Stages* stages, int blocks, int threads, int bytes) {{
    shared_limit = kMostSharedBytes;
    run_on_fibers({0}, blocks, threads, bytes, *stages);
    return cudaGetLastError();
}}
"""


class OnFibers:
    def __init__(self, kernels):
        self.kernels = [(kernel, Arguments(kernel.words)) for kernel in numbered(kernels)]

    @functools.cached_property
    def library(self):
        sources = [kernel.source + ENTRY.format(kernel.name) for kernel, _ in self.kernels]
        identity = "".join(path.read_text() for path in sorted(STAND_IN.iterdir()))
        source = "#include <cuda_runtime.h>\n" + in_namespaces(sources)
        return ctypes.CDLL(build_native(COMMAND, identity, source, (".cpp", ".so")))

    def bind(self, values):
        for _, arguments in self.kernels:
            arguments.fill(values)

    def run(self, stream):
        for kernel, arguments in self.kernels:
            start = self.library[f"start_{kernel.name}"]
            assert start(ctypes.c_void_p(arguments.address), kernel.blocks, kernel.threads, kernel.shared_bytes) == 0

    def script(self):
        def start(values, stream):
            self.bind(values)
            self.run(stream)

        count = 1 + max(index for _, arguments in self.kernels for _, index, _ in arguments.patches)
        return python_script(start, count, on_gpu=False)


class StandIn(CompiledBackend):
    def __init__(self, net, limits):
        super().__init__(net, PRECISIONS["fp16"], "cpu")
        self.target = CudaTarget(limits)

    def programs(self, plan):
        def kernels(each, phase):
            return [generate_kernel(group, Slots(each), self.target.limits) for group in grouped(each.phases[phase])]

        return {phase: OnFibers([k for each in plan.tries for k in kernels(each, phase)]) for phase in plan.phases}


def assert_agrees_on_stand_in(net, batch, limits, passes=False):
    backend = StandIn(net, limits)
    check_phases(backend, draw_trial(net, batch, backend.precision), passes)
