// Checking, training and timing, for a model on either device.
#pragma once

#include <chrono>
#include <functional>
#include <numeric>

#include "export/problem.hpp"

inline double dot(const Array& a, const Array& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<double>(), std::multiplies<double>());
}

inline double squared_norm(const Arrays& arrays) {
    return std::inner_product(arrays.begin(), arrays.end(), arrays.begin(), 0.0, std::plus<double>(), dot);
}

// What an error in one gradient is divided by. One whose terms cancel is judged beside the others.
inline double size_of(const Arrays& gradients, int k) {
    return std::sqrt(std::max({dot(gradients[k], gradients[k]), 1e-4 * squared_norm(gradients), 1e-30}));
}

// NaN does not pass.
inline bool is_within(const char* prefix, const char* name, double error, double bound) {
    std::printf("  %s%s: error %.1e, bound %.0e%s\n", prefix, name, error, bound, error <= bound ? "" : "  MISMATCH");
    return error <= bound;
}

struct Results {
    float loss;
    Arrays gradients;
};

template <class Device> Results results_of(Device& device, Problem problem) {
    device.load(problem);
    const float loss = device.forward();
    device.backward();
    return {loss, device.gradients()};
}

inline bool are_alike(const Sizes& sizes, Results got, const Results& expected, double bound) {
    bool agrees = is_within("", "loss", std::abs(got.loss / expected.loss - 1), bound);
    for (int k = 0; k < kParameters; ++k) {
        Array& errors = got.gradients[k];
        for (std::size_t i = 0; i < errors.size(); ++i)
            errors[i] -= expected.gradients[k][i];
        const double error = std::sqrt(dot(errors, errors)) / size_of(expected.gradients, k);
        agrees &= is_within("d", sizes.parameter_shapes()[k].name, error, bound);
    }
    return agrees;
}

// The loss, and its slope when one parameter moves along `direction`.
inline exact::Dual exact_loss(const Problem& problem, int moving = -1, const Array& direction = {}) {
    const auto matrix = [](const Array& values, Index rows, Index columns, const Array* slopes = nullptr) {
        return exact::Matrix(rows, columns, [&](Index i, Index j) {
            return exact::Dual{values[i * columns + j], slopes ? (*slopes)[i * columns + j] : 0};
        });
    };
    const Sizes& sizes = problem.sizes;
    std::vector<exact::Matrix> parameters;
    for (const Shape& shape : sizes.parameter_shapes()) {
        const int k = parameters.size();
        parameters.push_back(
            matrix(problem.parameters[k], shape.rows, shape.columns, k == moving ? &direction : nullptr));
    }
    return exact::reference_loss(sizes, parameters.data(), matrix(problem.x, sizes.batch, sizes.x_columns()),
                                 matrix(problem.y, sizes.batch, sizes.y_columns()), problem.keys)(0, 0);
}

// A ReLU's input within rounding of 0 may fall either way, and then right code disagrees. So each bias moves until 0
// lies in the widest gap among the middle half of its unit's inputs. If that is narrow, the unit goes all on or off.
inline void step_clear_of_kinks(Problem& problem) {
    int layer = 0;
    for (const int parameter : kReluBiases) {
        exact_loss(problem);
        const exact::Matrix& z = exact::relu_inputs[layer++];
        Array& bias = problem.parameters[parameter];
        for (std::size_t j = 0; j < bias.size(); ++j) {
            std::vector<double> inputs;
            for (Index i = 0; i < z.rows; ++i)
                inputs.push_back(z(i, j).value);
            std::sort(inputs.begin(), inputs.end());
            double widest = 0.02, kink = j % 2 ? inputs.back() + 0.25 : inputs.front() - 0.25;
            for (Index i = z.rows / 4; i < z.rows - 1 - z.rows / 4; ++i)
                if (inputs[i + 1] - inputs[i] > widest)
                    widest = inputs[i + 1] - inputs[i], kink = inputs[i] + widest / 2;
            bias[j] -= kink;
        }
    }
}

// The reference is slow, so it gets at most 256 rows, and fewer for a large network.
inline Problem problem_to_check(const Sizes& sizes) {
    Index parameters = 0;
    for (const Shape& shape : sizes.parameter_shapes())
        parameters += shape.rows * shape.columns;
    Problem problem(with_batch(sizes, smaller(sizes.batch, std::clamp<Index>(100'000'000 / parameters, 8, 256))));
    step_clear_of_kinks(problem);
    return problem;
}

// If a gradient is off by e, then gradient · direction is off by about ‖e‖, for a direction of unit normal numbers.
inline bool agrees_with_reference(OnCpu& cpu, const Problem& problem) {
    std::printf("The CPU against exact derivatives, on %lld rows\n", static_cast<long long>(problem.sizes.batch));
    const auto [loss, gradients] = results_of(cpu, problem);
    bool agrees = is_within("", "loss", std::abs(loss / exact_loss(problem).value - 1), 1e-4);
    for (int k = 0; k < kParameters; ++k) {
        double squares = 0;
        for (int trial = 0; trial < 2; ++trial) {
            const Array direction = random_normal(gradients[k].size());
            squares += std::pow(dot(gradients[k], direction) - exact_loss(problem, k, direction).slope, 2) / 2;
        }
        agrees &=
            is_within("d", problem.sizes.parameter_shapes()[k].name, std::sqrt(squares) / size_of(gradients, k), 1e-4);
    }
    return agrees;
}

// A larger batch is cut into other blocks. Repeats of the checked rows have the same mean, so they need no reference.
// Dropout masks do not repeat: then the batch is compared with itself, shared among another number of threads.
inline bool agrees_at_full_batch(OnCpu& cpu, const Problem& checked, const Options& options) {
    const Index rows = checked.sizes.batch, repeats = ceil_div(options.sizes.batch, rows);
    if (repeats == 1)
        return true;
    const Problem full = checked.with_batch(with_batch(checked.sizes, repeats * rows));
    std::printf("The CPU on %lld repeats of those rows, against %s\n", static_cast<long long>(repeats),
                kDropoutSites ? "other threads" : "the rows alone");
    OnCpu other(options.threads == 1 ? 3 : 1);
    return are_alike(full.sizes, results_of(cpu, full), results_of(other, kDropoutSites ? full : checked), 1e-4);
}

inline bool is_right(OnCpu& cpu, const Problem& checked, const Options& options) {
    return agrees_with_reference(cpu, checked) && agrees_at_full_batch(cpu, checked, options);
}

// Gradient descent on one batch. A step aims at a tenth off the loss, and is halved until the loss does fall.
template <class Device> bool learns(Device& device, Problem problem) {
    device.load(problem);
    const float first = device.forward();
    float loss = first;
    std::printf("Training on the %s, the loss: %.6g", Device::kName, loss);
    for (int step = 0; step < 5; ++step) {
        device.backward();
        const Arrays start = problem.parameters, gradients = device.gradients();
        double rate = 0.1 * loss / squared_norm(gradients);
        float next = loss;
        for (int halvings = 0; halvings < 20 && !(next < loss); ++halvings, rate /= 2) {
            for (int k = 0; k < kParameters; ++k)
                for (std::size_t i = 0; i < start[k].size(); ++i)
                    problem.parameters[k][i] = start[k][i] - rate * gradients[k][i];
            device.load(problem);
            next = device.forward();
        }
        if (!(next < loss))
            break;
        std::printf(" > %.6g", loss = next);
    }
    std::printf("%s\n", loss < first ? "" : "  DOES NOT FALL");
    return loss < first;
}

// After a warm-up, each of the ten times is the mean of enough calls to last 20 ms.
inline void print_ten_times(const char* device, const char* pass, const Callback<>& call) {
    const auto milliseconds = [&](Index calls) {
        const auto start = std::chrono::steady_clock::now();
        for (Index i = 0; i < calls; ++i)
            call();
        return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
    };
    call();
    Index calls = 1;
    while (milliseconds(calls) < 20)
        calls *= 2;
    std::printf("%s %s, ms:", device, pass);
    double total = 0;
    for (int sample = 0; sample < 10; ++sample) {
        const double time = milliseconds(calls) / calls;
        std::printf(" %.4g", time);
        total += time;
    }
    std::printf("  (mean %.4g)\n", total / 10);
}

template <class Device> bool trains_and_is_timed(Device& device, Problem& problem) {
    if (!learns(device, problem))
        return false;
    device.load(problem);
    print_ten_times(Device::kName, "forward", [&] { device.forward(); });
    print_ten_times(Device::kName, "backward", [&] { device.backward(); });
    return true;
}

inline int out_of_memory() {
    std::fprintf(stderr, "these sizes do not fit in memory\n");
    return 1;
}
