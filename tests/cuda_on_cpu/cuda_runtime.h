// As much of CUDA as our kernels use, on one CPU thread. It checks indices, launches and the host's code.
// It says nothing about races, alignment or speed on a GPU.
#pragma once

#include <algorithm>
#include <cmath>
#include <csetjmp>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <ucontext.h>

#define __device__
#define __host__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline
#define __shared__
#define __align__(bytes) __attribute__((aligned(bytes)))

using std::max;
using std::min;

constexpr int kMostSharedBytes = 232448;
extern "C" {
__align__(128) unsigned char shared_bytes[kMostSharedBytes];
}

struct dim3 {
    unsigned x, y, z;
    dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
inline dim3 threadIdx, blockIdx, gridDim;

struct alignas(16) int4 {
    int x, y, z, w;
};

// Each thread of a block has a stack of its own, and runs until it has to wait for the others.
namespace fibers {

constexpr int kMost = 512, kStack = 1 << 17;
inline jmp_buf scheduler, resume[kMost];
inline bool finished[kMost];
inline std::function<void()> kernel;
inline unsigned threads;

__attribute__((noinline)) inline void pause() {
    if (!_setjmp(resume[threadIdx.x]))
        _longjmp(scheduler, 1);
}

inline void serve() {
    for (;;) {
        pause();
        kernel();
        finished[threadIdx.x] = true;
    }
}

__attribute__((noinline)) inline void enter(ucontext_t* first_time = nullptr) {
    if (!_setjmp(scheduler))
        first_time ? void(setcontext(first_time)) : _longjmp(resume[threadIdx.x], 1);
}

inline bool start() {
    static char stacks[kMost][kStack];
    for (threadIdx.x = 0; threadIdx.x < kMost; ++threadIdx.x) {
        ucontext_t context;
        getcontext(&context);
        context.uc_stack = {stacks[threadIdx.x], 0, kStack};
        makecontext(&context, serve, 0);
        enter(&context);
    }
    return true;
}

struct Barrier {
    unsigned long arrivals = 0;

    void wait(unsigned members) {
        for (const unsigned long all = (arrivals++ / members + 1) * members; arrivals < all;)
            pause();
    }
};

inline Barrier block, warps[kMost / 32];

} // namespace fibers

inline void __syncthreads() { fibers::block.wait(fibers::threads); }
inline void __syncwarp() { fibers::warps[threadIdx.x / 32].wait(32); }

inline float __shfl_xor_sync(unsigned, float value, int distance) {
    static float values[fibers::kMost];
    values[threadIdx.x] = value;
    __syncwarp();
    const float other = values[threadIdx.x ^ distance];
    __syncwarp();
    return other;
}

inline int __float_as_int(float value) { return __builtin_bit_cast(int, value); }
inline void atomicMax(int* address, int value) { *address = std::max(*address, value); }

#define __expf expf
inline float __fdividef(float a, float b) { return a / b; }

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
enum { cudaFuncAttributeMaxDynamicSharedMemorySize, cudaDevAttrMultiProcessorCount };
enum { cudaMemcpyDefault };

inline cudaError_t last_error = cudaSuccess;
inline int shared_limit = 65536;

inline void run_grid(dim3 grid, int threads, int bytes) {
    const unsigned blocks = grid.x * grid.y * grid.z;
    [[maybe_unused]] static const bool started = fibers::start();
    if (blocks == 0 || threads > fibers::kMost || bytes > shared_limit)
        last_error = cudaErrorInvalidValue;
    fibers::threads = threads;
    gridDim = grid;
    for (unsigned block = 0; block < blocks; ++block) {
        blockIdx = {block % grid.x, block / grid.x % grid.y, block / grid.x / grid.y};
        std::fill_n(shared_bytes, bytes + 4, 0xFF); // NaN, and a guard after it
        fibers::block = {};
        std::fill_n(fibers::finished, threads, false);
        while (std::count(fibers::finished, fibers::finished + threads, false))
            for (threadIdx.x = 0; threadIdx.x < fibers::threads; ++threadIdx.x)
                if (!fibers::finished[threadIdx.x])
                    fibers::enter();
        if (std::count(shared_bytes + bytes, shared_bytes + bytes + 4, 0xFF) != 4)
            last_error = cudaErrorInvalidValue;
    }
}

template <class Kernel, class... Arguments>
void run_on_fibers(Kernel kernel, dim3 grid, int threads, int bytes, const Arguments&... given) {
    fibers::kernel = [&] { kernel(given...); };
    run_grid(grid, threads, bytes);
}

inline cudaError_t cudaMalloc(void** address, std::size_t bytes) {
    std::memset(*address = std::malloc(bytes), 0xFF, bytes);
    return cudaSuccess;
}

inline cudaError_t cudaMemcpy(void* target, const void* source, std::size_t bytes, int) {
    std::memcpy(target, source, bytes);
    return cudaSuccess;
}

inline cudaError_t cudaMemset(void* target, int byte, std::size_t bytes) {
    std::memset(target, byte, bytes);
    return cudaSuccess;
}

#define cudaMemsetAsync cudaMemset
inline cudaError_t cudaDeviceGetAttribute(int* value, int, int) { return *value = 1, cudaSuccess; }
inline cudaError_t cudaGetLastError() { return last_error; }
inline cudaError_t cudaDeviceSynchronize() { return last_error; }
inline const char* cudaGetErrorString(cudaError_t) { return "an invalid launch"; }
template <class Kernel> cudaError_t cudaFuncSetAttribute(Kernel, int, int) { return cudaSuccess; }
