// A matmul that skips the zeros of one operand. Half or more of what a ReLU gives is 0, and so is its gradient there.
//
// Each nonzero a[i, k] adds a multiple of row k of b to row i of the result, which stays in registers. That takes a
// load for each multiplication, so b is taken in pieces that stay in the L1 cache while all the rows of a pass.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/prefetcher.hpp"

// A piece of b takes up to three quarters of the L1 cache. kSparseStep is the time of a multiplication, in those of a
// dense matmul. It was measured with AVX2. With AVX-512, skipping half zeros made a step slower, so the others skip
// only where nearly all are zeros.
#if defined(__AVX2__) && !defined(__AVX512F__)
constexpr int kPieceVectors = 12, kPieceRows = 64;
constexpr double kSparseStep = 1.07;
#else
constexpr int kPieceVectors = 8, kPieceRows = 64;
constexpr double kSparseStep = 4;
#endif
constexpr Index kSparseRows = 256, kSparseColumns = 1024; // of a, which are packed at one time

// kPieceRows neighbours in each of some rows of a, and for each row a bit for each of them that is not 0.
struct SparseRows {
    Matrix values, bits;

    SparseRows(const Matrix& a, const Matrix& room)
        : values(room.data, a.rows, a.columns, kPieceRows, 1), bits(room.data + a.rows * kPieceRows, a.rows, 2) {}

    void pack(const Matrix& a) const {
        copy(a, values, true);
        for (Index row = 0; row < a.rows; ++row) {
            std::uint64_t word = 0;
            for (Index k = 0; k < a.columns; k += kLanes)
                word |= nonzero_lanes(load_lanes(values.at(row, 0) + k)) << k;
            std::memcpy(bits.at(row, 0), &word, sizeof word);
        }
    }
};

// sums (+)= a b. The rows of b and of the sums are kVectors long. A bit of `kept` keeps the zeros of that column too.
template <int kVectors>
void sparse_kernel(const SparseRows& a, std::uint64_t kept, const float* b, float* sums, bool add,
                   Prefetcher& prefetcher) {
    const float *values = a.values.data, *bits = a.bits.data;
    for (Index row = 0, rows = a.values.rows; row < rows; ++row, values += kPieceRows, sums += kVectors * kLanes) {
        prefetcher.advance(1);
        std::uint64_t left;
        std::memcpy(&left, bits + 2 * row, sizeof left);
        Lanes total[kVectors];
        UNROLL
        for (int j = 0; j < kVectors; ++j)
            total[j] = Lanes{};
        for (left |= kept; left; left &= left - 1) {
            const Index k = __builtin_ctzll(left);
            const Lanes factor = splat(values[k]);
            const float* line = b + k * (kVectors * kLanes);
            asm("" : "+r"(line)); // an address with an index would cost Intel's cores an instruction more for each load
            UNROLL
            for (int j = 0; j < kVectors; ++j)
                total[j] += factor * load_lanes(line + j * kLanes);
        }
        UNROLL
        for (int j = 0; j < kVectors; ++j)
            store_lanes(sums + j * kLanes, add ? total[j] + load_lanes(sums + j * kLanes) : total[j]);
    }
}

template <int... kLess> constexpr auto sparse_kernels(std::integer_sequence<int, kLess...>) {
    return std::array{sparse_kernel<kLess + 1>...};
}

// 0 × ∞ is NaN, so no zero may be skipped unless this holds for b.
inline bool is_finite(const float* values, Index count) {
    IntLanes most{};
    for (Index i = 0; i < count; i += kLanes)
        most |= ((IntLanes)load_lanes(values + i) & 0x7F800000) == 0x7F800000;
    return !nonzero_lanes((Lanes)most);
}

// target = source, for a target with contiguous rows or contiguous columns.
inline void copy_back(const Matrix& source, const Matrix& target) {
    target.has_contiguous_rows() ? copy(source, target) : copy(source.T(), target.T());
}

// For at most kSparseRows by kSparseColumns of a.
inline void multiply_sparse_block(Scratch& scratch, const Matrix& a, const Matrix& b, const Matrix& out, bool add) {
    static constexpr auto kKernels = sparse_kernels(std::make_integer_sequence<int, kPieceVectors>());
    const Scratch::Scope scope(scratch);
    const Matrix packed = scratch.matrix(ceil_div(a.columns, kPieceRows), a.rows * (kPieceRows + 2));
    const auto rows_at = [&](Index k) {
        return SparseRows(a.cut_columns(k, kPieceRows), packed.cut_rows(k / kPieceRows, 1));
    };
    for (Index k = 0; k < a.columns; k += kPieceRows)
        rows_at(k).pack(a.cut_columns(k, kPieceRows));

    float* const room = scratch.matrix(1, (kPieceRows + a.rows) * kPieceVectors * kLanes).data;
    const Index all_vectors = ceil_div(b.columns, kLanes);
    for (Index left = 0, strips = ceil_div(all_vectors, kPieceVectors); strips > 0; --strips) {
        const Index vectors = ceil_div(all_vectors - left / kLanes, strips), width = vectors * kLanes;
        const Matrix strip = b.cut_columns(left, width), target = out.cut_columns(left, width);
        const Matrix sums(room + kPieceRows * width, a.rows, strip.columns, width, 1);
        if (add)
            copy(target, sums, true);
        for (Index k = 0; k < b.rows; k += kPieceRows) {
            const Matrix piece = strip.cut_rows(k, kPieceRows);
            copy(piece, {room, piece.rows, piece.columns, width, 1}, true);
            const std::uint64_t kept = is_finite(room, piece.rows * width) ? 0 : ~0ull >> (64 - piece.rows);
            Prefetcher next;
            if (k + kPieceRows < b.rows)
                next.aim(strip.cut_rows(k + kPieceRows, kPieceRows), a.rows * 0.75);
            else if (strips > 1)
                next.aim(b.cut_columns(left + width, width).cut_rows(0, kPieceRows), a.rows * 0.75);
            kKernels[vectors - 1](rows_at(k), kept, room, sums.data, add || k > 0, next);
        }
        copy_back(sums, target);
        left += width;
    }
}

// out (+)= a b. `out` has contiguous rows or contiguous columns.
inline void multiply_sparse(Scratch& scratch, const Matrix& a, const Matrix& b, const Matrix& out, bool add) {
    const Index rows = ceil_div(ceil_div(a.rows, ceil_div(a.rows, kSparseRows)), kLine) * kLine;
    for (Index top = 0; top < a.rows; top += rows)
        for (Index k = 0; k < a.columns; k += kSparseColumns)
            multiply_sparse_block(scratch, a.cut_rows(top, rows).cut_columns(k, kSparseColumns),
                                  b.cut_rows(k, kSparseColumns), out.cut_rows(top, rows), add || k > 0);
}

// The share of a's elements that are not 0, from a sample that is the same on every run.
inline double density(Matrix a) {
    constexpr int kSamples = 256;
    int nonzero = 0;
    for (std::uint32_t k = 0; k < kSamples; ++k) { // the R₂ sequence, which follows no stride of the data
        const std::uint64_t down = k * 0xC13FA9A9u, across = k * 0x91E10DA6u;
        nonzero += *a.at(down * a.rows >> 32, across * a.columns >> 32) != 0;
    }
    return double(nonzero) / kSamples;
}

// The time that `multiply_sparse` takes for a b, where a dense matmul takes 1. Most shapes need no look at the values.
inline double sparse_cost(const Matrix& a, const Matrix& b) {
    const double vectors = ceil_div(b.columns, kLanes), step = kSparseStep * std::max(1.0, 8 / vectors);
    const double packing = 20.0 / b.columns + 8.0 / smaller(a.rows, kSparseRows) + 11.0 / a.columns;
    const bool is_worth_a_look = 0.07 + packing + step / 8 < 1 && vectors * a.rows * a.columns >= 1 << 16;
    return 0.07 + packing + step * (is_worth_a_look ? density(a) : 1);
}
