// Runs one network on arrays from standard input. test_toolchains.py includes it once for each network, after the
// network's source. Each array is an allocation of its exact size, so a sanitizer watches its edges.

template <class T> void read_into(T* values, std::size_t count) {
    if (count > 0 && std::fread(values, sizeof(T), count, stdin) != count)
        std::abort();
}

// Reads the shape and then the values, and points the argument at them.
inline std::vector<float> read_matrix(Argument& argument) {
    read_into(&argument.rows, 1);
    read_into(&argument.columns, 1);
    std::vector<float> values(argument.rows * argument.columns);
    read_into(argument.data = values.data(), values.size());
    return values;
}

// Reads the sizes, the dropout keys, x, y and the parameters. Writes the loss and the gradients twice: after the step,
// and after a forward and a backward pass.
inline void run_case(ThreadPool* pool) {
    Call call{};
    read_into(call.free_sizes, kFreeSizes);
    read_into(call.keys, kDropoutSites);
    const std::vector<float> x = read_matrix(call.x), y = read_matrix(call.y);
    std::vector<float> parameters[kParameters];
    for (int k = 0; k < kParameters; ++k)
        parameters[k] = read_matrix(call.parameters[k]);

    Instance* instance = open_instance(pool);
    for (const bool is_split : {false, true}) {
        float loss = NAN;
        call.loss = {&loss, 1, 1};
        std::vector<float> gradients[kParameters];
        for (int k = 0; k < kParameters; ++k) {
            gradients[k].assign(parameters[k].size(), NAN);
            call.gradients[k] = {gradients[k].data(), call.parameters[k].rows, call.parameters[k].columns};
        }
        const auto run_phase = [&](Phase phase) { return call.phase = phase, run(instance, &call); };
        if (is_split ? run_phase(kForward) || run_phase(kBackward) : run_phase(kStep))
            std::abort();
        std::fwrite(&loss, sizeof loss, 1, stdout);
        for (const std::vector<float>& gradient : gradients)
            std::fwrite(gradient.data(), sizeof(float), gradient.size(), stdout);
    }
    close_instance(instance);
}
