// Runs a printed row-wise stage over its grid.
//
// A stage is a struct with a `grid`, the tensors `sums` (kRowSums sums along rows, then kColumnSums sums over rows),
// and `compute(at, terms)`, which does its loads and stores at one place and gives each sum its term. Bit k of
// kRowMaxima makes the k-th row sum a maximum.
//
// A block is at most 128 columns wide. `block_columns / kItems` neighbouring threads share a row, so a row's sum
// never leaves its warp, and each thread keeps the sums of its kItems columns in registers.
#pragma once

#include "cuda/operand.cuh"

constexpr int kRowwiseThreads = 256, kItems = 4;

using Lanes = float;

struct Place {
    Index row, column;
};

DEVICE float splat(float value) { return value; }

namespace op {

DEVICE float if_positive(float test, float then, float otherwise) { return test > 0.0f ? then : otherwise; }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float exp(float x) { return __expf(x); }
DEVICE float log(float x) { return logf(x); }
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }
DEVICE float tanh(float x) { return tanhf(x); }

} // namespace op

template <Columns kColumns, Parts kParts, class T> DEVICE float load(const Tensor<T>& tensor, Place at) {
    const Index step = kColumns == Columns::kOne ? 0 : kColumns == Columns::kAdjacent ? 1 : tensor.column_step;
    const T* source = tensor.at(at.row, 0) + at.column * step;
    float value = float(*source);
    if constexpr (kParts != Parts::kOne) {
#pragma unroll 8
        for (Index part = 1; part < tensor.parts; ++part) {
            const float next = source[part * tensor.part_step];
            value = kParts == Parts::kMax ? fmaxf(value, next) : value + next;
        }
    }
    return value;
}

template <Columns kColumns, Parts kParts, class T>
DEVICE float load_shifted(const Tensor<T>& tensor, Place at, Index by, Index rows) {
    const Index row = at.row - by;
    return 0 <= row && row < rows ? load<kColumns, kParts>(tensor, {row, at.column}) : 0.0f;
}

template <Columns kColumns, Parts kParts, class T>
DEVICE float load_rolled(const Tensor<T>& tensor, Place at, Index step, Index rows) {
    return load<kColumns, kParts>(tensor, {rolled_row(at.row, at.column, step, rows), at.column});
}

template <Columns, class T> DEVICE void store(const Tensor<T>& tensor, Place at, float value) {
    *tensor.at(at.row, at.column) = T(value);
}

DEVICE float column_index(Place at) { return float(at.column); }

DEVICE float dropout_keep(Place at, DropoutKey key, Index threshold) {
    const unsigned hash = odd_hash(unsigned(key.rows + at.row)) * odd_hash(unsigned(key.columns + at.column));
    return hash >= unsigned(threshold) ? 1.0f : 0.0f;
}

template <class Stage> DEVICE void rowwise_block(const Stage& stage) {
    constexpr int kRowSums = Stage::kRowSums, kColumnSums = Stage::kColumnSums;
    const auto is_max = [](int k) { return (Stage::kRowMaxima >> k & 1) != 0; };
    const auto combine = [&](int k, float a, float b) { return is_max(k) ? fmaxf(a, b) : a + b; };
    const Block block = stage.grid.block(blockIdx.x);
    const int width = stage.grid.block_columns, across = width / kItems, down = kRowwiseThreads / across;
    const int own_column = threadIdx.x % across, own_row = threadIdx.x / across;

    float column_sums[kColumnSums + 1][kItems] = {};
    for (Index top = block.rows.first; top < block.rows.end; top += down) { // the same count for all, as shuffles need
        const Index row = top + own_row;
        float row_sums[kRowSums + 1];
#pragma unroll
        for (int k = 0; k < kRowSums; ++k)
            row_sums[k] = is_max(k) ? -INFINITY : 0.0f;
#pragma unroll
        for (int item = 0; item < kItems; ++item) {
            const Index column = block.columns.first + own_column + item * across;
            if (row >= block.rows.end || column >= block.columns.end)
                continue;
            float terms[kRowSums + kColumnSums + 1];
            stage.compute({row, column}, terms);
#pragma unroll
            for (int k = 0; k < kRowSums; ++k)
                row_sums[k] = combine(k, row_sums[k], terms[k]);
#pragma unroll
            for (int k = 0; k < kColumnSums; ++k)
                column_sums[k][item] += terms[kRowSums + k];
        }
#pragma unroll
        for (int k = 0; k < kRowSums; ++k) {
            for (int distance = across / 2; distance > 0; distance /= 2)
                row_sums[k] = combine(k, row_sums[k], __shfl_xor_sync(kWholeWarp, row_sums[k], distance));
            if (own_column == 0 && row < block.rows.end)
                *stage.sums[k].at(row, 0, block.columns.index) = row_sums[k];
        }
    }

    __shared__ float shares[kRowwiseThreads * kItems]; // [down][width]
#pragma unroll
    for (int k = 0; k < kColumnSums; ++k) {
#pragma unroll
        for (int item = 0; item < kItems; ++item)
            shares[own_row * width + own_column + item * across] = column_sums[k][item];
        __syncthreads();
        if (threadIdx.x < block.columns.size()) {
            float sum = 0.0f;
            for (int row = 0; row < down; ++row)
                sum += shares[row * width + threadIdx.x];
            *stage.sums[kRowSums + k].at(0, block.columns.first + threadIdx.x, block.rows.index) = sum;
        }
        __syncthreads();
    }
}

#define ROWWISE_KERNEL(name, Stage)                                                                                    \
    extern "C" __global__ void __launch_bounds__(kRowwiseThreads) name(const __grid_constant__ Stage stage) {          \
        rowwise_block(stage);                                                                                          \
    }
