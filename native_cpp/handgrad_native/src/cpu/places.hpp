// What the body of a row-wise loop reads and writes with.
#pragma once

#include "cpu/matrix.hpp"

// `count` neighbouring elements, one in each lane: along a row, or `down` a column.
struct Place {
    Index row, column, count;
    bool down;

    INLINE float* line_of(const Matrix& m) const { return down ? m.at(0, column) : m.at(row, 0); }
    INLINE Index along() const { return down ? row : column; }
};

// For a matrix whose elements at a place are neighbours in memory.
INLINE Lanes load(const Matrix& m, Place at) { return load_lanes(at.line_of(m) + at.along(), at.count); }

INLINE void store(const Matrix& m, Place at, Lanes value) { store_lanes(at.line_of(m) + at.along(), value, at.count); }

// For a matrix that has one value for all the lanes.
INLINE Lanes repeat(const Matrix& m, Place at) { return splat(*at.line_of(m)); }

// For a matrix with any strides.
INLINE Lanes gather(const Matrix& m, Place at) {
    return gather_lanes(m.at(at.row, at.column), at.down ? m.row_stride : m.column_stride, at.count);
}

INLINE void scatter(const Matrix& m, Place at, Lanes value) {
    scatter_lanes(m.at(at.row, at.column), value, at.down ? m.row_stride : m.column_stride, at.count);
}

INLINE Lanes column_index(Place at) {
    return at.down ? splat(at.column) : __builtin_convertvector(lane_numbers() + std::int32_t(at.column), Lanes);
}

// m[row − by, column], and 0 where there is no such row. The lanes run along the row.
INLINE Lanes shift_rows(const Matrix& m, Place at, Index by) {
    at.row -= by;
    return 0 <= at.row && at.row < m.rows ? gather(m, at) : Lanes{};
}

// m[(row − step column) mod rows, column]: a diagonal of m, unless it wraps round. The lanes run along the row.
INLINE Lanes roll_columns(const Matrix& m, Place at, Index step) {
    const Index first = rolled_row(at.row, at.column, step, m.rows), last = first - step * (at.count - 1);
    if (0 <= last && last < m.rows)
        return gather_lanes(m.at(first, at.column), m.column_stride - step * m.row_stride, at.count);
    Lanes lanes{};
    for (Index lane = 0, column = at.column; lane < at.count; ++lane, ++column)
        lanes[lane] = *m.at(rolled_row(at.row, column, step, m.rows), column);
    return lanes;
}

// 1 where a value survives dropout, else 0. `top` is the number of row 0 in the whole batch.
INLINE Lanes dropout_keep(DropoutKey key, std::uint32_t threshold, Index top, Place at) {
    WordLanes columns = (WordLanes)lane_numbers() + std::uint32_t(key.columns + at.column);
    columns = (columns ^ (columns >> 16)) * 0x7FEB352Du; // odd_hash, in every lane
    columns = (columns ^ (columns >> 15)) * 0x846CA68Bu;
    columns = (columns ^ (columns >> 16)) | 1u;
    return columns * odd_hash(std::uint32_t(key.rows + top + at.row)) >= threshold ? splat(1) : Lanes{};
}
