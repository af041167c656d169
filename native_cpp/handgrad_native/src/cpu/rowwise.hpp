// The loop around elementwise work. Its body does the loads and stores of one place, and returns a term for each sum.
#pragma once

#include <array>

#include "cpu/team.hpp"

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

// What a body returns, if the loop has sums.
template <int kSums> struct Terms {
    Lanes terms[kSums];

    INLINE Lanes operator[](int k) const { return terms[k]; }
};

enum class Kind { kRowSum, kRowMax, kColumnSum };

template <Kind kKind> struct Sum {
    Output total;
};

inline Sum<Kind::kRowSum> row_sum(const Output& total) { return {total}; }

inline Sum<Kind::kRowMax> row_max(const Output& total) { return {total}; }

inline Sum<Kind::kColumnSum> column_sum(const Output& total) { return {total}; }

// Which way the lanes run. Down the columns suits a matrix that has only a few.
enum Direction { kAcross, kDown };

// Whether a sum runs along a line, which is a row, or a column if the lanes run down.
constexpr bool is_along(Kind kind, Direction direction) { return (kind == Kind::kColumnSum) == (direction == kDown); }

// Runs the lines from `first` up to `end`. A sum along a line is held in a register, and a sum over the lines in its
// row of `partials`. The body comes by value, so that no store can change its matrices.
template <Direction kDirection, Kind... kKinds, class Body>
__attribute__((flatten)) void run_lines(Index first, Index end, Index length, const Body body, const Matrix partials,
                                        const Sum<kKinds>... sums) {
    constexpr int kSums = sizeof...(kKinds);
    static constexpr std::array<Kind, kSums> kinds{kKinds...};
    const std::array<Output, kSums> totals{sums.total...};
    const auto identity = [](int k) { return splat(kinds[k] == Kind::kRowMax ? -__builtin_inff() : 0.0f); };
    const auto combine = [](int k, Lanes a, Lanes b) { return kinds[k] == Kind::kRowMax ? larger(a, b) : a + b; };

    UNROLL
    for (int k = 0; k < kSums; ++k)
        for (Index i = 0; !is_along(kinds[k], kDirection) && i < length; i += kLanes)
            store_lanes(partials.at(k, 0) + i, identity(k));
    for (Index line = first; line < end; ++line) {
        Lanes along[kSums + 1];
        UNROLL
        for (int k = 0; k < kSums; ++k)
            along[k] = identity(k);
        const auto visit = [&](Index i, Index count) ALWAYS_INLINE {
            const Place at = kDirection == kDown ? Place{i, line, count, true} : Place{line, i, count, false};
            if constexpr (kSums == 0) {
                body(at);
            } else {
                const Terms<kSums> terms = body(at);
                UNROLL
                for (int k = 0; k < kSums; ++k) {
                    const Lanes term = first_lanes(terms[k], count, identity(k));
                    if (is_along(kinds[k], kDirection))
                        along[k] = combine(k, along[k], term);
                    else
                        store_lanes(partials.at(k, 0) + i, combine(k, load_lanes(partials.at(k, 0) + i), term));
                }
            }
        };
        Index i = 0;
        for (; i + kLanes <= length; i += kLanes)
            visit(i, kLanes);
        if (i < length)
            visit(i, length - i);
        UNROLL
        for (int k = 0; k < kSums; ++k)
            if (is_along(kinds[k], kDirection)) {
                float& total = *totals[k].matrix.at(line, line); // one of its two strides is 0
                total =
                    fold(along[k], [&](Lanes a, Lanes b) { return combine(k, a, b); }) + (totals[k].add ? total : 0.0f);
            }
    }
}

// Shares the lines among the team, and adds up the tasks' partial sums over the lines.
inline void share_lines(Team& team, Direction direction, Index lines, Index length, const Kind* kinds,
                        const Output* totals, Index sums, const Callback<Index, Index, const Matrix&>& run) {
    const double line_work = length / 2.0 + 64; // even a short line has to be begun, and its sums folded
    const Partition share(lines, direction == kDown ? 1 : team.tasks_for(lines * line_work));
    const Scratch::Scope scope(team.scratch);
    const Matrix partials = sums ? team.scratch.matrix(share.count * sums, length) : Matrix();
    team.share(share.count, [&](Team&, Index task) {
        run(task * share.length, smaller(lines, (task + 1) * share.length), partials.cut_rows(task * sums, sums));
    });
    for (Index k = 0; k < sums; ++k)
        for (Index task = 0; !is_along(kinds[k], direction) && task < share.count; ++task) {
            const Matrix partial = partials.cut_rows(task * sums + k, 1);
            store_or_add(direction == kDown ? partial.T() : partial, {totals[k].matrix, totals[k].add || task > 0});
        }
}

template <Direction kDirection, class Body, Kind... kKinds>
void rowwise(Team& team, Index rows, Index columns, const Body& body, const Sum<kKinds>&... sums) {
    const std::array<Kind, sizeof...(kKinds)> kinds{kKinds...};
    const std::array<Output, sizeof...(kKinds)> totals{sums.total...};
    const Index lines = kDirection == kDown ? columns : rows, length = kDirection == kDown ? rows : columns;
    share_lines(team, kDirection, lines, length, kinds.data(), totals.data(), kinds.size(),
                [&](Index first, Index end, const Matrix& partials) {
                    run_lines<kDirection>(first, end, length, body, partials, sums...);
                });
}
