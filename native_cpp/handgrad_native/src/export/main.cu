// The program: exit status 0 if all is well, 1 on a mismatch or a CUDA error, and 2 on a wrong call.
#include "export/trials.hpp"

// Both get numbers that fp16 holds exactly, so what is left is the rounding of the values in between.
bool agrees_with_cpu(gpu::OnGpu& card, OnCpu& cpu, Problem problem) {
    const auto round_to_fp16 = [](Array& values) {
        for (float& value : values)
            value = float(gpu::Operand(value));
    };
    round_to_fp16(problem.x);
    std::for_each(problem.parameters.begin(), problem.parameters.end(), round_to_fp16);
    std::printf("The GPU against the CPU, on %lld rows\n", static_cast<long long>(problem.sizes.batch));
    card.load(problem), cpu.load(problem);
    bool agrees = is_within("", "loss", std::abs(card.forward() / cpu.forward() - 1), 5e-3);
    card.backward(), cpu.backward();
    const Arrays expected = cpu.gradients();
    Arrays errors = card.gradients();
    for (int k = 0; k < kParameters; ++k) {
        for (std::size_t i = 0; i < errors[k].size(); ++i)
            errors[k][i] -= expected[k][i];
        const double error = std::sqrt(dot(errors[k], errors[k])) / size_of(expected, k);
        agrees &= is_within("d", problem.sizes.parameter_shapes()[k].name, error, 5e-3);
    }
    return agrees;
}

int main(int count, char** words) try {
    const Options options = read_options(count, words);
    gpu::OnGpu card;
    OnCpu cpu(options.threads);
    Problem problem(options.sizes), checked = problem_to_check(options.sizes);
    const bool agrees =
        agrees_with_reference(cpu, checked) && agrees_with_cpu(card, cpu, checked.with_batch(options.sizes));
    return agrees && trains_and_is_timed(cpu, problem) && trains_and_is_timed(card, problem) ? 0 : 1;
} catch (const std::bad_alloc&) {
    return out_of_memory();
}
