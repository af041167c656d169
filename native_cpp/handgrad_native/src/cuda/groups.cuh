// The matmuls of the networks whose input is m groups of g columns. Each value of x meets one weight, so these are
// bound by memory and have no use for tensor cores. They read x in vectors of kVector, which must divide g.
#pragma once

#include "cuda/tile_iterator.cuh"

// z[r, k] = Σ_j x[r, k g + j] w[k, j], for one thread's patch of [B, m]. The members of a team share a group.
template <int kVector, int kRows, class At>
DEVICE void group_dot(float (&z)[kRows][1], const Tensor<Operand>& x, const Tensor<Operand>& w, Index g, const At& at) {
    const Index group = at.column_to_read(0);
    float sums[kRows] = {};
    for (Index first = at.member * kVector; first < g; first += at.team * kVector) {
        const auto weights = vector_at<kVector>(w.at(group, first));
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
            const auto inputs = vector_at<kVector>(x.at(at.row_to_read(i), group * g + first));
#pragma unroll
            for (int j = 0; j < kVector; ++j)
                sums[i] += float(inputs.values[j]) * float(weights.values[j]);
        }
    }
    EACH(kRows, 1) z[i][0] = warp_reduce<Partials::kSum>(sums[i], 1, at.team);
}

// dw[k, j] = Σ_r x[r, k g + j] dz[r, k], in a grid over x. Each block of rows writes its own partial sum.
template <class At>
DEVICE void group_outer(const Tensor<float>& dw, const Tensor<Operand>& x, const Tensor<float>& dz, Index g, At at) {
    constexpr int kVector = At::kWidth;
    const Index column = at.column_to_read(0), group = column / g;
    float sums[kVector] = {};
    for (; at.has_rows(); at.advance()) {
        float terms[At::kHeight][kVector];
#pragma unroll
        for (int i = 0; i < At::kHeight; ++i) {
            const auto inputs = vector_at<kVector>(x.at(at.row_to_read(i), column));
            const float factor = *dz.at(at.row_to_read(i), group);
#pragma unroll
            for (int j = 0; j < kVector; ++j)
                terms[i][j] = float(inputs.values[j]) * factor;
        }
        add_rows(sums, terms, at);
    }
    const auto store = [&](Index place, float total) { *dw.at(place / g, place % g, at.block.rows.index) = total; };
    over_rows(sums, at.block.columns.size(), at, store);
}
