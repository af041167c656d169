// Launches the matmuls of a network whose input is in groups.
#pragma once

#include "export/launch_rowwise.cuh"

#include "cuda/groups.cuh"

constexpr int kGroupTeam = 8; // threads share a group

template <class Element>
__global__ void __launch_bounds__(kRowwiseThreads) group_dot_kernel(const Matmul<Operand, Element> p) {
    for (TileIterator<1, 1> at(p.grid.block(blockIdx.x), kRowwiseThreads, p.grid.block_columns, kGroupTeam);
         at.has_rows(); at.advance()) {
        float z[1][1];
        group_dot<1>(z, p.a, p.b, p.grid.size_k, at);
        if (at.member == 0 && at.has_row(0) && at.has_column(0))
            *p.out.at(at.row(0), at.column) = Element(z[0][0]);
    }
}

template <class Element>
void start_group_dot(Workspace&, const Matrix<Operand>& x, const Matrix<Operand>& w, const Matrix<Element>& z) {
    const Index width = kWarp / kGroupTeam, blocks_down = 8 * multiprocessors() / ceil_div(z.columns, width);
    const Grid grid{z.rows, z.columns, w.columns, block_size(z.rows, blocks_down, 8), width, w.columns};
    launch(group_dot_kernel<Element>, kRowwiseThreads, 0, {grid, x, w, z});
}

// Its grid is that of x, and its K the size of a group.
template <class Element>
__global__ void __launch_bounds__(kRowwiseThreads) group_outer_kernel(const Matmul<float, Element> p) {
    const TileIterator<8, 1> at(p.grid.block(blockIdx.x), kRowwiseThreads, p.grid.block_columns);
    group_outer(p.out, p.a, p.b, p.grid.size_k, at);
}

template <class Element>
void start_group_outer(Workspace& memory, const Matrix<Operand>& x, const Matrix<float>& dz,
                       const Matrix<Element>& dw) {
    const Index height = block_size(x.rows, 8 * multiprocessors() / ceil_div(x.columns, kRowwiseThreads), 8);
    const Grid grid{x.rows, x.columns, dw.columns, height, kRowwiseThreads, dw.columns};
    const Matrix<float> partials = memory.partials(ceil_div(x.rows, height), dw.rows, dw.columns);
    launch(group_outer_kernel<float>, kRowwiseThreads, kRowwiseBytes, {grid, x, dz, partials});
    add_up<Partials::kSum>(partials, dw);
}
