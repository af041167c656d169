// How a block's threads iterate over its rows, and how they reduce along and across those.
//
// A thread holds a patch (its register tile) of kHeight rows by kWidth neighbouring columns, in an array of that shape.
// A single row or column, which broadcasts, has a side of 1.
#pragma once

#include "cuda/stage.cuh"

// How partial results, or the terms of a row, make one value.
enum class Partials { kOne, kSum, kMax };

template <Partials kPartials> constexpr float kIdentity = kPartials == Partials::kMax ? -INFINITY : 0.0f;

template <Partials kPartials> DEVICE float combined(float a, float b) {
    return kPartials == Partials::kMax ? fmaxf(a, b) : a + b;
}

// Combines `value` over the threads of a warp whose numbers differ in the bits from `first` up to `end`. All get it.
template <Partials kPartials> DEVICE float warp_reduce(float value, int first, int end) {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2)
        if (first <= distance && distance < end)
            value = combined<kPartials>(value, __shfl_xor_sync(kWholeWarp, value, distance));
    return value;
}

template <int kPatchHeight, int kPatchWidth> struct TileIterator {
    static constexpr int kHeight = kPatchHeight, kWidth = kPatchWidth;

    Block block;
    int team;         // neighbouring threads that hold the same patch, and share the long sums that make it
    int across, down; // teams
    int member, own_column, own_row;
    Index top, column;

    // `threads`, `columns` and `team` are powers of two.
    DEVICE TileIterator(const Block& block, int threads, int columns, int team = 1)
        : block(block), team(team), across(columns / kWidth), down(threads / team / across), member(threadIdx.x % team),
          own_column(threadIdx.x / team % across), own_row(threadIdx.x / team / across), top(block.rows.first),
          column(block.columns.first + own_column * kWidth) {}

    // All threads take the same number of steps, as shuffles need. So a patch may lie outside the block.
    DEVICE bool has_rows() const { return top < block.rows.end; }
    DEVICE void advance() { top += kHeight * down; }

    DEVICE Index row(int i) const { return top + i * down + own_row; }
    DEVICE bool has_row(int i) const { return row(i) < block.rows.end; }
    DEVICE bool has_column(int j) const { return column + j < block.columns.end; }

    // What lies outside is read from inside instead, so that no branch holds up a load.
    DEVICE Index row_to_read(int i) const { return smaller(row(i), block.rows.end - 1); }
    DEVICE Index column_to_read(int j) const { return has_column(j) ? column + j : block.columns.first; }
};

// The sum or the maximum of each row, over the block's columns. A row of several warps overwrites shared memory.
template <Partials kPartials, int kRows, int kColumns, class At>
DEVICE void along_rows(float (&totals)[kRows][1], const float (&terms)[kRows][kColumns], const At& at) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
        float total = kIdentity<kPartials>;
#pragma unroll
        for (int j = 0; j < kColumns; ++j)
            total = at.has_column(j) ? combined<kPartials>(total, terms[i][j]) : total;
        totals[i][0] = warp_reduce<kPartials>(total, at.team, at.team * at.across);
    }
    if (const int warps = at.team * at.across / kWarp; warps > 1) {
        auto* shares = reinterpret_cast<Vector<float, kRows>*>(shared_bytes);
        __syncthreads();
        EACH(kRows, 1) {
            if (threadIdx.x % kWarp == 0)
                shares[threadIdx.x / kWarp].values[i] = totals[i][0];
            totals[i][0] = kIdentity<kPartials>;
        }
        __syncthreads();
        for (int warp = 0; warp < warps; ++warp) {
            const Vector<float, kRows> share = shares[at.own_row * warps + warp];
            EACH(kRows, 1) totals[i][0] = combined<kPartials>(totals[i][0], share.values[i]);
        }
    }
}

// Stores those as this block's partial result.
template <Partials kPartials, int kRows, int kColumns, class At>
DEVICE void store_along_rows(const Tensor<float>& out, const float (&terms)[kRows][kColumns], const At& at) {
    float totals[kRows][1];
    along_rows<kPartials>(totals, terms, at);
#pragma unroll
    for (int i = 0; i < kRows; ++i)
        if (at.has_row(i) && at.member == 0 && at.own_column == 0)
            *out.at(at.row(i), 0, at.block.columns.index) = totals[i][0];
}

template <int kRows, int kColumns, class At>
DEVICE void add_rows(float (&sums)[kColumns], const float (&terms)[kRows][kColumns], const At& at) {
    EACH(kRows, kColumns) sums[j] += at.has_row(i) ? terms[i][j] : 0.0f;
}

// Adds up every thread's `sums` in a fixed order, and gives `take(column, total)` the block's first `columns` totals.
// It overwrites the first kColumns floats for each thread in shared memory.
template <int kColumns, class At, class Take>
DEVICE void over_rows(const float (&sums)[kColumns], int columns, const At& at, const Take& take) {
    float* shares = reinterpret_cast<float*>(shared_bytes);
    const int row_threads = at.team * at.across, span = max(row_threads, kWarp), threads = row_threads * at.down;
    const int width = at.across * kColumns;
    __syncthreads();
    EACH(1, kColumns) {
        const float sum = warp_reduce<Partials::kSum>(sums[j], row_threads, kWarp);
        if (at.member == 0 && threadIdx.x % span < row_threads)
            shares[threadIdx.x / span * width + at.own_column * kColumns + j] = sum;
    }
    __syncthreads();
    for (int column = threadIdx.x; column < columns; column += threads) {
        float total = 0.0f;
        for (int share = 0; share < threads / span; ++share)
            total += shares[share * width + column];
        take(at.block.columns.first + column, total);
    }
}

// Stores the sums of `columns` columns as this block's partial sum.
template <int kColumns, class At>
DEVICE void store_over_rows(const Tensor<float>& out, const float (&sums)[kColumns], int columns, const At& at) {
    over_rows(sums, columns, at, [&](Index column, float total) { *out.at(0, column, at.block.rows.index) = total; });
}
