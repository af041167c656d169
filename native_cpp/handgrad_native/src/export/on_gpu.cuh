// GpuModel with a problem to work on.
#pragma once

class OnGpu {
  public:
    static constexpr const char* kName = "GPU";

    OnGpu() {
        cudaDeviceProp properties;
        check(cudaGetDeviceProperties(&properties, 0));
        std::printf("%s, capability %d.%d\n", properties.name, properties.major, properties.minor);
    }

    // Copies the problem to the GPU, with x and the parameters in 16 bits.
    void load(const Problem& problem) {
        sizes_ = problem.sizes;
        memory_.rewound();
        const auto shapes = sizes_.parameter_shapes();
        for (int k = 0; k < kParameters; ++k) {
            parameters_[k] = upload<Operand>(problem.parameters[k], shapes[k].rows, shapes[k].columns);
            gradients_[k] = memory_.dense<float>(shapes[k].rows, shapes[k].columns);
        }
        const Matrix<Operand> x = upload<Operand>(problem.x, sizes_.batch, sizes_.x_columns());
        inputs_ = {parameters_, x, upload<float>(problem.y, sizes_.batch, sizes_.y_columns()), problem.keys};
    }

    float forward() { return model_.forward(sizes_, inputs_); }

    // A launch returns at once, so without the wait a clock would time only the launches.
    void backward() {
        model_.backward(sizes_, inputs_, gradients_);
        check(cudaDeviceSynchronize());
    }

    Arrays gradients() const {
        Arrays results;
        for (int k = 0; k < kParameters; ++k)
            results[k] = download(gradients_[k]);
        return results;
    }

  private:
    template <class Element> Matrix<Element> upload(const Array& values, Index rows, Index columns) {
        const std::vector<Element> converted(values.begin(), values.end());
        const Matrix<Element> m = memory_.dense<Element>(rows, columns);
        if (!values.empty())
            check(cudaMemcpy(m.data, converted.data(), sizeof(Element) * values.size(), cudaMemcpyHostToDevice));
        return m;
    }

    GpuModel model_;
    Workspace memory_;
    Sizes sizes_ = sizes_from(kDefaultSizes);
    Inputs inputs_{};
    Matrix<Operand> parameters_[kParameters];
    Matrix<float> gradients_[kParameters];
};
