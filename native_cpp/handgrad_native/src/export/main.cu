// The program: exit status 0 if all is well, 1 on a mismatch or a CUDA error, and 2 on a wrong call.
#include "export/trials.hpp"

// Both get numbers that fp16 holds exactly, so what is left is the rounding of the values in between.
bool agrees_with_cpu(gpu::OnGpu& device, OnCpu& cpu, Problem problem) {
    const auto round_to_fp16 = [](Array& values) {
        for (float& value : values)
            value = float(gpu::Operand(value));
    };
    round_to_fp16(problem.x);
    std::for_each(problem.parameters.begin(), problem.parameters.end(), round_to_fp16);
    std::printf("The GPU against the CPU, on %lld rows\n", static_cast<long long>(problem.sizes.batch));
    return are_alike(problem.sizes, results_of(device, problem), results_of(cpu, problem), 5e-3);
}

int main(int count, char** words) try {
    const Options options = read_options(count, words);
    gpu::OnGpu device;
    OnCpu cpu(options.threads);
    Problem problem(options.sizes), checked = problem_to_check(options.sizes);
    const bool agrees =
        is_right(cpu, checked, options) && agrees_with_cpu(device, cpu, checked.with_batch(options.sizes));
    return agrees && trains_and_is_timed(cpu, problem) && trains_and_is_timed(device, problem) ? 0 : 1;
} catch (const std::bad_alloc&) {
    return out_of_memory();
}
