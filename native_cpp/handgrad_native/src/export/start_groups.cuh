// Starts the products of a network whose input is in groups.
#pragma once

#include "export/start_rowwise.cuh"

#include "cuda/groups.cuh"

template <class Element>
void start_group_dot(Workspace& memory, const Matrix<Operand>& x, const Matrix<Operand>& w, const Matrix<Element>& z) {
    const Grid grid{z.rows, z.columns, w.columns, block_size(z.rows, 16 * multiprocessors()), z.columns, w.columns};
    start_in_parts(group_dot, kGroupThreads, 0, memory, grid, x, w, z);
}

template <class Element>
void start_group_outer(Workspace& memory, const Matrix<Operand>& x, const Matrix<float>& dz,
                       const Matrix<Element>& dw) {
    const Index height = std::max<Index>(1, kGroupThreads / dw.columns), width = smaller(dw.columns, kGroupThreads);
    const Index splits = 8 * multiprocessors() / (ceil_div(dw.rows, height) * ceil_div(dw.columns, width));
    const Grid grid{dw.rows, dw.columns, x.rows, height, width, block_size(x.rows, splits, 32)};
    start_in_parts(group_outer, kGroupThreads, 0, memory, grid, x, dz, dw);
}
