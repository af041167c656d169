// Launches a matmul on the tensor cores.
#pragma once

#include "export/launch_rowwise.cuh"

#include "cuda/matmul.cuh"
#include "cuda/tile_loader.cuh"

constexpr bool kRowMajor = true, kColumnMajor = false;

// Both fit in the 64 KiB of shared memory that every GPU with tensor cores has.
using WideTiles = TileConfig<128, 128, 32, 64, 32, 2>;
using NarrowTiles = TileConfig<128, 32, 32, 32, 32, 3>;

template <class T, bool kARowMajor, bool kBRowMajor, Lines kLayout>
__global__ void __launch_bounds__(T::kThreads) matmul_kernel(const Matmul<Operand, float> p) {
    const Block block = p.grid.block(blockIdx.x);
    Accumulators<T> sums;
    multiply(sums, ThreadLoader<T, kARowMajor, kBRowMajor, kLayout, kLayout>(p.a, p.b, p.grid, block));
    const float* results = in_shared_memory(sums);
    const int column = threadIdx.x % T::kColumns;
    for (int row = threadIdx.x / T::kColumns; row < block.rows.size(); row += T::kThreads / T::kColumns)
        if (column < block.columns.size())
            *p.out.at(block.rows.first + row, block.columns.first + column, block.size_k.index) =
                results[row * T::kPitch + column];
}

inline bool has_aligned_rows(const Matrix<Operand>& m) {
    return m.column_stride == 1 && m.row_stride % kChunk == 0 && reinterpret_cast<std::uintptr_t>(m.data) % 16 == 0;
}

// A result with too few tiles to fill the GPU, as a weight gradient's often has, uses split-K.
template <class T, bool kARowMajor, bool kBRowMajor, class Element>
void matmul_in(Workspace& memory, const Matrix<Operand>& a, const Matrix<Operand>& b, const Matrix<Element>& out) {
    const Index size_k = a.columns, tiles = ceil_div(out.rows, T::kRows) * ceil_div(out.columns, T::kColumns);
    const Index block_k = block_size(size_k, smaller(2 * multiprocessors() / tiles, size_k / 256), T::kSizeK);
    const Grid grid{out.rows, out.columns, size_k, T::kRows, T::kColumns, block_k};
    auto* kernel = matmul_kernel<T, kARowMajor, kBRowMajor, Lines::kStrided>;
    if (has_aligned_rows(kARowMajor ? a : a.T()) && has_aligned_rows(kBRowMajor ? b : b.T()))
        kernel = matmul_kernel<T, kARowMajor, kBRowMajor, Lines::kAligned>;
    if constexpr (std::is_same_v<Element, float>)
        if (block_k >= size_k)
            return launch(kernel, T::kThreads, T::kSharedBytes, {grid, a, b, out});
    const Matrix<float> partials = memory.partials(ceil_div(size_k, block_k), out.rows, out.columns);
    launch(kernel, T::kThreads, T::kSharedBytes, {grid, a, b, partials});
    add_up<Partials::kSum>(partials, out);
}

template <bool kARowMajor, bool kBRowMajor, class Element>
void matmul(Workspace& memory, const Matrix<Operand>& a, const Matrix<Operand>& b, const Matrix<Element>& out) {
    if (out.columns > 64)
        matmul_in<WideTiles, kARowMajor, kBRowMajor>(memory, a, b, out);
    else
        matmul_in<NarrowTiles, kARowMajor, kBRowMajor>(memory, a, b, out);
}
