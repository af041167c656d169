// The matmuls of the networks whose input is m groups of g columns. Their results have contiguous rows.
#pragma once

#include "cpu/team.hpp"

inline Matrix with_contiguous_rows(Team& team, const Matrix& m) {
    if (m.has_contiguous_rows())
        return m;
    const Matrix copied = team.scratch.matrix(m.rows, m.columns);
    copy(m, copied);
    return copied;
}

// z[r, k] = Σ_j x[r, k g + j] w[k, j], where w is [m, g], or [1, g] if the groups share it.
inline void group_dot(Team& team, Matrix x, Matrix w, const Matrix z) {
    x = with_contiguous_rows(team, x), w = with_contiguous_rows(team, w);
    const Partition down(x.rows, team.tasks_for(double(x.rows) * x.columns / 4));
    team.share(down.count, [&](Team& alone, Index task) {
        const Index g = w.columns, whole = g / kLanes * kLanes, w_stride = w.row_stride;
        // Each of kLanes groups gets a vector of sums, and those are then added up together.
        const auto multiply = [&](const float* inputs, const float* weights, float* out, Index groups) ALWAYS_INLINE {
            Lanes sums[kLanes];
            UNROLL
            for (int k = 0; k < kLanes; ++k) {
                sums[k] = Lanes{};
                if (k >= groups)
                    continue;
                if (whole == kLanes)
                    sums[k] = load_lanes(inputs) * load_lanes(weights);
                else
                    for (Index j = 0; j < whole; j += kLanes)
                        sums[k] += load_lanes(inputs + j) * load_lanes(weights + j);
                if (whole < g)
                    sums[k] += load_lanes(inputs + whole, g % kLanes) * load_lanes(weights + whole, g % kLanes);
                if (k % 8 == 0)
                    alone.prefetcher.advance(8 * g / kLanes);
                inputs += g, weights += w_stride;
            }
            store_lanes(out, sums_of<kLanes>(sums), groups);
        };
        for (Index row = task * down.length; row < smaller(x.rows, (task + 1) * down.length); ++row)
            for (Index first = 0; first < z.columns; first += kLanes)
                multiply(x.at(row, first * g), w.at(first, 0), z.at(row, first), smaller(kLanes, z.columns - first));
    });
}

// sums[k, j] (+)= Σ_r x[r, k g + j] dz[r, k] for kRows rows, which share one load and one store of the sums.
template <int kRows>
void add_outer_rows(const Matrix x, const Matrix dz, const Matrix sums, bool add, Prefetcher& prefetcher) {
    const Index g = sums.columns, whole = g / kLanes * kLanes;
    for (Index k = 0; k < sums.rows; ++k) {
        prefetcher.advance(kRows * g / kLanes);
        Lanes factors[kRows];
        UNROLL
        for (int r = 0; r < kRows; ++r)
            factors[r] = splat(*dz.at(r, k));
        const auto step = [&](Index j, Index count) ALWAYS_INLINE {
            Lanes sum = add ? load_lanes(sums.at(k, 0) + j) : Lanes{};
            UNROLL
            for (int r = 0; r < kRows; ++r)
                sum += factors[r] * load_lanes(x.at(r, 0) + k * g + j, count);
            store_lanes(sums.at(k, 0) + j, sum);
        };
        for (Index j = 0; j < whole; j += kLanes)
            step(j, kLanes);
        if (whole < g)
            step(whole, g % kLanes);
    }
}

// dw[k, j] = Σ_r x[r, k g + j] dz[r, k].
inline void group_outer(Team& team, Matrix x, const Matrix& dz, const Output& result) {
    x = with_contiguous_rows(team, x);
    const Index g = result.matrix.columns;
    const Partition groups(result.matrix.rows, team.tasks_for(double(x.rows) * x.columns / 4));
    team.share(groups.count, [&](Team& alone, Index task) {
        const Index first = task * groups.length;
        const Matrix dw = result.matrix.cut_rows(first, groups.length);
        const bool padded = g % kLanes != 0; // the sums are held in whole vectors
        const Matrix sums = padded ? alone.scratch.matrix(dw.rows, g) : dw;
        for (Index top = 0, rows = 0; top < x.rows; top += rows) {
            rows = x.rows - top >= 8 ? 8 : 1;
            (rows == 8 ? add_outer_rows<8>
                       : add_outer_rows<1>)(x.cut_rows(top, rows).cut_columns(first * g, dw.rows * g),
                                            dz.cut_rows(top, rows).cut_columns(first, dw.rows), sums,
                                            top > 0 || (result.add && !padded), alone.prefetcher);
        }
        if (padded)
            store_or_add(sums, {dw, result.add});
    });
}
