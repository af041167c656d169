// A view of floats that someone else owns. Transposing it or cutting it copies nothing.
#pragma once

#include <cstdlib>

#include "cpu/lanes.hpp"

struct Matrix {
    float* data = nullptr;
    Index rows = 0, columns = 0, row_stride = 0, column_stride = 0;

    Matrix() = default;

    // A single row or column gets a stride of 0, so that it broadcasts.
    Matrix(float* data, Index rows, Index columns, Index row_stride, Index column_stride)
        : data(data), rows(rows), columns(columns), row_stride(rows == 1 ? 0 : row_stride),
          column_stride(columns == 1 ? 0 : column_stride) {}

    Matrix(float* data, Index rows, Index columns) : Matrix(data, rows, columns, columns, 1) {}

    INLINE float* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }

    Matrix T() const { return {data, columns, rows, column_stride, row_stride}; }

    // `count` rows from `first` on, or as many as there are.
    Matrix cut_rows(Index first, Index count) const {
        return {at(first, 0), smaller(count, rows - first), columns, row_stride, column_stride};
    }

    Matrix cut_columns(Index first, Index count) const { return T().cut_rows(first, count).T(); }

    // The rows first, first + step, …, which are `count` in all.
    Matrix cut_rows(Index first, Index count, Index step) const {
        return {at(first, 0), count, columns, step * row_stride, column_stride};
    }

    Matrix cut_columns(Index first, Index count, Index step) const { return T().cut_rows(first, count, step).T(); }

    // Whether the floats of a row are neighbours in memory.
    bool has_contiguous_rows() const { return column_stride == 1 || columns == 1; }

    bool is_transposed() const { return rows > 1 && std::abs(row_stride) < std::abs(column_stride); }

    // Whether the floats of a column are neighbours, and those of a row are not.
    bool is_column_major() const { return row_stride == 1 && column_stride != 1; }
};

// Where a kernel puts its result, and whether it adds to what is there.
struct Output {
    Matrix matrix;
    bool add;

    Output(const Matrix& matrix, bool add = false) : matrix(matrix), add(add) {}
};

// Turns kLanes rows of kLanes floats into columns: first within each 4 × 4 block, and then by trading larger blocks.
// Each of these shuffles is one instruction.
template <int kBlock = 1> INLINE void transpose(Lanes (&square)[kLanes]) {
    if constexpr (kBlock < kLanes) {
        Lanes next[kLanes];
        UNROLL
        for (int i = 0; i < kLanes; ++i)
            if (kBlock < 4 && i % 4 < 2) {
                next[i + i % 4] = interleaved<0>(square[i], square[i + 2], kEveryLane);
                next[i + i % 4 + 1] = interleaved<2>(square[i], square[i + 2], kEveryLane);
            } else if (kBlock >= 4 && !(i & kBlock)) {
                next[i] = blocks<kBlock, 0>(square[i], square[i + kBlock], kEveryLane);
                next[i + kBlock] = blocks<kBlock, kBlock>(square[i], square[i + kBlock], kEveryLane);
            }
        UNROLL
        for (int i = 0; i < kLanes; ++i)
            square[i] = next[i];
        transpose<2 * kBlock>(square);
    }
}

// target = source, for a target with contiguous rows. With `pad`, zeros fill each row up to a whole vector.
inline void copy(const Matrix source, const Matrix target, bool pad = false) {
    const Index whole = source.columns / kLanes * kLanes, rest = source.columns - whole;
    Index row = 0;
    for (; source.is_column_major() && row + kLanes <= source.rows; row += kLanes)
        for (Index column = 0; column < source.columns; column += kLanes) {
            const auto turn = [&](Index count) ALWAYS_INLINE {
                const float* from = source.at(row, column);
                float* to = target.at(row, column);
                Lanes square[kLanes];
                UNROLL
                for (int i = 0; i < kLanes; ++i)
                    square[i] = i < count ? load_lanes(from + i * source.column_stride) : Lanes{};
                transpose(square);
                UNROLL
                for (int i = 0; i < kLanes; ++i)
                    store_lanes(to + i * target.row_stride, square[i], pad ? kLanes : count);
            };
            column < whole ? turn(kLanes) : turn(rest);
        }
    for (; row < source.rows; ++row) {
        const float* from = source.at(row, 0);
        float* to = target.at(row, 0);
        if (source.column_stride == 1)
            for (Index column = 0; column < whole; column += kLanes)
                store_lanes(to + column, load_lanes(from + column));
        else
            for (Index column = 0; column < whole; column += kLanes)
                store_lanes(to + column, gather_lanes(source.at(row, column), source.column_stride, kLanes));
        if (rest)
            store_lanes(to + whole, gather_lanes(source.at(row, whole), source.column_stride, rest),
                        pad ? kLanes : rest);
    }
}

// total = partial, or total += partial, for any strides.
inline void store_or_add(Matrix partial, const Output& total) {
    Matrix target = total.matrix;
    if (target.is_column_major())
        partial = partial.T(), target = target.T();
    const bool plain = partial.has_contiguous_rows() && target.has_contiguous_rows();
    for (Index row = 0; row < partial.rows; ++row) {
        const float* from = partial.at(row, 0);
        float* to = target.at(row, 0);
        Index column = 0;
        for (; plain && column + kLanes <= partial.columns; column += kLanes)
            store_lanes(to + column, load_lanes(from + column) + (total.add ? load_lanes(to + column) : Lanes{}));
        for (; column < partial.columns; ++column)
            *target.at(row, column) = *partial.at(row, column) + (total.add ? *target.at(row, column) : 0.0f);
    }
}
