// Starts a matrix product on the tensor cores.
#pragma once

#include "export/start_rowwise.cuh"

#include "cuda/product.cuh"

constexpr bool kRowMajor = true, kColumnMajor = false;

template <bool kARowMajor, bool kBRowMajor, int kColumns>
__global__ void __launch_bounds__(kProductThreads) product_kernel(const Product<Operand, Operand> p) {
    product_block<kARowMajor, kBRowMajor, kColumns>(p);
}

// A result with too few tiles to fill the card, as a weight gradient's often has, is split along the depth as well.
template <bool kARowMajor, bool kBRowMajor, class Element>
void product(Workspace& memory, const Matrix<Operand>& a, const Matrix<Operand>& b, const Matrix<Element>& out) {
    const Index width = out.columns > 64 ? 128 : 32, depth = a.columns;
    const Index splits = 2 * multiprocessors() / (ceil_div(out.rows, kRows) * ceil_div(out.columns, width));
    const Grid grid{out.rows, out.columns, depth,
                    kRows,    width,       block_size(depth, smaller(splits, depth / 256), kDepth)};
    const int shared_bytes = kStages * (kRows + width) * (kDepth + kChunk) * sizeof(Operand);
    auto* kernel = product_kernel<kARowMajor, kBRowMajor, 32>;
    if (width == 128)
        kernel = product_kernel<kARowMajor, kBRowMajor, 128>;
    start_in_parts(kernel, kProductThreads, shared_bytes, memory, grid, a, b, out);
}
