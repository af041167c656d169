// Runs one network on arrays from standard input. test_toolchains.py includes it once for each network, after the
// network's source. Each array is an allocation of its exact size, so a sanitizer watches its edges.

template <class T> void read_into(T* values, std::size_t count) {
    if (std::fread(values, sizeof(T), count, stdin) != count)
        std::abort();
}

inline std::vector<float> read_floats(Index count) {
    std::vector<float> values(count);
    read_into(values.data(), count);
    return values;
}

// Reads the sizes, the dropout keys, x, y and the parameters. Writes the loss and the gradients twice: after the step,
// and after a forward and a backward pass.
inline void run_case(ThreadPool* pool) {
    Call call{};
    read_into(call.free_sizes, kFreeSizes);
    read_into(call.keys, kDropoutSites);
    const Sizes sizes = sizes_of(call, std::make_index_sequence<kFreeSizes>());
    std::vector<float> x = read_floats(sizes.batch * sizes.x_columns());
    std::vector<float> y = read_floats(sizes.batch * sizes.y_columns());
    call.x = x.data(), call.y = y.data();
    std::vector<float> parameters[kParameters];
    for (int k = 0; k < kParameters; ++k) {
        const Shape shape = sizes.parameter_shapes()[k];
        parameters[k] = read_floats(shape.rows * shape.columns);
        call.parameters[k] = parameters[k].data();
    }

    Instance* instance = open_instance(pool);
    for (const std::vector<Phase>& phases : {std::vector{kStep}, std::vector{kForward, kBackward}}) {
        float loss = NAN;
        call.loss = &loss;
        std::vector<float> gradients[kParameters];
        for (int k = 0; k < kParameters; ++k) {
            gradients[k].assign(parameters[k].size(), NAN);
            call.gradients[k] = gradients[k].data();
        }
        for (const Phase phase : phases) {
            call.phase = phase;
            if (run(instance, &call) != 0)
                std::abort();
        }
        std::fwrite(&loss, sizeof loss, 1, stdout);
        for (const std::vector<float>& gradient : gradients)
            std::fwrite(gradient.data(), sizeof(float), gradient.size(), stdout);
    }
    close_instance(instance);
}
