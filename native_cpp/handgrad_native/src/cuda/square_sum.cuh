// The sum of a matrix's squares. Each block stores one partial sum, and all the threads of a later block add those up.
#pragma once

#include "cuda/tile_iterator.cuh"

// Adds up `value` in a fixed order over the block's teams of `team` threads. All get it. It overwrites shared memory.
template <class At> DEVICE float over_block(float value, int team, const At& at) {
    float* shares = reinterpret_cast<float*>(shared_bytes);
    value = warp_reduce<Partials::kSum>(value, team, kWarp);
    __syncthreads();
    if (threadIdx.x % kWarp == 0)
        shares[threadIdx.x / kWarp] = value;
    __syncthreads();
    float total = 0.0f;
    for (int warp = 0; warp < at.team * at.across * at.down / kWarp; ++warp)
        total += shares[warp];
    return total;
}

// If the squares of a patch's row add up to more than `limit`, they count `weight` times.
template <int kRows, int kColumns, class At>
DEVICE void add_squares(float& sum, const float (&values)[kRows][kColumns], float limit, float weight, const At& at) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
        float squares = 0.0f;
#pragma unroll
        for (int j = 0; j < kColumns; ++j)
            squares = at.has_column(j) ? fmaf(values[i][j], values[i][j], squares) : squares;
        sum += !at.has_row(i) ? 0.0f : squares > limit ? weight * squares : squares;
    }
}

template <class At> DEVICE void store_total(const Tensor<float>& out, float sum, const Grid& grid, const At& at) {
    const float total = over_block(sum, at.team, at);
    const unsigned across = (unsigned(grid.columns) - 1) / unsigned(grid.block_columns) + 1;
    if (threadIdx.x == 0)
        *out.at(0, 0, at.block.rows.index * across + at.block.columns.index) = total;
}

// No load can pass the barriers of an earlier total. So a stage first asks for the partial sums of all its totals.
DEVICE void prefetch_total(const Tensor<float>& tensor) {
#ifdef __CUDA_ARCH__
    if (threadIdx.x < tensor.partials)
        asm volatile("prefetch.global.L1 [%0];" ::"l"(tensor.at(0, 0, threadIdx.x)));
#endif
}

template <class At> DEVICE void load_total(float (&value)[1][1], const Tensor<float>& tensor, const At& at) {
    float sum = 0.0f;
#pragma unroll 8
    for (int partial = threadIdx.x; partial < int(tensor.partials); partial += at.team * at.across * at.down)
        sum += *tensor.at(0, 0, partial);
    value[0][0] = over_block(sum, 1, at);
}
