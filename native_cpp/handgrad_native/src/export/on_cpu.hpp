// CpuModel with a problem to work on.
#pragma once

#include "export/problem.hpp"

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
