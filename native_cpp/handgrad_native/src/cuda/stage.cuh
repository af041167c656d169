// A kernel takes one struct of 8-byte words, which the host fills in. These are its pieces.
#pragma once

#include "common.hpp"

#define DEVICE __device__ __forceinline__

// A strided matrix. A sum is held as `parts` matrices, `part_step` apart, which the reader adds up.
template <class T> struct Tensor {
    T* data;
    Index row_step, column_step, parts, part_step;

    DEVICE T* at(Index row, Index column, Index part = 0) const {
        return data + row * row_step + column * column_step + part * part_step;
    }
};

// The indices from `first` up to `end`: the `index`-th block along one axis.
struct Span {
    Index index, first, end;

    DEVICE Index size() const { return end - first; }
};

struct Block {
    Span rows, columns, depth;
};

// A stage covers rows × columns results, each a sum of `depth` terms, in blocks that do not depend on each other.
struct Grid {
    Index rows, columns, depth;
    Index block_rows, block_columns, block_depth;

    ANYWHERE Index blocks() const {
        return ceil_div(rows, block_rows) * ceil_div(columns, block_columns) * ceil_div(depth, block_depth);
    }

    // Neighbouring blocks share their rows, so that they find each other's operands in the cache.
    DEVICE Block block(Index number) const {
        const Index across = ceil_div(columns, block_columns), down = ceil_div(rows, block_rows);
        return {span(number / across % down, block_rows, rows), span(number % across, block_columns, columns),
                span(number / across / down, block_depth, depth)};
    }

    static DEVICE Span span(Index index, Index size, Index total) {
        return {index, index * size, smaller(total, (index + 1) * size)};
    }
};

// The arguments of every kind of product. Each block of the depth writes its own part of `out`.
template <class A, class B> struct Product {
    Grid grid;
    Tensor<const A> a;
    Tensor<const B> b;
    Tensor<float> out;
};

// How a tensor's columns lie, and how its parts combine. Both are known when a stage is printed.
enum class Columns { kOne, kAdjacent, kStrided };
enum class Parts { kOne, kSum, kMax };
