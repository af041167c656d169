// What every kernel is made of: the type of its operands, the pieces of its arguments, and a few operations.
// Every field of an argument is 8 bytes, so that the host can fill them in as a row of words.
#pragma once

#include <cmath>
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common.hpp"

#define DEVICE __device__ __forceinline__

// Repeats a statement for every place (i, j) of a patch.
#define EACH(rows, columns)                                                                                            \
    _Pragma("unroll") for (int i = 0; i < rows; ++i) _Pragma("unroll") for (int j = 0; j < columns; ++j)

using Operand = OPERAND; // of x, the parameters and the operands of matmuls; the build sets it

constexpr int kWarp = 32;
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

// Neighbours that move in one instruction for every 16 bytes. They must be aligned to that, or to their own size.
template <class T, int kCount> struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
    T values[kCount];
};

template <int kCount, class T> DEVICE Vector<T, kCount> vector_at(const T* source) {
    return *reinterpret_cast<const Vector<T, kCount>*>(source);
}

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

// The elementwise operations that are not in the table of functions, which is written into the generated code.
namespace op {

DEVICE float if_positive(float test, float then, float otherwise) { return test > 0.0f ? then : otherwise; }

DEVICE float dropout_keep(Index row, Index column, DropoutKey key, unsigned threshold) {
    return odd_hash(unsigned(key.rows + row)) * odd_hash(unsigned(key.columns + column)) >= threshold ? 1.0f : 0.0f;
}

} // namespace op
