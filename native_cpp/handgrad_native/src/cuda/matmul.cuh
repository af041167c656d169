// a b on tensor cores, through the WMMA interface: 16-bit operands of any strides, and fp32 sums.
//
// A block makes one tile of the result, and each warp a rectangle of that, which stays in registers. Two pipelines
// keep the tensor cores busy. While the warps multiply one pair of tiles in shared memory, the next pairs are on their
// way from global memory. And while a warp multiplies one slice of 16 terms, it loads the fragments of the next.
#pragma once

#include <mma.h>
#include <type_traits>

#include "cuda/tiles.cuh"

namespace wmma = nvcuda::wmma;

template <class Use, bool kRowMajor>
using Fragment = wmma::fragment<Use, kFragment, kFragment, kFragment, Operand,
                                std::conditional_t<kRowMajor, wmma::row_major, wmma::col_major>>;

// nvcc loads fp16 fragments with one instruction and bf16 fragments with many. Both have the same register layout, so
// the bits always come as fp16.
template <class Use, class Layout>
DEVICE void load_fragment(wmma::fragment<Use, kFragment, kFragment, kFragment, Operand, Layout>& fragment,
                          const Operand* source, int pitch) {
    wmma::fragment<Use, kFragment, kFragment, kFragment, __half, Layout> bits;
    wmma::load_matrix_sync(bits, reinterpret_cast<const __half*>(source), pitch);
    memcpy(static_cast<void*>(&fragment), &bits, sizeof(fragment));
}

// A warp's rectangle of the block's results.
template <class T> struct Accumulators {
    const int top = threadIdx.x / kWarp / T::kWarpsAcross * T::kDown * kFragment;
    const int left = threadIdx.x / kWarp % T::kWarpsAcross * T::kAcross * kFragment;
    wmma::fragment<wmma::accumulator, kFragment, kFragment, kFragment, float> fragments[T::kDown * T::kAcross];
};

// Each step takes one pair of tiles from `loader`, and multiplies it in slices.
template <class T, class Loader> DEVICE void multiply(Accumulators<T>& sums, Loader loader) {
    using ATile = typename Loader::ATile;
    using BTile = typename Loader::BTile;
    constexpr int kSlices = T::kSizeK / kFragment, kPair = ATile::kValues + BTile::kValues;
    static_assert(kSlices % 2 == 0 && T::kStages * kPair * sizeof(Operand) <= T::kOperandBytes);
    Operand* const pairs = reinterpret_cast<Operand*>(shared_bytes);
    const auto following = [](int pair) { return pair == (T::kStages - 1) * kPair ? 0 : pair + kPair; };
    int filled = 0, emptied = 0; // where the pairs start that are being written and read

    Fragment<wmma::matrix_a, ATile::kAlongK> as[2][T::kDown];
    Fragment<wmma::matrix_b, !BTile::kAlongK> bs[2][T::kAcross];
    const auto load_slice = [&](int slice) {
        const Operand* a = pairs + emptied + ATile::place(sums.top, 0);
        const Operand* b = pairs + emptied + ATile::kValues + BTile::place(sums.left, 0);
#pragma unroll
        for (int i = 0; i < T::kDown; ++i)
            load_fragment(as[slice % 2][i], a + ATile::place(i * kFragment, slice * kFragment), ATile::kPitch);
#pragma unroll
        for (int j = 0; j < T::kAcross; ++j)
            load_fragment(bs[slice % 2][j], b + BTile::place(j * kFragment, slice * kFragment), BTile::kPitch);
    };

#pragma unroll
    for (auto& sum : sums.fragments)
        wmma::fill_fragment(sum, 0.0f);
#pragma unroll 1
    for (int stage = 1; stage < T::kStages; ++stage, filled += kPair) {
        loader.fetch(pairs + filled, 0, 1);
        loader.close(pairs + filled);
    }
    loader.await_oldest();
    load_slice(0);

#pragma unroll 1
    for (int step = 0; step < loader.k_tiles.steps; ++step) {
#pragma unroll
        for (int slice = 0; slice < kSlices; ++slice) {
            if (slice == kSlices - 1) {
                loader.close(pairs + filled);
                loader.await_oldest();
                filled = following(filled), emptied = following(emptied);
            }
            load_slice((slice + 1) % kSlices);
            if (slice < kSlices - 1)
                loader.fetch(pairs + filled, slice, kSlices - 1);
#pragma unroll
            for (int k = 0; k < T::kDown * T::kAcross; ++k) {
                auto& sum = sums.fragments[k];
                wmma::mma_sync(sum, as[slice % 2][k / T::kAcross], bs[slice % 2][k % T::kAcross], sum);
            }
        }
    }
    loader.drain();
    __syncthreads();
}

// A fragment's layout in registers is unspecified, so results go through shared memory, with rows T::kPitch apart.
// Those of several matmuls lie one below another, and `index` says which these are.
template <class T> DEVICE const float* in_shared_memory(const Accumulators<T>& sums, int index = 0) {
    float* results = reinterpret_cast<float*>(shared_bytes) + index * T::kRows * T::kPitch;
#pragma unroll
    for (int k = 0; k < T::kDown * T::kAcross; ++k) {
        const int top = sums.top + k / T::kAcross * kFragment, left = sums.left + k % T::kAcross * kFragment;
        wmma::store_matrix_sync(results + top * T::kPitch + left, sums.fragments[k], T::kPitch, wmma::mem_row_major);
    }
    __syncthreads();
    return results;
}
