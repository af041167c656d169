// The pieces of a kernel's arguments. Every field is 8 bytes, so that the host can fill them in as a row of words.
#pragma once

#include "common.hpp"

#define DEVICE __device__ __forceinline__

// A strided matrix. It may be held as `partials` split-K partial sums, which its reader adds up.
template <class T> struct Tensor {
    T* data;
    Index row_stride, column_stride, partials, partial_stride;

    DEVICE T* at(Index row, Index column, Index partial = 0) const {
        return data + row * row_stride + column * column_stride + partial * partial_stride;
    }
};

// The indices from `first` up to `end`: the `index`-th block along one axis.
struct Span {
    Index index, first, end;

    DEVICE Index size() const { return end - first; }
};

struct Block {
    Span rows, columns, size_k;
};

// A stage covers rows × columns results, each a sum of `size_k` terms, in blocks that do not depend on each other.
struct Grid {
    Index rows, columns, size_k;
    Index block_rows, block_columns, block_k;

    HOST_DEVICE Index blocks() const {
        return ceil_div(rows, block_rows) * ceil_div(columns, block_columns) * ceil_div(size_k, block_k);
    }

    // Block swizzling: blocks run down bands of a few columns, so that concurrent ones share their operands in L2.
    DEVICE Block block(unsigned number) const {
        const unsigned across = ceil_div(columns, block_columns), down = ceil_div(rows, block_rows);
        const unsigned band = across > 32 ? 16 : across, place = number % (across * down);
        const unsigned left = place / (band * down) * band, within = place % (band * down);
        const unsigned width = min(band, across - left);
        return {span(within / width, block_rows, rows), span(left + within % width, block_columns, columns),
                span(number / (across * down), block_k, size_k)};
    }

    static DEVICE Span span(Index index, Index size, Index total) {
        return {index, index * size, smaller(total, (index + 1) * size)};
    }
};

// The launch says how many bytes there are.
extern "C" __shared__ __align__(128) unsigned char shared_bytes[];

// Programmatic dependent launch, on capability 9.0: a kernel may start early, and waits here for the previous one.
DEVICE void pdl_wait() {
#if __CUDA_ARCH__ == 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
