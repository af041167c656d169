// Starts a matrix product on the tensor cores.
#pragma once

#include "export/start_rowwise.cuh"

#include "cuda/feed.cuh"
#include "cuda/product.cuh"

constexpr bool kRowMajor = true, kColumnMajor = false;

// Both fit in the 64 KiB of shared memory that every card with tensor cores has.
using WideTiles = Tiling<128, 128, 32, 64, 32, 2>;
using NarrowTiles = Tiling<128, 32, 32, 32, 32, 3>;

template <class T, bool kARowMajor, bool kBRowMajor, Lines kLie>
__global__ void __launch_bounds__(T::kThreads) product_kernel(const Product<Operand, float> p) {
    const Block block = p.grid.block(blockIdx.x);
    Sums<T> sums;
    multiply(sums, CopiedByThreads<T, kARowMajor, kBRowMajor, kLie, kLie>(p.a, p.b, p.grid, block));
    const float* results = in_shared_memory(sums);
    const int column = threadIdx.x % T::kColumns;
    for (int row = threadIdx.x / T::kColumns; row < block.rows.size(); row += T::kThreads / T::kColumns)
        if (column < block.columns.size())
            *p.out.at(block.rows.first + row, block.columns.first + column, block.depth.index) =
                results[row * T::kPitch + column];
}

inline bool has_aligned_rows(const Matrix<Operand>& m) {
    return m.column_step == 1 && m.row_step % kChunk == 0 && reinterpret_cast<std::uintptr_t>(m.data) % 16 == 0;
}

// A result with too few tiles to fill the card, as a weight gradient's often has, is split along the depth as well.
template <class T, bool kARowMajor, bool kBRowMajor, class Element>
void product_in(Workspace& memory, const Matrix<Operand>& a, const Matrix<Operand>& b, const Matrix<Element>& out) {
    const Index depth = a.columns, tiles = ceil_div(out.rows, T::kRows) * ceil_div(out.columns, T::kColumns);
    const Index block_depth = block_size(depth, smaller(2 * multiprocessors() / tiles, depth / 256), T::kDepth);
    const Grid grid{out.rows, out.columns, depth, T::kRows, T::kColumns, block_depth};
    auto* kernel = product_kernel<T, kARowMajor, kBRowMajor, Lines::kStrided>;
    if (has_aligned_rows(kARowMajor ? a : a.T()) && has_aligned_rows(kBRowMajor ? b : b.T()))
        kernel = product_kernel<T, kARowMajor, kBRowMajor, Lines::kAligned>;
    if constexpr (std::is_same_v<Element, float>)
        if (block_depth >= depth)
            return launch(kernel, T::kThreads, T::kSharedBytes, {grid, a, b, out});
    const Matrix<float> parts = memory.parts(ceil_div(depth, block_depth), out.rows, out.columns);
    launch(kernel, T::kThreads, T::kSharedBytes, {grid, a, b, parts});
    add_up<Parts::kSum>(parts, out);
}

template <bool kARowMajor, bool kBRowMajor, class Element>
void product(Workspace& memory, const Matrix<Operand>& a, const Matrix<Operand>& b, const Matrix<Element>& out) {
    if (out.columns > 64)
        product_in<WideTiles, kARowMajor, kBRowMajor>(memory, a, b, out);
    else
        product_in<NarrowTiles, kARowMajor, kBRowMajor>(memory, a, b, out);
}
