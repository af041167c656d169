// The products of the networks whose input is m groups of g columns. Each reads x once, in order.
#pragma once

#include "cpu/lanes.hpp"

// z[r, k] = Σ_j x[r, k g + j] w[k, j], over a grid of [B, m] and depth g.
inline void group_dot_block(const Product<float, float>& p, const Block& block) {
    const Index g = p.grid.depth;
    for (Index row = block.rows.first; row < block.rows.end; ++row)
        for (Index group = block.columns.first; group < block.columns.end; ++group) {
            Lanes sums{};
            Index j = 0;
            for (; j + kLanes <= g; j += kLanes)
                sums += load_lanes(p.a.at(row, group * g + j), p.a.column_step) *
                        load_lanes(p.b.at(group, j), p.b.column_step);
            float sum = sum_of(sums);
            for (; j < g; ++j)
                sum += *p.a.at(row, group * g + j) * *p.b.at(group, j);
            *p.out.at(row, group) = sum;
        }
}

// dw[k, j] = Σ_r x[r, k g + j] dz[r, k], over a grid of [m, g] and depth B. A block holds all of dw.
inline void group_outer_block(const Product<float, float>& p, const Block& block) {
    const Index groups = p.grid.rows, g = p.grid.columns;
    for (Index row = block.depth.first; row < block.depth.end; ++row) {
        const bool add = row > block.depth.first;
        for (Index group = 0; group < groups; ++group) {
            const float dz = *p.b.at(row, group), *x = p.a.at(row, group * g);
            float* dw = p.out.at(group, 0, block.depth.index);
            Index j = 0;
            for (; j + kLanes <= g; j += kLanes)
                store_lanes(dw + j, dz * load_lanes(x + j * p.a.column_step, p.a.column_step) +
                                        (add ? load_lanes(dw + j) : Lanes{}));
            for (; j < g; ++j)
                dw[j] = dz * x[j * p.a.column_step] + (add ? dw[j] : 0.0f);
        }
    }
}
