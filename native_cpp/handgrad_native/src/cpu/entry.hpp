// What Python and XLA call. It is included after the generated `Sizes` and `CpuModel`.
#pragma once

#include <algorithm>

enum Phase : Index { kStep, kForward, kBackward };

struct Instance {
    CpuModel model;
    std::mutex one_call;
};

struct Argument {
    float* data;
    Index rows, columns;

    operator Matrix() const { return {data, rows, columns}; }
};

// A row of 8-byte words.
struct Call {
    Phase phase;
    Index free_sizes[kFreeSizes];
    Argument loss, x, y, parameters[kParameters], gradients[kGradients];
    Index keys_are_addresses;
    std::uint64_t keys[kDropoutSites + 1];
};

template <std::size_t... kIndex> Sizes sizes_of(const Call& call, std::index_sequence<kIndex...>) {
    return {call.free_sizes[kIndex]...};
}

// Returns the loss, if the phase has one. A model that is never run in two passes has only `step`.
template <class Model> float run_phase(Model& model, Phase phase, Sizes sizes, Inputs inputs, Matrix* gradients) {
    if constexpr (kHasPasses) {
        if (phase == kForward)
            return model.forward(sizes, inputs);
        if (phase == kBackward)
            return model.backward(sizes, inputs, gradients), 0;
    }
    return model.step(sizes, inputs, gradients);
}

#pragma GCC visibility push(default)
extern "C" {

ThreadPool* start_pool(int threads) { return new ThreadPool(threads); }
void stop_pool(ThreadPool* pool) { delete pool; }
Instance* open_instance(ThreadPool* pool) { return new Instance{CpuModel(*pool), {}}; }
void close_instance(Instance* instance) { delete instance; }

// Returns 0, or 2 if memory ran out, as CUDA would.
int run(Instance* instance, const Call* call) try {
    const std::lock_guard<std::mutex> guard(instance->one_call);
    const Sizes sizes = sizes_of(*call, std::make_index_sequence<kFreeSizes>());
    Matrix parameters[kParameters], gradients[kGradients];
    std::copy_n(call->parameters, kParameters, parameters);
    std::copy_n(call->gradients, kGradients, gradients);
    DropoutKey keys[kDropoutSites + 1];
    for (int k = 0; k < kDropoutSites; ++k)
        std::memcpy(keys + k, call->keys_are_addresses ? reinterpret_cast<void*>(call->keys[k]) : call->keys + k, 8);
    const FlushSubnormals mode;
    const float loss = run_phase(instance->model, call->phase, sizes, {parameters, call->x, call->y, keys}, gradients);
    if (call->loss.data && call->phase != kBackward)
        *call->loss.data = loss;
    return 0;
} catch (const std::bad_alloc&) {
    return 2;
}
}
#pragma GCC visibility pop
