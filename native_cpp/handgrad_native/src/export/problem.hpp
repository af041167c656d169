// The sizes from the command line, random parameters and data of those sizes, and the CPU's model at work on them.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

using Array = std::vector<float>;
using Arrays = std::array<Array, kParameters>;

// The cores that this process may run on.
inline Index usable_cores() {
#ifdef __linux__
    if (cpu_set_t cores; sched_getaffinity(0, sizeof cores, &cores) == 0)
        return CPU_COUNT(&cores);
#endif
    return std::max(1u, std::thread::hardware_concurrency());
}

struct Options {
    Sizes sizes;
    int threads;
};

inline Options read_options(int count, char** words) {
    std::vector<std::string> flags(std::begin(kSizeFlags), std::end(kSizeFlags));
    std::vector<Index> values(std::begin(kDefaultSizes), std::end(kDefaultSizes));
    flags.push_back("--threads"), values.push_back(usable_cores());
    std::string usage = std::string("usage: ") + words[0];
    for (std::size_t k = 0; k < flags.size(); ++k)
        usage += " [" + flags[k] + " " + std::to_string(values[k]) + "]";
    const auto refuse = [&](const std::string& cause) {
        std::fprintf(stderr, "%s\n%s\n", cause.c_str(), usage.c_str());
        std::exit(2);
    };
    for (int i = 1; i < count; i += 2) {
        const std::string flag = words[i], value = i + 1 < count ? words[i + 1] : "";
        if (flag == "--help") {
            std::puts(usage.c_str());
            std::exit(0);
        }
        const auto known = std::find(flags.begin(), flags.end(), flag);
        if (known == flags.end())
            refuse("unknown option '" + flag + "'");
        const Index most = flag == "--threads" ? 1024 : 999999999;
        const bool is_number =
            value.size() >= 1 && value.size() <= 9 && value.find_first_not_of("0123456789") == value.npos;
        if (!is_number || std::stoll(value) < 1 || std::stoll(value) > most)
            refuse(flag + " needs a whole number from 1 to " + std::to_string(most) + ", not '" + value + "'");
        values[known - flags.begin()] = std::stoll(value);
    }
    const Sizes sizes = sizes_from(values.data());
    if (const char* rule = broken_rule(sizes))
        refuse(std::string("this network needs ") + rule);
    std::printf("%s:", kNetwork);
    for (std::size_t k = 0; k < flags.size(); ++k)
        std::printf(" %s %lld", flags[k].c_str(), static_cast<long long>(values[k]));
    std::printf("\n");
    return {sizes, int(values.back())};
}

inline Array random_normal(Index count, double deviation = 1) {
    static std::mt19937 random(0);
    std::normal_distribution<float> normal(0, deviation);
    Array values(count);
    std::generate(values.begin(), values.end(), [&] { return normal(random); });
    return values;
}

struct Problem {
    Sizes sizes;
    Arrays parameters;
    Array x, y;
    DropoutKey keys[kDropoutSites + 1];

    // The targets follow from x, so there is something to learn.
    explicit Problem(const Sizes& sizes) : sizes(sizes), x(random_normal(sizes.batch * sizes.x_columns())) {
        const auto shapes = sizes.parameter_shapes();
        for (int k = 0; k < kParameters; ++k)
            parameters[k] = random_normal(shapes[k].rows * shapes[k].columns, 1 / std::sqrt(shapes[k].fan_in));
        for (int site = 0; site < kDropoutSites; ++site)
            keys[site] = {odd_hash(2 * site + 1), odd_hash(2 * site + 2)};
        const Index n = sizes.x_columns(), classes = smaller(sizes.classes(), n);
        for (const float* row = x.data(); row < x.data() + x.size(); row += n)
            for (Index j = 0; j < sizes.y_columns(); ++j)
                y.push_back(classes ? std::max_element(row, row + classes) - row : 0.5f + 0.2f * row[j % n]);
    }

    // The same parameters with a batch of other size, whose rows are these, over and over.
    Problem with_batch(const Sizes& other) const {
        Problem resized = *this;
        resized.sizes = other;
        for (auto [values, columns] :
             {std::pair(&resized.x, other.x_columns()), std::pair(&resized.y, other.y_columns())}) {
            const std::size_t known = values->size();
            values->resize(other.batch * columns);
            for (std::size_t i = known; i < values->size(); ++i)
                (*values)[i] = (*values)[i - known];
        }
        return resized;
    }
};

// CpuModel with a problem to work on.
class OnCpu {
  public:
    static constexpr const char* kName = "CPU";

    explicit OnCpu(int threads) : pool_(threads), model_(pool_) {}

    // The problem must outlive the passes.
    void load(Problem& problem) {
        sizes_ = problem.sizes;
        const auto shapes = sizes_.parameter_shapes();
        for (int k = 0; k < kParameters; ++k) {
            results_[k].resize(problem.parameters[k].size());
            parameters_[k] = {problem.parameters[k].data(), shapes[k].rows, shapes[k].columns};
            gradients_[k] = {results_[k].data(), shapes[k].rows, shapes[k].columns};
        }
        const Matrix x(problem.x.data(), sizes_.batch, sizes_.x_columns());
        inputs_ = {parameters_, x, {problem.y.data(), sizes_.batch, sizes_.y_columns()}, problem.keys};
    }

    float forward() { return model_.forward(sizes_, inputs_); }
    void backward() { model_.backward(sizes_, inputs_, gradients_); }
    Arrays gradients() const { return results_; }

  private:
    ThreadPool pool_;
    CpuModel model_;
    Sizes sizes_ = sizes_from(kDefaultSizes);
    Inputs inputs_{};
    Matrix parameters_[kParameters], gradients_[kParameters];
    Arrays results_;
};
