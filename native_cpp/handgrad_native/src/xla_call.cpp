// Lets XLA run one of our programs on its own buffers and its own stream, with no Python in between.
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "script.hpp"
#include "xla/ffi/api/ffi.h"

namespace ffi = xla::ffi;

static std::mutex scripts_lock; // also held during a run, since a script has room for one call's pointers
static std::unordered_map<Word, Script> scripts; // by a script's name plus the number of its GPU

// Python adds the script for that GPU, or writes why it cannot.
using Loader = void (*)(Word name, int gpu, char* why, int room);
static Loader loader;

// The last `aliased` results are operands too, so a script does not count them among its values.
static ffi::Error run(void* stream, bool on_gpu, Word name, Word aliased, ffi::RemainingArgs operands,
                      ffi::RemainingRets results) {
    const std::lock_guard guard(scripts_lock);
    const auto found = scripts.find(name);
    if (found == scripts.end())
        return ffi::Error::Internal("this handgrad loss was traced in another process; trace it again in this one");
    const Script& script = found->second;
    if (bool(script.on_gpu) != on_gpu)
        return ffi::Error::InvalidArgument(std::string("this handgrad back end runs on the ") +
                                           (script.on_gpu ? "GPU" : "CPU") + "; put the arrays there with device_put");
    std::vector<Word> values;
    for (std::size_t i = 0; i < results.size() - aliased; ++i)
        values.push_back(Word(results.get<ffi::AnyBuffer>(i).value()->untyped_data()));
    for (std::size_t i = 0; i < operands.size(); ++i)
        values.push_back(Word(operands.get<ffi::AnyBuffer>(i).value().untyped_data()));
    for (const Word address : values)
        if (on_gpu && address % 16)
            return ffi::Error::InvalidArgument("handgrad needs arrays that are aligned to 16 bytes; pass a copy");
    values.push_back(Word(stream));
    if (const int status = run_script(&script, values.data(), int(values.size())))
        return ffi::Error::Internal(on_gpu ? "handgrad's launch failed with CUDA error " + std::to_string(status)
                                           : "handgrad's step ran out of memory");
    return ffi::Error::Success();
}

static ffi::Error on_host(Word name, Word aliased, ffi::RemainingArgs operands, ffi::RemainingRets results) {
    return run(nullptr, false, name, aliased, operands, results);
}

// A graph belongs to one GPU. Tracing makes that of GPU 0, and any other is made when XLA first runs the program there.
// Returns why it cannot be made, or null.
extern "C" __attribute__((visibility("default"))) const char* load_on_gpu(Word name, int gpu) {
    static thread_local char why[400];
    if (const std::lock_guard guard(scripts_lock); scripts.count(name + gpu) || !scripts.count(name))
        return nullptr;
    *why = 0;
    loader(name, gpu, why, sizeof why);
    return *why ? why : nullptr;
}

static ffi::Error on_gpu(void* stream, std::int32_t gpu, Word name, Word aliased, ffi::RemainingArgs operands,
                         ffi::RemainingRets results) {
    if (const char* why = gpu ? load_on_gpu(name, gpu) : nullptr)
        return ffi::Error::InvalidArgument(why);
    return run(stream, true, name + gpu, aliased, operands, results);
}

template <class Binding> static auto with_arguments(Binding binding) {
    return std::move(binding)
        .template Attr<Word>("script")
        .template Attr<Word>("aliased")
        .RemainingArgs()
        .RemainingRets();
}

static auto gpu_binding() {
    return with_arguments(ffi::Ffi::Bind().Ctx<ffi::PlatformStream<void*>>().Ctx<ffi::DeviceOrdinal>());
}

#pragma GCC visibility push(default)
XLA_FFI_DEFINE_HANDLER_SYMBOL(host_handler, on_host, with_arguments(ffi::Ffi::Bind()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(gpu_handler, on_gpu, gpu_binding());
// XLA may run this one under stream capture, and then replay its kernels in a command buffer, which is a CUDA graph.
XLA_FFI_DEFINE_HANDLER_SYMBOL(capturable_handler, on_gpu, gpu_binding(), {ffi::Traits::kCmdBufferCompatible});

extern "C" void set_loader(Loader function) { loader = function; }

extern "C" void add_script(Word name, const Script* script) {
    const std::lock_guard guard(scripts_lock);
    scripts[name] = *script;
}
#pragma GCC visibility pop
