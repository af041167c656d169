"""Times the exported programs: nn.cpp beside the `cpp` back end, or the WMMA kernel of nn_tensor.cu alone.

python experiments/scripts/time_exports.py cpu [BATCH N]
python experiments/scripts/time_exports.py gpu

It prints JSON lines, and a summary on stderr.
"""

import json
import math
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import handgrad
from handgrad.bench.check.own_program import OwnProgram
from handgrad.bench.check.schedule import Runner
from handgrad.bench.timing.bench import time_runners
from handgrad.bench.timing.own_program import time_program
from handgrad.bench.timing.record import machine_fields
from handgrad.bench.timing.timer import Timer
from handgrad.model import VARIANTS
from handgrad.report.export.commands import nvcc_command
from handgrad.report.export.programs import programs

TURNS = 5  # each gives the median of ten samples
SIZES = 8192, 8192, 1024  # rows, K and columns
# The exported program with another main. A sample is ten products, each with the kernel that adds up its parts.
TIMED_PRODUCT = """
#define main exported_main
#include "exported.cu"
#undef main

int main() {
    check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
    Matrix<float> a{"a", %d, %d}, b{"b", a.columns, %d}, c{"c", a.rows, b.columns};
    for (Matrix<float>* m : {&a, &b}) fill(*m, [&](int i, int j) { return 2 * uniform(m == &a, 0, i, j) - 1; });
    sgemm<AsIs, AsIs>(a, b, c);
    GpuMatrix gpu_a{&a}, gpu_b{&b}, gpu_c{&c};
    upload(gpu_a), upload(gpu_b);
    const HalfMatrix half_a = to_half(gpu_a), half_b = to_half(gpu_b);
    for (int sample = 0; sample <= 10; ++sample) {
        const auto start = std::chrono::steady_clock::now();
        for (int k = 0; k < 10; ++k) tensor_gemm<AsIs, AsIs>(half_a, half_b, gpu_c);
        check(cudaDeviceSynchronize());
        const std::chrono::duration<double, std::milli> ms = std::chrono::steady_clock::now() - start;
        if (sample) std::printf("%%g\\n", ms.count() / 10);
    }
    compare(gpu_c, 0);
    return !all_agree;
}
"""


def run(folder: Path, *command: str) -> bytes:
    return subprocess.check_output(command, cwd=folder, timeout=600)


def time_cpp(folder: Path, batch: str = "256", n: str = "1024") -> None:
    for variant in VARIANTS:
        net = handgrad.network(variant, n=int(n))
        (folder / "nn.cpp").write_text(programs(net, int(batch))["nn.cpp"], encoding="utf-8")
        run(folder, "g++", "-O3", "-std=c++17", "-march=native", "-pthread", "nn.cpp", "-o", "nn")
        exported, tuned = list[float](), list[float]()
        with Timer() as timer:
            for _ in range(TURNS):
                tuned.append(time_runners(timer, net, int(batch), [Runner("cpp", "cpu", "fp32")])[0].median())
                exported.append(time_program(timer, OwnProgram(str(folder / "nn")), net, int(batch)).median())
        case = {"format_version": 1, "network": str(variant), "batch": int(batch), "n": int(n)}
        print(json.dumps(case | {"ms": {"nn.cpp": exported, "cpp": tuned}} | machine_fields()), flush=True)
        ratio = statistics.median(exported) / statistics.median(tuned)
        print(f"{net}: nn.cpp takes {ratio:.2f} times as long as cpp", file=sys.stderr)


def time_wmma(folder: Path) -> None:
    (folder / "exported.cu").write_text(programs(handgrad.network(7), 256)["nn_tensor.cu"], encoding="utf-8")
    (folder / "nn_tensor.cu").write_text(TIMED_PRODUCT % SIZES, encoding="utf-8")
    run(folder, *nvcc_command() or sys.exit("This needs nvcc."))
    samples = list(map(float, run(folder, "./nn_tensor").splitlines()[:-1]))  # the last line is the check's
    print(json.dumps({"format_version": 1, "sizes": SIZES, "ms": samples} | machine_fields()))
    print(f"{2e-9 * math.prod(SIZES) / statistics.median(samples):.0f} TFLOP/s", file=sys.stderr)


if __name__ == "__main__":
    if sys.argv[1:2] not in (["cpu"], ["gpu"]):
        raise SystemExit(__doc__)
    with tempfile.TemporaryDirectory() as temporary:
        if sys.argv[1] == "cpu":
            time_cpp(Path(temporary), *sys.argv[2:])
        else:
            time_wmma(Path(temporary))
