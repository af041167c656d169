// out = a b, in three layers.
//   blocking      a thread takes a block of `out`, and goes along K in slabs whose share of b fits its L2 cache
//   packing       an operand that the micro-kernel would read slowly in place is first copied into a better order
//   micro-kernel  a tile of `out` stays in registers while a few rows of a meet one panel of b
// A block goes to sparse.hpp instead, if an operand has enough zeros.
#pragma once

#include <algorithm>
#include <numeric>

#include "cpu/micro_kernel.hpp"
#include "cpu/sparse.hpp"
#include "cpu/team.hpp"

constexpr Index kBlockColumns = 256, kEnoughRows = 384, kSlabFloats = kL2Floats * 3 / 8;
constexpr Index kCached = kL2Floats / 2; // an operand of this size is in L2, or soon will be
// Each step of a transposed a takes a line of L1. Narrow tiles come back to those too often to fetch them from L2.
constexpr Index kLargestTransposedK = 12 * kTileColumns;

// Whether the micro-kernel can read b at full speed without packing.
inline bool is_ready(const Matrix& b) {
    const bool aligned = reinterpret_cast<std::uintptr_t>(b.data) % sizeof(Lanes) == 0 && b.row_stride % kLanes == 0;
    return b.column_stride == 1 && aligned && b.rows * std::abs(b.row_stride) <= kCached;
}

// A slab of b as panels of kTileColumns columns. A packed panel is one run of memory, padded with zeros.
class Panels {
  public:
    // With `in_place`, only a last panel that ends within a vector is packed.
    Panels(Scratch& scratch, const Matrix& b, bool in_place) : b_(b) {
        first_packed_ = !in_place ? 0 : b.columns % kLanes ? b.columns / kTileColumns * kTileColumns : b.columns;
        if (first_packed_ == b.columns)
            return;
        pitch_ = smaller(kTileColumns, ceil_div(b.columns - first_packed_, kLanes) * kLanes);
        packed_ = scratch.matrix(ceil_div(b.columns - first_packed_, kTileColumns), b.rows * pitch_);
        const Index rows = b.is_column_major() ? b.rows : 16; // so that b is read in memory order
        for (Index row = 0; row < b.rows; row += rows)
            for (Index column = first_packed_; column < b.columns; column += kTileColumns)
                copy(b.cut_rows(row, rows).cut_columns(column, kTileColumns), at(column).cut_rows(row, rows), true);
    }

    INLINE Matrix at(Index column) const {
        const Matrix panel = b_.cut_columns(column, kTileColumns);
        if (column < first_packed_)
            return panel;
        return {packed_.at((column - first_packed_) / kTileColumns, 0), panel.rows, panel.columns, pitch_, 1};
    }

  private:
    Matrix b_, packed_;
    Index first_packed_, pitch_ = 0;
};

// A few rows of a stay in L1 while they meet every panel.
inline void multiply_band(const Matrix& a, const Panels& panels, const Matrix& out, bool add, Prefetcher& prefetcher) {
    Tile tile{nullptr, nullptr, nullptr, 0, 0, a.columns, a.row_stride, a.column_stride, 0, out.row_stride, add};
    for (Index row = 0, rows = tile_rows(out.columns); row < a.rows; row += rows) {
        tile.a = a.at(row, 0), tile.rows = smaller(rows, a.rows - row);
        for (Index column = 0; column < out.columns; column += kTileColumns) {
            const Matrix panel = panels.at(column);
            tile.b = panel.data, tile.b_stride = panel.row_stride;
            tile.out = out.at(row, column), tile.columns = panel.columns;
            multiply_tile(tile, prefetcher);
        }
    }
}

// The same for an `a` that comes from memory: while one band of its rows is multiplied, the next is on its way,
// and during the last, the next slab of b.
inline void multiply_bands(Scratch& scratch, const Matrix& a, const Panels& panels, const Matrix& out, bool add,
                           const Matrix& next_slab) {
    // A transposed band is packed, since each of its steps along K is on another page, and often in the same cache set.
    const Index rows = a.is_transposed() ? 96 : 24;
    const Matrix packed = a.is_transposed() ? scratch.columns(rows, a.columns) : Matrix();
    for (Index top = 0; top < a.rows; top += rows) {
        Matrix band = a.cut_rows(top, rows);
        if (a.is_transposed()) {
            copy(band.T(), packed.T());
            band = packed.cut_rows(0, band.rows);
        }
        const bool is_last = top + rows >= a.rows;
        Prefetcher prefetcher;
        if (!is_last || next_slab.rows > 0)
            prefetcher.aim(is_last ? next_slab : a.cut_rows(top + rows, rows),
                           band.rows * a.columns * ceil_div(out.columns, kLanes));
        multiply_band(band, panels, out.cut_rows(top, rows), add, prefetcher);
    }
}

// One thread's block of `out`.
inline void multiply_block(Team& alone, const Matrix& a, const Matrix& b, const Matrix& out, bool add) {
    const double left = sparse_cost(a, b), right = sparse_cost(b.T(), a.T());
    if (std::min(left, right) < 0.95)
        return left < right ? multiply_sparse(alone.scratch, a, b, out, add)
                            : multiply_sparse(alone.scratch, b.T(), a.T(), out.T(), add);
    const bool in_place = is_ready(b) || (a.rows <= 8 && b.column_stride == 1); // a few rows cannot repay a copy
    const Index fitting = kSlabFloats / std::max<Index>(b.columns, 64);
    const Index largest_k = a.is_transposed() ? smaller(fitting, kLargestTransposedK) : fitting;
    const Partition slabs(b.rows, ceil_div(b.rows, largest_k), kLine);
    for (Index k = 0; k < b.rows; k += slabs.length) {
        const Scratch::Scope scope(alone.scratch);
        const Panels panels(alone.scratch, b.cut_rows(k, slabs.length), in_place);
        if (a.rows * a.columns <= kCached)
            multiply_band(a.cut_columns(k, slabs.length), panels, out, add || k > 0, alone.prefetcher);
        else
            multiply_bands(alone.scratch, a.cut_columns(k, slabs.length), panels, out, add || k > 0,
                           k + slabs.length < b.rows ? b.cut_rows(k + slabs.length, slabs.length) : Matrix());
    }
}

// `result` has contiguous rows or contiguous columns, and a and b have any strides.
inline void matmul(Team& team, Matrix a, Matrix b, const Output& result) {
    Matrix out = result.matrix;
    const Index tasks = team.tasks_for(double(a.rows) * a.columns * ceil_div(b.columns, kLanes), 1);
    if (b.columns <= 4 && a.has_contiguous_rows() && b.T().has_contiguous_rows()) {
        const Partition down(a.rows, tasks, 4);
        return team.share(down.count, [&](Team& alone, Index task) {
            const Index top = task * down.length;
            dot_kernel(a.cut_rows(top, down.length), b, out.cut_rows(top, down.length), result.add, alone.prefetcher);
        });
    }
    if (out.is_column_major() || !out.has_contiguous_rows()) { // outᵀ = bᵀ aᵀ
        std::swap(a, b);
        a = a.T(), b = b.T(), out = out.T();
    }

    // The blocks should come to a multiple of the threads. Each packs its columns of b anew, which only some hundreds
    // of rows repay, so blocks become narrower before they become shorter than that. If there are rows enough, each
    // thread gets its own: two that write side by side keep prefetching each other's cache lines.
    Index across = ceil_div(out.columns, kBlockColumns);
    while (across < tasks && out.columns >= 2 * across * kTileColumns && out.rows * across < kEnoughRows * tasks)
        across *= 2;
    const Partition columns(out.columns, across, kTileColumns);
    const Index least_down = columns.count >= 8 * tasks ? 1 : tasks / std::gcd(tasks, columns.count);
    const Partition rows(out.rows, out.rows >= kEnoughRows * tasks ? tasks : least_down, kLine / 2);
    const Index blocks = rows.count * columns.count;

    // With too few blocks for the threads, use split-K. The first split writes `out`, and each other a partial sum.
    const Partition split_k(b.rows, std::max<Index>(1, smaller(tasks / blocks, b.rows / 256)), kLine);
    const Scratch::Scope scope(team.scratch);
    const Matrix partials =
        split_k.count > 1 ? team.scratch.matrix((split_k.count - 1) * out.rows, out.columns) : Matrix();
    const auto partial = [&](Index k) { return k == 0 ? out : partials.cut_rows((k - 1) * out.rows, out.rows); };
    team.share(blocks * split_k.count, [&](Team& alone, Index task) {
        const Index k = task / blocks, first = k * split_k.length;
        const Index top = task % blocks / columns.count * rows.length, left = task % columns.count * columns.length;
        multiply_block(alone, a.cut_rows(top, rows.length).cut_columns(first, split_k.length),
                       b.cut_rows(first, split_k.length).cut_columns(left, columns.length),
                       partial(k).cut_rows(top, rows.length).cut_columns(left, columns.length), result.add && k == 0);
    });
    if (split_k.count > 1)
        team.share(rows.count, [&](Team&, Index task) {
            const Index top = task * rows.length;
            for (Index k = 1; k < split_k.count; ++k)
                store_or_add(partial(k).cut_rows(top, rows.length), {out.cut_rows(top, rows.length), true});
        });
}
