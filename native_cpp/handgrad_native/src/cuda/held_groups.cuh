// Both matmuls of a network in groups, from one read of x. It serves where a block's registers hold all of w and dw.
#pragma once

#include "cuda/patches.cuh"

// A team takes one group of [B, m], and each member kChunks vectors of its g columns. kVector must divide g.
template <int kVector, int kChunks, class At> class HeldGroups {
  public:
    DEVICE HeldGroups(const Tensor<Operand>& x, const Tensor<Operand>& w, int g, const At& at) : x_(x), g_(g), at_(at) {
        EACH(1, kChunks) weights_[j] = exists(j) ? vector_at<kVector>(w.at(at.column, first(j))) : Chunk{};
    }

    // z[r, k] = Σ_j x[r, k g + j] w[k, j].
    DEVICE void dot(float (&z)[At::kHeight][1]) const {
        float sums[At::kHeight] = {};
        each_input([&](int row, int i, int j, float input) { sums[row] += input * float(weights_[i].values[j]); });
        EACH(At::kHeight, 1) z[i][0] = warp_reduce<Partials::kSum>(sums[i], 1, at_.team);
    }

    // dw[k, j] += Σ_r x[r, k g + j] dz[r, k], for the same rows. They are still in the L1 cache.
    DEVICE void add_outer(const float (&dz)[At::kHeight][1]) {
        each_input(
            [&](int row, int i, int j, float input) { sums_[i][j] += input * (at_.has_row(row) ? dz[row][0] : 0); });
    }

    // Stores this block's partial sum. Every member has sums of its own, so an iterator without teams adds them up.
    DEVICE void store_outer(const Tensor<float>& dw) const {
        const int threads = at_.team * at_.across;
        const TileIterator<1, kVector> apart(at_.block, threads * at_.down, threads * kVector);
#pragma unroll
        for (int chunk = 0; chunk < kChunks; ++chunk) {
            over_rows(sums_[chunk], threads * kVector, apart, [&](int place, float total) {
                const int length = at_.team * kVector, group = place / length, j = chunk * length + place % length;
                if (group < at_.block.columns.end && j < g_)
                    *dw.at(group, j, at_.block.rows.index) = total;
            });
        }
    }

  private:
    using Chunk = Vector<Operand, kVector>;

    DEVICE int first(int chunk) const { return (chunk * at_.team + at_.member) * kVector; }
    DEVICE bool exists(int chunk) const { return at_.has_column(0) && first(chunk) < g_; }

    template <class Use> DEVICE void each_input(const Use& use) const {
        Chunk inputs[At::kHeight][kChunks];
        EACH(At::kHeight, kChunks) {
            const unsigned column = exists(j) ? int(at_.column) * g_ + first(j) : 0; // that one meets weights of 0
            inputs[i][j] =
                vector_at<kVector>(x_.at(at_.row_to_read(i), 0) + column * (kVector > 1 ? 1 : x_.column_stride));
        }
#pragma unroll
        for (int row = 0; row < At::kHeight; ++row)
            EACH(kChunks, kVector) use(row, i, j, float(inputs[row][i].values[j]));
    }

    const Tensor<Operand>& x_;
    const int g_;
    const At& at_;
    Chunk weights_[kChunks];
    float sums_[kChunks][kVector] = {};
};
