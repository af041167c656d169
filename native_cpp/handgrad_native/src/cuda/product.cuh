// out = a b on tensor cores, through the WMMA interface: 16-bit operands of any strides, and fp32 sums.
//
// A block of four warps makes 128 × kColumns results. It walks the depth 32 at a time, and while the warps multiply
// one pair of tiles in shared memory, the next two pairs are on their way from global memory. Whatever lies outside
// a matrix is loaded as zeros, so no size needs to be a multiple of anything.
#pragma once

#include <mma.h>
#include <type_traits>

#include "cuda/operand.cuh"

namespace wmma = nvcuda::wmma;

constexpr int kProductThreads = 128, kRows = 128, kDepth = 32, kStages = 3;
constexpr int kFragment = 16; // WMMA multiplies 16 × 16 matrices
constexpr int kChunk = 8;     // the operands in one 16-byte copy

// Copies the first `count` operands of a chunk, and zeros for the rest.
DEVICE void copy_strided(Operand* target, const Operand* source, Index step, int count) {
    alignas(16) Operand chunk[kChunk];
#pragma unroll
    for (int i = 0; i < kChunk; ++i)
        chunk[i] = i < count ? source[i * step] : Operand(0.0f);
    *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(chunk);
}

// Copies a chunk that is whole and aligned. From capability 8.0 the copy is asynchronous and passes no register.
#if __CUDA_ARCH__ >= 800
DEVICE void copy_whole(Operand* target, const Operand* source) {
    const unsigned address = __cvta_generic_to_shared(target);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(source) : "memory");
}
DEVICE void close_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillOpen> DEVICE void await_copies() {
    asm volatile("cp.async.wait_group %0;" ::"n"(kStillOpen) : "memory");
}
#else
DEVICE void copy_whole(Operand* target, const Operand* source) {
    *reinterpret_cast<uint4*>(target) = *reinterpret_cast<const uint4*>(source);
}
DEVICE void close_copies() {}
template <int> DEVICE void await_copies() {}
#endif

// One operand's tile: kSide rows of a (or columns of b) by kDepth. It lies in shared memory as it does in global
// memory, in lines that run either along the depth or across it.
template <int kSide, bool kAlongDepth> struct Tile {
    static constexpr int kLines = kAlongDepth ? kSide : kDepth, kLength = kAlongDepth ? kDepth : kSide;
    static constexpr int kPitch = kLength + kChunk; // the padding spreads a fragment's lines over all the banks

    alignas(32) Operand values[kLines * kPitch];

    DEVICE const Operand* at(int side, int depth) const {
        return values + (kAlongDepth ? side * kPitch + depth : depth * kPitch + side);
    }

    // `corner` is the tile's first value, and `sides` × `depth` of its values exist.
    DEVICE void fetch(const Operand* corner, Index side_step, Index depth_step, int sides, int depth) {
        const Index line_step = kAlongDepth ? side_step : depth_step, step = kAlongDepth ? depth_step : side_step;
        const int lines = kAlongDepth ? sides : depth, length = kAlongDepth ? depth : sides;
        const bool aligned = step == 1 && line_step % kChunk == 0 && reinterpret_cast<uintptr_t>(corner) % 16 == 0;
        constexpr int kChunksInLine = kLength / kChunk, kLinesAtOnce = kProductThreads / kChunksInLine;
        const int start = threadIdx.x % kChunksInLine * kChunk, in_line = max(0, min(kChunk, length - start));
#pragma unroll
        for (int pass = 0; pass < kLines / kLinesAtOnce; ++pass) {
            const int line = pass * kLinesAtOnce + threadIdx.x / kChunksInLine, count = line < lines ? in_line : 0;
            const Operand* source = corner + line * line_step + start * step;
            if (aligned && count == kChunk)
                copy_whole(values + line * kPitch + start, source);
            else
                copy_strided(values + line * kPitch + start, source, step, count);
        }
    }
};

template <bool kRowMajor> using Layout = std::conditional_t<kRowMajor, wmma::row_major, wmma::col_major>;
using Sums = wmma::fragment<wmma::accumulator, kFragment, kFragment, kFragment, float>;

// A fragment's layout in registers is unspecified, so it goes through shared memory to meet the edges of `out`.
DEVICE void store_fragment(const Sums& sums, float* staging, const Tensor<float>& out, const Block& block, int top,
                           int left) {
    wmma::store_matrix_sync(staging, sums, kFragment, wmma::mem_row_major);
    __syncwarp();
    for (int i = threadIdx.x % kWarp; i < kFragment * kFragment; i += kWarp) {
        const Index row = block.rows.first + top + i / kFragment, column = block.columns.first + left + i % kFragment;
        if (row < block.rows.end && column < block.columns.end)
            *out.at(row, column, block.depth.index) = staging[i];
    }
    __syncwarp();
}

template <bool kARowMajor, bool kBRowMajor, int kColumns>
DEVICE void product_block(const Product<Operand, Operand>& p) {
    using ATile = Tile<kRows, kARowMajor>;
    using BTile = Tile<kColumns, !kBRowMajor>;
    struct Stage {
        ATile a;
        BTile b;
    };
    extern __shared__ __align__(128) unsigned char shared_memory[];
    Stage* stages = reinterpret_cast<Stage*>(shared_memory);

    // The warps stand 2 × 2 in a wide block, and 4 × 1 in a narrow one.
    constexpr int kWarpsAcross = kColumns > 32 ? 2 : 1, kWarpsDown = kProductThreads / kWarp / kWarpsAcross;
    constexpr int kDown = kRows / kWarpsDown / kFragment, kAcross = kColumns / kWarpsAcross / kFragment;
    const int warp = threadIdx.x / kWarp;
    const int top = warp / kWarpsAcross * kDown * kFragment, left = warp % kWarpsAcross * kAcross * kFragment;

    const Block block = p.grid.block(blockIdx.x);
    const int steps = ceil_div(block.depth.size(), kDepth);
    const auto fetch = [&](int step) {
        if (step < steps) {
            const Index k = block.depth.first + Index(step) * kDepth;
            const int depth = smaller(kDepth, block.depth.end - k);
            Stage& stage = stages[step % kStages];
            stage.a.fetch(p.a.at(block.rows.first, k), p.a.row_step, p.a.column_step, block.rows.size(), depth);
            stage.b.fetch(p.b.at(k, block.columns.first), p.b.column_step, p.b.row_step, block.columns.size(), depth);
        }
        close_copies(); // also when empty, so that the count of open groups stays the same
    };

    Sums sums[kDown][kAcross];
#pragma unroll
    for (int i = 0; i < kDown * kAcross; ++i)
        wmma::fill_fragment(sums[i / kAcross][i % kAcross], 0.0f);

    for (int step = 0; step < kStages - 1; ++step)
        fetch(step);
    for (int step = 0; step < steps; ++step) {
        await_copies<kStages - 2>();
        __syncthreads(); // this step's tiles have arrived, and all warps are done with the last step's
        fetch(step + kStages - 1);
        const Stage& stage = stages[step % kStages];
#pragma unroll
        for (int k = 0; k < kDepth; k += kFragment) {
            wmma::fragment<wmma::matrix_a, kFragment, kFragment, kFragment, Operand, Layout<kARowMajor>> a[kDown];
            wmma::fragment<wmma::matrix_b, kFragment, kFragment, kFragment, Operand, Layout<kBRowMajor>> b;
#pragma unroll
            for (int i = 0; i < kDown; ++i)
                wmma::load_matrix_sync(a[i], stage.a.at(top + i * kFragment, k), ATile::kPitch);
#pragma unroll
            for (int j = 0; j < kAcross; ++j) {
                wmma::load_matrix_sync(b, stage.b.at(left + j * kFragment, k), BTile::kPitch);
#pragma unroll
                for (int i = 0; i < kDown; ++i)
                    wmma::mma_sync(sums[i][j], a[i], b, sums[i][j]);
            }
        }
    }

    __syncthreads(); // the tiles' memory becomes the staging area
    float* staging = reinterpret_cast<float*>(shared_memory) + warp * kFragment * kFragment;
#pragma unroll
    for (int i = 0; i < kDown; ++i)
#pragma unroll
        for (int j = 0; j < kAcross; ++j)
            store_fragment(sums[i][j], staging, p.out, block, top + i * kFragment, left + j * kFragment);
}
